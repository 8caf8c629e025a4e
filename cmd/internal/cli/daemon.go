package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// SocketName is the daemon's, in the state folder.
const SocketName = "bulkhead.sock"

// daemonCommands returns those that talk to a daemon.
func daemonCommands() []*cobra.Command {
	return append(processCommands(),
		newKeyCommand(), newCreateCommand(), newExecCommand(), newCopyCommand(), newListCommand(),
		eachSandbox("rm", "Remove sandboxes", (*client.Client).Remove),
		eachSandbox("pause", "Stop sandboxes, and keep their memory", (*client.Client).Pause),
		eachSandbox("suspend", "Store sandboxes, and free their memory", (*client.Client).Suspend),
		eachSandbox("resume", "Set paused or suspended sandboxes running", warningOfSecrets((*client.Client).Resume)),
		eachSandbox("restart", "Boot sandboxes afresh on their own disks, even after a crash", warningOfSecrets((*client.Client).Restart)),
		newDrainCommand(),
		newForkCommand(), newSnapshotCommand(), newPolicyCommand(), newEventsCommand(), newForwardCommand(),
		newInspectCommand(), newConsoleCommand(), newStatsCommand(), newDFCommand(), newPruneCommand(),
	)
}

func dialDaemon(cmd *cobra.Command) (*client.Client, error) {
	state, err := stateDir(cmd)
	if err != nil {
		return nil, err
	}
	address, _ := cmd.Flags().GetString("daemon")
	if address == "" && cmd.Flags().Changed("daemon") {
		return nil, errors.New("--daemon needs a socket or a URL")
	}
	var warn sync.Once
	return client.New(client.Config{
		Address: cmp.Or(address, os.Getenv("BULKHEAD_DAEMON"), filepath.Join(state, SocketName)), Key: os.Getenv("BULKHEAD_API_KEY"),
		WentBack: func(to time.Time) {
			warn.Do(func() {
				fmt.Fprintln(cmd.ErrOrStderr(), "bulkhead: this sandbox has lost a worker, and went back to its checkpoint of", localTime(to))
			})
		},
	})
}

func registerDaemonFlag(cmd *cobra.Command) {
	cmd.Flags().String("daemon", "", "the daemon's socket or `URL` (default $BULKHEAD_DAEMON); its key is $BULKHEAD_API_KEY")
}

// WithDaemon makes action the command's, with a client.
func WithDaemon(cmd *cobra.Command, action func(*cobra.Command, *client.Client, []string) error) *cobra.Command {
	registerDaemonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		c, err := dialDaemon(cmd)
		if err != nil {
			return err
		}
		defer c.Close()
		return action(cmd, c, args)
	}
	return cmd
}

// completeFrom completes every argument, or only the first.
func completeFrom[T any](firstOnly bool, list func(*client.Client, context.Context) ([]T, error), name func(T) string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, prefix string) (names []string, _ cobra.ShellCompDirective) {
		c, err := dialDaemon(cmd)
		if err != nil || firstOnly && len(args) > 0 {
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
		ctx, cancel := context.WithTimeout(cmd.Context(), 5*time.Second)
		defer cancel()
		items, _ := list(c, ctx) // a shell has nowhere to show the failure
		for _, item := range items {
			if strings.HasPrefix(name(item), prefix) {
				names = append(names, name(item))
			}
		}
		return names, cobra.ShellCompDirectiveNoFileComp
	}
}

func completeSandboxes(firstOnly bool) cobra.CompletionFunc {
	return completeFrom(firstOnly, func(c *client.Client, ctx context.Context) (words []string, err error) {
		boxes, err := c.Sandboxes(ctx)
		for _, b := range boxes {
			if words = append(words, b.ID); b.Name != "" {
				words = append(words, b.Name)
			}
		}
		return words, err
	}, func(word string) string { return word })
}

func eachSandbox(name, short string, action func(*client.Client, context.Context, string) error) *cobra.Command {
	return WithDaemon(&cobra.Command{Use: name + " ID...", Short: short, Args: cobra.MinimumNArgs(1), ValidArgsFunction: completeSandboxes(false)},
		func(cmd *cobra.Command, c *client.Client, ids []string) (err error) {
			for _, id := range ids {
				err = errors.Join(err, action(c, cmd.Context(), id))
			}
			return err
		})
}

// warningOfSecrets follows action with word of the secrets that the sandbox has lost.
func warningOfSecrets(action func(*client.Client, context.Context, string) error) func(*client.Client, context.Context, string) error {
	return func(c *client.Client, ctx context.Context, id string) error {
		if err := action(c, ctx, id); err != nil {
			return err
		}
		if box, _ := c.Sandbox(ctx, id); len(box.MissingSecrets) > 0 {
			fmt.Fprintf(os.Stderr, "bulkhead: %s has lost the secrets %q; give them again with \"bulkhead policy\"\n", box.ID, box.MissingSecrets)
		}
		return nil
	}
}

