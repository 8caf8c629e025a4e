package engine

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/assets"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// SuspendFiles is Suspend, but stores no memory, so that the next resume is a fresh boot. One that
// is parked already stays as it is. If the guest cannot write out its files, it goes on running.
func (s *Sandbox) SuspendFiles(ctx context.Context) (parked bool, err error) {
	err = s.transition(ctx, suspend, func(ctx context.Context, now status) error {
		parked = !now.settings.Life.IsParked()
		if !parked {
			return s.suspend(ctx, now, causeAsked, nil)
		}
		return s.suspendFiles(ctx, now, causeAsked)
	})
	return parked, err
}

func (s *Sandbox) suspendFiles(ctx context.Context, now status, why string) error {
	// What the guest has yet to write out is only in its memory.
	if _, err := s.resume(ctx, now); err != nil {
		return err
	}
	now = s.settleEnd()
	if err := now.allows(suspend.verb, api.Running); err != nil {
		return err
	}
	if _, err := now.run.Ask(ctx, &protocol.Request{Op: protocol.OpSync}); err != nil {
		return fmt.Errorf("%w: the guest did not write out its files, so its memory must be kept: %w", api.ErrState, err)
	}
	return s.suspend(ctx, now, why, func(life *Life) {
		life.park()
		life.FilesOnly = true
	})
}

// suspendAtDeadline keeps the memory too, if the files cannot be had without it.
func (s *Sandbox) suspendAtDeadline(ctx context.Context, now status) error {
	if now.settings.Life.FilesOnTimeout {
		err := s.suspendFiles(ctx, now, causeTimeout)
		now = s.settleEnd()
		if err == nil || now.settings.Life.IsParked() || now.allows(suspend.verb, suspend.from...) != nil {
			return err
		}
		s.engine.log.Warn("a sandbox is suspended with its memory", "sandbox", s.id, "error", err)
	}
	return s.suspend(ctx, now, causeTimeout, (*Life).park)
}

// shelveDisk stores a sandbox that has ended as if SuspendFiles had. The caller has the turn.
func (s *Sandbox) shelveDisk(now status) error {
	e := s.engine
	if now.run != nil {
		_ = now.run.close() // it has ended, and says why again
	}
	stored, err := e.store.KeptDisk(s.ledger.keptDisk()).Salvage(s.shape.Disk, e.wayTo)
	if err != nil {
		return err
	}
	defer stored.Release()
	if stored.AgentDisk, err = store.OpenForeign(e.wayTo(e.asset(assets.Agent))); err != nil {
		return err
	}
	next := status{settings: now.settings, policy: now.policy, state: api.Suspended}
	next.settings.Life.park()
	next.settings.Life.FilesOnly = true
	stored.Manifest = store.Manifest{
		Shape: s.shape, Agent: protocol.Version, Created: time.Now().UTC(), Sandbox: s.id, Settings: next.settings.encode(), Tenure: next.settings.Tenure,
	}
	if err := dropMemory(e.store, stored); err != nil {
		return err
	}
	if err := e.store.Commit(store.Suspended, s.id, stored); err != nil {
		return err
	}
	s.enter(salvage, next, causeDrain)
	return s.ledger.write(next)
}

// dropMemory leaves a snapshot with a memory of zeros, and a state that no VMM takes.
func dropMemory(home *store.Store, n *store.Snapshot) error {
	empty, err := home.Make(func(out *os.File) error { return layer.WriteTable(int(out.Fd()), n.Shape.Memory, nil) })
	if err != nil {
		return err
	}
	for _, f := range n.Memory {
		f.Release()
	}
	n.Memory, n.State, n.Network = []*store.File{empty}, []byte("files only"), nil
	return nil
}
