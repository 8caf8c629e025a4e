package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
)

// An action is one row of the table of transitions.
type action struct {
	verb string
	from []api.State
	// to and notice are empty for an action that leaves the state as it is.
	to     api.State
	notice api.NoticeKind
}

var (
	alive    = []api.State{api.Running, api.Paused}
	notEnded = []api.State{api.Running, api.Paused, api.Suspended}
	anyOpen  = []api.State{api.Running, api.Paused, api.Suspended, api.Ended}
)

// The table of transitions. Every change of state is one of these. An action whose goal has
// been reached already does nothing.
var (
	create   = action{"create", nil, api.Running, api.NoticeCreated}
	pause    = action{"pause", alive, api.Paused, api.NoticePaused}
	suspend  = action{"suspend", notEnded, api.Suspended, api.NoticeSuspended}
	resume   = action{"resume", notEnded, api.Running, api.NoticeResumed}
	rollBack = action{"roll back", anyOpen, api.Running, api.NoticeRolledBack}
	restart  = action{"restart", anyOpen, api.Running, api.NoticeRestarted}
	// salvage is how a worker's drain moves the disk of a sandbox that has ended.
	salvage = action{"salvage", []api.State{api.Ended}, api.Suspended, api.NoticeSuspended}
	// A sandbox ends by itself, or when its restart fails half way.
	end      = action{"end", alive, api.Ended, api.NoticeEnded}
	closeBox = action{"close", anyOpen, api.Closed, api.NoticeClosed}

	// adopt leaves a sandbox in the state that it was found in.
	adopt     = action{"adopt", nil, "", api.NoticeAdopted}
	snapshot  = action{"snapshot", alive, "", api.NoticeSnapshotted}
	fork      = action{"fork", alive, "", ""}
	move      = action{"move", alive, "", ""}
	setPolicy = action{"set the policy of", notEnded, "", api.NoticePolicySet}
	amend     = action{"change", anyOpen, "", ""}
)

// ErrPaused is among the causes of an [api.ErrState] that a resume would mend.
var ErrPaused = errors.New("is paused")

// Why a run is ended on purpose.
var (
	errSuspended  = fmt.Errorf("%w: the sandbox was suspended", api.ErrState)
	errRolledBack = fmt.Errorf("%w: the sandbox was rolled back", api.ErrState)
	errRestarted  = fmt.Errorf("%w: the sandbox was restarted", api.ErrState)
)

// status is all of a sandbox that changes. It is replaced whole.
type status struct {
	state api.State
	// run is nil if it is suspended or closed, or has ended without one in this engine.
	run *run
	// cause is why it has ended, and ended when.
	cause error
	ended time.Time
	// paused is when it last was, and checkpointed as in [api.Info].
	paused, checkpointed time.Time
	// recovered is set if it was last resumed from a checkpoint.
	recovered bool
	settings  settings
	policy    *compiledPolicy // nil until needed
	// generation is its name in the remote store, when it was last known to be there.
	generation string
	// unsent is set if the state folder had a copy then, which may be the only one. remoteBytes is
	// what its layers take, apart from the first of each kind.
	unsent      bool
	remoteBytes int64
}

// observed shows the end of a run at once, before anything has had the turn to record it.
func (st status) observed() status {
	if st.run != nil && st.state != api.Ended {
		if cause := st.run.Err(); cause != nil {
			st.state, st.cause = api.Ended, cause
		}
	}
	return st
}

// allows returns why a sandbox cannot be acted on, unless it is in one of states.
func (st status) allows(verb string, states ...api.State) error {
	switch {
	case slices.Contains(states, st.state):
		return nil
	case st.state == api.Ended:
		return st.cause
	case st.state == api.Closed:
		return api.ErrClosed
	case st.state == api.Paused:
		return fmt.Errorf("%w: cannot %s a sandbox that %w", api.ErrState, verb, ErrPaused)
	}
	return fmt.Errorf("%w: cannot %s a sandbox that is %s", api.ErrState, verb, st.state)
}

