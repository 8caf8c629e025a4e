package bulkhead

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

// Process is a command that has been started. It stays known until someone
// attached has seen it exit, and of those that nobody has, the last 256 do. After
// that its methods return [ErrNotFound].
type Process struct {
	// ID is never used again in this sandbox, and is the same in a fork of it.
	ID uint64
	// PID is its id in the guest.
	PID      int
	Args     []string
	Label    string
	Terminal bool
	// Exited says whether it had when it was listed, and ExitCode is then as in [ExitError].
	Exited   bool
	ExitCode int

	box *Sandbox
}

// Processes lists the commands that are running, or have exited unseen.
func (s *Sandbox) Processes(ctx context.Context) ([]*Process, error) {
	return collect(ctx, s, &protocol.Request{Op: protocol.OpProcesses}, engine.MaxProcesses, func(r *protocol.Reply) (_ *Process, size int, ok bool) {
		p := r.Process
		if p == nil {
			return nil, 0, false
		}
		for _, arg := range p.Args {
			size += len(arg) + 16
		}
		var code int
		if p.Exit != nil {
			if exit, failed := errors.AsType[*ExitError](p.Exit.Err()); failed {
				code = exit.Code
			}
		}
		return &Process{
			ExitCode: code, ID: p.ID, PID: p.PID, Args: protocol.Convert[string](p.Args), Label: string(p.Label), Terminal: p.Terminal, Exited: p.Exit != nil, box: s,
		}, size + len(p.Label), true
	})
}

// Process returns a handle on the process with that ID, without asking the guest.
func (s *Sandbox) Process(id uint64) *Process { return &Process{ID: id, box: s} }

// Attach prepares a Cmd whose Start joins the process, in place of whoever was
// attached. Its output starts with what the guest has kept. If ctx ends or a write
// fails, the Cmd detaches and the process goes on.
func (p *Process) Attach(ctx context.Context) *Cmd {
	return &Cmd{Args: p.Args, Label: p.Label, ctx: ctx, box: p.box, attached: p, joining: protocol.Request{Op: protocol.OpAttach, Process: p.ID}}
}

// Log prepares a Cmd that gives the output that the guest has kept, and takes none of it away. With follow it
// goes on until the process exits. Its Wait does not say how that ended.
func (p *Process) Log(ctx context.Context, follow bool) *Cmd {
	c := p.Attach(ctx)
	c.joining.Op, c.joining.All = protocol.OpLog, follow
	return c
}

// Wait attaches, discards the output, and returns as [Cmd.Wait] does.
func (p *Process) Wait(ctx context.Context) error { return p.Attach(ctx).Run() }

// Signal sends a signal to the process alone.
func (p *Process) Signal(ctx context.Context, signal syscall.Signal) error {
	return p.signal(ctx, signal, false)
}

// SignalGroup sends a signal to its process group, as a terminal would.
func (p *Process) SignalGroup(ctx context.Context, signal syscall.Signal) error {
	return p.signal(ctx, signal, true)
}

func (p *Process) signal(ctx context.Context, signal syscall.Signal, group bool) error {
	if signal < 0 || signal > 64 {
		return fmt.Errorf("%w signal %d", ErrInvalid, signal)
	}
	return p.ask(ctx, protocol.Request{Op: protocol.OpSignal, Signal: int(signal), All: group})
}

// Kill kills the process and every process that it started, daemons included.
func (p *Process) Kill(ctx context.Context) error {
	return p.ask(ctx, protocol.Request{Op: protocol.OpKill})
}

// Resize sets the size of the process's terminal.
func (p *Process) Resize(ctx context.Context, size TerminalSize) error {
	return p.ask(ctx, protocol.Request{Op: protocol.OpResize, Terminal: (*protocol.Terminal)(&size)})
}

// Input writes to the input of a process that has a terminal or [Cmd.KeepStdin]. It waits
// for the process to take it, and through a pause.
func (p *Process) Input(ctx context.Context, data []byte) error {
	for piece := range slices.Chunk(data, 1<<20) {
		if err := p.ask(ctx, protocol.Request{Op: protocol.OpInput, Input: piece}); err != nil {
			return err
		}
	}
	return nil
}

// CloseInput ends the process's input. On a terminal it types Ctrl-D.
func (p *Process) CloseInput(ctx context.Context) error {
	return p.ask(ctx, protocol.Request{Op: protocol.OpInput, All: true})
}

func (p *Process) ask(ctx context.Context, request protocol.Request) error {
	request.Process = p.ID
	for {
		_, err := p.box.ask(ctx, &request)
		if request.Op != protocol.OpInput || !errors.Is(err, engine.ErrPaused) {
			return processError(err)
		}
		if err := p.box.inner().Await(ctx, func(state State) bool { return state != Paused }); err != nil {
			return err
		}
	}
}

func processError(err error) error {
	if errors.Is(err, syscall.ESRCH) {
		return fmt.Errorf("%w: %w", ErrNotFound, err)
	}
	return err
}
