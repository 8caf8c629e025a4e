package engine

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
)

// drainWidth is how many sandboxes are stored or restored at a time. They share one disk.
const drainWidth = 8

// Drain suspends every sandbox, and starts no more. Those that were running keep the time
// that they had left, for ResumeDrained.
func (e *Engine) Drain(ctx context.Context) error {
	if err := e.StopStarting(ctx); err != nil {
		return err
	}
	return e.eachInTurn(ctx, e.Handles(), (*Sandbox).drain)
}

// StopStarting is the first half of Drain. It returns once no sandbox is on its way to running.
func (e *Engine) StopStarting(ctx context.Context) error {
	e.mu.Lock()
	e.draining = true
	arriving := slices.Collect(maps.Keys(e.arrivals))
	e.mu.Unlock()
	for _, a := range arriving {
		select {
		case <-a.done:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// Drain is the second half, for one sandbox. After it a worker has nothing of the sandbox that the remote store lacks.
func (s *Sandbox) Drain(ctx context.Context) error {
	return s.engine.eachInTurn(ctx, []*Sandbox{s}, (*Sandbox).drain)
}

func (s *Sandbox) drain(now status) error {
	switch {
	case now.state == api.Paused:
		return s.suspend(s.open, now, causeDrain, (*Life).park)
	case now.state == api.Running:
		return s.suspend(s.open, now, causeDrain, func(l *Life) { l.Drained = &Drained{s.engine.liveName(), time.Now().UTC()} })
	case s.engine.fleet == nil:
		return nil
	case now.state == api.Ended:
		if err := s.shelveDisk(now); err != nil {
			return fmt.Errorf("store its disk: %w", err)
		}
	}
	if s.IsRemote() {
		return nil
	}
	return s.send(s.open)
}

// Halt ends a sandbox that is running or paused as a crash would.
func (s *Sandbox) Halt(cause error) {
	if r, _ := s.running("", alive...); r != nil {
		r.Kill(cause)
	}
}

// ResumeIfDrained resumes a sandbox that was running when any worker was drained or lost.
func (s *Sandbox) ResumeIfDrained(ctx context.Context) error {
	return s.transition(ctx, amend, func(_ context.Context, now status) error {
		if now.state != api.Suspended || now.settings.Life.Drained == nil {
			return nil
		}
		_, err := s.resume(s.open, now)
		return err
	})
}

// Draining reports whether the engine has been drained, or is being.
func (e *Engine) Draining() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.draining
}

// CancelDrain starts sandboxes again, and does ResumeDrained.
func (e *Engine) CancelDrain(ctx context.Context) error {
	e.mu.Lock()
	e.draining = false
	e.mu.Unlock()
	return e.ResumeDrained(ctx)
}

// ResumeDrained resumes the handles that an engine of this state folder drained. One that
// cannot resume is left to be woken by its next use.
func (e *Engine) ResumeDrained(ctx context.Context) error {
	isOurs := func(s *Sandbox) bool {
		state, life := s.Life()
		return state == api.Suspended && life.Drained != nil && life.Drained.By == e.liveName()
	}
	drained := slices.DeleteFunc(e.Handles(), func(s *Sandbox) bool { return !isOurs(s) })
	return e.eachInTurn(ctx, drained, func(s *Sandbox, now status) error {
		if now.state == api.Suspended {
			_ = s.reread(ctx) // another host may have taken it
		}
		if !isOurs(s) {
			return nil
		}
		_, err := s.resume(s.open, s.current())
		return err
	})
}

// eachInTurn passes over the sandboxes that are closed meanwhile.
func (e *Engine) eachInTurn(ctx context.Context, boxes []*Sandbox, step func(*Sandbox, status) error) error {
	return each(boxes, drainWidth, func(s *Sandbox) error {
		err := s.transition(ctx, amend, func(_ context.Context, now status) error { return step(s, now) })
		if err == nil || s.open.Err() != nil && e.closing.Err() == nil {
			return nil
		}
		return fmt.Errorf("sandbox %s: %w", s.id, err)
	})
}
