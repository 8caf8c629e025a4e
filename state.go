package bulkhead

import (
	"context"
	"errors"
	"fmt"
	"slices"
)

// State is where a sandbox is in its life.
//
//	Running            -- Pause -->    Paused
//	Running, Paused    -- Suspend -->  Suspended
//	Paused, Suspended  -- Resume -->   Running
//	Running, Paused    -- a crash -->  Ended
//	any but Closed     -- Rollback --> Running
//	any but Closed     -- Restart -->  Running
//	any                -- Close -->    Closed
type State string

// The states.
const (
	// Running is the only state in which a sandbox takes commands.
	Running State = "running"
	// Paused keeps its memory, and its open streams wait.
	Paused State = "paused"
	// Suspended has no process. It is in the state folder or the remote store,
	// whatever becomes of the engine.
	Suspended State = "suspended"
	// Ended has stopped by itself, for the cause that [Sandbox.Err] gives.
	Ended  State = "ended"
	Closed State = "closed"
)

var (
	alive   = []State{Running, Paused}
	anyOpen = []State{Running, Paused, Suspended, Ended}

	errPaused     = errors.New("is paused")
	errSuspended  = fmt.Errorf("%w: the sandbox was suspended", ErrState)
	errRolledBack = fmt.Errorf("%w: the sandbox was rolled back", ErrState)
)

// State returns the sandbox's state.
func (s *Sandbox) State() State {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.observe()
}

// observe returns the state. The caller holds s.mu.
func (s *Sandbox) observe() State {
	if s.run != nil && s.run.Err() != nil {
		return Ended
	}
	return s.state
}

// failure returns why a sandbox has ended. The caller holds s.mu.
func (s *Sandbox) failure() error {
	if s.run != nil {
		return s.run.Err()
	}
	return s.cause
}

// endWith ends a sandbox that has no run. The caller has the turn.
func (s *Sandbox) endWith(cause error) {
	s.mu.Lock()
	s.cause = cause
	s.mu.Unlock()
	s.enter(Ended, nil)
	s.recordEnd(s.kept.Disk)
}

// Err returns why the sandbox has ended, or [ErrClosed], or otherwise nil.
func (s *Sandbox) Err() error {
	_, err := s.in("", Running, Paused, Suspended)
	return err
}

// Wait waits until the sandbox has ended or is closed, and returns Err. If ctx
// ends first, it returns that one's cause.
func (s *Sandbox) Wait(ctx context.Context) error {
	for {
		s.mu.Lock()
		changed := s.changed
		s.mu.Unlock()
		if err := s.Err(); err != nil {
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// WaitResumed waits for as long as the sandbox is paused, or until ctx ends.
func (s *Sandbox) WaitResumed(ctx context.Context) error {
	for {
		s.mu.Lock()
		state, changed := s.observe(), s.changed
		s.mu.Unlock()
		if state != Paused {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// whenRunning calls f once a paused sandbox has resumed, unless its run ends first.
func (s *Sandbox) whenRunning(f func()) {
	for paused, _ := s.in("", alive...); paused != nil; {
		s.mu.Lock()
		state, r, changed := s.observe(), s.run, s.changed
		s.mu.Unlock()
		if r != paused || state == Ended {
			return
		}
		if state == Running {
			f()
			return
		}
		<-changed
	}
}

// in returns the run, if the sandbox is in one of states.
func (s *Sandbox) in(action string, states ...State) (*run, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch state := s.observe(); {
	case slices.Contains(states, state):
		return s.run, nil
	case state == Ended:
		return nil, s.failure()
	case state == Closed:
		return nil, ErrClosed
	case state == Paused:
		return nil, fmt.Errorf("%w: cannot %s a sandbox that %w", ErrState, action, errPaused)
	default:
		return nil, fmt.Errorf("%w: cannot %s a sandbox that is %s", ErrState, action, state)
	}
}

// enter changes the state. The caller has the turn.
func (s *Sandbox) enter(state State, r *run) {
	s.engine.config.Logger.Debug("a sandbox changed state", "sandbox", s.id, "state", state)
	s.mu.Lock()
	defer s.mu.Unlock()
	if r != nil && r != s.run {
		s.network = r.network
		go s.tend(r)
	}
	s.state, s.run = state, r
	s.announce()
}

func (s *Sandbox) announce() {
	close(s.changed)
	s.changed = make(chan struct{})
}
