package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/remote"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// The handle of a suspended sandbox is only a view of what is stored, which other
// processes and hosts may change or take. This file finds them and keeps them fresh.

// unread is the generation of a handle that has yet to read the remote store.
const unread = "?"

func (e *Engine) openShelf() (err error) {
	c := &e.config
	e.shelf, err = remote.Open(e.store, remote.Config{
		Location: c.Remote, KeyFile: c.RemoteKeyFile, Timeout: c.Timeout, Check: checkTravelled,
		AccessKey: c.RemoteCredentials.AccessKey, SecretKey: c.RemoteCredentials.SecretKey, SessionToken: c.RemoteCredentials.SessionToken,
		Ambient: c.RemoteCredentials.Ambient, Worker: e.worker(),
	})
	if err != nil {
		return fmt.Errorf("%w remote store: %w", api.ErrInvalid, err)
	}
	return nil
}

// checkTravelled holds what came from the remote store to the bounds of a Spec.
func checkTravelled(m *store.Manifest) error {
	saved, err := decodeSettings(m)
	if err != nil {
		return err
	}
	spec := api.Spec{Checkpoints: saved.Checkpoints, Labels: saved.Labels, Timeout: saved.Life.Timeout}
	if checkSpec(&spec) != nil || m.Shape.Network != (saved.Policy != nil) {
		return fmt.Errorf("its settings are %w", api.ErrCorrupt)
	}
	return nil
}

// CheckRemote returns why [Config.Remote] cannot be used now, or nil. [Open] does
// not reach for it, so that sandboxes are adopted even while it is down.
func (e *Engine) CheckRemote(ctx context.Context) error {
	ctx, done, err := e.begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	return e.shelf.Ping(ctx)
}

// PruneRemote removes the layers in [Config.Remote] that no suspended sandbox
// uses, and says how many. It is safe while any host suspends, resumes or prunes.
func (e *Engine) PruneRemote(ctx context.Context) (layers int, err error) {
	ctx, done, err := e.begin(ctx)
	if err != nil {
		return 0, err
	}
	defer done()
	return e.shelf.Prune(ctx)
}

// Sandbox returns one of this engine's sandboxes, or a suspended one from the
// state folder or the remote store.
func (e *Engine) Sandbox(ctx context.Context, id string) (*Sandbox, error) {
	ctx, done, err := e.begin(ctx)
	if err != nil {
		return nil, err
	}
	defer done()
	return e.find(ctx, id)
}

func (e *Engine) find(ctx context.Context, id string) (*Sandbox, error) {
	if box := e.Handle(id); box != nil {
		if err := box.refresh(ctx); err != nil {
			return nil, err
		}
		return box, nil
	}
	if err := e.awaitsAdoption(id); err != nil {
		return nil, err
	}
	entry, saved, err := e.readSuspended(ctx, id)
	if err != nil {
		return nil, err
	}

	e.finding.Lock()
	defer e.finding.Unlock()
	if box := e.Handle(id); box != nil {
		return box, nil
	}
	box := e.newSandbox(id, entry.Shape, saved.Created)
	box.takeTurn()
	defer box.yield()
	box.enter(adopt, status{state: api.Suspended, settings: saved}.foundAs(entry), "")
	return box, nil
}

func (e *Engine) readSuspended(ctx context.Context, id string) (entry *remote.Entry, saved settings, err error) {
	if entry, err = e.shelf.Find(ctx, id); err != nil {
		return nil, saved, storeError("sandbox", err)
	}
	if saved, err = decodeSettings(&entry.Manifest); err != nil {
		return nil, saved, fmt.Errorf("sandbox %q: %w", id, err)
	}
	return entry, saved, nil
}

// refresh reads a suspended sandbox again, and fails only if it is gone. After any
// other failure the handle stays as it was, and its calls say what is wrong.
func (s *Sandbox) refresh(ctx context.Context) error {
	// Whatever has the turn reads it too.
	if s.State() != api.Suspended || !s.tryTurn() {
		return nil
	}
	defer s.yield()
	if s.State() != api.Suspended {
		return nil
	}
	return s.reread(ctx)
}

// reread is refresh, for a caller that has the turn.
func (s *Sandbox) reread(ctx context.Context) error {
	entry, saved, err := s.engine.readSuspended(ctx, s.id)
	if err == nil {
		s.set(s.current().reloaded(saved).foundAs(entry))
	}
	if errors.Is(err, api.ErrNotFound) {
		return errors.Join(err, s.drop())
	}
	return nil
}

func (st status) foundAs(entry *remote.Entry) status {
	st.generation, st.unsent, st.remoteBytes = entry.Generation, entry.Local, entry.OwnBytes()
	return st.withSealed(entry.Secrets)
}

// setGeneration needs the turn.
func (s *Sandbox) setGeneration(generation string) {
	next := s.current()
	next.generation, next.unsent = generation, false
	s.set(next)
}

