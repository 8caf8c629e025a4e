package daemon

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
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
	// notBefore, under the turn, puts off work that has failed.
	notBefore time.Time

	mu       sync.Mutex
	users    int
	lastUsed time.Time
	activity activity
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

// tryTurn takes the turn if it is free. The caller must then yield.
func (b *sandbox) tryTurn() bool {
	select {
	case b.turn <- struct{}{}:
		return true
	default:
		return false
	}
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
	if look := b.nextLook(); state == bulkhead.Running && !look.IsZero() && (next.IsZero() || look.Before(next)) {
		next = look
	}
	if state == bulkhead.Closed {
		b.forget()
	} else if next.IsZero() {
		b.timer.Stop()
	} else {
		b.timer.Reset(max(time.Until(next), time.Until(b.notBefore)))
	}
}

func passed(t time.Time) bool { return !t.IsZero() && !time.Now().Before(t) }

// tend does what is due.
func (b *sandbox) tend() {
	ctx := b.server.stopping
	b.look()
	// The guest is asked without the turn, so that a silent one holds up nobody.
	if b.isIdle() && !passed(b.record().due()) {
		if busy, err := b.guest.Busy(ctx); busy || err != nil {
			b.touch(0)
		}
	}
	// This fails only when the daemon stops.
	_ = b.change(ctx, func() error {
		switch b.refresh(); {
		case b.State() == bulkhead.Closed || !b.mayRetry():
		case passed(b.record().due()):
			b.noteFailure("a timeout failed", b.expire(ctx))
		case b.isIdle():
			b.noteFailure("an idle suspension failed", b.suspend(ctx, "idle"))
		}
		return nil
	})
}

// noteFailure logs a failure of work that no request asked for, and puts off the next try.
// The caller has the turn.
func (b *sandbox) noteFailure(what string, err error) {
	if err != nil && b.server.stopping.Err() == nil && b.State() != bulkhead.Closed {
		b.server.log.Error(what, "sandbox", b.ID(), "error", err)
		b.notBefore = time.Now().Add(retryTime)
	}
}

// mayRetry needs the turn.
func (b *sandbox) mayRetry() bool { return !time.Now().Before(b.notBefore) }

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
	if !b.record().Parked.IsZero() && b.State() == bulkhead.Suspended {
		return b.suspend(ctx, why)
	}
	return b.suspendAs(ctx, why, func(r *record) { r.Parked, r.Drained = time.Now().UTC(), nil })
}

// suspendAs suspends the sandbox with a change to its record, or does neither. The caller
// has the turn.
func (b *sandbox) suspendAs(ctx context.Context, why string, change func(*record)) error {
	before := b.record()
	if err := b.amend(ctx, change); err != nil {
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
		if _, err := b.server.reserve(ctx, theOperator, room); err != nil {
			return err
		}
		defer b.server.release(room)
	}
	if err := start(); err != nil {
		return err
	}
	b.touch(0)
	b.guest.EnforceTimeouts()
	// Another host may have changed the record.
	saved, err := readRecord(b.Info().Labels)
	if err != nil {
		return err
	}
	if b.saved.Store(saved); !saved.stopped() {
		return nil
	}
	return b.amend(context.WithoutCancel(ctx), (*record).restart)
}

// resume needs the turn.
func (b *sandbox) resume(ctx context.Context) error {
	if b.State() == bulkhead.Running {
		return nil
	}
	// A client that gives up must not leave the guest half woken.
	err := b.revive(ctx, func() error { return b.Resume(context.WithoutCancel(ctx)) })
	if err == nil {
		b.announce("resumed", b.lacks())
	}
	return err
}

// lacks names the secrets that the sandbox has lost, if any.
func (b *sandbox) lacks() string {
	if missing := b.Info().MissingSecrets; len(missing) > 0 {
		return "missing secrets: " + strings.Join(missing, ", ")
	}
	return ""
}

// replace runs start, which gives the sandbox a new guest, and announces that.
func (b *sandbox) replace(ctx context.Context, kind, detail string, start func() error) error {
	return b.change(ctx, func() error {
		ended := b.State() == bulkhead.Ended
		err := b.revive(ctx, func() error {
			err := start()
			if err == nil {
				b.guest.Reset()
			}
			return err
		})
		if ended && b.State() != bulkhead.Ended {
			go b.reportEnd()
		}
		if err == nil {
			b.announce(kind, detail)
		}
		return err
	})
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
