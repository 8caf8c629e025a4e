// Package cli is the command line: all of bulkhead, and what bulkhead-daemon shares with it.
package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// Version is set by the build.
var Version = "unknown"

// The exit statuses that are not a command's own.
const (
	statusTimeout   = 124
	statusFailed    = 125
	statusCannotRun = 126
	statusNotFound  = 127
	statusSignal    = 128
)

// exitStatus is an error that ends the program with a status, and with cause's
// words if it has one.
type exitStatus struct {
	code  int
	cause error
}

func (e *exitStatus) Error() string { return fmt.Sprintf("exit status %d", e.code) }

// Exit returns an error that ends the program with a status, and no words.
func Exit(code int) error { return &exitStatus{code: code} }

// interruption is the cause of a context that a signal has ended.
type interruption syscall.Signal

func (i interruption) Error() string { return "interrupted: " + syscall.Signal(i).String() }

var endingSignals = []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT}

// Main runs the program, and exits. Without the commands of [Delegated], it becomes bulkhead-daemon for them.
func Main(commands ...*cobra.Command) {
	root, ctx := NewRootCommand(commands...), context.Background()
	var err error
	if len(commands) == 0 {
		err = delegate(root, os.Args[1:])
	}
	if err == nil {
		// A closed pipe must be an error, so that sandboxes are still cleaned up.
		// Ignoring the signal would do that too, but for every child as well.
		signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
		ctx = watchSignals(ctx)
		err = root.ExecuteContext(ctx)
	}
	code, err := outcome(ctx, err)
	if err != nil {
		// An error may quote a guest.
		lines := strings.Split(err.Error(), "\n")
		for i := range lines {
			lines[i] = protocol.Printable(lines[i])
		}
		fmt.Fprintln(os.Stderr, "bulkhead:", strings.Join(lines, "\n"))
	}
	os.Exit(code)
}

// outcome returns the program's exit status, and what it has to say, if anything.
func outcome(ctx context.Context, err error) (int, error) {
	if err == nil {
		return 0, nil
	}
	if status, ok := errors.AsType[*exitStatus](err); ok {
		return status.code, status.cause
	}
	stopped, ok := errors.AsType[interruption](context.Cause(ctx))
	if !ok {
		return statusFailed, err
	}
	if errors.Is(err, stopped) || errors.Is(err, context.Canceled) {
		err = nil
	}
	return statusSignal + int(stopped), err
}

// NewRootCommand takes those of [Delegated], or none.
func NewRootCommand(commands ...*cobra.Command) *cobra.Command {
	root := &cobra.Command{
		Use:              "bulkhead",
		Short:            "Run untrusted code in microVMs",
		SilenceUsage:     true,
		SilenceErrors:    true,
		PersistentPreRun: setProcs,
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see \"%s --help\"", err, cmd.CommandPath())
	})
	flags := root.PersistentFlags()
	flags.String("state", "", "the state `folder` (default $BULKHEAD_STATE, or "+bulkhead.DefaultStateDir+")")
	flags.String("cgroup-parent", "", "the `cgroup` to put sandboxes below")
	flags.Bool("no-cgroups", false, "run with no limits on CPU time and the VMM's memory")
	flags.Var(LargeSize(new(int64)), "memory-limit", "the most of the host's memory that all sandboxes may take (default nine tenths)")
	flags.Var(sizeFlag{new(int64)}, "disk-reserve", "the free space below which no sandbox is made (default a twentieth of the disk, up to 4G)")
	flags.Bool("no-core-scheduling", false, "let sandboxes share a core's threads with other processes")
	flags.String("cpu-model", "", "offer guests this `model`: host, x86-64-v2, x86-64-v3 or x86-64-v4 (default host)")
	flags.String("log-level", "", "the least `level` to log: debug, info, warn or error (default warn, and info for serve)")
	flags.String("jail-ids", "", "the user and group ids for jails, as `FIRST:COUNT`")
	flags.String("guest-timeout", "", "the `duration` that a guest has to boot, or to answer a request (default $BULKHEAD_GUEST_TIMEOUT, or 1m)")
	flags.Var(sizeFlag{new(int64)}, "image-size", "the most that an image may unpack to (default 128G)")
	flags.Int64("image-entries", 0, "the same as a `number` of files (default 2000000)")
	flags.Int64("image-ratio", 0, "the same as a `multiple` of its packed size (default 100)")
	registerUpstreamFlags(flags)
	registerMirrorFlag(flags)
	root.AddCommand(newRunCommand(), newSetupCommand(), newDoctorCommand(), newBenchCommand(), newImageCommand(), newVolumeCommand(), newTemplateCommand(), &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := fmt.Fprintln(cmd.OutOrStdout(), "bulkhead", Version, runtime.Version())
			return err
		},
	})
	root.AddCommand(buildCommands()...)
	root.AddCommand(daemonCommands()...)
	if root.AddCommand(commands...); len(commands) == 0 {
		addDelegated(root)
	}
	return root
}

