package engine

import (
	"context"
	"errors"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/bootcache"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// warmSnapshot has spares prepare for a stored snapshot, now and after each create from it.
func (e *Engine) warmSnapshot(ctx context.Context, host *machine.Host, name string) error {
	from, saved, err := e.loadSnapshot(ctx, name)
	if errors.Is(err, api.ErrNotFound) {
		return nil // it may yet be taken
	}
	if err != nil {
		return err
	}
	defer from.Release()
	prefault, known := host.Favoured(&from.Manifest)
	if !known {
		if prefault, err = e.tryCopy(ctx, from, saved); err != nil {
			// The hints only save time, and a create says what is wrong.
			e.log.Debug("could not try a snapshot", "snapshot", name, "error", err)
		}
		host.Favour(&from.Manifest, prefault)
	}
	host.Expect(&machine.Options{From: from, Prefault: prefault})
	if _, err := e.snapshots.stat(name); err != nil {
		return host.Forget(&from.Manifest) // it was removed meanwhile
	}
	return nil
}

// tryCopy runs a copy for a moment, where it can reach nothing, and returns the pages that it wrote.
func (e *Engine) tryCopy(ctx context.Context, from *store.Snapshot, saved settings) ([]byte, error) {
	admitted, err := e.admit(1, from.Shape.Memory)
	if err != nil {
		return nil, err
	}
	defer admitted.release()
	trial := status{settings: saved}
	if from.Shape.Network {
		closed, err := compilePolicy(&api.Policy{})
		if err != nil {
			return nil, err
		}
		trial = trial.withPolicy(closed)
	}
	box := e.newSandbox(store.NewID(), from.Shape, saved.Created)
	box.events, box.ledger.transient = nil, true
	if err := box.start(ctx, &trial, from, nil, false); err != nil {
		return nil, err
	}
	defer func() { _ = trial.run.close() }() // the hints are whole by then
	return bootcache.TryFirstUse(ctx, trial.run.Machine)
}

// prefaultOf returns the pages that a copy is about to write, if they are known.
func prefaultOf(host *machine.Host, from *store.Snapshot) []byte {
	if prefault, ok := host.Favoured(&from.Manifest); ok {
		return prefault
	}
	return bootcache.Prefault(from)
}

// forgetSnapshot follows a removal, so that no spare keeps the snapshot's space in use.
func (e *Engine) forgetSnapshot(m *store.Manifest) {
	e.hostMu.Lock()
	host := e.host
	e.hostMu.Unlock()
	_, done, closed := e.begin(context.Background())
	if closed != nil {
		return
	}
	defer done()
	if host == nil {
		return
	}
	if err := host.Forget(m); err != nil {
		e.log.Warn("could not make a spare, so creates will be slower", "error", err)
	}
}
