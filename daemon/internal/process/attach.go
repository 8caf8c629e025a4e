package process

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/engine/phase"
)

// attachment shares the agent's one connection to a process among the requests
// that follow it. The slowest sets the pace. When the last leaves it detaches, and
// the guest keeps the output for whoever comes next.
type attachment struct {
	table *Table
	cmd   *bulkhead.Cmd
	done  chan struct{} // closed once err is set
	err   error

	// These are under table.mu.
	followers []*Follower
	ended     bool
}

// Output is a piece of a command's output. One with no Data says only that it is quiet.
type Output struct {
	Data   []byte
	Stderr bool
}

// Follower is one request's view of a process. It must leave.
type Follower struct {
	*attachment
	output chan Output
	left   chan struct{}
}

// Process returns the process that it follows.
func (f *Follower) Process() *bulkhead.Process { return f.cmd.Process }

// add needs table.mu, once the attachment is shared.
func (a *attachment) add() *Follower {
	f := &Follower{a, make(chan Output), make(chan struct{})}
	a.followers = append(a.followers, f)
	return f
}

type outputWriter struct {
	*attachment
	stderr bool
}

func (w outputWriter) Write(data []byte) (int, error) {
	w.table.mu.Lock()
	followers := slices.Clone(w.followers)
	w.table.mu.Unlock()
	output := Output{bytes.Clone(data), w.stderr}
	for _, f := range followers {
		select {
		case f.output <- output:
		case <-f.left:
		}
	}
	return len(data), nil
}

// Start starts cmd with a note, and returns its first follower. Its context must never
// end, since the process outlives the request.
func (t *Table) Start(cmd *bulkhead.Cmd, note Note) (*Follower, error) {
	cmd.Label = note.encode()
	f, err := t.attach(cmd)
	if err != nil {
		return nil, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if !note.Deadline.IsZero() && !f.ended {
		t.killAtLocked(note.Deadline, cmd.Process)
	}
	return f, nil
}

// Background is Start with nobody following.
func (t *Table) Background(cmd *bulkhead.Cmd, note Note) (*bulkhead.Process, error) {
	cmd.Label = note.encode()
	p, err := cmd.Background()
	if err == nil {
		t.enforce(p)
	}
	return p, err
}

func (t *Table) attach(cmd *bulkhead.Cmd) (*Follower, error) {
	a := &attachment{table: t, cmd: cmd, done: make(chan struct{})}
	first := a.add()
	cmd.Stdout, cmd.Stderr = outputWriter{a, false}, outputWriter{a, true}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.attached[cmd.Process.PID] = a
	go a.wait()
	return first, nil
}

func (a *attachment) wait() {
	a.err = a.cmd.Wait()
	defer close(a.done)
	t := a.table
	t.mu.Lock()
	defer t.mu.Unlock()
	a.unlistLocked()
	a.ended = a.err == nil || errors.As(a.err, new(*bulkhead.ExitError))
	if timer := t.timers[a.cmd.Process.ID]; timer != nil && a.ended {
		timer.Stop()
		delete(t.timers, a.cmd.Process.ID)
	}
}

func (a *attachment) unlistLocked() {
	if pid := a.cmd.Process.PID; a.table.attached[pid] == a {
		delete(a.table.attached, pid)
	}
}

// Join follows a process that is running, or has exited unseen.
func (t *Table) Join(ctx context.Context, want Selector) (*Follower, error) {
	t.attaching.Lock()
	defer t.attaching.Unlock()
	p, err := t.find(ctx, want, true)
	if err != nil {
		return nil, err
	}
	t.mu.Lock()
	if a := t.attached[p.PID]; a != nil {
		defer t.mu.Unlock()
		return a.add(), nil
	}
	t.mu.Unlock()
	return t.attach(p.Attach(context.Background()))
}

// Leave ends the following. The process goes on.
func (f *Follower) Leave() {
	close(f.left)
	f.table.mu.Lock()
	defer f.table.mu.Unlock()
	f.followers = slices.DeleteFunc(f.followers, func(other *Follower) bool { return other == f })
	if len(f.followers) == 0 {
		f.unlistLocked()
		f.cmd.Detach()
	}
}

// Follow passes on the process's output until it exits, and returns as [bulkhead.Cmd.Wait] does.
func (f *Follower) Follow(ctx context.Context, send func(Output) error) error {
	quiet := time.NewTicker(KeepAlive)
	defer quiet.Stop()
	phase.End(ctx, "start")
	begun := false
	for {
		var output Output
		select {
		case output = <-f.output:
		case <-quiet.C:
		case <-ctx.Done():
			return ctx.Err()
		case <-f.done:
			return f.err
		}
		if output.Data != nil && !begun {
			begun = true
			phase.End(ctx, "first output")
		}
		if err := send(output); err != nil {
			return err
		}
	}
}
