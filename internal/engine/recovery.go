package engine

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/remote"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/boottime"
)

// A sandbox that asks for recovery runs under a tenure, which names its worker's term. Its VMM stops
// the guest when that term lapses, with no help from this process. Only after that does another
// worker resume its checkpoint.

const (
	minRecover = time.Second
	maxRecover = 24 * time.Hour
	// outgoingPrefix starts the name of a cached snapshot that is a checkpoint on its way.
	outgoingPrefix = "outgoing-"
)

var (
	errDeposed = fmt.Errorf("%w: its worker lost its lease, so another recovers it", api.ErrClosed)
	errNoTerm  = fmt.Errorf("%w: this worker cannot renew its lease, and so starts no sandbox that asks for recovery", api.ErrDraining)
)

// protection is what a sandbox knows of its last checkpoint.
type protection struct {
	// uploading is held through an upload, and comes before the turn. It guards run and began.
	uploading sync.Mutex
	run       *run
	began     time.Time
}

func (e *Engine) checkRecover(every time.Duration) error {
	switch {
	case every == 0:
		return nil
	case e.fleet == nil:
		return fmt.Errorf("%w spec: only a fleet recovers a sandbox", api.ErrInvalid)
	case every < minRecover || every > maxRecover:
		return fmt.Errorf("%w time between checkpoints %v: use %v to %v", api.ErrInvalid, every, minRecover, maxRecover)
	}
	return nil
}

// beginTenure gives saved a tenure if it needs one, and returns how long its guest may run, or 0 for ever.
func (e *Engine) beginTenure(saved *settings) (until time.Duration, err error) {
	if saved.Recover == 0 || e.fleet == nil {
		return 0, nil
	}
	term, _ := e.fleet.Term()
	if term.Until <= boottime.Now() || saved.Tenure != "" && remote.TermOf(saved.Tenure) != term.Name {
		return 0, errNoTerm
	}
	if saved.Tenure == "" {
		saved.Tenure = remote.NextGeneration(saved.Claimed, term.Name)
	}
	return term.Until, nil
}

// extend passes each renewal of a tenure's term to its run, and kills that if the term is over.
func (e *Engine) extend(r *run, tenure string) {
	if tenure == "" || e.fleet == nil {
		return
	}
	go func() {
		for {
			term, changed := e.fleet.Term()
			if term.Name == remote.TermOf(tenure) {
				_ = r.Extend(term.Until) // or else the guest stands still, which is safe
			} else if term.Name != "" {
				r.Kill(errDeposed)
			}
			select {
			case <-changed:
			case <-r.Done():
				return
			}
		}
	}()
}

// followTerm drops the sandboxes of each term that is over.
func (e *Engine) followTerm() {
	for last := ""; ; {
		term, changed := e.fleet.Term()
		if term.Name != last {
			last = term.Name
			_ = each(e.Handles(), parallelism(), func(s *Sandbox) error { return s.abandonUnless(term.Name) }) // nothing more could be done
		}
		select {
		case <-changed:
		case <-e.closing.Done():
			return
		}
	}
}

func (s *Sandbox) abandonUnless(term string) error {
	// One that is suspended has its log to settle who may resume it.
	isOver := func() bool {
		now := s.current()
		return now.settings.Tenure != "" && remote.TermOf(now.settings.Tenure) != term && now.state != api.Suspended
	}
	if !isOver() {
		return nil
	}
	s.takeTurn()
	defer s.yield()
	if !isOver() {
		return nil
	}
	s.engine.log.Warn("a sandbox is left for another worker to recover", "sandbox", s.id)
	return s.close()
}

// IsFenced reports whether the guest stands still, or has been killed, for want of its worker's lease.
func (s *Sandbox) IsFenced() bool {
	now := s.current()
	if now.settings.Tenure == "" || now.state == api.Suspended || s.engine.fleet == nil {
		return false
	}
	term, _ := s.engine.fleet.Term()
	return term.Name != remote.TermOf(now.settings.Tenure) || term.Until <= boottime.Now()
}

