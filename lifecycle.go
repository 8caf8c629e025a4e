package bulkhead

import (
	"context"
	"errors"
	"fmt"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine/phase"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// tend takes a run's checkpoints, and frees what it holds once it has ended.
func (s *Sandbox) tend(r *run) {
	s.takeCheckpoints(r)
	<-r.Done()
	_ = r.close() // Close reports this
	if cause := r.Err(); !errors.Is(cause, ErrClosed) && !errors.Is(cause, ErrState) {
		s.engine.config.Logger.Info("a sandbox changed state", "sandbox", s.id, "state", Ended, "error", cause)
		if s.engine.liveDir != "" {
			// If the engine is closing, that records it.
			_ = s.transition(context.Background(), "", []State{Ended}, func(_ context.Context, _ State, latest *run) error {
				if latest == r {
					s.recordEnd(r.KeptDisk())
				}
				return nil
			})
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.announce()
}

// transition runs change with the turn, if the sandbox is in one of from.
func (s *Sandbox) transition(ctx context.Context, action string, from []State, change func(context.Context, State, *run) error) error {
	ctx, end, err := s.engine.begin(ctx)
	if err != nil {
		return err
	}
	defer end()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.life, func() { cancel(ErrClosed) })()
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	r, err := s.in(action, from...)
	if err != nil {
		return err
	}
	return change(ctx, s.State(), r)
}

// launch gives a new sandbox its first run, and hands it to the engine.
func (s *Sandbox) launch(ctx context.Context, from *store.Snapshot, files *bootFiles) (*Sandbox, error) {
	r, err := s.start(ctx, from, files, false)
	if err != nil {
		return nil, err
	}
	if err := s.record(r, false); err != nil {
		return nil, errors.Join(err, r.close())
	}
	s.register(Running, r, nil)
	return s, nil
}

// register hands a new handle to the engine. cause is for one that has ended.
func (s *Sandbox) register(state State, r *run, cause error) {
	s.cause = cause
	s.enter(state, r)
	s.engine.mu.Lock()
	defer s.engine.mu.Unlock()
	s.engine.sandboxes[s.id] = s
	delete(s.engine.awaited, s.id)
}

// Pause stops the sandbox where it is. Its clock is right when it resumes.
// Pausing a paused sandbox does nothing.
func (s *Sandbox) Pause(ctx context.Context) error {
	return s.transition(ctx, "pause", alive, func(ctx context.Context, state State, r *run) error {
		if state == Paused {
			return nil
		}
		if err := r.Pause(ctx); err != nil {
			return err
		}
		s.enter(Paused, r)
		return s.record(r, true)
	})
}

// Suspend stores the sandbox durably, and frees its process and memory. Its
// streams and connections are cut, but its processes carry on when it resumes,
// under any engine on this state folder. It keeps its volumes to itself. After an
// error it is as it was. Suspending a suspended sandbox does nothing.
//
// With [Config.Remote], one that has no volumes is then moved there, for any host
// to resume. If only that fails it is suspended on this host, and Suspend retries.
func (s *Sandbox) Suspend(ctx context.Context) error {
	return s.transition(ctx, "suspend", []State{Running, Paused, Suspended}, func(ctx context.Context, state State, r *run) error {
		if state != Suspended {
			if err := s.shelve(ctx, state, r); err != nil {
				return err
			}
		}
		return s.send(ctx)
	})
}

func (s *Sandbox) shelve(ctx context.Context, state State, r *run) error {
	r.Sync(ctx) // for a restart, which has only the disks
	snapshot, err := s.capture(ctx, r, true)
	if err == nil {
		defer snapshot.Release()
		snapshot.Settings = s.current().encode()
		if err = r.syncVolumes(s.engine.store); err == nil {
			err = s.engine.store.Commit(store.Suspended, s.id, snapshot)
		}
	}
	if err != nil {
		if state == Running && r.Err() == nil && r.Paused() {
			err = errors.Join(err, r.Resume(ctx, false))
		}
		return fmt.Errorf("suspend the sandbox: %w", err)
	}
	phase.End(ctx, "store")
	s.enter(Suspended, nil)
	r.Kill(errSuspended)
	return errors.Join(r.close(), s.record(nil, false))
}

// Resume sets a paused or suspended sandbox running. If a suspended one cannot be
// restored, it stays suspended. Of the engines that try at once, one succeeds, and
// the others get [ErrInUse] or [ErrNotFound]. Resuming a running sandbox does nothing.
func (s *Sandbox) Resume(ctx context.Context) error {
	return s.transition(ctx, "resume", []State{Running, Paused, Suspended}, func(ctx context.Context, state State, r *run) (err error) {
		if state == Running {
			return nil
		}
		if state == Suspended {
			if err := s.engine.checkMemory(); err != nil {
				return err
			}
			if r, err = s.restoreSuspended(ctx); err != nil {
				return err
			}
			s.enter(Paused, r)
			s.warnOfSecrets()
		} else if err := s.record(r, false); err != nil {
			return err
		}
		return s.unpause(ctx, r)
	})
}

func (s *Sandbox) unpause(ctx context.Context, r *run) error {
	err := r.Resume(ctx, r.renew)
	if r.renew && err != nil {
		// Its workload must not run with another's randomness.
		r.Kill(fmt.Errorf("the restored guest did not take on its identity: %w", err))
	}
	r.renew = false
	s.enter(Running, r)
	return err
}

// restoreSuspended returns a paused run. Nothing in it has touched a volume
// before the stored copy, which remembers the volume as it was, is gone.
func (s *Sandbox) restoreSuspended(ctx context.Context) (*run, error) {
	return s.replaceStored(ctx, func(claim func() error) (*run, error) {
		from, _, err := s.engine.load(store.Suspended, "sandbox", s.id)
		if err != nil {
			return nil, err
		}
		defer from.Release()
		// The claim comes last, so a host that cannot run it leaves it to the others.
		r, err := s.start(ctx, from, nil, true)
		if err == nil {
			if err = claim(); err == nil {
				return r, nil
			}
			err = errors.Join(err, r.close())
		}
		if errors.Is(err, ErrCPU) {
			err = fmt.Errorf("%w; or restart it, which keeps its files", err)
		}
		return nil, fmt.Errorf("resume sandbox %s: %w", s.id, err)
	})
}

// Rollback returns the sandbox to a snapshot that was taken of it, or that it was
// created from, and sets it running. It keeps its ID, settings and policy. Its
// streams and connections are cut. If the snapshot cannot be restored, the
// sandbox is as it was.
func (s *Sandbox) Rollback(ctx context.Context, snapshot string) error {
	return s.transition(ctx, "roll back", anyOpen, func(ctx context.Context, state State, old *run) error {
		from, _, err := s.engine.load(store.Snapshots, "snapshot", snapshot)
		if err != nil {
			return err
		}
		defer from.Release()
		if from.Sandbox != s.id && snapshot != s.current().Origin || !sameSize(&from.Shape, &s.shape) {
			return fmt.Errorf("%w snapshot %q: it is not one of sandbox %s", ErrInvalid, snapshot, s.id)
		}
		var r *run
		if state == Suspended {
			r, err = s.replaceStored(ctx, func(claim func() error) (*run, error) {
				if err := claim(); err != nil {
					return nil, err
				}
				return s.start(ctx, from, nil, false)
			})
		} else if r, err = s.start(ctx, from, nil, false); err == nil {
			if err = s.record(r, false); err != nil {
				err = errors.Join(err, r.close())
			}
		}
		if err != nil {
			return fmt.Errorf("restore snapshot %q: %w", snapshot, err)
		}
		s.enter(Running, r)
		if old == nil {
			return nil
		}
		old.Kill(errRolledBack)
		return old.close()
	})
}

// Close ends the sandbox and frees all that it holds, once its volumes are written
// out. What is stored stays: its snapshots, and itself if it is suspended. Closing
// twice does nothing.
func (s *Sandbox) Close() error {
	s.end()
	if r, _ := s.in("", alive...); r != nil && !hasWriter(&s.shape) {
		r.Kill(ErrClosed) // which cuts short whatever has the turn
	}
	s.turn <- struct{}{}
	defer func() { <-s.turn }()

	state := s.State()
	if state == Closed {
		return nil // the ID may have another handle by now, or another engine
	}
	r, _ := s.in("", anyOpen...)
	if r == nil {
		return s.drop()
	}
	s.enter(Closed, nil)
	var err error
	if state != Ended && hasWriter(&s.shape) {
		err = finishVolumes(r, state)
	}
	return errors.Join(err, s.drop(), r.close())
}

// drop closes the handle, and has the engine forget it. The caller has the turn.
func (s *Sandbox) drop() error {
	s.end()
	s.leftStored = s.State() == Suspended
	s.enter(Closed, nil)
	err := s.forget()
	s.engine.mu.Lock()
	defer s.engine.mu.Unlock()
	if s.engine.sandboxes[s.id] == s {
		delete(s.engine.sandboxes, s.id)
	}
	return err
}

func finishVolumes(r *run, state State) (err error) {
	ctx := context.Background()
	if state == Paused {
		err = r.Resume(ctx, r.renew)
	}
	if err == nil {
		_, err = r.Ask(ctx, &protocol.Request{Op: protocol.OpFinish})
	}
	if err != nil {
		return fmt.Errorf("the last writes to its volumes may be lost: %w", err)
	}
	return nil
}

// Remove closes the sandbox, and removes its suspended state and its checkpoints.
// Snapshots that were asked for stay. If another engine has resumed it, that one
// keeps it, and the error is [ErrNotFound].
func (s *Sandbox) Remove() error {
	ctx, end, err := s.engine.begin(context.Background())
	if err != nil {
		return err
	}
	defer end()
	err = s.Close()
	s.turn <- struct{}{}
	defer func() { <-s.turn }()
	if s.leftStored {
		if failure := s.checkSettled(); failure != nil {
			return errors.Join(err, failure)
		}
		if failure := s.engine.shelf.Remove(ctx, s.id); failure != nil {
			return errors.Join(err, storeError("sandbox", failure))
		}
		s.leftStored = false
	}
	if s.current().Checkpoints.Every != 0 {
		err = errors.Join(err, s.pruneCheckpoints(0))
	}
	return err
}
