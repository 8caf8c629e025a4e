package daemon

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/envd"
)

// retryTime is the wait after a timeout or an idle suspension has failed.
const retryTime = 10 * time.Second

// sandbox is an engine's sandbox, with its deadline and its users.
//
// The record is written before a suspension and after a resume. So a daemon that dies
// between the two steps leaves one that runs and is parked, which adopt mends, and never
// one whose deadline passed while it was suspended.
type sandbox struct {
	*bulkhead.Sandbox
	server  *Server
	guest   *envd.Guest
	owner   string
	created time.Time
	load    load
	saved   atomic.Pointer[record]
	removed atomic.Bool
	timer   *time.Timer
	// turn is held through each change of state or of the record.
	turn chan struct{}

	mu       sync.Mutex
	users    int
	lastUsed time.Time
	samples  []sample
}

func (b *sandbox) record() *record { return b.saved.Load() }

func (b *sandbox) position() position { return position{b.created.UnixNano(), b.ID()} }

func (b *sandbox) reportEnd() {
	err := b.Wait(b.server.stopping)
	if b.State() == bulkhead.Ended {
		b.guest.Reset()
		b.announce("ended", err.Error())
	}
}

// change runs f with the turn.
func (b *sandbox) change(ctx context.Context, f func() error) error {
	select {
	case b.turn <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	defer b.yield()
	return f()
}

// refresh reads a suspended sandbox again, since another process or host may have
// changed it or taken it. The caller has the turn.
func (b *sandbox) refresh() {
	if b.State() != bulkhead.Suspended {
		return
	}
	_, _ = b.server.engine.Sandbox(b.ID()) // which closes the handle if it has gone
	if saved, err := readRecord(b.Info().Labels); err == nil {
		b.saved.Store(saved)
	}
}

// yield gives up the turn, and sets the timer for whatever comes next.
func (b *sandbox) yield() {
	defer func() { <-b.turn }()
	next, state := b.record().due(), b.State()
	if idle := b.idleAt(); state == bulkhead.Running && !idle.IsZero() && (next.IsZero() || idle.Before(next)) {
		next = idle
	}
	if state == bulkhead.Closed {
		b.forget()
	} else if next.IsZero() {
		b.timer.Stop()
	} else {
		b.timer.Reset(time.Until(next))
	}
}

// idleAt returns the earliest that the sandbox can count as idle, or zero for never.
func (b *sandbox) idleAt() time.Time {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch idle := b.server.config.Idle; {
	case idle == 0:
		return time.Time{}
	case b.users > 0:
		return time.Now().Add(idle)
	default:
		return b.lastUsed.Add(idle)
	}
}

func (b *sandbox) touch(users int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.users, b.lastUsed = b.users+users, time.Now()
}

func passed(t time.Time) bool { return !t.IsZero() && !time.Now().Before(t) }

// tend does what is due.
func (b *sandbox) tend() {
	ctx := b.server.stopping
	// The guest is asked without the turn, so that a silent one holds up nobody.
	if b.State() == bulkhead.Running && passed(b.idleAt()) && !passed(b.record().due()) {
		if busy, err := b.guest.Busy(ctx); busy || err != nil {
			b.touch(0)
		}
	}
	err := b.change(ctx, func() error {
		switch b.refresh(); {
		case b.State() == bulkhead.Closed:
		case passed(b.record().due()):
			return b.expire(ctx)
		case b.State() == bulkhead.Running && passed(b.idleAt()):
			return b.suspend(ctx, "idle")
		}
		return nil
	})
	if err != nil && ctx.Err() == nil && b.State() != bulkhead.Closed {
		b.server.log.Error("a timeout or an idle suspension failed", "sandbox", b.ID(), "error", err)
		b.timer.Reset(retryTime)
	}
}

// expire does what the sandbox's owner asked for at its deadline.
func (b *sandbox) expire(ctx context.Context) error {
	if r := b.record(); r.SuspendOnTimeout && r.Parked.IsZero() && b.Err() == nil {
		return b.park(ctx, "timeout")
	}
	return b.remove("timeout")
}

// amend changes the record. The caller has the turn.
func (b *sandbox) amend(ctx context.Context, change func(*record)) error {
	next := *b.record()
	change(&next)
	if err := b.SetLabels(ctx, next.labels()); err != nil {
		return err
	}
	b.saved.Store(&next)
	return nil
}

// suspend needs the turn.
func (b *sandbox) suspend(ctx context.Context, why string) error {
	// For one that is suspended already, this finishes any move to the remote store.
	before := b.State()
	err := b.Suspend(context.WithoutCancel(ctx))
	if before != bulkhead.Suspended && b.State() == bulkhead.Suspended {
		b.guest.Reset()
		b.announce("suspended", why)
	}
	return err
}

// park suspends the sandbox and stops its deadline. The caller has the turn.
func (b *sandbox) park(ctx context.Context, why string) error {
	before := b.record()
	if !before.Parked.IsZero() && b.State() == bulkhead.Suspended {
		return b.suspend(ctx, why)
	}
	if err := b.amend(ctx, func(r *record) { r.Parked = time.Now().UTC() }); err != nil {
		return err
	}
	err := b.suspend(ctx, why)
	if b.State() != bulkhead.Suspended {
		err = errors.Join(err, b.amend(context.WithoutCancel(ctx), func(r *record) { *r = *before }))
	}
	return err
}

// revive runs start, which sets the sandbox running, if the host has room. The caller
// has the turn.
func (b *sandbox) revive(ctx context.Context, start func() error) error {
	if state := b.State(); state == bulkhead.Suspended || state == bulkhead.Ended {
		room := &claim{host: b.load}
		if _, err := b.server.reserve(ctx, caller{}, room); err != nil {
			return err
		}
		defer b.server.release(room)
	}
	if err := start(); err != nil {
		return err
	}
	b.touch(0)
	// Another host may have changed the record.
	saved, err := readRecord(b.Info().Labels)
	if err != nil {
		return err
	}
	if b.saved.Store(saved); saved.Parked.IsZero() {
		return nil
	}
	return b.amend(context.WithoutCancel(ctx), func(r *record) { r.run(r.Timeout) })
}

// resume needs the turn.
func (b *sandbox) resume(ctx context.Context) error {
	if b.State() == bulkhead.Running {
		return nil
	}
	// A client that gives up must not leave the guest half woken.
	err := b.revive(ctx, func() error { return b.Resume(context.WithoutCancel(ctx)) })
	if err == nil {
		b.announce("resumed", "")
	}
	return err
}

// use keeps the sandbox from being idle until end. It wakes one that is suspended,
// but one that is parked only if unpark is set.
func (b *sandbox) use(ctx context.Context, unpark bool) (end func(), err error) {
	err = b.change(ctx, func() error {
		if b.State() == bulkhead.Suspended {
			if !unpark && !b.record().Parked.IsZero() {
				return refuse(http.StatusConflict, "sandbox %s is suspended; resume it first", b.ID())
			}
			if err := b.resume(ctx); err != nil {
				return err
			}
		}
		b.touch(1)
		return nil
	})
	return func() { b.touch(-1) }, err
}

// remove does not wait for the turn, since it cuts short whatever has it.
func (b *sandbox) remove(why string) error {
	stored := b.State() == bulkhead.Suspended
	err := b.Remove()
	// One that could not be removed from its store is found there again.
	if b.forget(); (err == nil || !stored) && !b.removed.Swap(true) {
		b.announce("removed", why)
	}
	return err
}

func (b *sandbox) forget() {
	b.timer.Stop()
	b.guest.Reset()
	s := b.server
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sandboxes[b.ID()] == b {
		delete(s.sandboxes, b.ID())
	}
}
