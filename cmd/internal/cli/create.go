package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead/client"
)

type createFlags struct {
	SpecFlags
	copies CopyFlags
	labels []string
}

func newCreateCommand() *cobra.Command {
	f := &createFlags{}
	cmd := WithDaemon(&cobra.Command{Use: "create [flags]", Short: "Have the daemon make a sandbox, and print its ID", Args: cobra.NoArgs}, f.run)
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&f.spec.Name, "name", "", "give it a `name`, which serves wherever its ID does")
	f.Register(flags)
	f.copies.Register(flags)
	flags.StringArrayVar(&f.labels, "label", nil, "label the sandbox, as `NAME=VALUE`")
	flags.DurationVar(&f.spec.Timeout, "timeout", 0, "remove the sandbox after this long")
	flags.BoolVar(&f.spec.SuspendOnTimeout, "suspend-on-timeout", false, "suspend it then, and do not remove it")
	flags.BoolVar(&f.spec.AutoResume, "auto-resume", false, "let any request wake it, even after \"bulkhead suspend\"")
	flags.DurationVar(&f.spec.Recover, "recover", 0, "in a fleet, upload a checkpoint this often, and go back to the last if its worker is lost")
	flags.BoolVar(&f.spec.PublicPorts, "public-ports", false, "let HTTP requests reach its ports without a token")
	flags.StringVar(&f.spec.IdempotencyKey, "idempotency-key", "", "if a sandbox was made with this `key`, print its ID and make none")
	return cmd
}

func checkLabels(labels []string) error {
	for _, label := range labels {
		if name, _, _ := strings.Cut(label, "="); name == "" {
			return fmt.Errorf("--label %q has no name; use NAME=VALUE, such as team=search", label)
		}
	}
	return nil
}

// BuildForDaemon is Build for a sandbox that another process makes.
func (f *SpecFlags) BuildForDaemon(cmd *cobra.Command) (spec client.Spec, err error) {
	if spec, err = f.Build(cmd); err == nil && spec.RootFS != "" {
		spec.RootFS, err = filepath.Abs(spec.RootFS)
	}
	return spec, err
}

func (f *createFlags) run(cmd *cobra.Command, c *client.Client, _ []string) error {
	spec, err := f.BuildForDaemon(cmd)
	if err := cmp.Or(err, checkLabels(f.labels), f.copies.Check()); err != nil {
		return err
	}
	if spec.Name == "" && cmd.Flags().Changed("name") {
		return errors.New("--name cannot be empty")
	}
	spec.Labels = map[string]string{}
	for _, label := range f.labels {
		name, value, _ := strings.Cut(label, "=")
		spec.Labels[name] = value
	}
	ctx := cmd.Context()
	box, err := c.Create(ctx, spec)
	if err != nil {
		return err
	}
	if err := f.copies.CopyTo(ctx, c, box.ID, cmd.ErrOrStderr()); err != nil {
		if spec.IdempotencyKey != "" { // it may be an earlier call's, with work in it
			return fmt.Errorf("%w; the sandbox %s is still there", err, box.ID)
		}
		return errors.Join(err, c.Remove(context.WithoutCancel(ctx), box.ID))
	}
	return printIDs(cmd, box)
}

// hasLabels takes NAME=VALUE, or NAME for any value.
func hasLabels(b *client.Sandbox, wanted []string) bool {
	return !slices.ContainsFunc(wanted, func(label string) bool {
		name, want, exact := strings.Cut(label, "=")
		value, has := b.Labels[name]
		return !has || exact && value != want
	})
}

func newListCommand() *cobra.Command {
	var quiet bool
	var labels []string
	cmd := WithDaemon(WithJSONFlag(&cobra.Command{Use: "ls", Short: "List the daemon's sandboxes", Args: cobra.NoArgs}),
		func(cmd *cobra.Command, c *client.Client, _ []string) error {
			if err := checkLabels(labels); err != nil {
				return err
			}
			boxes, err := c.Sandboxes(cmd.Context())
			if isTotalFailure(err) {
				return err
			}
			boxes = slices.DeleteFunc(boxes, func(b client.Sandbox) bool { return !hasLabels(&b, labels) })
			if quiet {
				return errors.Join(err, printIDs(cmd, boxes...))
			}
			return errors.Join(err, printList(cmd, boxes, "ID\tSTATE\tTEMPLATE\tCPUS\tMEMORY\tKEY\tCREATED\tDEADLINE\tNAME", func(b client.Sandbox) string {
				return fmt.Sprintf("%s\t%s\t%s\t%d\t%s\t%s\t%s\t%s\t%s", b.ID, shownState(&b), b.Template, b.CPUs, imageSize(b.Memory),
					cmp.Or(b.Owner, "-"), localTime(b.Created), localTime(b.Deadline), cmp.Or(b.Name, "-"))
			}))
		})
	cmd.Flags().BoolVarP(&quiet, "quiet", "q", false, "print only IDs")
	cmd.Flags().StringArrayVar(&labels, "label", nil, "list only those with this label, as `NAME[=VALUE]`")
	cmd.MarkFlagsMutuallyExclusive("quiet", "json")
	return cmd
}
