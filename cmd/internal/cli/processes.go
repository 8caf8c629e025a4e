package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// maxShownCommand keeps a row of ps to about a line.
const maxShownCommand = 80

func processCommands() []*cobra.Command {
	return []*cobra.Command{newPSCommand(), newLogsCommand(), newAttachCommand(), newKillCommand()}
}

func commandLine(args []string) string {
	words := slices.Clone(args)
	for i, word := range words {
		if word == "" || strings.ContainsAny(word, " \t\n\"'") {
			words[i] = strconv.Quote(word)
		}
	}
	line := []rune(protocol.Printable(strings.Join(words, " ")))
	if len(line) > maxShownCommand {
		return string(line[:maxShownCommand-1]) + "…"
	}
	return string(line)
}

func newPSCommand() *cobra.Command {
	return WithDaemon(WithJSONFlag(&cobra.Command{
		Use: "ps ID", Short: "List the commands that have been started in a sandbox", Args: cobra.ExactArgs(1), ValidArgsFunction: completeSandboxes(true),
	}), func(cmd *cobra.Command, c *client.Client, args []string) error {
		all, err := c.Processes(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		return printList(cmd, all, "PID\tSTATE\tSTARTED\tCOMMAND", func(p client.ProcessInfo) string {
			state := "running"
			if p.ExitCode != nil {
				state = fmt.Sprintf("exited (%d)", *p.ExitCode)
			}
			return fmt.Sprintf("%d\t%s\t%s\t%s", p.PID, state, localTime(p.Started), commandLine(p.Args))
		})
	})
}

func completeProcesses(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
	if len(args) == 0 {
		return completeSandboxes(true)(cmd, args, prefix)
	}
	list := func(c *client.Client, ctx context.Context) ([]client.ProcessInfo, error) {
		return c.Processes(ctx, args[0])
	}
	return completeFrom(false, list, func(p client.ProcessInfo) string { return strconv.Itoa(p.PID) + "\t" + commandLine(p.Args) })(cmd, args, prefix)
}

func parsePID(text string) (int, error) {
	pid, err := strconv.Atoi(text)
	if err != nil || pid < 1 {
		return 0, fmt.Errorf(`%q is not a process's number; "bulkhead ps" lists them`, text)
	}
	return pid, nil
}

// pickProcess reads ID [PID]. With no PID it takes the command that was started last.
func pickProcess(ctx context.Context, c *client.Client, args []string) (p client.ProcessInfo, err error) {
	pid := 0
	if len(args) > 1 {
		if pid, err = parsePID(args[1]); err != nil {
			return p, err
		}
	}
	all, err := c.Processes(ctx, args[0])
	if err != nil {
		return p, err
	}
	for _, p := range slices.Backward(all) {
		if pid == 0 || p.PID == pid {
			return p, nil
		}
	}
	if pid == 0 {
		return p, errors.New(`the sandbox has no command; "bulkhead exec -d" starts one`)
	}
	return p, fmt.Errorf(`the sandbox has no command with the number %d; "bulkhead ps" lists them`, pid)
}

func newLogsCommand() *cobra.Command {
	var follow bool
	cmd := WithDaemon(WithJSONFlag(&cobra.Command{
		Use: "logs ID [PID]", Short: "Print the output of a command in the background, by default the latest", Args: cobra.RangeArgs(1, 2), ValidArgsFunction: completeProcesses,
	}), func(cmd *cobra.Command, c *client.Client, args []string) error {
		p, err := pickProcess(cmd.Context(), c, args)
		if err != nil {
			return err
		}
		stdout, stderr := cmd.OutOrStdout(), cmd.ErrOrStderr()
		if WantsJSON(cmd) {
			stdout, stderr = &jsonLines{w: stdout, stream: "stdout"}, &jsonLines{w: stdout, stream: "stderr"}
		}
		return commandStatus(c.Logs(cmd.Context(), args[0], p.PID, follow, stdout, stderr))
	})
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on until the command exits")
	return cmd
}

// jsonLines writes each piece of a stream as a line of JSON. It holds back a character that a piece cuts in two.
type jsonLines struct {
	w       io.Writer
	stream  string
	partial []byte
}

func (j *jsonLines) Write(data []byte) (int, error) {
	whole := append(j.partial, data...)
	end := len(whole)
	for start := end - 1; start >= max(end-utf8.UTFMax, 0); start-- {
		if utf8.RuneStart(whole[start]) {
			if !utf8.FullRune(whole[start:]) {
				end = start
			}
			break
		}
	}
	j.partial = bytes.Clone(whole[end:])
	return len(data), json.NewEncoder(j.w).Encode(map[string]string{"stream": j.stream, "text": string(whole[:end])})
}

func newAttachCommand() *cobra.Command {
	return WithDaemon(&cobra.Command{
		Use: "attach ID [PID]", Short: "Join a command in the background, by default the latest", Args: cobra.RangeArgs(1, 2), ValidArgsFunction: completeProcesses,
		Long: `Join a command in the background, by default the latest. The exit status is the command's.

One that was started with -t gets this terminal, and Ctrl-P Ctrl-Q leaves it running.
One that was started with -i gets the input. Otherwise Ctrl-C goes to the command, and
a second one leaves it running.`,
	}, func(cmd *cobra.Command, c *client.Client, args []string) error {
		ctx := cmd.Context()
		info, err := pickProcess(ctx, c, args)
		if err != nil {
			return err
		}
		if info.Terminal {
			restore, err := rawTerminal()
			if err != nil {
				return err
			}
			defer restore()
		}
		p, err := c.Attach(ctx, args[0], info.PID, os.Stdout, os.Stderr)
		if err != nil {
			return err
		}
		defer forwardSignals(ctx, func(s syscall.Signal) { passInterrupt(ctx, p, s) })()
		if info.Terminal {
			go followSize(ctx, api.TerminalSize{}, p.Resize)
		}
		if info.Terminal || info.Stdin {
			go feed(ctx, p, os.Stdin, info.Terminal)
		}
		if err := p.Wait(); !errors.Is(err, api.ErrDetached) {
			return remoteStatus(err)
		}
		return nil
	})
}

// passInterrupt leaves the command running if it is this program or its terminal that is being ended.
func passInterrupt(ctx context.Context, p *client.Process, s syscall.Signal) {
	if s == syscall.SIGHUP || s == syscall.SIGTERM {
		p.Detach()
		return
	}
	_ = p.Signal(ctx, unix.SignalName(s)) // one that has just ended needs none
}

// feed passes input on until it ends, or on a terminal until the keys that detach.
func feed(ctx context.Context, p *client.Process, input io.Reader, terminal bool) {
	const first, second = 'P' & 0x1f, 'Q' & 0x1f
	var held []byte
	for buffer := make([]byte, 64<<10); ; {
		n, err := input.Read(buffer)
		data, leaving := append(held, buffer[:n]...), false
		held = nil
		if terminal {
			data, _, leaving = bytes.Cut(data, []byte{first, second})
			if rest, waiting := bytes.CutSuffix(data, []byte{first}); waiting && !leaving && err == nil {
				data, held = rest, []byte{first}
			}
		}
		// If this fails the command has ended, or Wait will say what has.
		if last := err != nil && !terminal; (len(data) > 0 || last) && p.Input(ctx, data, last) != nil {
			return
		}
		if leaving {
			p.Detach()
		}
		if leaving || err != nil {
			return
		}
	}
}

func parseSignal(text string) (name string, err error) {
	name = "SIG" + strings.TrimPrefix(strings.ToUpper(text), "SIG")
	if n, err := strconv.Atoi(text); err == nil {
		name = unix.SignalName(syscall.Signal(n))
	}
	if unix.SignalNum(name) == 0 {
		return "", fmt.Errorf("--signal %q: use a name or a number, such as TERM or 15", text)
	}
	return name, nil
}

func newKillCommand() *cobra.Command {
	var signal string
	cmd := WithDaemon(&cobra.Command{
		Use: "kill ID PID...", Short: "Kill commands in a sandbox, and all that they started", ValidArgsFunction: completeProcesses,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) < 2 {
				return errors.New(`give a sandbox and a number from "bulkhead ps"; "bulkhead rm" ends a whole sandbox`)
			}
			return nil
		},
	}, func(cmd *cobra.Command, c *client.Client, args []string) (err error) {
		end := (*client.Process).Kill
		if cmd.Flags().Changed("signal") {
			name, err := parseSignal(signal)
			if err != nil {
				return err
			}
			end = func(p *client.Process, ctx context.Context) error { return p.Signal(ctx, name) }
		}
		for _, text := range args[1:] {
			pid, failure := parsePID(text)
			if failure == nil {
				failure = end(c.Process(args[0], pid), cmd.Context())
			}
			if failure != nil {
				err = errors.Join(err, fmt.Errorf("%s: %w", text, failure))
			}
		}
		return err
	})
	cmd.Flags().StringVarP(&signal, "signal", "s", "", "only send this `signal` to each one's process group")
	_ = cmd.RegisterFlagCompletionFunc("signal", cobra.FixedCompletions([]string{"HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "STOP", "CONT"}, cobra.ShellCompDirectiveNoFileComp)) // the flag is there
	return cmd
}
