package bulkhead

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
)

// killGrace is how long a killed command has to hand over its last output.
const killGrace = 2 * time.Second

// Cmd is a command to run in a sandbox. It works as [os/exec.Cmd] does, and the
// command sees what it would under docker exec.
type Cmd struct {
	// Args holds the program, which is looked up in the guest's PATH, and its
	// arguments. Each is under 128 KiB, and with Env they are under 2 MiB.
	Args []string
	// Env holds NAME=VALUE pairs, over the sandbox's.
	Env []string
	// Dir and User default to the sandbox's.
	Dir, User string
	// Stdin is empty if nil. Wait does not wait for a Read of it that blocks.
	Stdin io.Reader
	// Stdout and Stderr are discarded if nil. They are written by one goroutine,
	// and a slow one slows the command. If a write fails, the command is killed.
	Stdout, Stderr io.Writer
	// Terminal, if set, gives the command a terminal of that size. All its output
	// goes to Stdout.
	Terminal *TerminalSize
	// KeepStdin leaves the input open after Stdin, for [Process.Input].
	KeepStdin bool
	// Label is shown by [Sandbox.Processes].
	Label string

	// Process is set by Start.
	Process *Process

	ctx      context.Context
	box      *Sandbox
	attached *Process         // for a Cmd from Attach or Log
	joining  protocol.Request // and its request
	call     *machine.Call
	pipes    []io.Closer
	done     chan struct{} // closed once err is set
	err      error

	mu       sync.Mutex
	inputErr error
	cut      error // why this side ended the connection
}

// Command prepares a command. If ctx ends before it does, the command and every
// process that it started are killed, and Wait returns ctx's cause.
func (s *Sandbox) Command(ctx context.Context, name string, args ...string) *Cmd {
	return &Cmd{Args: append([]string{name}, args...), ctx: ctx, box: s}
}

// Entrypoint prepares the image's ENTRYPOINT, followed by args, or by its CMD if
// there are none. That is what docker run would start.
func (s *Sandbox) Entrypoint(ctx context.Context, args ...string) *Cmd {
	return &Cmd{Args: s.inner().Entrypoint(args), ctx: ctx, box: s}
}

func (c *Cmd) request(detach bool) (*protocol.Request, error) {
	if c.attached != nil {
		return &c.joining, nil
	}
	if len(c.Args) == 0 || c.Args[0] == "" {
		return nil, fmt.Errorf("%w command: there is none", ErrInvalid)
	}
	return &protocol.Request{Op: protocol.OpStart, Command: &protocol.Command{
		Args: protocol.Convert[protocol.Text](c.Args), Env: protocol.Convert[protocol.Text](c.Env),
		Dir: protocol.Text(c.Dir), User: protocol.Text(c.User), Terminal: (*protocol.Terminal)(c.Terminal),
		Stdin: c.Stdin != nil || c.KeepStdin, Detach: detach, Label: protocol.Text(c.Label),
	}}, nil
}

func (c *Cmd) start(detach bool) (call *machine.Call, err error) {
	if c.Process != nil {
		return nil, fmt.Errorf("%w call: the command has been started already", ErrInvalid)
	}
	request, err := c.request(detach)
	if err := cmp.Or(err, context.Cause(c.ctx)); err != nil {
		return nil, err
	}
	// Once it is sent, only the reply says what there is to kill.
	call, reply, err := c.box.stream(context.WithoutCancel(c.ctx), request)
	failure, refused := errors.AsType[*protocol.Error](err)
	switch {
	case refused && c.attached != nil:
		return nil, processError(err)
	case refused && failure.NotFound:
		return nil, fmt.Errorf("%w: %w", ErrCommandNotFound, err)
	case refused:
		return nil, fmt.Errorf("%w: %w", ErrCannotRun, err)
	case err != nil:
		return nil, err
	case reply.Process == nil:
		return nil, errors.Join(engine.ErrMalformed, call.Close())
	}
	c.Process = &Process{ID: reply.Process.ID, PID: reply.Process.PID, Args: c.Args, Label: c.Label, Terminal: c.Terminal != nil, box: c.box}
	if c.attached != nil {
		c.Process.Terminal = c.attached.Terminal
	}
	return call, nil
}

