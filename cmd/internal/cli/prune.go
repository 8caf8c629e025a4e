package cli

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead/client"
)

func newDFCommand() *cobra.Command {
	return WithDaemon(WithJSONFlag(&cobra.Command{Use: "df", Short: "Say what takes the daemon's disk", Args: cobra.NoArgs}),
		func(cmd *cobra.Command, c *client.Client, _ []string) error {
			rows, err := c.StoreUsage(cmd.Context())
			if isTotalFailure(err) {
				return err
			}
			return errors.Join(err, printList(cmd, rows, "KIND\tCOUNT\tSIZE\tRECLAIMABLE", func(row client.StoreUsage) string {
				return fmt.Sprintf("%s\t%d\t%s\t%s", row.Kind, row.Count, imageSize(row.Bytes), imageSize(row.Reclaimable))
			}))
		})
}

// isTotalFailure is false for a listing that lacks only some of a fleet's workers.
func isTotalFailure(err error) bool { return err != nil && !errors.Is(err, client.ErrIncomplete) }

type pruneFlags struct{ force, dry bool }

func newPruneCommand() *cobra.Command {
	f := &pruneFlags{}
	cmd := WithDaemon(WithJSONFlag(&cobra.Command{
		Use: "prune", Short: "Remove what has no name and is not in use", Args: cobra.NoArgs,
		Long: `List what has no name and is not in use, ask, and remove it. That is sandboxes that have
ended and have no name, builds of templates that no tag names, the build cache, and boot caches.
It never removes a snapshot, an image, a volume, or a sandbox that is running or suspended.`,
	}), f.run)
	cmd.Flags().BoolVarP(&f.force, "force", "f", false, "do not ask")
	cmd.Flags().BoolVarP(&f.dry, "dry-run", "n", false, "only list it")
	cmd.MarkFlagsMutuallyExclusive("force", "dry-run")
	return cmd
}

func printWaste(cmd *cobra.Command, items []client.Waste) error {
	return printList(cmd, items, "KIND\tNAME\tSIZE\tWHY", func(w client.Waste) string {
		return fmt.Sprintf("%s\t%s\t%s\t%s", w.Kind, cmp.Or(w.Name, "-"), imageSize(w.Bytes), w.Why)
	})
}

func sizeOfWaste(items []client.Waste) string {
	var total int64
	for _, item := range items {
		total += item.Bytes
	}
	return imageSize(total)
}

func (f *pruneFlags) run(cmd *cobra.Command, c *client.Client, _ []string) error {
	items, err := c.Waste(cmd.Context())
	switch {
	case isTotalFailure(err):
		return err
	case len(items) == 0 && !WantsJSON(cmd):
		fmt.Fprintln(cmd.OutOrStdout(), "There is nothing to remove.")
		return err
	case f.dry || len(items) == 0:
		return errors.Join(err, printWaste(cmd, items))
	case WantsJSON(cmd) && !f.force:
		return errors.New("--json needs --force or --dry-run")
	case !WantsJSON(cmd):
		if err := printWaste(cmd, items); err != nil {
			return err
		}
	}
	if !f.force {
		if agreed, err := confirm(cmd, "Remove these, and free "+sizeOfWaste(items)+"?"); !agreed {
			return err
		}
	}
	removed, err := c.Prune(cmd.Context(), items)
	if isTotalFailure(err) {
		return err
	}
	if WantsJSON(cmd) {
		return errors.Join(err, printWaste(cmd, removed))
	}
	fmt.Fprintf(cmd.OutOrStdout(), "Removed %d of %d, and freed %s.\n", len(removed), len(items), sizeOfWaste(removed))
	return err
}

func confirm(cmd *cobra.Command, question string) (bool, error) {
	if !isTerminal(cmd.InOrStdin()) {
		return false, errors.New("nothing was removed, since there is no terminal to ask on; add --force")
	}
	fmt.Fprint(cmd.ErrOrStderr(), question, " [y/N] ")
	answered := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(cmd.InOrStdin()).ReadString('\n') // no answer is no
		answered <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case answer := <-answered:
		return answer == "y" || answer == "yes", nil
	case <-cmd.Context().Done():
		return false, context.Cause(cmd.Context())
	}
}
