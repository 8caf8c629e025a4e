package client

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// killTime bounds the request that kills a command whose context has ended.
const killTime = 10 * time.Second

// Command describes a command to run.
type Command struct {
	Args []string
	// Env holds NAME=VALUE pairs, over the sandbox's.
	Env []string
	// Dir and User default to the sandbox's.
	Dir, User string
	// Stdin is empty if nil. Wait does not wait for a Read of it that blocks.
	Stdin io.Reader
	// Stdout and Stderr are discarded if nil. Wait writes them. If a write fails, the command is killed.
	Stdout, Stderr io.Writer
	// Terminal, if set, gives the command a terminal. All its output goes to Stdout.
	Terminal *TerminalSize
	// Timeout has the daemon kill the command and all that it started, even if the client has
	// gone. Wait then returns [context.DeadlineExceeded]. Zero is no limit.
	Timeout time.Duration
}

// encode returns the first frame of a request.
func (cmd *Command) encode(detach bool) ([]byte, error) {
	first, err := protocol.AppendMessage(nil, wire.Command{
		Args: protocol.Convert[protocol.Text](cmd.Args), Env: protocol.Convert[protocol.Text](cmd.Env), Dir: protocol.Text(cmd.Dir), User: protocol.Text(cmd.User),
		Terminal: cmd.Terminal, Stdin: cmd.Stdin != nil, Detach: detach, Timeout: cmd.Timeout,
	})
	if err != nil {
		return nil, fmt.Errorf("%w command: %w", api.ErrInvalid, err)
	}
	return first, nil
}

// Process is a command that has been started.
type Process struct {
	// PID is its id in the guest.
	PID int

	client         *Client
	path           string
	frames         *protocol.Conn
	stdout, stderr io.Writer
	// owned means that this client started it.
	owned bool
	// stream ends with the reason why this side let go.
	stream context.Context
	cut    context.CancelCauseFunc
	// unwatch stops the caller's context from ending it.
	unwatch  func() bool
	stopping atomic.Bool
	inputErr atomic.Pointer[error]
}

// Start starts a command. Call Wait or Detach afterwards. If ctx ends before the command does,
// it is killed with every process that it started, and Wait returns ctx's cause.
func (c *Client) Start(ctx context.Context, id string, cmd Command) (*Process, error) {
	first, err := cmd.encode(false)
	if err != nil {
		return nil, err
	}
	p := c.newProcess(ctx, id, cmd.Stdout, cmd.Stderr)
	p.owned = true
	if cmd.Stdin == nil {
		return p.follow(ctx, http.MethodPost, p.path, bytes.NewReader(first))
	}

	rest, input := io.Pipe()
	context.AfterFunc(p.stream, func() { _ = rest.Close() })
	if _, err := p.follow(ctx, http.MethodPost, p.path, io.MultiReader(bytes.NewReader(first), rest)); err != nil {
		return nil, err
	}
	go p.feed(input, cmd.Stdin)
	return p, nil
}

// Attach follows a command that is running, or has exited unseen. Its output starts with what
// the guest kept while nobody followed it. If ctx ends or a write fails, the command goes on.
func (c *Client) Attach(ctx context.Context, id string, pid int, stdout, stderr io.Writer) (*Process, error) {
	p := c.newProcess(ctx, id, stdout, stderr)
	return p.follow(ctx, http.MethodGet, p.path+"/"+strconv.Itoa(pid), nil)
}

// Run is Start and then Wait.
func (c *Client) Run(ctx context.Context, id string, cmd Command) error {
	p, err := c.Start(ctx, id, cmd)
	if err != nil {
		return err
	}
	return p.Wait()
}

func (c *Client) newProcess(ctx context.Context, id string, stdout, stderr io.Writer) *Process {
	p := &Process{client: c, path: sandboxPath(id) + "/commands", stdout: stdout, stderr: stderr}
	p.stream, p.cut = context.WithCancelCause(context.WithoutCancel(ctx))
	return p
}

