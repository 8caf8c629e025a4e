package bulkhead

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

var errRestarted = fmt.Errorf("%w: the sandbox was restarted", ErrState)

// Restart boots the sandbox afresh on its own disk, with the engine's kernel and agent. It
// keeps its ID, files, volumes, settings and policy, and loses its memory and processes.
//
// One that has ended has what its guest had synced, whether it crashed or the host lost
// power. That, and restarting one that is running or paused, needs [Config.Durable]. A
// suspended one can be restarted on any engine, which is the way out of [ErrCPU]: if this
// host lacks its CPU model, it gets the engine's. After an error, Restart can be tried again.
func (s *Sandbox) Restart(ctx context.Context) error {
	return s.transition(ctx, "restart", anyOpen, func(ctx context.Context, state State, old *run) (err error) {
		if state != Suspended && s.kept.Disk == "" {
			return fmt.Errorf("%w: cannot restart this sandbox unless it is suspended, since no durable engine of this release started it", ErrState)
		}
		if _, err := s.engine.machines(); err != nil {
			return err
		}
		var r *run
		if state == Suspended {
			r, err = s.rebootSuspended(ctx)
		} else {
			r, err = s.rebootKept(ctx, state, old)
		}
		if err != nil {
			return fmt.Errorf("restart sandbox %s: %w", s.id, err)
		}
		s.enter(Running, r)
		s.warnOfSecrets()
		return nil
	})
}

func (s *Sandbox) rebootSuspended(ctx context.Context) (*run, error) {
	return s.replaceStored(ctx, func(claim func() error) (*run, error) {
		from, _, err := s.engine.load(store.Suspended, "sandbox", s.id)
		if err != nil {
			return nil, err
		}
		defer from.Release()
		r, err := s.reboot(ctx, from)
		if err != nil {
			return nil, err
		}
		if err := claim(); err != nil {
			return nil, errors.Join(err, r.close())
		}
		return r, nil
	})
}

func (s *Sandbox) rebootKept(ctx context.Context, state State, old *run) (r *run, err error) {
	if state != Ended {
		if state == Running || old.Resume(ctx, old.renew) == nil {
			// A guest that has hung still has what it had synced.
			_, _ = old.Ask(ctx, &protocol.Request{Op: protocol.OpFinish})
		}
		// It has no process for a moment, and whoever waits for its end must not see one.
		s.enter(Suspended, nil)
		old.Kill(errRestarted)
		defer func() {
			if err != nil {
				s.endWith(fmt.Errorf("its restart failed: %w", err))
			}
		}()
	}
	if old != nil {
		// This frees its volumes.
		if err := old.close(); err != nil && state != Ended {
			return nil, err
		}
	}
	from, err := s.engine.store.KeptDisk(s.kept.Disk).Salvage(s.shape.Disk)
	if err != nil {
		return nil, err
	}
	defer from.Release()
	if r, err = s.reboot(ctx, from); err != nil {
		return nil, err
	}
	if err := s.record(r, false); err != nil {
		return nil, errors.Join(err, r.close())
	}
	return r, nil
}

// reboot boots a guest on the root and the disk of from.
func (s *Sandbox) reboot(ctx context.Context, from *store.Snapshot) (*run, error) {
	files := &bootFiles{root: from.RootDisk.Retain(), rootName: "of sandbox " + s.id}
	defer files.release()
	if err := s.engine.openAssets(files); err != nil {
		return nil, err
	}
	shape := s.shape
	shape.Volumes = slices.Clone(shape.Volumes)
	for i := range shape.Volumes {
		shape.Volumes[i].Generation = "" // a new kernel remembers nothing of them
	}
	if _, err := s.engine.host.CPU(&shape); errors.Is(err, ErrCPU) {
		shape.CPUModel = s.engine.config.CPUModel
	}
	used := files.unbooted(shape)
	used.Disk = from.Disk
	r, err := s.start(ctx, used, files, false)
	if err == nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.shape.CPUModel = shape.CPUModel
	}
	return r, err
}