// Start starts the command. Call Wait or Detach afterwards.
func (c *Cmd) Start() error {
	call, err := c.start(false)
	if err != nil {
		c.closePipes()
		return err
	}
	c.call, c.done = call, make(chan struct{})
	_ = call.Release() // its context never ends
	if c.Stdin != nil {
		go c.sendInput()
	}
	ended := make(chan error, 1)
	go func() { ended <- c.receive() }()
	go c.supervise(ended)
	return nil
}

// Background starts the command with nobody attached. The guest keeps the last
// 256 KiB of its output. The Cmd's context and streams are not used.
func (c *Cmd) Background() (*Process, error) {
	call, err := c.start(true)
	if err != nil {
		return nil, err
	}
	return c.Process, call.Close()
}

// Detach leaves a started command to run in the background, and has Wait return
// [ErrDetached]. Output that is on its way is lost.
func (c *Cmd) Detach() {
	if c.call != nil {
		c.disconnect(ErrDetached)
	}
}

func (c *Cmd) disconnect(why error) {
	c.mu.Lock()
	c.cut = cmp.Or(c.cut, why)
	c.mu.Unlock()
	_ = c.call.Close()
}

func (c *Cmd) sendInput() {
	b := protocol.NewBuffer()
	defer b.Free()
	for {
		n, err := c.Stdin.Read(b.Data())
		if n > 0 && c.call.SendBuffer(protocol.Data, b, n) != nil {
			return // the command has ended, or Wait will say what has
		}
		if err == nil {
			continue
		}
		if err != io.EOF {
			c.mu.Lock()
			c.inputErr = fmt.Errorf("read the command's input: %w", err)
			c.mu.Unlock()
		}
		if !c.KeepStdin {
			_ = c.call.SendData(protocol.End, nil)
		}
		return
	}
}

type outputError struct{ error }

func (e outputError) Unwrap() error { return e.error }

func (c *Cmd) receive() error {
	exit, err := c.call.ReceiveOutput(func(kind protocol.Kind, data []byte) error {
		w := c.Stdout
		if kind == protocol.Stderr {
			w = c.Stderr
		}
		c.mu.Lock()
		err := c.cut
		c.mu.Unlock()
		if w != nil && err == nil {
			_, err = w.Write(data)
		}
		if err != nil {
			return outputError{err}
		}
		return nil
	})
	if _, ours := errors.AsType[outputError](err); ours {
		return err
	} else if err != nil {
		return c.call.Explain(err)
	}
	return c.box.inner().BlameRoot(exit.Err())
}

// supervise decides how the command ends. It never waits long for a writer or a
// guest once the context has ended.
func (c *Cmd) supervise(ended <-chan error) {
	defer close(c.done)
	defer c.closePipes()
	select {
	case err := <-ended:
		c.mu.Lock()
		c.err = cmp.Or(c.cut, err, c.inputErr)
		c.mu.Unlock()
		if failure, ok := c.err.(outputError); ok { //nolint:errorlint // it is never wrapped
			c.err = errors.Join(fmt.Errorf("write the command's output: %w", failure.error), c.stop())
		}
	case <-c.ctx.Done():
		c.err = context.Cause(c.ctx)
		if err := c.stop(); err != nil {
			c.err = errors.Join(c.err, err)
		}
		if c.attached != nil {
			c.disconnect(c.err)
		}
		select {
		case <-ended:
		case <-time.After(killGrace):
		}
	}
	c.disconnect(ErrDetached)
}

// stop kills a command that this Cmd started. If the guest will not, or is paused
// and so cannot yet, the error says so.
func (c *Cmd) stop() error {
	if c.attached != nil {
		return nil
	}
	ctx := engine.Quietly(context.Background())
	err := c.Process.Kill(ctx)
	switch {
	case err == nil || errors.Is(err, ErrNotFound) || c.box.Err() != nil:
		return nil
	case errors.Is(err, ErrState):
		go c.box.inner().WhenRunning(func() { _ = c.Process.Kill(ctx) })
		return nil
	}
	return fmt.Errorf("the command may still be running: %w", err)
}

// Wait waits for the command to exit and for its output to be written. The error
// is an [*ExitError] if it failed. Processes that it left behind go on, and have
// half a second to add to its output.
func (c *Cmd) Wait() error {
	if c.done == nil {
		return fmt.Errorf("%w call: the command has not been started", ErrInvalid)
	}
	<-c.done
	return c.err
}

// Run is Start and then Wait.
func (c *Cmd) Run() error {
	if err := c.Start(); err != nil {
		return err
	}
	return c.Wait()
}
