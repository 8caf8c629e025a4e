package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/internal/sys/splice"
)

type execFlags struct {
	command                 client.Command
	env                     envFlags
	terminal, detach, input bool
}

func newExecCommand() *cobra.Command {
	f := &execFlags{}
	cmd := WithDaemon(&cobra.Command{
		Use:   "exec [flags] ID -- COMMAND [ARG...]",
		Short: "Run a command in one of the daemon's sandboxes",
		Long: `Run a command in one of the daemon's sandboxes. Its streams and the exit status are
as for "bulkhead run". Ctrl-C goes to the command, and a second one kills it.`,
		Args: cobra.MinimumNArgs(2), ValidArgsFunction: completeSandboxes(true),
	}, f.run)
	flags, c := cmd.Flags(), &f.command
	flags.SetInterspersed(false)
	f.env.register(flags)
	flags.StringVarP(&c.Dir, "workdir", "w", "", "the working `folder`")
	flags.StringVarP(&c.User, "user", "u", "", "run as `USER[:GROUP]`")
	flags.DurationVar(&c.Timeout, "timeout", 0, "kill the command and all that it started after this long")
	flags.BoolVarP(&f.terminal, "tty", "t", false, "give the command a terminal")
	flags.BoolVarP(&f.input, "interactive", "i", false, "with -d, keep its input open for \"bulkhead attach\"; otherwise it has this input anyway")
	flags.BoolVarP(&f.detach, "detach", "d", false, "leave it running in the background, and print its number for logs, attach and kill")
	return cmd
}

func (f *execFlags) run(cmd *cobra.Command, c *client.Client, args []string) (err error) {
	ctx, id, command := cmd.Context(), args[0], f.command
	// Flags may follow the ID too, if a -- ends them.
	command.Args = args[1:]
	if strings.HasPrefix(args[1], "-") {
		if err := cmd.Flags().Parse(args[1:]); err != nil {
			return err
		}
		command = f.command
		command.Args = cmd.Flags().Args()
	}
	if command.Env, err = f.env.build(); err != nil {
		return err
	}
	if command.Timeout < 0 || command.User == "" && cmd.Flags().Changed("user") {
		return errors.New("--timeout cannot be negative, and --user cannot be empty")
	}
	size := terminalSize()
	if f.terminal {
		command.Terminal = &size
	}
	if f.detach {
		return f.startInBackground(cmd, c, id, command)
	}
	command.Stdin, command.Stdout, command.Stderr = os.Stdin, os.Stdout, os.Stderr
	if f.terminal {
		restore, err := rawTerminal()
		if err != nil {
			return err
		}
		defer restore()
	}
	process, err := c.Start(ctx, id, command)
	if err != nil {
		return remoteStatus(err)
	}
	// A command that has just ended needs no signal.
	defer forwardSignals(ctx, func(s syscall.Signal) { _ = process.Signal(ctx, unix.SignalName(s)) })()
	if f.terminal {
		go followSize(ctx, size, process.Resize)
	}
	return remoteStatus(process.Wait())
}

func (f *execFlags) startInBackground(cmd *cobra.Command, c *client.Client, id string, command client.Command) error {
	if f.input {
		command.Stdin = os.Stdin
	}
	pid, err := c.Background(cmd.Context(), id, command)
	if err != nil {
		return remoteStatus(err)
	}
	_, err = fmt.Fprintln(cmd.OutOrStdout(), pid)
	return err
}

// remoteStatus is commandStatus, for a command that the daemon ran.
func remoteStatus(err error) error {
	if errors.Is(err, context.DeadlineExceeded) {
		return &exitStatus{statusTimeout, errors.New("the command timed out")}
	}
	return commandStatus(err)
}

func newEventsCommand() *cobra.Command {
	return WithDaemon(WithJSONFlag(&cobra.Command{
		Use: "events [ID]", Short: "Follow what happens to sandboxes, and to their traffic", Args: cobra.MaximumNArgs(1), ValidArgsFunction: completeSandboxes(true),
	}), func(cmd *cobra.Command, c *client.Client, args []string) error {
		events, err := c.Events(cmd.Context(), strings.Join(args, ""))
		if err != nil {
			return err
		}
		for event, err := range events {
			switch {
			case err != nil:
			case WantsJSON(cmd):
				err = json.NewEncoder(cmd.OutOrStdout()).Encode(event)
			default:
				detail := strings.Trim(strconv.Quote(event.Detail), `"`)
				if event.By != "" {
					detail += " by " + event.By
				}
				if event.Network != nil {
					audit, _ := json.Marshal(event.Network) // it came as JSON
					detail = string(audit)
				}
				_, err = fmt.Fprintln(cmd.OutOrStdout(), event.Time.Local().Format(time.DateTime), event.Sandbox, event.Kind, detail)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// parseForward reads [[HOST:]LOCAL:]PORT.
func parseForward(text string) (address string, port uint16, err error) {
	i := strings.LastIndexByte(text, ':')
	n, err := strconv.ParseUint(text[i+1:], 10, 16)
	if err != nil || n == 0 || i == 0 {
		return "", 0, fmt.Errorf("%q: use PORT, LOCAL:PORT or HOST:LOCAL:PORT", text)
	}
	address = text
	if i > 0 {
		address = text[:i]
	}
	if !strings.Contains(address, ":") {
		address = "127.0.0.1:" + address
	}
	return address, uint16(n), nil
}

func newForwardCommand() *cobra.Command {
	return WithDaemon(&cobra.Command{
		Use: "forward ID [[HOST:]LOCAL:]PORT", Short: "Listen on a local TCP port, print its address, and connect it to a sandbox's",
		Args: cobra.ExactArgs(2), ValidArgsFunction: completeSandboxes(true),
	}, func(cmd *cobra.Command, c *client.Client, args []string) error {
		ctx := cmd.Context()
		address, port, err := parseForward(args[1])
		if err != nil {
			return err
		}
		if _, err := c.Sandbox(ctx, args[0]); err != nil {
			return err
		}
		listener, err := net.Listen("tcp", address)
		if err != nil {
			return err
		}
		defer listener.Close()
		if _, err := fmt.Fprintln(cmd.OutOrStdout(), listener.Addr()); err != nil {
			return err
		}
		return Forward(ctx, c, listener, args[0], port, cmd.ErrOrStderr())
	})
}

// Forward connects each of listener's connections to a sandbox's port. It closes listener when ctx ends.
func Forward(ctx context.Context, c *client.Client, listener net.Listener, id string, port uint16, failures io.Writer) error {
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	for {
		local, err := listener.Accept()
		if err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
		go func() {
			defer local.Close()
			guest, err := c.Dial(ctx, id, port)
			if err != nil {
				fmt.Fprintln(failures, "bulkhead:", err)
				return
			}
			defer guest.Close()
			splice.Join(local, guest)
		}()
	}
}
