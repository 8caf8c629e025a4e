package client

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/rpc"
)

// The values of [Error.Reason] for a command that did not start.
const (
	ReasonCommandNotFound = rpc.ReasonCommandNotFound
	ReasonCannotRun       = rpc.ReasonCannotRun
)

// TerminalSize is the size of a terminal.
type TerminalSize struct{ Rows, Columns uint16 }

func (s TerminalSize) wire() (t rpc.Terminal) {
	t.Size.Rows, t.Size.Columns = s.Rows, s.Columns
	return t
}

// Command describes a command to run.
type Command struct {
	Args []string
	// Env holds NAME=VALUE pairs, over the sandbox's.
	Env []string
	// Dir and User default to the sandbox's.
	Dir, User string
	// Stdin is empty if nil. Wait does not wait for a Read of it that blocks.
	Stdin io.Reader
	// Stdout and Stderr are discarded if nil. Wait writes them.
	Stdout, Stderr io.Writer
	// Terminal, if set, gives the command a terminal. All its output goes to Stdout.
	Terminal *TerminalSize
	// Timeout has the daemon kill the command and all that it started. Zero is no limit.
	Timeout time.Duration
}

// Process is a command that has been started.
type Process struct {
	// PID is its id in the guest.
	PID int

	client         *Client
	sandbox        string
	ctx            context.Context
	cancel         context.CancelCauseFunc
	events         io.ReadCloser
	stdout, stderr io.Writer
}

// ExitError says that a command ran and failed.
type ExitError struct {
	// Code is the exit status, or as in a shell 128 plus the signal.
	Code int
	// OutOfMemory is set if the guest killed a process for want of memory.
	OutOfMemory bool
}

func (e *ExitError) Error() string { return fmt.Sprintf("exit status %d", e.Code) }

func guestHeader(id string) http.Header { return http.Header{"E2b-Sandbox-Id": {id}} }

