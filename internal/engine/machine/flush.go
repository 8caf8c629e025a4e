package machine

import (
	"context"
	"errors"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// CanSync reports whether the guest's agent can write out its files.
func (m *Machine) CanSync() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.chain.Agent >= protocol.VersionSync
}

// SyncPaused has a paused guest write out its files, if its agent can. Only its kernel and its
// agent run for that, since its workload stays frozen.
func (m *Machine) SyncPaused(ctx context.Context) error {
	if !m.paused || !m.frozen || !m.CanSync() || m.Held() {
		return nil
	}
	if _, err := m.call(&control.Message{Op: control.OpResume}, m.host.Timeout); err != nil {
		return err
	}
	// As in Sync, the guest's own writes can fill the host's disk.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	m.onHold.Store(&cancel)
	_, unsynced := m.Ask(ctx, &protocol.Request{Op: protocol.OpSync})
	_, err := m.call(&control.Message{Op: control.OpPause}, m.host.Timeout)
	return errors.Join(unsynced, err)
}

// SnapshotSynced takes a snapshot whose disk has all that the workload had written at one moment,
// if the agent can sync. The guest goes on as it was.
func (m *Machine) SnapshotSynced(ctx context.Context) (taken *store.Snapshot, err error) {
	if !m.paused {
		m.Sync(ctx) // so that little is left for the pause
		defer func() {
			if failure := m.Resume(ctx, false); failure != nil && err == nil {
				taken.Release()
				taken, err = nil, failure
			}
		}()
		if err := m.Pause(ctx); err != nil {
			return nil, err
		}
	}
	if err := m.SyncPaused(ctx); err != nil {
		return nil, err
	}
	taken, _, err = m.Snapshot(ctx, true)
	return taken, err
}
