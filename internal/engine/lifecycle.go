package engine

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/phase"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// Why a sandbox was suspended or removed, as its notice has it.
const (
	causeAsked    = "asked"
	causeTimeout  = "timeout"
	causeIdle     = "idle"
	causeDrain    = "drain"
	causePressure = "memory pressure"
)

// launch gives a new sandbox its first run, and hands it to the engine.
func (s *Sandbox) launch(ctx context.Context, next status, from *store.Snapshot, files *bootFiles, detail string) error {
	s.takeTurn()
	defer s.yield()
	if err := s.start(ctx, &next, from, files, false); err != nil {
		return err
	}
	// No pull or boot counts against its time.
	next.settings.Life.Grant(next.settings.Life.Timeout)
	if err := s.commit(create, next, detail); err != nil {
		return errors.Join(err, next.run.close())
	}
	return nil
}

// Pause stops the sandbox where it is.
func (s *Sandbox) Pause(ctx context.Context) error {
	return s.transition(ctx, pause, func(ctx context.Context, now status) error {
		if now.state == api.Paused {
			return nil
		}
		if err := now.run.Pause(ctx); err != nil {
			return err
		}
		now.paused = time.Now()
		if err := s.commit(pause, now, ""); err != nil {
			return errors.Join(err, now.run.Resume(ctx, false))
		}
		return nil
	})
}

// Suspend stores the sandbox, and stops its deadline. It reports whether that was news.
func (s *Sandbox) Suspend(ctx context.Context) (parked bool, err error) {
	err = s.transition(ctx, suspend, func(ctx context.Context, now status) error {
		parked = !now.settings.Life.IsParked()
		return s.suspend(ctx, now, causeAsked, (*Life).park)
	})
	return parked, err
}

// suspend changes the clock in the same commit, unless stop is nil. For a sandbox that is
// suspended already, it finishes any move to the remote store.
func (s *Sandbox) suspend(ctx context.Context, now status, why string, stop func(*Life)) (err error) {
	next := now
	if stop != nil {
		stop(&next.settings.Life)
	}
	switch {
	case now.state != api.Suspended:
		err = s.shelve(ctx, next, why)
	case next.settings.Life != now.settings.Life:
		err = s.amend(ctx, amend, now, nil, func(saved *settings) { stop(&saved.Life) })
	}
	if err != nil {
		return err
	}
	return s.send(ctx)
}

// shelve stores a running or paused sandbox in the state folder. After an error it is as it was.
func (s *Sandbox) shelve(ctx context.Context, next status, why string) error {
	defer s.holdUses()()
	r, wasRunning := next.run, next.state == api.Running
	r.Sync(ctx)           // for a restart, which has only the disks
	_ = r.SyncPaused(ctx) // a guest that will not is in no worse state than before
	stored, err := s.capture(ctx, r, true)
	if err == nil {
		defer stored.Release()
		stored.Settings, stored.Tenure = next.settings.encode(), next.settings.Tenure
		err = r.syncVolumes(s.engine.store)
	}
	if err == nil && next.settings.Life.FilesOnly {
		err = dropMemory(s.engine.store, stored)
	}
	if err == nil {
		err = s.engine.store.Commit(store.Suspended, s.id, stored)
	}
	if err != nil {
		if wasRunning && r.Err() == nil && r.Paused() {
			err = errors.Join(err, r.Resume(ctx, false))
		}
		return fmt.Errorf("suspend the sandbox: %w", err)
	}
	phase.End(ctx, "store")

	next.state, next.run = api.Suspended, nil
	s.enter(suspend, next, why)
	r.Kill(errSuspended)
	return errors.Join(r.close(), s.ledger.write(next))
}

// Resume sets a paused or suspended sandbox running.
func (s *Sandbox) Resume(ctx context.Context) error {
	return s.resumeThen(ctx, func(status) error { return nil })
}

// ResumeAnd is Resume and then Amend, with no deadline able to pass between them. It counts as use.
func (s *Sandbox) ResumeAnd(ctx context.Context, change func(wasParked bool, life *Life, tenant *json.RawMessage)) error {
	return s.resumeThen(ctx, func(before status) error {
		s.countUse(0)
		now := s.settleEnd()
		next := now
		change(before.settings.Life.IsParked(), &next.settings.Life, &next.settings.Tenant)
		if next.settings.Life == now.settings.Life && bytes.Equal(next.settings.Tenant, now.settings.Tenant) {
			return nil
		}
		return s.commit(amend, next, "")
	})
}

// resumeThen calls then in the same turn, with the status from before.
func (s *Sandbox) resumeThen(ctx context.Context, then func(before status) error) error {
	booted := false
	err := s.transition(ctx, resume, func(ctx context.Context, before status) (err error) {
		if booted, err = s.resume(ctx, before); err != nil {
			return err
		}
		return then(before)
	})
	if booted {
		s.restartService(ctx)
	}
	return err
}

