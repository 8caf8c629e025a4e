package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
)

// CopyFlags say what is copied into a sandbox.
type CopyFlags struct {
	copies  []string
	options api.CopyOptions
}

func (f *CopyFlags) registerFilters(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.options.Exclude, "exclude", nil, "leave out of a copy in what this `pattern` matches, as in .gitignore")
	flags.BoolVar(&f.options.Gitignore, "gitignore", false, "leave out of a copy in what .gitignore files name")
}

// Register adds --copy and its filters.
func (f *CopyFlags) Register(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.copies, "copy", nil, "copy a file or folder in first, as `HOST:GUEST`")
	f.registerFilters(flags)
}

// Check refuses what can be seen to be wrong before there is a sandbox.
func (f *CopyFlags) Check() error {
	pairs, err := parsePairs("copy", "HOST:GUEST", f.copies)
	if err == nil && len(pairs) == 0 && f.filters() {
		err = errors.New("--exclude and --gitignore go with --copy")
	}
	return err
}

func (f *CopyFlags) filters() bool { return len(f.options.Exclude) > 0 || f.options.Gitignore }

type copyFunc func(ctx context.Context, hostPath, guestPath string, options api.CopyOptions) error

// CopyTo makes the copies, with their progress on progress if that is a terminal.
func (f *CopyFlags) CopyTo(ctx context.Context, c *client.Client, id string, progress io.Writer) error {
	return f.copyAll(ctx, copierOf(c, id), progress)
}

func copierOf(c *client.Client, id string) copyFunc {
	return func(ctx context.Context, hostPath, guestPath string, options api.CopyOptions) error {
		return c.CopyInWith(ctx, id, hostPath, guestPath, options)
	}
}

func (f *CopyFlags) copyAll(ctx context.Context, copyIn copyFunc, progress io.Writer) error {
	pairs, err := parsePairs("copy", "HOST:GUEST", f.copies)
	for _, pair := range pairs {
		if err == nil {
			err = f.copyOne(ctx, copyIn, pair[0], pair[1], progress)
		}
	}
	return err
}

func (f *CopyFlags) copyOne(ctx context.Context, copyIn copyFunc, hostPath, guestPath string, progress io.Writer) error {
	options := f.options
	if isTerminal(progress) {
		var drawn time.Time
		options.Progress = func(files, bytes int64) {
			if time.Since(drawn) >= progressInterval {
				drawn = time.Now()
				fmt.Fprintf(progress, "%scopying: %d files, %s", eraseLine, files, imageSize(bytes))
			}
		}
		defer fmt.Fprint(progress, eraseLine)
	}
	return copyIn(ctx, hostPath, guestPath, options)
}

func isTerminal(stream any) bool {
	f, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(f.Fd()))
}

// cutSandbox splits ID:PATH. As for scp, a slash before the colon makes it a local path.
func cutSandbox(text string) (id, path string, ok bool) {
	id, path, ok = strings.Cut(text, ":")
	return id, path, ok && id != "" && !strings.Contains(id, "/")
}

func newCopyCommand() *cobra.Command {
	var f CopyFlags
	var limits client.CopyLimits
	cmd := WithDaemon(&cobra.Command{
		Use: "cp LOCAL ID:PATH | cp ID:PATH LOCAL", Short: "Copy a file or a folder into a sandbox, or out of one", Args: cobra.ExactArgs(2),
	}, func(cmd *cobra.Command, c *client.Client, args []string) error {
		from, source, out := cutSandbox(args[0])
		to, destination, in := cutSandbox(args[1])
		switch {
		case in == out || args[0] == "" || args[1] == "":
			return errors.New("give one local path and one ID:PATH; put ./ before a local name that has a colon")
		case in:
			return f.copyOne(cmd.Context(), copierOf(c, to), args[0], destination, cmd.ErrOrStderr())
		case f.filters():
			return errors.New("--exclude and --gitignore are for a copy into a sandbox")
		}
		limits.LeftOut = reportLeftOut(cmd)
		return c.CopyOut(cmd.Context(), from, source, args[1], limits)
	})
	f.registerFilters(cmd.Flags())
	cmd.Flags().Var(sizeFlag{&limits.Bytes}, "size", "the most that a copy out may bring (default 16G)")
	cmd.Flags().Int64Var(&limits.Entries, "files", 0, "the same as a `number` of files (default 1000000)")
	registerKeepLinks(cmd.Flags(), &limits.KeepLinks)
	return cmd
}
