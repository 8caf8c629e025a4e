package engine

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

const (
	// retryTime is the wait after work of the engine's own has failed.
	retryTime = 10 * time.Second

	// A guest is at work while it takes over one part in busyShare of a CPU.
	busyShare = 100
	// looksPerIdle is how often it is looked at in the time that makes it idle, and
	// longestLook the most time between two looks.
	looksPerIdle = 4
	longestLook  = 15 * time.Second
)

// activity is under Sandbox.mu.
type activity struct {
	users int
	used  time.Time
	// leaving is set while it is being suspended, so that a new use waits for that.
	leaving bool
	looked  look
}

// look is what a guest had used at some time.
type look struct {
	at    time.Time
	run   *run
	cpu   time.Duration
	bytes uint64
}

// Use keeps the sandbox from being idle until done, which may be called twice. It wakes one
// that the engine had suspended by itself, or that has AutoResume.
func (s *Sandbox) Use(ctx context.Context) (done func(), err error) { return s.use(ctx, true) }

func (s *Sandbox) use(ctx context.Context, autoResume bool) (done func(), err error) {
	settled := s.countUse(1)
	done = sync.OnceFunc(func() { s.countUse(-1) })
	if settled {
		return done, nil
	}
	err = s.transition(ctx, amend, func(_ context.Context, now status) error {
		life := now.settings.Life
		if now.state != api.Suspended || life.IsParked() && (!autoResume || !life.AutoResume || life.FilesOnly) {
			return nil // the use itself says what is wrong, if anything
		}
		// A caller that gives up must not leave the guest half woken.
		_, err := s.resume(s.open, now)
		return err
	})
	if err != nil {
		done()
		return nil, err
	}
	return done, nil
}

// countUse reports whether the sandbox is neither suspended nor about to be.
func (s *Sandbox) countUse(users int) (settled bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	a := &s.activity
	a.users, a.used = a.users+users, time.Now()
	return !a.leaving && s.status.state != api.Suspended
}

// holdUses makes new uses wait for the turn, until release. The caller has the turn.
func (s *Sandbox) holdUses() (release func()) {
	set := func(leaving bool) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.activity.leaving = leaving
	}
	set(true)
	return func() { set(false) }
}

// idleSince returns when the sandbox was last used, which is now if it is in use.
func (s *Sandbox) idleSince() time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.activity.users > 0 {
		return time.Now()
	}
	return s.activity.used
}

func (s *Sandbox) isIdle() bool {
	idle := s.engine.config.Idle
	return idle != 0 && s.State() == api.Running && passed(s.idleSince().Add(idle))
}

// setTimer needs the turn.
func (s *Sandbox) setTimer() {
	s.mu.Lock()
	now, looked := s.status, s.activity.looked.at
	s.mu.Unlock()
	next := now.settings.Life.Due()
	if !next.IsZero() && next.Before(s.expireAfter) {
		next = s.expireAfter
	}
	if idle := s.engine.config.Idle; idle != 0 && now.state == api.Running {
		if look := looked.Add(min(idle/looksPerIdle, longestLook)); next.IsZero() || look.Before(next) {
			next = look
		}
	}
	if s.timer != nil {
		s.timer.Stop()
	}
	if !next.IsZero() && slices.Contains(anyOpen, now.state) {
		s.timer = time.AfterFunc(time.Until(next), s.doWhatIsDue)
	}
}

func (s *Sandbox) doWhatIsDue() {
	// The guest is asked without the turn, so that a silent one holds up nobody.
	if s.engine.config.Idle != 0 && s.isAtWork() {
		s.countUse(0)
	}
	// This fails only when the sandbox or the engine is closed.
	_ = s.transition(context.Background(), amend, func(ctx context.Context, now status) error {
		if now.state == api.Suspended {
			_ = s.reread(ctx) // another host may have given it more time, or taken it
			now = s.current()
		}
		switch {
		case now.state == api.Closed:
		case passed(now.settings.Life.Due()):
			s.attempt("a timeout", &s.expireAfter, func() error { return s.expire(ctx, now) })
		default:
			s.attempt("an idle suspension", &s.suspendAfter, func() error { return s.suspendIfIdle(ctx, now) })
		}
		return nil
	})
}

// isAtWork reports whether the guest has computed or used its network since the last look. If
// it is otherwise idle, a command that is running counts too.
func (s *Sandbox) isAtWork() bool {
	now := look{at: time.Now()}
	if now.run, _ = s.running("", api.Running); now.run != nil {
		traffic := s.Totals().Traffic
		now.cpu, now.bytes = now.run.CPUTime(), traffic.BytesSent+traffic.BytesReceived
	}
	s.mu.Lock()
	last := s.activity.looked
	s.activity.looked = now
	s.mu.Unlock()

	if now.run == last.run && (now.cpu-last.cpu > now.at.Sub(last.at)/busyShare || now.bytes != last.bytes) {
		return true
	}
	_, life := s.Life()
	return s.isIdle() && !passed(life.Due()) && s.hasCommand()
}

// hasCommand takes a guest that will not say for one that has.
func (s *Sandbox) hasCommand() bool {
	call, err := s.Open(Quietly(s.open), &protocol.Request{Op: protocol.OpProcesses})
	if err != nil {
		return true
	}
	defer call.Close()
	for range MaxProcesses {
		reply, err := call.Reply()
		if err == nil && reply.Process == nil {
			return false
		}
		if err != nil || reply.Process.Exit == nil && reply.Process.Label != ServiceLabel {
			break
		}
	}
	return true
}

func (s *Sandbox) suspendIfIdle(ctx context.Context, now status) error {
	// Any use has now either been counted, or will wait.
	defer s.holdUses()()
	if !s.isIdle() {
		return nil
	}
	return s.suspend(ctx, now, causeIdle, nil)
}

// expire does what the sandbox's owner asked for at its deadline.
func (s *Sandbox) expire(ctx context.Context, now status) error {
	if life := now.settings.Life; life.SuspendOnTimeout && !life.IsParked() && now.state != api.Ended {
		return s.suspendAtDeadline(ctx, now)
	}
	return s.removeInTurn(ctx, s.newEnding(causeTimeout, ""))
}

// attempt does work that no call asked for, unless it has been put off. It logs a failure, and
// puts off the next try. The caller has the turn.
func (s *Sandbox) attempt(what string, notBefore *time.Time, work func() error) {
	if time.Now().Before(*notBefore) {
		return
	}
	if err := work(); err != nil && s.engine.closing.Err() == nil && s.State() != api.Closed {
		s.engine.log.Error(what+" failed", "sandbox", s.id, "error", err)
		*notBefore = time.Now().Add(retryTime)
	}
}
