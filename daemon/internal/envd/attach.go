package envd

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/rpc"
)

// attachment shares the agent's one connection to a process among the requests
// that follow it. The slowest sets the pace. When the last leaves it detaches, and
// the guest keeps the output for whoever comes next.
type attachment struct {
	guest *Guest
	cmd   *bulkhead.Cmd
	done  chan struct{} // closed once err is set
	err   error

	// These are under guest.mu.
	followers []*follower
	ended     bool
}

type follower struct {
	*attachment
	output chan *rpc.Output
	left   chan struct{}
}

// add needs guest.mu, once the attachment is shared.
func (a *attachment) add() *follower {
	f := &follower{a, make(chan *rpc.Output), make(chan struct{})}
	a.followers = append(a.followers, f)
	return f
}

type outputWriter struct {
	*attachment
	wrap func([]byte) *rpc.Output
}

func (w outputWriter) Write(data []byte) (int, error) {
	w.guest.mu.Lock()
	followers := slices.Clone(w.followers)
	w.guest.mu.Unlock()
	output := w.wrap(bytes.Clone(data))
	for _, f := range followers {
		select {
		case f.output <- output:
		case <-f.left:
		}
	}
	return len(data), nil
}

// attach starts cmd, and returns its first follower.
func (g *Guest) attach(cmd *bulkhead.Cmd, terminal bool) (*follower, error) {
	a := &attachment{guest: g, cmd: cmd, done: make(chan struct{})}
	first := a.add()
	cmd.Stderr = outputWriter{a, func(data []byte) *rpc.Output { return &rpc.Output{Stderr: data} }}
	cmd.Stdout = outputWriter{a, func(data []byte) *rpc.Output {
		if terminal {
			return &rpc.Output{Terminal: data}
		}
		return &rpc.Output{Stdout: data}
	}}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.attached[cmd.Process.PID] = a
	go a.wait()
	return first, nil
}

func (a *attachment) wait() {
	a.err = a.cmd.Wait()
	defer close(a.done)
	g := a.guest
	g.mu.Lock()
	defer g.mu.Unlock()
	a.unlist()
	a.ended = a.err == nil || errors.As(a.err, new(*bulkhead.ExitError))
	if timer := g.timers[a.cmd.Process.ID]; timer != nil && a.ended {
		timer.Stop()
		delete(g.timers, a.cmd.Process.ID)
	}
}

// unlist needs guest.mu.
func (a *attachment) unlist() {
	if pid := a.cmd.Process.PID; a.guest.attached[pid] == a {
		delete(a.guest.attached, pid)
	}
}

// join follows a process that has been started already.
func (g *Guest) join(ctx context.Context, want rpc.Selector) (*follower, error) {
	g.attaching.Lock()
	defer g.attaching.Unlock()
	p, err := g.find(ctx, want, true)
	if err != nil {
		return nil, err
	}
	g.mu.Lock()
	if a := g.attached[p.PID]; a != nil {
		defer g.mu.Unlock()
		return a.add(), nil
	}
	g.mu.Unlock()
	return g.attach(p.Attach(context.Background()), p.Terminal)
}

func (f *follower) leave() {
	close(f.left)
	f.guest.mu.Lock()
	defer f.guest.mu.Unlock()
	f.followers = slices.DeleteFunc(f.followers, func(other *follower) bool { return other == f })
	if len(f.followers) == 0 {
		f.unlist()
		f.cmd.Detach()
	}
}

// follow sends the process's events until it exits.
func (f *follower) follow(ctx context.Context, send func(rpc.ProcessReply) error) error {
	defer f.leave()
	quiet := time.NewTicker(keepAlive)
	defer quiet.Stop()
	event := rpc.ProcessEvent{Start: &rpc.Selector{PID: f.cmd.Process.PID}}
	for {
		if err := send(rpc.ProcessReply{Event: event}); err != nil || event.Exit != nil {
			return err
		}
		event = rpc.ProcessEvent{}
		select {
		case event.Output = <-f.output:
		case <-quiet.C:
			event.KeepAlive = &rpc.Empty{}
		case <-ctx.Done():
			return ctx.Err()
		case <-f.done:
			if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
				return context.DeadlineExceeded // which is what killed it
			}
			if event.Exit = describeExit(f.err); event.Exit == nil {
				return f.err
			}
		}
	}
}

// describeExit returns nil if err does not say that the process exited.
func describeExit(err error) *rpc.Exit {
	if err == nil {
		return &rpc.Exit{Exited: true, Status: "exit status 0"}
	}
	failure, ok := errors.AsType[*bulkhead.ExitError](err)
	if !ok {
		return nil
	}
	exit := &rpc.Exit{Code: failure.Code, Exited: true, Status: failure.Error(), Error: failure.Error(), OutOfMemory: failure.OutOfMemory}
	if failure.Signal != 0 {
		exit.Code, exit.Exited, exit.Signal = -1, false, int(failure.Signal)
	}
	return exit
}