// Start starts a command. Call Wait or Detach afterwards. If ctx ends, the client
// detaches and the command goes on.
func (c *Client) Start(ctx context.Context, id string, cmd Command) (*Process, error) {
	if len(cmd.Args) == 0 {
		return nil, errors.New("there is no command")
	}
	request := rpc.Start{Command: rpc.Command{Program: cmd.Args[0], Args: cmd.Args[1:], Dir: cmd.Dir, Env: map[string]string{}}, Stdin: new(cmd.Stdin != nil), Exact: true}
	for _, entry := range cmd.Env {
		name, value, ok := strings.Cut(entry, "=")
		if !ok {
			return nil, fmt.Errorf("environment variable %.100q: use NAME=VALUE", entry)
		}
		request.Command.Env[name] = value
	}
	if err := checkUTF8(append(append([]string{cmd.Dir}, cmd.Args...), cmd.Env...)...); err != nil {
		return nil, err
	}
	if cmd.Terminal != nil {
		request.Terminal = new(cmd.Terminal.wire())
	}
	header := guestHeader(id)
	if cmd.User != "" {
		header.Set("Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(cmd.User+":")))
	}
	if cmd.Timeout != 0 {
		header.Set("Connect-Timeout-Ms", strconv.FormatInt(max(cmd.Timeout.Milliseconds(), 1), 10))
	}
	return c.follow(ctx, id, "Start", header, request, &cmd)
}

// checkUTF8 refuses what JSON would silently change.
func checkUTF8(texts ...string) error {
	for _, text := range texts {
		if strings.ToValidUTF8(text, "") != text {
			return fmt.Errorf("%.100q is not UTF-8, which the daemon's API needs", text)
		}
	}
	return nil
}

// Attach follows a command that is running, or has exited unseen. Its output starts
// with what the guest kept while nobody followed it.
func (c *Client) Attach(ctx context.Context, id string, pid int, stdout, stderr io.Writer) (*Process, error) {
	return c.follow(ctx, id, "Connect", guestHeader(id), rpc.Target{Process: rpc.Selector{PID: pid}}, &Command{Stdout: stdout, Stderr: stderr})
}

func (c *Client) follow(ctx context.Context, id, method string, header http.Header, request any, cmd *Command) (*Process, error) {
	var body bytes.Buffer
	if err := rpc.Write(&body, request); err != nil {
		return nil, err
	}
	p := &Process{client: c, sandbox: id, stdout: cmp.Or(cmd.Stdout, io.Discard), stderr: cmp.Or(cmd.Stderr, io.Discard)}
	p.ctx, p.cancel = context.WithCancelCause(ctx)
	header.Set("Content-Type", rpc.StreamType)
	response, err := c.send(p.ctx, http.MethodPost, "/process.Process/"+method, header, &body) //nolint:bodyclose // Detach does
	if err != nil {
		p.cancel(nil)
		return nil, err
	}
	p.events = response.Body
	event, err := p.next()
	if err != nil || event.Start == nil {
		p.Detach()
		return nil, cmp.Or(err, errors.New("the daemon did not say that the command started"))
	}
	if p.PID = event.Start.PID; cmd.Stdin != nil {
		go p.feed(cmd.Stdin)
	}
	return p, nil
}

func (p *Process) next() (rpc.ProcessEvent, error) {
	var reply rpc.ProcessReply
	data, err := rpc.Read(p.events)
	if failure, ok := errors.AsType[*rpc.Error](err); ok {
		return reply.Event, &Error{Status: failure.Code.Status(), Message: failure.Message, Reason: failure.Reason}
	} else if err != nil {
		return reply.Event, cmp.Or(context.Cause(p.ctx), fmt.Errorf("lost the daemon, and the command may still be running: %w", err))
	}
	err = json.Unmarshal(data, &reply)
	return reply.Event, err
}

func (p *Process) target() rpc.Target { return rpc.Target{Process: rpc.Selector{PID: p.PID}} }

func (p *Process) call(ctx context.Context, method string, request any) error {
	return atItsRate(ctx, func() error {
		return p.client.exchange(ctx, http.MethodPost, "/process.Process/"+method, guestHeader(p.sandbox), request, nil)
	})
}

func (p *Process) feed(stdin io.Reader) {
	buffer := make([]byte, 256<<10)
	for {
		var err error
		n, readErr := stdin.Read(buffer)
		if n > 0 {
			err = p.call(p.ctx, "SendInput", rpc.Input{Target: p.target(), Input: rpc.Data{Stdin: buffer[:n]}})
		}
		if err == nil && readErr == io.EOF {
			err = p.call(p.ctx, "CloseStdin", p.target())
		} else if err == nil {
			err = readErr
		}
		switch {
		case hasStatus(err, http.StatusBadRequest), hasStatus(err, http.StatusNotFound):
			return // a command is free to stop reading
		case hasStatus(err, http.StatusBadGateway), hasStatus(err, http.StatusServiceUnavailable):
			return // Wait tells of a sandbox or a daemon that has gone
		case err != nil:
			p.cancel(fmt.Errorf("send the command's input: %w", err))
		}
		if err != nil || readErr != nil {
			return
		}
	}
}

// Wait writes the command's output until it exits. The error is an [*ExitError] if
// it failed, and an [*Error] with status 504 if it timed out.
func (p *Process) Wait() error {
	defer p.Detach()
	for {
		event, err := p.next()
		if out := event.Output; err == nil && out != nil {
			if len(out.Stderr) > 0 {
				_, err = p.stderr.Write(out.Stderr)
			} else {
				_, err = p.stdout.Write(append(out.Stdout, out.Terminal...))
			}
		}
		if err != nil {
			return err
		}
		exit := event.Exit
		if exit == nil {
			continue
		}
		_, _ = io.CopyN(io.Discard, p.events, 1<<10) // so that the connection is used again
		if exit.Signal != 0 {
			exit.Code = 128 + exit.Signal
		}
		if exit.Code == 0 {
			return nil
		}
		return &ExitError{exit.Code, exit.OutOfMemory}
	}
}

// Detach leaves the command to run in the background.
func (p *Process) Detach() {
	_ = p.events.Close()
	p.cancel(nil)
}

// Signal sends a signal, named as in "SIGTERM", to the command's process group.
// "SIGKILL" goes to every process that it started.
func (p *Process) Signal(ctx context.Context, name string) error {
	return p.call(ctx, "SendSignal", rpc.Signal{Target: p.target(), Signal: "SIGNAL_" + name, Group: true})
}

// Resize sets the size of the command's terminal.
func (p *Process) Resize(ctx context.Context, size TerminalSize) error {
	return p.call(ctx, "Update", rpc.Resize{Target: p.target(), Terminal: size.wire()})
}

// Run is Start and then Wait.
func (c *Client) Run(ctx context.Context, id string, cmd Command) error {
	p, err := c.Start(ctx, id, cmd)
	if err != nil {
		return err
	}
	return p.Wait()
}