// Sandboxes returns this engine's sandboxes and the suspended ones, oldest first.
// If some cannot be read, it returns the others along with the error.
func (e *Engine) Sandboxes(ctx context.Context) ([]*Sandbox, error) {
	ctx, done, err := e.begin(ctx)
	if err != nil {
		return nil, err
	}
	defer done()
	stored, unlisted := e.shelf.List(ctx)
	for _, box := range e.Handles() {
		if now := box.current(); now.state != api.Suspended || unlisted != nil || slices.Contains(stored[box.id], now.generation) {
			delete(stored, box.id)
		} else {
			stored[box.id] = nil
		}
	}
	unreadable := each(slices.Collect(maps.Keys(stored)), 16, func(id string) error {
		if _, err := e.find(ctx, id); !errors.Is(err, api.ErrNotFound) {
			return err
		}
		return nil
	})
	boxes := e.Handles()
	slices.SortFunc(boxes, func(a, b *Sandbox) int { return a.created.Compare(b.created) })
	return boxes, errors.Join(unlisted, unreadable)
}

// send moves a suspended sandbox to the remote store, if that is where it belongs.
// The caller has the turn.
func (s *Sandbox) send(ctx context.Context) error {
	e := s.engine
	if e.config.Remote == "" || len(s.shape.Volumes) > 0 {
		return nil
	}
	if err := e.checkSettled(s.id); err != nil {
		return err
	}
	now := s.current()
	err := e.shareAuthority(ctx, now.settings.Authority)
	if err == nil {
		err = e.shelf.Send(ctx, s.id, remote.Parcel{After: now.settings.Claimed, Secrets: e.sealedSecrets(now.policy)})
	}
	if errors.Is(err, api.ErrNotFound) {
		return s.storedError(err)
	}
	if err != nil {
		return fmt.Errorf("sandbox %s is suspended, but has not reached the remote store; suspend it again to retry: %w", s.id, err)
	}
	s.setGeneration(unread)
	return nil
}

// storedError closes the handle if err, from the shelf, says that the sandbox is
// gone. The caller has the turn.
func (s *Sandbox) storedError(err error) error {
	if errors.Is(err, api.ErrNotFound) {
		return errors.Join(fmt.Errorf("sandbox %w: it was resumed or removed elsewhere", err), s.drop())
	}
	return storeError("sandbox", err)
}

// A starter gives next a run. It must call claim before the guest runs.
type starter func(ctx context.Context, next *status, claim func() error) error

// replaceStored returns the stored status that a suspended sandbox has with the run that start
// makes, for the caller to enter. The caller has the turn.
func (s *Sandbox) replaceStored(ctx context.Context, start starter) (next status, err error) {
	var failure error
	err = s.engine.shelf.Take(ctx, s.id, func(entry *remote.Entry, claim func() error) error {
		next, failure = s.startInPlace(ctx, entry, start, func() error {
			err := claim()
			if err == nil {
				s.setGeneration("")
			}
			return err
		})
		return failure
	})
	if err != nil && !errors.Is(err, failure) {
		return next, s.storedError(err)
	}
	return next, err
}

// startInPlace returns a run once the local copy, which the caller has locked, is
// gone. Until then it is the copy that a crash leaves in force.
func (s *Sandbox) startInPlace(ctx context.Context, entry *remote.Entry, start starter, claim func() error) (status, error) {
	local := s.engine.store
	if err := s.engine.checkSettled(s.id); err != nil {
		return status{}, err
	}
	m, err := local.Stat(store.Suspended, s.id)
	if err != nil {
		return status{}, storeError("sandbox", err)
	}
	saved, err := decodeSettings(m)
	if err != nil || !sameSize(&m.Shape, &s.shape) {
		return status{}, fmt.Errorf("sandbox %q: its settings are %w", s.id, api.ErrCorrupt)
	}
	next := s.current().reloaded(saved).withSealed(entry.Secrets)
	s.set(next)
	next.settings.Tenure, next.recovered, next.checkpointed = "", m.Checkpoint, time.Time{}
	if s.engine.fleet != nil {
		next.settings.Claimed = cmp.Or(entry.Generation, saved.Claimed)
	}
	if m.Checkpoint {
		next.settings.WentBack = m.Created
	}

	if err = start(ctx, &next, claim); next.run == nil {
		return status{}, err
	}
	if err == nil {
		next.settings.Life.run()
		err = s.ledger.write(next)
	}
	if err == nil {
		err = s.removeLocalCopy()
	}
	if err != nil {
		return status{}, errors.Join(err, next.run.close(), s.ledger.write(s.current()))
	}
	return next, nil
}

func (s *Sandbox) removeLocalCopy() error {
	err := s.engine.store.Remove(store.Suspended, s.id)
	if err == nil {
		return nil
	}
	if _, gone := s.engine.store.Stat(store.Suspended, s.id); errors.Is(gone, api.ErrNotFound) {
		return nil // only its space was not freed
	}
	return err
}

func sameSize(a, b *store.Shape) bool {
	return a.CPUs == b.CPUs && a.Memory == b.Memory && a.Disk == b.Disk && a.Network == b.Network
}
