package bulkhead

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-vm/bulkhead/internal/storage/remote"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// The handle of a suspended sandbox is only a view of what is stored, which other
// processes and hosts may change or take. This file finds them and keeps them fresh.

// ErrNoRemote means that a call needs [Config.Remote].
var ErrNoRemote = remote.ErrNoRemote

// ErrRemoteKey means that [Config.RemoteKeyFile] is missing, or is not that of the store's other hosts.
var ErrRemoteKey = remote.ErrKey

// unread is the generation of a handle that has yet to read the remote store.
const unread = "?"

func (e *Engine) openShelf() (err error) {
	c := &e.config
	e.shelf, err = remote.Open(e.store, remote.Config{
		Location: c.Remote, KeyFile: c.RemoteKeyFile, Timeout: c.Timeout, Check: checkTravelled,
		AccessKey: c.RemoteCredentials.AccessKey, SecretKey: c.RemoteCredentials.SecretKey, SessionToken: c.RemoteCredentials.SessionToken,
	})
	if err != nil {
		return fmt.Errorf("%w remote store: %w", ErrInvalid, err)
	}
	return nil
}

// checkTravelled holds what came from the remote store to the bounds of a Spec.
func checkTravelled(m *store.Manifest) error {
	saved, err := decodeSettings(m)
	if err != nil {
		return err
	}
	spec := Spec{Checkpoints: saved.Checkpoints, Labels: saved.Labels}
	if spec.check() != nil || m.Shape.Network != (saved.Policy != nil) {
		return fmt.Errorf("its settings are %w", ErrCorrupt)
	}
	return nil
}

// CheckRemote returns why [Config.Remote] cannot be used now, or nil. [Open] does
// not reach for it, so that sandboxes are adopted even while it is down.
func (e *Engine) CheckRemote(ctx context.Context) error {
	ctx, end, err := e.begin(ctx)
	if err != nil {
		return err
	}
	defer end()
	return e.shelf.Ping(ctx)
}

// PruneRemote removes the layers in [Config.Remote] that no suspended sandbox
// uses, and says how many. It is safe while any host suspends, resumes or prunes.
func (e *Engine) PruneRemote(ctx context.Context) (layers int, err error) {
	ctx, end, err := e.begin(ctx)
	if err != nil {
		return 0, err
	}
	defer end()
	return e.shelf.Prune(ctx)
}

// Sandbox returns one of this engine's sandboxes, or a suspended one from the
// state folder or the remote store. If another engine has resumed or removed a
// suspended one, its handle here is closed and the error is [ErrNotFound].
func (e *Engine) Sandbox(id string) (*Sandbox, error) {
	ctx, end, err := e.begin(context.Background())
	if err != nil {
		return nil, err
	}
	defer end()
	return e.find(ctx, id)
}

func (e *Engine) handle(id string) *Sandbox {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.sandboxes[id]
}

func (e *Engine) find(ctx context.Context, id string) (*Sandbox, error) {
	if box := e.handle(id); box != nil {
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
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.sandboxes[id] == nil {
		box := e.newSandbox(id, entry.Shape, saved)
		box.state, box.generation, e.sandboxes[id] = Suspended, entry.Generation, box
	}
	return e.sandboxes[id], nil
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
	if s.State() != Suspended {
		return nil
	}
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	default:
		return nil // whatever has the turn reads it too
	}
	if s.State() != Suspended {
		return nil
	}
	return s.reread(ctx)
}

// reread is refresh, for a caller that has the turn.
func (s *Sandbox) reread(ctx context.Context) error {
	entry, saved, err := s.engine.readSuspended(ctx, s.id)
	if err == nil {
		s.reload(saved)
		s.setGeneration(entry.Generation)
	}
	if errors.Is(err, ErrNotFound) {
		return errors.Join(err, s.drop())
	}
	return nil
}

func (s *Sandbox) setGeneration(generation string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.generation = generation
}

