package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

const (
	// maxPasswordInput is over the engine's limit, which then refuses.
	maxPasswordInput = 1 << 20
	exportBuffer     = 256 << 10
)

func newExportCommand() *cobra.Command {
	cmd := withStore(&cobra.Command{
		Use: "export NAME", Short: "Write an image as an OCI archive", Args: cobra.ExactArgs(1),
		Example: "  bulkhead image export app:1 -o app.tar\n" +
			"  bulkhead image export app:1 | docker load",
	}, exportImage)
	cmd.Flags().StringP("output", "o", "-", "the `file` to write, or - for standard output")
	return cmd
}

func exportImage(cmd *cobra.Command, s store, args []string) error {
	write := func(w io.Writer) error { return writeArchive(cmd.Context(), s, args[0], w) }
	switch path, _ := cmd.Flags().GetString("output"); path {
	case "":
		return errors.New("--output needs a file, or - for standard output")
	case "-", "/dev/stdout":
		return write(cmd.OutOrStdout())
	default:
		return writeWhole(path, write)
	}
}

func isTerminalFile(stream any) bool {
	f, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(f.Fd()))
}

func writeArchive(ctx context.Context, s store, name string, w io.Writer) error {
	if isTerminalFile(w) {
		return errors.New("an archive is not for a terminal; name a file with -o, or redirect the output")
	}
	buffered := bufio.NewWriterSize(w, exportBuffer)
	if err := s.ExportImage(ctx, name, buffered); err != nil {
		return err
	}
	return buffered.Flush()
}

// writeWhole replaces a file only once write has succeeded. It writes through a link, and
// into a pipe or a device, where a rename would put a file in their place.
func writeWhole(path string, write func(io.Writer) error) error {
	file := wholefile.File{Path: path}
	switch info, err := os.Stat(path); {
	case errors.Is(err, fs.ErrNotExist):
		if _, err := os.Stat(filepath.Dir(path)); err != nil {
			return err
		}
	case err != nil:
		return err
	case info.Mode().IsRegular():
		file.Mode = info.Mode().Perm()
		if file.Path, err = filepath.EvalSymlinks(path); err != nil {
			return err
		}
	default:
		out, err := os.OpenFile(path, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		return errors.Join(write(out), out.Close())
	}
	return file.Fill(func(out *os.File) error { return write(out) })
}

func newPushCommand() *cobra.Command {
	cmd := withStore(&cobra.Command{
		Use: "push NAME [DESTINATION]", Short: "Send an image to a registry, and print its digest there", Args: cobra.RangeArgs(1, 2),
		Example: "  bulkhead image push app:1 registry.example.com/team/app:1\n" +
			"  bulkhead image push --username ci registry.example.com/team/app:1 < token",
	}, pushImage)
	cmd.Flags().String("username", "", "log in as this `user`, with the password on standard input (default from Docker's config)")
	return cmd
}

func pushImage(cmd *cobra.Command, s store, args []string) (err error) {
	var options bulkhead.PushOptions
	if len(args) == 2 {
		if options.Destination = args[1]; args[1] == "" {
			return errors.New("the destination is empty; give a name, or leave it out")
		}
	}
	if cmd.Flags().Changed("username") {
		options.Username, _ = cmd.Flags().GetString("username")
		if options.Password, err = readPassword(cmd.Context(), cmd.InOrStdin()); err != nil {
			return err
		}
	}
	report, done := imageProgress(cmd.ErrOrStderr())
	options.Progress = report
	digest, err := s.PushImage(cmd.Context(), args[0], options)
	done()
	if err == nil {
		_, err = fmt.Fprintln(cmd.OutOrStdout(), digest)
	}
	return err
}

// readPassword drops what an editor adds to a file. Line ends within stay, since some registries
// take a whole JSON file.
func readPassword(ctx context.Context, in io.Reader) (string, error) {
	if isTerminalFile(in) {
		return "", errors.New("a terminal would show the password; give it from a file or a pipe")
	}
	var text []byte
	read := make(chan error, 1)
	go func() {
		var err error
		text, err = io.ReadAll(io.LimitReader(in, maxPasswordInput))
		read <- err
	}()
	select {
	case <-ctx.Done():
		return "", context.Cause(ctx)
	case err := <-read:
		if err != nil {
			return "", fmt.Errorf("read the password: %w", err)
		}
	}
	password := strings.Trim(strings.TrimPrefix(string(text), "\ufeff"), "\r\n")
	if password == "" {
		return "", errors.New("--username needs a password on standard input")
	}
	return password, nil
}