func newDrainCommand() *cobra.Command {
	var cancel bool
	cmd := WithDaemon(&cobra.Command{
		Use: "drain", Short: "Suspend every sandbox, and start no more until the daemon restarts", Args: cobra.NoArgs,
	}, func(cmd *cobra.Command, c *client.Client, _ []string) error {
		if cancel {
			return c.CancelDrain(cmd.Context())
		}
		return c.Drain(cmd.Context())
	})
	cmd.Flags().BoolVar(&cancel, "cancel", false, "resume what was drained, and start sandboxes again")
	return cmd
}

func printIDs(cmd *cobra.Command, boxes ...client.Sandbox) (err error) {
	for _, box := range boxes {
		_, err = fmt.Fprintln(cmd.OutOrStdout(), box.ID)
	}
	return err
}

func localTime(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.Local().Format(time.DateTime)
}

func newForkCommand() *cobra.Command {
	var n int
	cmd := WithDaemon(&cobra.Command{Use: "fork ID", Short: "Copy a running sandbox, and print the copies' IDs", Args: cobra.ExactArgs(1), ValidArgsFunction: completeSandboxes(true)},
		func(cmd *cobra.Command, c *client.Client, args []string) error {
			forks, err := c.Fork(cmd.Context(), args[0], n)
			return cmp.Or(err, printIDs(cmd, forks...))
		})
	cmd.Flags().IntVarP(&n, "count", "n", 1, "the `number` of copies")
	return cmd
}

func newSnapshotCommand() *cobra.Command {
	return group("snapshot", "Take, list, restore and remove the daemon's snapshots",
		WithDaemon(&cobra.Command{
			Use: "create ID [NAME]", Short: "Store a copy of a sandbox, and print its name", Args: cobra.RangeArgs(1, 2), ValidArgsFunction: completeSandboxes(true),
		}, func(cmd *cobra.Command, c *client.Client, args []string) error {
			taken, err := c.Snapshot(cmd.Context(), args[0], strings.Join(args[1:], ""))
			if err == nil {
				_, err = fmt.Fprintln(cmd.OutOrStdout(), taken.Name)
			}
			return err
		}),
		WithDaemon(WithJSONFlag(&cobra.Command{Use: "ls", Short: "List the snapshots", Args: cobra.NoArgs}), func(cmd *cobra.Command, c *client.Client, _ []string) error {
			all, err := c.Snapshots(cmd.Context())
			if err != nil {
				return err
			}
			return printList(cmd, all, "NAME\tSANDBOX\tMEMORY\tSIZE\tCREATED", func(s client.Snapshot) string {
				return fmt.Sprintf("%s\t%s\t%s\t%s\t%s", s.Name, s.Sandbox, imageSize(s.Memory), imageSize(s.Size), localTime(s.Created))
			})
		}),
		WithDaemon(&cobra.Command{
			Use: "rollback ID NAME", Short: "Return a sandbox to one of its snapshots", Args: cobra.ExactArgs(2), ValidArgsFunction: completeSandboxes(true),
		}, func(cmd *cobra.Command, c *client.Client, args []string) error {
			return c.Rollback(cmd.Context(), args[0], args[1])
		}),
		WithDaemon(&cobra.Command{
			Use: "rm NAME...", Short: "Remove snapshots", Args: cobra.MinimumNArgs(1),
			ValidArgsFunction: completeFrom(false, (*client.Client).Snapshots, func(s client.Snapshot) string { return s.Name }),
		}, func(cmd *cobra.Command, c *client.Client, names []string) (err error) {
			for _, name := range names {
				err = errors.Join(err, c.RemoveSnapshot(cmd.Context(), name))
			}
			return err
		}))
}

func newPolicyCommand() *cobra.Command {
	var f NetworkFlags
	var closed bool
	cmd := WithDaemon(WithJSONFlag(&cobra.Command{
		Use: "policy [flags] ID", Short: "Print a sandbox's network rules, or with flags replace them and its secrets", Args: cobra.ExactArgs(1), ValidArgsFunction: completeSandboxes(true),
	}), func(cmd *cobra.Command, c *client.Client, args []string) error {
		next, err := f.Policy()
		switch {
		case err != nil:
			return err
		case closed && next != nil:
			return errors.New("--none goes with no rules or secrets")
		case closed || next != nil:
			return c.SetPolicy(cmd.Context(), args[0], *cmp.Or(next, &client.Policy{}))
		}
		p, err := c.Policy(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		if WantsJSON(cmd) {
			return PrintJSON(cmd, wire.Rules(&p))
		}
		var file strings.Builder
		for _, rule := range p.Allow {
			fmt.Fprintln(&file, "allow", rule)
		}
		for _, rule := range p.Deny {
			fmt.Fprintln(&file, "deny", rule)
		}
		_, err = fmt.Fprint(cmd.OutOrStdout(), file.String())
		return err
	})
	f.register(cmd.Flags())
	cmd.Flags().BoolVar(&closed, "none", false, "allow nothing")
	return cmd
}
