package daemon

import (
	"context"
	"errors"
	"maps"
	"math"
	"net/http"
	"slices"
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
	timer   *time.Timer
	// turn is held through each change of state or of the record.
	turn chan struct{}

	mu       sync.Mutex
	users    int
	lastUsed time.Time
	samples  []sample
}

func (b *sandbox) record() *record { return b.saved.Load() }

// adopt takes charge of a sandbox, unless that has been done.
func (s *Server) adopt(box *bulkhead.Sandbox) (*sandbox, error) {
	info := box.Info()
	saved, err := readRecord(info.Labels)
	if err != nil {
		return nil, err
	}
	b := &sandbox{
		Sandbox: box, server: s, guest: envd.New(box), owner: saved.Owner, created: info.Created,
		load: loadOf(1, info.CPUs, info.Memory, info.Disk), turn: make(chan struct{}, 1), lastUsed: time.Now(),
	}
	b.saved.Store(saved)
	b.timer = time.AfterFunc(math.MaxInt64, b.tend)
	b.turn <- struct{}{}
	defer b.yield()
	s.mu.Lock()
	other := s.sandboxes[info.ID]
	if other == nil || other.Sandbox != box {
		other, s.sandboxes[info.ID] = b, b
	}
	s.mu.Unlock()
	if other != b {
		return other, nil
	}
	go b.reportEnd()
	if info.State != bulkhead.Suspended && !saved.Parked.IsZero() {
		return b, b.amend(s.stopping, func(r *record) { r.run(r.Timeout) })
	}
	return b, nil
}

func (s *Server) all() []*sandbox {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.sandboxes))
}

func (s *Server) lookup(id string) *sandbox {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.sandboxes[id]
}

// search also finds a sandbox that another process or host has suspended. It returns
// nil if there is none.
func (s *Server) search(id string) (*sandbox, error) {
	if b := s.lookup(id); b != nil {
		return b, nil
	}
	box, err := s.engine.Sandbox(id)
	if errors.Is(err, bulkhead.ErrNotFound) || errors.Is(err, bulkhead.ErrInvalid) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return s.adopt(box)
}

// find is the one way from a caller and an ID to a sandbox.
func (s *Server) find(who caller, id string) (*sandbox, error) {
	b, err := s.search(id)
	if err == nil && (b == nil || !who.owns(b.owner)) {
		return nil, missing("sandbox", id)
	}
	return b, err
}

// owned returns the caller's sandboxes, oldest first.
func (s *Server) owned(who caller) []*sandbox {
	boxes := slices.DeleteFunc(s.all(), func(b *sandbox) bool { return !who.owns(b.owner) })
	slices.SortFunc(boxes, func(a, b *sandbox) int { return a.position().compare(b.position()) })
	return boxes
}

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
	err := f()
	if b.State() == bulkhead.Suspended && errors.Is(err, bulkhead.ErrNotFound) {
		// Another host may have taken it. If not, the next search finds it again.
		_ = b.Close() // a suspended one holds nothing
		b.forget()
	}
	return err
}

// yield gives up the turn, and sets the timer for whatever comes next.
func (b *sandbox) yield() {
	defer func() { <-b.turn }()
	next, state := b.record().due(), b.State()
	if idle := b.idleAt(); state == bulkhead.Running && !idle.IsZero() && (next.IsZero() || idle.Before(next)) {
		next = idle
	}
	if next.IsZero() || state == bulkhead.Closed {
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
		switch {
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

func (b *sandbox) expire(ctx context.Context) error {
	if b.State() == bulkhead.Suspended && b.server.config.Engine.Remote != "" {
		// Another host may have given it more time since this one read its record.
		_ = b.Close() // a suspended one holds nothing
		b.forget()
		fresh, err := b.server.search(b.ID())
		if fresh == nil {
			return err
		}
		return fresh.change(ctx, func() error {
			if !passed(fresh.record().due()) {
				return nil
			}
			return fresh.end(ctx)
		})
	}
	return b.end(ctx)
}

// end does what the sandbox's owner asked for at its deadline.
func (b *sandbox) end(ctx context.Context) error {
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
	if b.State() == bulkhead.Suspended {
		return nil
	}
	err := b.Suspend(ctx)
	if b.State() == bulkhead.Suspended {
		b.guest.Reset()
		b.announce("suspended", why)
	}
	return err
}

// park suspends the sandbox and stops its deadline. The caller has the turn.
func (b *sandbox) park(ctx context.Context, why string) error {
	before := b.record()
	if !before.Parked.IsZero() && b.State() == bulkhead.Suspended {
		return nil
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
	err := b.Remove()
	if b.forget() {
		b.announce("removed", why)
	}
	return err
}

func (b *sandbox) forget() (listed bool) {
	b.timer.Stop()
	b.guest.Reset()
	s := b.server
	s.mu.Lock()
	defer s.mu.Unlock()
	if listed = s.sandboxes[b.ID()] == b; listed {
		delete(s.sandboxes, b.ID())
	}
	return listed
}