// follow returns once the daemon has named the process.
func (p *Process) follow(ctx context.Context, method, path string, body io.Reader) (_ *Process, err error) {
	defer func() {
		if err != nil {
			p.cut(err)
		}
	}()
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	// Once the request is sent, only its answer says what there is to kill.
	giveUp := time.AfterFunc(math.MaxInt64, func() { p.cut(context.Cause(ctx)) })
	defer giveUp.Stop()
	defer context.AfterFunc(ctx, func() { giveUp.Reset(killTime) })()

	response, err := p.client.send(p.stream, method, path, http.Header{"Content-Type": {wire.StreamType}}, body) //nolint:bodyclose // cut does
	if err != nil {
		return nil, err
	}
	p.frames = wire.Frames(response.Body, nil)
	var started wire.Progress
	if err := p.frames.Receive(&started); err != nil {
		return nil, p.lost(err)
	}
	p.PID = started.PID
	p.unwatch = context.AfterFunc(ctx, func() { p.stop(context.Cause(ctx)) })
	return p, nil
}

func (p *Process) lost(err error) error {
	return cmp.Or(context.Cause(p.stream), fmt.Errorf("lost the daemon, and the command may still be running: %w", err))
}

func (p *Process) feed(input io.WriteCloser, stdin io.Reader) {
	defer input.Close()
	frames := wire.Frames(nil, input)
	// If a send fails the command has ended, or Wait will say what has.
	if err, _ := frames.SendAll(stdin); err != nil {
		p.inputErr.Store(new(fmt.Errorf("read the command's input: %w", err)))
		_ = frames.SendData(protocol.End, nil)
	}
}

// stop lets go of the command, and first kills one that this client started.
func (p *Process) stop(why error) {
	p.stopping.Store(true)
	if p.owned {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(p.stream), killTime)
		defer cancel()
		if err := p.Kill(ctx); err != nil && !errors.Is(err, api.ErrNotFound) && !errors.Is(err, api.ErrState) {
			why = errors.Join(why, fmt.Errorf("the command may still be running: %w", err))
		}
	}
	p.cut(why)
}

// Wait writes the command's output until it exits. The error is an [*ExitError] if it failed.
func (p *Process) Wait() error {
	defer p.Detach()
	last, err := p.receive()
	if p.stopping.Load() {
		<-p.stream.Done()
		return context.Cause(p.stream)
	}
	if err != nil {
		return p.lost(err)
	}
	drain(p.frames.Rest())
	switch exit := last.Exit; {
	case last.Failure != nil:
		return last.Failure
	case exit.Code != 0:
		return &ExitError{Code: exit.Code, Signal: syscall.Signal(exit.Signal), OutOfMemory: exit.OutOfMemory}
	}
	if err := p.inputErr.Load(); err != nil {
		return *err
	}
	return nil
}

// receive returns the last message.
func (p *Process) receive() (progress wire.Progress, _ error) {
	for progress.Exit == nil && progress.Failure == nil {
		kind, n, err := p.frames.Next()
		switch {
		case err != nil:
		case kind == protocol.Message:
			err = p.frames.ReadMessage(n, &progress)
		case kind == protocol.Stderr:
			err = p.write(p.stderr, n)
		default:
			err = p.write(p.stdout, n)
		}
		if err != nil {
			return progress, err
		}
	}
	return progress, nil
}

func (p *Process) write(w io.Writer, n int) error {
	var failure error
	err := p.frames.ReadData(n, func(data []byte) {
		if w != nil {
			_, failure = w.Write(data)
		}
	})
	if failure != nil {
		p.stop(fmt.Errorf("write the command's output: %w", failure))
	}
	return cmp.Or(failure, err)
}

// Detach leaves the command to run in the background, and has Wait return [api.ErrDetached].
func (p *Process) Detach() {
	p.unwatch()
	p.cut(api.ErrDetached)
}

func (p *Process) route(rest string) string { return p.path + "/" + strconv.Itoa(p.PID) + rest }

// Signal sends a signal, named as in "SIGTERM", to the command's process group.
func (p *Process) Signal(ctx context.Context, name string) error {
	return p.client.do(ctx, http.MethodPost, p.route("/signal"), wire.Signal{Name: name})
}

// Kill kills the command and every process that it started. In a paused sandbox, that
// happens at the resume.
func (p *Process) Kill(ctx context.Context) error {
	return p.client.do(ctx, http.MethodDelete, p.route(""), nil)
}

// Resize sets the size of the command's terminal.
func (p *Process) Resize(ctx context.Context, size TerminalSize) error {
	return p.client.do(ctx, http.MethodPut, p.route("/terminal"), size)
}
