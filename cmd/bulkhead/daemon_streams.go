package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/daemon"
)

type execFlags struct {
	command          client.Command
	terminal, detach bool
}

func newExecCommand() *cobra.Command {
	f := &execFlags{}
	cmd := withDaemon(&cobra.Command{
		Use:   "exec [flags] ID -- COMMAND [ARG...]",
		Short: "Run a command in one of the daemon's sandboxes",
		Long: `Run a command in one of the daemon's sandboxes. Its streams and the exit status are
as for "bulkhead run". Ctrl-C goes to the command, and a second one kills it.`,
		Args: cobra.MinimumNArgs(2), ValidArgsFunction: completeSandboxes(true),
	}, f.run)
	flags, c := cmd.Flags(), &f.command
	flags.SetInterspersed(false)
	flags.StringArrayVarP(&c.Env, "env", "e", nil, "set `NAME=VALUE`, or pass on NAME")
	flags.StringVarP(&c.Dir, "workdir", "w", "", "the working `folder`")
	flags.StringVarP(&c.User, "user", "u", "", "run as `USER[:GROUP]`")
	flags.DurationVar(&c.Timeout, "timeout", 0, "kill the command and all that it started after this long")
	flags.BoolVarP(&f.terminal, "tty", "t", false, "give the command a terminal")
	flags.BoolVarP(&f.detach, "detach", "d", false, "leave it running in the background, and print its process id")
	return cmd
}

func (f *execFlags) run(cmd *cobra.Command, c *client.Client, args []string) error {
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
	command.Env = passEnv(command.Env)
	if command.Timeout < 0 || command.User == "" && cmd.Flags().Changed("user") {
		return errors.New("--timeout cannot be negative, and --user cannot be empty")
	}
	size := terminalSize()
	if f.terminal {
		command.Terminal = &size
	}
	if !f.detach {
		command.Stdin, command.Stdout, command.Stderr = os.Stdin, os.Stdout, os.Stderr
	}
	if f.terminal && !f.detach {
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
	if f.detach {
		process.Detach()
		_, err := fmt.Fprintln(cmd.OutOrStdout(), process.PID)
		return err
	}
	// A command that has just ended needs no signal.
	defer forwardSignals(ctx, func(s syscall.Signal) { _ = process.Signal(ctx, unix.SignalName(s)) })()
	if f.terminal {
		go followSize(ctx, size, process.Resize)
	}
	return remoteStatus(process.Wait())
}

// remoteStatus is commandStatus, for a command that the daemon ran.
func remoteStatus(err error) error {
	if errors.Is(err, context.DeadlineExceeded) {
		return &exitStatus{statusTimeout, errors.New("the command timed out")}
	}
	return commandStatus(err)
}

// cutSandbox splits ID:PATH. As for scp, a slash before the colon makes it a local path.
func cutSandbox(text string) (id, path string, ok bool) {
	id, path, ok = strings.Cut(text, ":")
	return id, path, ok && id != "" && !strings.Contains(id, "/")
}

func newCopyCommand() *cobra.Command {
	var limits client.CopyLimits
	cmd := withDaemon(&cobra.Command{
		Use: "cp LOCAL ID:PATH | cp ID:PATH LOCAL", Short: "Copy a file or a folder into a sandbox, or out of one", Args: cobra.ExactArgs(2),
	}, func(cmd *cobra.Command, c *client.Client, args []string) error {
		from, source, out := cutSandbox(args[0])
		to, destination, in := cutSandbox(args[1])
		switch {
		case in == out || args[0] == "" || args[1] == "":
			return errors.New("give one local path and one ID:PATH; put ./ before a local name that has a colon")
		case in:
			return c.CopyIn(cmd.Context(), to, args[0], destination)
		}
		limits.LeftOut = reportLeftOut(cmd)
		return c.CopyOut(cmd.Context(), from, source, args[1], limits)
	})
	cmd.Flags().Var(sizeFlag{&limits.Bytes}, "size", "the most that a copy out may bring (default 16G)")
	cmd.Flags().Int64Var(&limits.Entries, "files", 0, "the same as a `number` of files (default 1000000)")
	registerKeepLinks(cmd.Flags(), &limits.KeepLinks)
	return cmd
}

func newEventsCommand() *cobra.Command {
	return withDaemon(withJSONFlag(&cobra.Command{
		Use: "events [ID]", Short: "Follow what happens to sandboxes, and to their traffic", Args: cobra.MaximumNArgs(1), ValidArgsFunction: completeSandboxes(true),
	}), func(cmd *cobra.Command, c *client.Client, args []string) error {
		events, err := c.Events(cmd.Context(), strings.Join(args, ""))
		if err != nil {
			return err
		}
		for event, err := range events {
			switch {
			case err != nil:
			case wantsJSON(cmd):
				err = json.NewEncoder(cmd.OutOrStdout()).Encode(event)
			default:
				detail := strings.Trim(strconv.Quote(event.Detail), `"`)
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
	return withDaemon(&cobra.Command{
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
		defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
		if _, err := fmt.Fprintln(cmd.OutOrStdout(), listener.Addr()); err != nil {
			return err
		}
		for {
			local, err := listener.Accept()
			if ctx.Err() != nil {
				return context.Cause(ctx)
			} else if err != nil {
				return err
			}
			go func() {
				defer local.Close()
				guest, err := c.Dial(ctx, args[0], port)
				if err != nil {
					fmt.Fprintln(cmd.ErrOrStderr(), "bulkhead:", err)
					return
				}
				defer guest.Close()
				daemon.Splice(local, guest)
			}()
		}
	})
}