// keepProtected uploads a run's checkpoints, the first at once, until it ends.
func (s *Sandbox) keepProtected(r *run, every time.Duration) {
	for {
		wait := every
		if err := s.protect(s.open, r, every); err != nil && r.Err() == nil && s.open.Err() == nil && s.engine.closing.Err() == nil {
			s.engine.log.Error("a checkpoint was not uploaded", "sandbox", s.id, "error", err)
			wait = min(every, retryTime)
		}
		select {
		case <-r.Done():
			return
		case <-time.After(wait):
		}
	}
}

// protect uploads a checkpoint of r, unless it has one that is younger than every.
func (s *Sandbox) protect(ctx context.Context, r *run, every time.Duration) error {
	e, p := s.engine, &s.protection
	ctx, done, err := e.begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	p.uploading.Lock()
	defer p.uploading.Unlock()
	if p.run == r && time.Since(p.began) < every || s.IsFenced() {
		return nil
	}

	name, began := outgoingPrefix+store.NewID(), time.Now()
	var taken *store.Snapshot
	err = s.transition(ctx, snapshot, func(ctx context.Context, now status) (err error) {
		if now.run != r || now.state == api.Paused && p.run == r && s.Info().Checkpointed.After(now.paused) {
			return nil
		}
		if taken, err = s.capture(ctx, r, false); err != nil {
			return err
		}
		defer taken.Release()
		taken.Checkpoint, taken.Tenure, taken.Settings = true, now.settings.Tenure, now.settings.encode()
		return e.store.Commit(store.Cached, name, taken)
	})
	if err != nil || taken == nil {
		return err
	}
	defer func() { _ = e.store.Remove(store.Cached, name) }() // or else the next engine does
	if err := e.shareAuthority(ctx, s.current().settings.Authority); err != nil {
		return err
	}
	return e.shelf.UploadCheckpoint(ctx, name, func(write func(settings, secrets json.RawMessage) error) error {
		return s.transition(ctx, amend, func(_ context.Context, now status) error {
			if now.run != r {
				return nil
			}
			if err := write(now.asRecovered(taken.Created), e.sealedSecrets(now.policy)); err != nil {
				return err
			}
			p.run, p.began = r, began
			now.checkpointed = taken.Created
			s.set(now)
			return nil
		})
	})
}

// asRecovered returns the settings for a checkpoint that was taken then. It is resumed at once
// if the sandbox was running, with the time that it had left.
func (st status) asRecovered(taken time.Time) []byte {
	saved := st.settings
	if st.state == api.Paused {
		saved.Life.park()
	} else {
		saved.Life.Drained = &Drained{At: time.Now().UTC()}
	}
	saved.WentBack = taken
	return saved.encode()
}

// amendCheckpoint comes before a change to the settings, so that going back undoes no narrowing of the policy.
func (s *Sandbox) amendCheckpoint(ctx context.Context, next status) error {
	if next.settings.Tenure == "" || s.engine.fleet == nil {
		return nil
	}
	which := remote.Checkpoint{Sandbox: s.id, Tenure: next.settings.Tenure}
	err := s.engine.shelf.AmendCheckpoint(ctx, which, s.engine.sealedSecrets(next.policy), func(m *store.Manifest) []byte { return next.asRecovered(m.Created) })
	if err == nil && s.IsFenced() {
		err = errDeposed // the checkpoint may have been promoted as it was
	}
	return err
}

// bury tells the fleet that a sandbox which is not suspended is being removed. The caller has the turn.
func (s *Sandbox) bury(ctx context.Context, ending *Ending) error {
	e, now := s.engine, s.current()
	saved := &now.settings
	switch {
	case e.fleet == nil || now.state == api.Suspended || now.state == api.Closed:
	case saved.Tenure != "":
		// Until this has landed, the sandbox could come back.
		err := e.shelf.Bury(ctx, s.id, saved.Tenure, ending.encode())
		if errors.Is(err, remote.ErrChanged) {
			return errors.Join(errDeposed, s.close())
		}
		return err
	case saved.Claimed != "":
		if err := e.shelf.Bury(ctx, s.id, remote.NextGeneration(saved.Claimed, ""), ending.encode()); err != nil {
			e.log.Warn("the remote store still names this worker for a sandbox that is gone", "sandbox", s.id, "error", err)
		}
	}
	return nil
}