// resume reports whether it has booted the guest afresh.
func (s *Sandbox) resume(ctx context.Context, now status) (booted bool, err error) {
	switch now.state {
	case api.Running:
		return false, nil
	case api.Paused:
		// The record comes first, so that an adoption finishes what a crash cuts short.
		next := now
		next.state = api.Running
		if err := s.ledger.write(next); err != nil {
			return false, err
		}
		err := next.run.Resume(ctx, false)
		s.enter(resume, next, "")
		return false, err
	}

	if _, err := s.engine.machines(); err != nil {
		return false, err
	}
	admitted, err := s.admitUnlessAlive(now)
	if err != nil {
		return false, err
	}
	defer admitted.release()
	next, err := s.replaceStored(ctx, func(ctx context.Context, next *status, claim func() error) error {
		booted = next.settings.Life.FilesOnly
		if booted {
			return s.rebootSuspended(ctx, next, claim)
		}
		return s.restoreSuspended(ctx, next, claim)
	})
	if err != nil {
		return false, err
	}
	if booted {
		s.enter(resume, next, s.warnOfSecrets(next))
		return true, nil
	}
	if err = next.run.Resume(ctx, true); err != nil {
		// Its workload must not run with another's randomness.
		next.run.Kill(fmt.Errorf("the restored guest did not take on its identity: %w", err))
		<-next.run.Done()
	}
	s.enter(resume, next, s.warnOfSecrets(next))
	if next.recovered {
		s.notify(api.NoticeRecovered, next.settings.WentBack.Format(time.RFC3339Nano))
	}
	return false, err
}

// restoreSuspended starts a paused run. Nothing in it has touched a volume before the stored
// copy, which remembers the volume as it was, is gone.
func (s *Sandbox) restoreSuspended(ctx context.Context, next *status, claim func() error) error {
	from, _, err := s.engine.loadSuspended(s.id)
	if err != nil {
		return err
	}
	defer from.Release()
	// The claim comes last, so a host that cannot run it leaves it to the others.
	if err = s.start(ctx, next, from, nil, true); err == nil {
		err = claim()
	}
	if errors.Is(err, api.ErrCPU) {
		err = fmt.Errorf("%w; or restart it, which keeps its files", err)
	}
	if err != nil {
		return fmt.Errorf("resume sandbox %s: %w", s.id, err)
	}
	return nil
}

// Rollback returns the sandbox to one of its snapshots, and sets it running.
func (s *Sandbox) Rollback(ctx context.Context, name string) error {
	return s.transition(ctx, rollBack, func(ctx context.Context, now status) error {
		from, _, err := s.engine.loadSnapshot(ctx, name)
		if err != nil {
			return err
		}
		defer from.Release()
		if from.Sandbox != s.id && name != now.settings.Origin || !sameSize(&from.Shape, &s.shape) {
			return fmt.Errorf("%w snapshot %q: it is not one of sandbox %s", api.ErrInvalid, name, s.id)
		}
		admitted, err := s.admitUnlessAlive(now)
		if err != nil {
			return err
		}
		defer admitted.release()

		next, err := s.restoreOver(ctx, now, from)
		if err != nil {
			return fmt.Errorf("restore snapshot %q: %w", name, err)
		}
		s.enter(rollBack, next, name)
		if now.run == nil {
			return nil
		}
		now.run.Kill(errRolledBack)
		return now.run.close()
	})
}

// restoreOver returns a stored status with a new run. Any old run is still there.
func (s *Sandbox) restoreOver(ctx context.Context, now status, from *store.Snapshot) (status, error) {
	if now.state == api.Suspended {
		return s.replaceStored(ctx, func(ctx context.Context, next *status, claim func() error) error {
			if err := claim(); err != nil {
				return err
			}
			return s.start(ctx, next, from, nil, false)
		})
	}
	next := now
	if err := s.start(ctx, &next, from, nil, false); err != nil {
		return next, err
	}
	if err := s.ledger.write(next); err != nil {
		return next, errors.Join(err, next.run.close())
	}
	return next, nil
}

// Amend changes the sandbox's clock or what the daemon keeps with it. change may be called
// again, with what another host has stored since.
func (s *Sandbox) Amend(ctx context.Context, change func(life *Life, tenant *json.RawMessage)) error {
	return s.transition(ctx, amend, func(ctx context.Context, now status) error {
		return s.amend(ctx, amend, now, nil, func(saved *settings) { change(&saved.Life, &saved.Tenant) })
	})
}

// SetLabels replaces the sandbox's labels.
func (s *Sandbox) SetLabels(ctx context.Context, labels map[string]string) error {
	if err := checkLabels(labels); err != nil {
		return err
	}
	return s.transition(ctx, amend, func(ctx context.Context, now status) error {
		return s.amend(ctx, amend, now, nil, func(saved *settings) { saved.Labels = maps.Clone(labels) })
	})
}

// amend commits a change to the settings, with a new policy unless that is nil.
func (s *Sandbox) amend(ctx context.Context, a action, now status, policy *compiledPolicy, change func(*settings)) error {
	next := now
	change(&next.settings)
	if now.state == api.Suspended {
		// Another process may have changed the rest.
		err := s.engine.shelf.Amend(ctx, s.id, s.engine.sealedSecrets(policy), func(m *store.Manifest) ([]byte, error) {
			latest, err := decodeSettings(m)
			change(&latest)
			next = now.reloaded(latest)
			return latest.encode(), err
		})
		if err != nil {
			return s.storedError(err)
		}
	}
	next.policy = cmp.Or(policy, next.policy)
	if now.state != api.Suspended {
		if err := s.amendCheckpoint(ctx, next); err != nil {
			return err
		}
		return s.commit(a, next, "")
	}
	// The stored copy has been the commit. Only its secrets are left to keep.
	s.enter(a, next, "")
	return s.ledger.write(next)
}