// Sandboxes returns this engine's sandboxes and the suspended ones, oldest first.
// If some cannot be read, it returns the others along with the error. It lists the
// remote store once and reads only what is new there, so labels that another host
// has changed show after [Engine.Sandbox].
func (e *Engine) Sandboxes() ([]*Sandbox, error) {
	ctx, end, err := e.begin(context.Background())
	if err != nil {
		return nil, err
	}
	defer end()
	stored, err := e.shelf.List(ctx)
	listed := err == nil
	for _, box := range e.handles() {
		box.mu.Lock()
		state, generation := box.state, box.generation
		box.mu.Unlock()
		if state != Suspended || !listed || slices.Contains(stored[box.id], generation) {
			delete(stored, box.id)
		} else {
			stored[box.id] = nil
		}
	}
	var mu sync.Mutex
	var group errgroup.Group
	group.SetLimit(16)
	for id := range stored {
		group.Go(func() error {
			if _, failure := e.find(ctx, id); !errors.Is(failure, ErrNotFound) {
				mu.Lock()
				defer mu.Unlock()
				err = errors.Join(err, failure)
			}
			return nil
		})
	}
	_ = group.Wait() // none fails
	boxes := e.handles()
	slices.SortFunc(boxes, func(a, b *Sandbox) int { return a.created.Compare(b.created) })
	return boxes, err
}

// send moves a suspended sandbox to the remote store, if that is where it belongs.
// The caller has the turn.
func (s *Sandbox) send(ctx context.Context) error {
	if s.engine.config.Remote == "" || len(s.shape.Volumes) > 0 {
		return nil
	}
	if err := s.checkSettled(); err != nil {
		return err
	}
	err := s.shareAuthority(ctx)
	if err == nil {
		err = s.engine.shelf.Send(ctx, s.id)
	}
	if errors.Is(err, ErrNotFound) {
		return s.storedError(err)
	} else if err != nil {
		return fmt.Errorf("sandbox %s is suspended, but has not reached the remote store; suspend it again to retry: %w", s.id, err)
	}
	s.setGeneration(unread)
	return nil
}

// storedError closes the handle if err, from the shelf, says that the sandbox is
// gone. The caller has the turn.
func (s *Sandbox) storedError(err error) error {
	if errors.Is(err, ErrNotFound) {
		return errors.Join(fmt.Errorf("sandbox %w: it was resumed or removed elsewhere", err), s.drop())
	}
	return storeError("sandbox", err)
}

// replaceStored turns a suspended sandbox into the run that start makes. start
// must call claim before the guest runs. The caller has the turn.
func (s *Sandbox) replaceStored(ctx context.Context, start func(claim func() error) (*run, error)) (r *run, err error) {
	var failure error
	err = s.engine.shelf.Take(ctx, s.id, func(claim func() error) error {
		r, failure = s.startInPlace(start, func() error {
			err := claim()
			if err == nil {
				s.setGeneration("")
			}
			return err
		})
		return failure
	})
	if err != nil && !errors.Is(err, failure) {
		return nil, s.storedError(err)
	}
	return r, err
}

// startInPlace returns a run once the local copy, which the caller has locked, is
// gone. Until then it is the copy that a crash leaves in force.
func (s *Sandbox) startInPlace(start func(claim func() error) (*run, error), claim func() error) (*run, error) {
	if err := s.checkSettled(); err != nil {
		return nil, err
	}
	local := s.engine.store
	m, err := local.Stat(store.Suspended, s.id)
	if err != nil {
		return nil, storeError("sandbox", err)
	}
	saved, err := decodeSettings(m)
	if err != nil || !sameSize(&m.Shape, &s.shape) {
		return nil, fmt.Errorf("sandbox %q: its settings are %w", s.id, ErrCorrupt)
	}
	s.reload(saved)
	r, err := start(claim)
	if err != nil {
		return nil, err
	}
	if err = s.record(r, false); err == nil {
		if err = local.Remove(store.Suspended, s.id); err == nil {
			return r, nil
		}
		if _, gone := local.Stat(store.Suspended, s.id); errors.Is(gone, ErrNotFound) {
			return r, nil // only its space was not freed
		}
	}
	return nil, errors.Join(err, r.close(), s.record(nil, false))
}

func sameSize(a, b *store.Shape) bool {
	return a.CPUs == b.CPUs && a.Memory == b.Memory && a.Disk == b.Disk && a.Network == b.Network
}
