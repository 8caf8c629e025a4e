package cli

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
	kernelconfig "github.com/bulkhead-vm/bulkhead/kernel-config"
)

func newSetupCommand() *cobra.Command {
	var source string
	cmd := &cobra.Command{
		Use:   "setup",
		Short: "Build and install the guest kernel",
		Long: `Build the guest kernel and install it beside Bulkhead's other files.

The source is the distribution's, in /usr/src, unless --kernel-source names a
tarball. The first build takes minutes. Its result is kept by content in
bulkhead/kernel under the user's cache folder, which XDG_CACHE_HOME moves.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			// An unset shell variable must not mean "the default".
			if source == "" && cmd.Flags().Changed("kernel-source") {
				return errors.New("--kernel-source needs the path of a tarball")
			}
			dir := assetsDir()
			// Finding this out after the build would waste minutes.
			if err := ensureWritable(dir); err != nil {
				return fmt.Errorf("cannot install in %s: %w; run as its owner, or set BULKHEAD_ASSETS", dir, err)
			}
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
			defer stop()
			built, err := kernelconfig.Build(ctx, kernelconfig.Options{Source: source, Progress: cmd.ErrOrStderr()})
			if err != nil {
				return err
			}
			installed := filepath.Join(dir, "vmlinux")
			if err := installKernel(built, installed); err != nil {
				return fmt.Errorf("install the kernel: %w", err)
			}
			fmt.Fprintln(cmd.ErrOrStderr(), "The guest kernel is", installed)
			return nil
		},
	}
	cmd.Flags().StringVar(&source, "kernel-source", "", "build from this `tarball` of Linux")
	return cmd
}

func ensureWritable(dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}

	return unix.Access(dir, unix.W_OK|unix.X_OK)
}

// installKernel replaces by rename, since running sandboxes map the old file. It
// leaves an equal file alone, since the engine keys its caches on a file's identity.
func installKernel(from, to string) error {
	kernel, err := os.ReadFile(from)
	if err != nil {
		return err
	}
	if old, err := os.ReadFile(to); err == nil && bytes.Equal(old, kernel) {
		return nil
	}
	return wholefile.File{Path: to, Mode: 0o644}.Write(kernel)
}
