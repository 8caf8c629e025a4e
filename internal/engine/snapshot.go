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
	if _, err := e.snapshots.stat(name); err == nil {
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
		saved.Life, saved.Tenant, saved.travels = Life{}, nil, travels{}
		if options.Labels != nil {
			saved.Labels = options.Labels
		}
		taken.Checkpoint, taken.Settings = checkpoint, saved.encode()
		if err := e.snapshots.commit(ctx, name, taken); err != nil {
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
	manifest, err := e.snapshots.stat(name)
	if err != nil {
		return api.Snapshot{}, storeError("snapshot", err)
	}
	return readSnapshot(name, manifest)
}

func readSnapshot(name string, m *store.Manifest) (api.Snapshot, error) {
	saved, err := decodeSettings(m)
	if err != nil {
		return api.Snapshot{}, fmt.Errorf("snapshot %q: %w", name, err)
	}
	return describeSnapshot(name, m, saved), nil
}

// Snapshots lists the stored snapshots, oldest first. If some cannot be read, it
// returns the others along with the error.
func (e *Engine) Snapshots() (all []api.Snapshot, err error) {
	manifests, err := e.snapshots.list()
	err = storeError("snapshot", err)
	for _, name := range slices.Sorted(maps.Keys(manifests)) {
		info, failure := readSnapshot(name, manifests[name])
		if err = errors.Join(err, failure); failure == nil {
			all = append(all, info)
		}
	}
	slices.SortStableFunc(all, func(a, b api.Snapshot) int { return a.Created.Compare(b.Created) })
	return all, err
}

// SnapshotNames lists even those that cannot be read, where it can.
func (e *Engine) SnapshotNames() ([]string, error) {
	if e.fleet == nil {
		return e.store.List(store.Snapshots)
	}
	manifests, err := e.snapshots.list()
	return slices.Sorted(maps.Keys(manifests)), err
}

// SnapshotBytes returns the space that each owner's take of the snapshots that keep accepts, with what
// they share counted once. One that cannot be read counts for nothing.
func (e *Engine) SnapshotBytes(keep func(api.Snapshot) bool) map[string]int64 {
	manifests, _ := e.snapshots.list()
	totals, counted := map[string]int64{}, map[[2]string]bool{}
	for name, m := range manifests {
		info, _ := readSnapshot(name, m)
		if !keep(info) {
			continue
		}
		owner := info.Labels[api.LabelOwner]
		for _, f := range m.Files {
			if file := [2]string{owner, f.Sum}; !counted[file] {
				counted[file] = true
				totals[owner] += f.Used
			}
		}
	}
	return totals
}

// RemoveSnapshot removes a snapshot, and frees the layers that nothing else uses.
// Sandboxes that were made from it go on.
func (e *Engine) RemoveSnapshot(name string) error {
	if manifest, err := e.snapshots.stat(name); err == nil {
		defer e.forgetSnapshot(manifest)
	}
	return storeError("snapshot", e.snapshots.remove(name))
}