// transition runs step with the turn, if the sandbox is in a state that a starts from. Closing
// the sandbox or the engine ends step's context.
func (s *Sandbox) transition(ctx context.Context, a action, step func(context.Context, status) error) error {
	if s.isTransient() && a.to == api.Suspended {
		return fmt.Errorf("%w: cannot %s a transient sandbox", api.ErrState, a.verb)
	}
	ctx, done, err := s.engine.begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.open, func() { cancel(api.ErrClosed) })()
	select {
	case s.turn <- struct{}{}:
		defer s.yield()
	case <-ctx.Done():
		return context.Cause(ctx)
	}

	now := s.settleEnd()
	if err := now.allows(a.verb, a.from...); err != nil {
		return err
	}
	return step(ctx, now)
}

// tryTurn takes the turn if it is free. The caller must then yield.
func (s *Sandbox) tryTurn() bool {
	select {
	case s.turn <- struct{}{}:
		return true
	default:
		return false
	}
}

func (s *Sandbox) takeTurn() { s.turn <- struct{}{} }

// yield gives up the turn, and sets the timer for whatever is due next.
func (s *Sandbox) yield() {
	if !s.isTransient() {
		s.setTimer()
	}
	<-s.turn
}

// settleEnd records that a run has ended by itself, if one has, and returns the status. The
// caller has the turn.
func (s *Sandbox) settleEnd() status {
	s.mu.Lock()
	before := s.status
	s.mu.Unlock()
	now := before.observed()
	if now.state != before.state && !errors.Is(now.cause, api.ErrClosed) {
		s.recordEnd(now)
	}
	return now
}

// recordEnd cannot refuse, so a failure to store is only logged. The caller has the turn.
func (s *Sandbox) recordEnd(ended status) {
	ended.state, ended.ended = api.Ended, cmp.Or(ended.ended, time.Now().UTC())
	s.engine.log.Info("a sandbox changed state", "sandbox", s.id, "state", api.Ended, "error", ended.cause)
	if err := s.ledger.write(ended); err != nil {
		s.engine.log.Warn("could not record why a sandbox ended", "sandbox", s.id, "error", err)
	}
	s.enter(end, ended, ended.cause.Error())
}

// commit stores next in the state that a leads to, and then enters it. After an error
// nothing has changed. The caller has the turn.
func (s *Sandbox) commit(a action, next status, detail string) error {
	next.state = cmp.Or(a.to, next.state)
	if err := s.ledger.write(next); err != nil {
		return err
	}
	s.enter(a, next, detail)
	return nil
}

// enter is the second half of commit, for an action that has stored next in its own way.
func (s *Sandbox) enter(a action, next status, detail string) {
	next.state = cmp.Or(a.to, next.state)
	if a.to != "" && a.to != api.Ended {
		s.engine.log.Debug("a sandbox changed state", "sandbox", s.id, "state", next.state)
	}
	s.set(next)
	if a.from == nil {
		s.engine.register(s)
	}
	if a.notice != "" {
		s.notify(a.notice, detail)
	}
}

// set replaces the status, and tells nobody but those who wait. The caller has the turn.
func (s *Sandbox) set(next status) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if next.run != nil && next.run != s.status.run {
		s.network, s.model = next.run.network, next.run.model
		go s.tend(next.run, next.settings.Checkpoints.Every)
		if next.settings.Tenure != "" && s.engine.fleet != nil {
			go s.keepProtected(next.run, next.settings.Recover)
		}
	}
	if next.state == api.Running && s.status.state != api.Running {
		s.activity.used = time.Now()
	}
	s.status = next
	s.wakeWaitersLocked()
}

func (s *Sandbox) wakeWaitersLocked() {
	close(s.changed)
	s.changed = make(chan struct{})
}

// tend takes a run's checkpoints, and frees what it holds once it has ended.
func (s *Sandbox) tend(r *run, checkpoints time.Duration) {
	s.takeCheckpoints(r, checkpoints)
	<-r.Done()
	_ = r.close() // Close reports this
	// Taking the turn records the end. If the engine is closing, that does.
	_ = s.transition(context.Background(), amend, func(context.Context, status) error { return nil })
	s.mu.Lock()
	defer s.mu.Unlock()
	s.wakeWaitersLocked()
}

// register hands a new handle to the engine.
func (e *Engine) register(s *Sandbox) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.handlesLocked(s)[s.id] = s
	delete(e.awaited, s.id)
}

func (e *Engine) unregister(s *Sandbox) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if handles := e.handlesLocked(s); handles[s.id] == s {
		delete(handles, s.id)
	}
}
