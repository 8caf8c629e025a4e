package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// Restart boots the sandbox afresh on its own disk, with the engine's kernel and agent.
func (s *Sandbox) Restart(ctx context.Context) error {
	err := s.transition(ctx, restart, func(ctx context.Context, now status) error {
		if now.state != api.Suspended && s.ledger.keptDisk() == "" {
			return fmt.Errorf("%w: cannot restart this sandbox unless it is suspended, since no durable engine of this release started it", api.ErrState)
		}
		if _, err := s.engine.machines(); err != nil {
			return err
		}
		admitted, err := s.admitUnlessAlive(now)
		if err != nil {
			return err
		}
		defer admitted.release()

		var next status
		if now.state == api.Suspended {
			next, err = s.replaceStored(ctx, s.rebootSuspended)
		} else {
			next, err = s.rebootKept(ctx, now)
		}
		if err != nil {
			return fmt.Errorf("restart sandbox %s: %w", s.id, err)
		}
		s.enter(restart, next, s.warnOfSecrets(next))
		return nil
	})
	if err == nil {
		s.restartService(ctx)
	}
	return err
}

func (s *Sandbox) rebootSuspended(ctx context.Context, next *status, claim func() error) error {
	from, _, err := s.engine.loadSuspended(s.id)
	if err != nil {
		return err
	}
	defer from.Release()
	if err := s.reboot(ctx, next, from); err != nil {
		return err
	}
	return claim()
}

// rebootKept returns a stored status with a new run. After an error the sandbox has ended.
func (s *Sandbox) rebootKept(ctx context.Context, now status) (next status, err error) {
	if now.state != api.Ended {
		defer s.holdRoom().release()
		s.stopForRestart(ctx, now)
		defer func() {
			if err != nil {
				s.recordEnd(status{cause: fmt.Errorf("its restart failed: %w", err), settings: now.settings, policy: now.policy})
			}
		}()
	}
	if now.run != nil {
		// This frees its volumes.
		if err := now.run.close(); err != nil && now.state != api.Ended {
			return next, err
		}
	}
	from, err := s.engine.store.KeptDisk(s.ledger.keptDisk()).Salvage(s.shape.Disk, s.engine.wayTo)
	if err != nil {
		return next, err
	}
	defer from.Release()
	next = now
	if err := s.reboot(ctx, &next, from); err != nil {
		return next, err
	}
	if err := s.ledger.write(next); err != nil {
		return next, errors.Join(err, next.run.close())
	}
	return next, nil
}

func (s *Sandbox) stopForRestart(ctx context.Context, now status) {
	old := now.run
	if now.state == api.Running || old.Resume(ctx, false) == nil {
		// A guest that has hung still has what it had synced.
		_, _ = old.Ask(ctx, &protocol.Request{Op: protocol.OpFinish})
	}
	// It has no process for a moment, and whoever waits for its end must not see one.
	now.state, now.run = api.Suspended, nil
	s.set(now)
	old.Kill(errRestarted)
}

// reboot boots a guest on the root and the disk of from.
func (s *Sandbox) reboot(ctx context.Context, next *status, from *store.Snapshot) error {
	files := &bootFiles{root: from.RootDisk.Retain(), rootName: "of sandbox " + s.id}
	defer files.release()
	if err := s.engine.openAssets(files); err != nil {
		return err
	}
	shape := s.shape
	shape.CPUModel, shape.Volumes = s.Info().CPUModel, slices.Clone(shape.Volumes)
	for i := range shape.Volumes {
		shape.Volumes[i].Generation = "" // a new kernel remembers nothing of them
	}
	if _, err := s.engine.host.CPU(&shape); errors.Is(err, api.ErrCPU) {
		shape.CPUModel = s.engine.config.CPUModel
	}
	used := files.unbooted(shape)
	used.Disk = from.Disk
	return s.start(ctx, next, used, files, false)
}
