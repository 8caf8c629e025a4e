package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// Snapshot stores a running or paused sandbox durably, and lets it go on.
func (s *Sandbox) Snapshot(ctx context.Context, options api.SnapshotOptions) (api.Snapshot, error) {
	done, err := s.use(ctx, false)
	if err != nil {
		return api.Snapshot{}, err
	}
	defer done()
	return s.snapshot(ctx, options, false)
}

func (s *Sandbox) snapshot(ctx context.Context, options api.SnapshotOptions, checkpoint bool) (info api.Snapshot, err error) {
	e, name := s.engine, cmp.Or(options.Name, store.NewID())
	if err := checkLabels(options.Labels); err != nil {
		return info, err
	}
	if hasWriter(&s.shape) {
		return info, api.ErrWritableVolume
	}
	if _, err := e.store.Stat(store.Snapshots, name); err == nil {
		return info, fmt.Errorf("snapshot %q %w", name, api.ErrExists)
	} else if errors.Is(err, store.ErrName) {
		return info, storeError("snapshot", err)
	}
	err = s.transition(ctx, snapshot, func(ctx context.Context, now status) error {
		taken, err := s.capture(ctx, now.run, false)
		if err != nil {
			return fmt.Errorf("take a snapshot: %w", err)
		}
		defer taken.Release()
		saved := now.settings
		saved.Life, saved.Tenant = Life{}, nil
		if options.Labels != nil {
			saved.Labels = options.Labels
		}
		taken.Checkpoint, taken.Settings = checkpoint, saved.encode()
		if err := e.store.Commit(store.Snapshots, name, taken); err != nil {
			return fmt.Errorf("take a snapshot: %w", err)
		}

		info = describeSnapshot(name, &taken.Manifest, saved)
		s.enter(snapshot, now, name)
		if checkpoint {
			return e.pruneCheckpoints(s.id, cmp.Or(saved.Checkpoints.Keep, 3))
		}
		return nil
	})
	return info, err
}

// capture takes a snapshot, which the caller must release. The caller has the turn.
func (s *Sandbox) capture(ctx context.Context, r *run, stay bool) (*store.Snapshot, error) {
	before, err := r.flows()
	if err != nil {
		return nil, err
	}
	taken, stillness, err := r.Snapshot(ctx, stay)
	if err != nil {
		return nil, err
	}
	taken.Sandbox = s.id
	if r.network != nil {
		after, _ := r.flows() // those from before are nearly all
		taken.Network = r.network.Save(append(before, after...)...)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.last = captured{stillness, taken.Memory[len(taken.Memory)-1].Used + taken.Disk[len(taken.Disk)-1].Used}
	return taken, nil
}

func describeSnapshot(name string, m *store.Manifest, saved settings) api.Snapshot {
	info := api.Snapshot{
		Name: name, Created: m.Created, Sandbox: m.Sandbox, Checkpoint: m.Checkpoint, Image: saved.Image,
		CPUs: m.Shape.CPUs, CPUModel: modelOf(&m.Shape), Memory: m.Shape.Memory, Disk: m.Shape.Disk, Network: m.Shape.Network, Labels: maps.Clone(saved.Labels),
	}
	for _, f := range m.Files {
		info.Size += f.Used
	}
	return info
}

// Snapshot describes one stored snapshot.
func (e *Engine) Snapshot(name string) (api.Snapshot, error) {
	manifest, err := e.store.Stat(store.Snapshots, name)
	if err != nil {
		return api.Snapshot{}, storeError("snapshot", err)
	}
	saved, err := decodeSettings(manifest)
	if err != nil {
		return api.Snapshot{}, fmt.Errorf("snapshot %q: %w", name, err)
	}
	return describeSnapshot(name, manifest, saved), nil
}

// Snapshots lists the stored snapshots, oldest first. If some cannot be read, it
// returns the others along with the error.
func (e *Engine) Snapshots() (all []api.Snapshot, err error) {
	names, err := e.store.List(store.Snapshots)
	for _, name := range names {
		if info, failure := e.Snapshot(name); failure == nil {
			all = append(all, info)
		} else if !errors.Is(failure, api.ErrNotFound) {
			err = errors.Join(err, failure)
		}
	}
	slices.SortStableFunc(all, func(a, b api.Snapshot) int { return a.Created.Compare(b.Created) })
	return all, err
}

// SnapshotBytes returns the space that these snapshots take together, with what they share
// counted once. One that cannot be read counts for nothing.
func (e *Engine) SnapshotBytes(names ...string) (total int64) {
	counted := map[string]bool{}
	for _, name := range names {
		m, err := e.store.Stat(store.Snapshots, name)
		if err != nil {
			continue
		}
		for _, f := range m.Files {
			if !counted[f.Sum] {
				counted[f.Sum], total = true, total+f.Used
			}
		}
	}
	return total
}

// RemoveSnapshot removes a snapshot, and frees the layers that nothing else uses.
// Sandboxes that were made from it go on.
func (e *Engine) RemoveSnapshot(name string) error {
	if manifest, err := e.store.Stat(store.Snapshots, name); err == nil {
		defer e.forgetSnapshot(manifest)
	}
	return storeError("snapshot", e.store.Remove(store.Snapshots, name))
}