func assetsDir() string {
	if dir := os.Getenv("BULKHEAD_ASSETS"); dir != "" {
		return dir
	}
	return bulkhead.DefaultAssetsDir()
}

func stateDir(cmd *cobra.Command) (string, error) {
	dir, _ := cmd.Flags().GetString("state")
	if dir == "" && cmd.Flags().Changed("state") {
		return "", errors.New("--state needs a folder")
	}
	return cmp.Or(dir, os.Getenv("BULKHEAD_STATE"), bulkhead.DefaultStateDir), nil
}

// LogOptions reads --log-level, whose default is level.
func LogOptions(cmd *cobra.Command, level slog.Level) (*slog.HandlerOptions, error) {
	if flag := cmd.Flags().Lookup("log-level"); flag.Changed && level.UnmarshalText([]byte(flag.Value.String())) != nil {
		return nil, errors.New("--log-level is debug, info, warn or error")
	}
	return &slog.HandlerOptions{Level: level}, nil
}

// EngineConfig suits a process that makes one sandbox.
func EngineConfig(cmd *cobra.Command) (config bulkhead.Config, err error) {
	config.Spares = -1
	logging, err := LogOptions(cmd, slog.LevelWarn)
	if err != nil {
		return config, err
	}
	config.Logger = slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), logging))
	config.CPUModel, _ = cmd.Flags().GetString("cpu-model")
	config.NoCoreScheduling, _ = cmd.Flags().GetBool("no-core-scheduling")
	config.CgroupParent, _ = cmd.Flags().GetString("cgroup-parent")
	config.NoCgroups, _ = cmd.Flags().GetBool("no-cgroups")
	if ids, _ := cmd.Flags().GetString("jail-ids"); cmd.Flags().Changed("jail-ids") {
		if _, err := fmt.Sscanf(ids+"\n", "%d:%d\n", &config.FirstID, &config.IDs); err != nil || config.FirstID == 0 || config.IDs == 0 {
			return config, fmt.Errorf("--jail-ids %q: use FIRST:COUNT, such as 2000000:65536", ids)
		}
	}
	timeout, _ := cmd.Flags().GetString("guest-timeout")
	timeout = cmp.Or(timeout, os.Getenv("BULKHEAD_GUEST_TIMEOUT"))
	if timeout != "" {
		if config.Timeout, err = time.ParseDuration(timeout); err != nil || config.Timeout <= 0 {
			return config, fmt.Errorf("--guest-timeout or BULKHEAD_GUEST_TIMEOUT %q: use a duration such as 5m", timeout)
		}
	}
	size := func(flag string) int64 { return cmd.Flags().Lookup(flag).Value.(interface{ get() int64 }).get() }
	config.MemoryLimit, config.DiskReserve = size("memory-limit"), size("disk-reserve")
	limits := &config.ImageLimits
	limits.Size = size("image-size")
	for name, limit := range map[string]*int64{"image-entries": &limits.Entries, "image-ratio": &limits.Ratio} {
		if *limit, _ = cmd.Flags().GetInt64(name); *limit < 1 && cmd.Flags().Changed(name) {
			return config, fmt.Errorf("--%s must be at least 1", name)
		}
	}
	config.RegistryMirrors = registryMirrors(cmd.Flags())
	if config.Upstream, err = upstreamConfig(cmd.Flags()); err != nil {
		return config, err
	}
	if config.StateDir, err = stateDir(cmd); err != nil {
		return config, err
	}
	config.AssetsDir = assetsDir()
	return config, nil
}

func openEngine(cmd *cobra.Command) (*bulkhead.Engine, error) {
	config, err := EngineConfig(cmd)
	if err != nil {
		return nil, err
	}
	return bulkhead.Open(config)
}
