package bulkhead

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

const maxForks = 1024

// Snapshot describes a stored copy of a sandbox: its memory, vCPUs, devices and
// disk. It needs nothing else in the state folder but its volumes.
type Snapshot struct {
	// Name is for [Spec.Snapshot] and [Sandbox.Rollback].
	Name    string    `json:"name"`
	Created time.Time `json:"created"`
	// Sandbox is the ID of the sandbox that it was taken of.
	Sandbox string `json:"sandbox"`
	// Checkpoint marks one that [Checkpoints] took, and will remove.
	Checkpoint bool   `json:"checkpoint,omitempty"`
	Image      string `json:"image,omitempty"`
	CPUs       int    `json:"cpus"`
	CPUModel   string `json:"cpu_model"`
	Memory     int64  `json:"memory"`
	Disk       int64  `json:"disk"`
	Network    bool   `json:"network"`
	// Size is the space that its files take, most of it shared with others.
	Size   int64             `json:"size"`
	Labels map[string]string `json:"labels,omitempty"`
}

// SnapshotOptions describes a snapshot to take. The zero value works.
type SnapshotOptions struct {
	// Name makes it a template to create sandboxes from by that name. It is up to
	// 128 letters, digits, dots, dashes and underscores. The default is a random one.
	Name string
	// Labels defaults to the sandbox's.
	Labels map[string]string
}

// Snapshot stores a running or paused sandbox durably, and lets it go on. It
// writes only what has changed since the last snapshot or fork. After an error,
// a full disk included, the sandbox and its earlier snapshots are unharmed.
func (s *Sandbox) Snapshot(ctx context.Context, options SnapshotOptions) (Snapshot, error) {
	return s.snapshot(ctx, options, false)
}

func (s *Sandbox) snapshot(ctx context.Context, options SnapshotOptions, checkpoint bool) (info Snapshot, err error) {
	name := cmp.Or(options.Name, store.NewID())
	if err := checkLabels(options.Labels); err != nil {
		return info, err
	}
	if hasWriter(&s.shape) {
		return info, ErrWritableVolume
	}
	if _, err := s.engine.store.Stat(store.Snapshots, name); err == nil {
		return info, fmt.Errorf("snapshot %q %w", name, ErrExists)
	} else if errors.Is(err, store.ErrName) {
		return info, storeError("snapshot", err)
	}
	err = s.transition(ctx, "snapshot", alive, func(ctx context.Context, _ State, r *run) error {
		snapshot, err := s.capture(ctx, r, false)
		if err == nil {
			defer snapshot.Release()
			saved := s.current()
			if options.Labels != nil {
				saved.Labels = options.Labels
			}
			snapshot.Checkpoint, snapshot.Settings = checkpoint, saved.encode()
			if err = s.engine.store.Commit(store.Snapshots, name, snapshot); err == nil {
				info = describeSnapshot(name, &snapshot.Manifest, saved)
				if checkpoint {
					return s.pruneCheckpoints(cmp.Or(saved.Checkpoints.Keep, 3))
				}
				return nil
			}
		}
		return fmt.Errorf("take a snapshot: %w", err)
	})
	return info, err
}

// capture takes a snapshot, which the caller must release. The caller has the turn.
func (s *Sandbox) capture(ctx context.Context, r *run, stay bool) (*store.Snapshot, error) {
	before, err := r.flows()
	if err != nil {
		return nil, err
	}
	snapshot, pause, err := r.Snapshot(ctx, stay)
	if err != nil {
		return nil, err
	}
	snapshot.Sandbox = s.id
	if r.network != nil {
		after, _ := r.flows() // those from before are nearly all
		snapshot.Network = r.network.Save(append(before, after...)...)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.last = captured{pause, snapshot.Memory[len(snapshot.Memory)-1].Used + snapshot.Disk[len(snapshot.Disk)-1].Used}
	return snapshot, nil
}

// ForkOptions describes forks to make. The zero value works.
type ForkOptions struct {
	// Labels defaults to the parent's.
	Labels map[string]string
}

// Fork makes n running copies of a running or paused sandbox, up to 1,024, or
// none. Their processes carry on from where they were, and can be attached to.
// Each has its own ID, clock and kernel randomness, and starts with the parent's
// settings, labels, policy and secrets. Its events go where the parent's do.
// Nothing is stored. Of several options, the last to set a field counts.
func (s *Sandbox) Fork(ctx context.Context, n int, options ...ForkOptions) ([]*Sandbox, error) {
	if n < 1 || n > maxForks {
		return nil, fmt.Errorf("%w number of forks %d: use 1 to %d", ErrInvalid, n, maxForks)
	}
	var labels map[string]string
	for _, o := range options {
		if o.Labels != nil {
			labels = maps.Clone(o.Labels)
		}
	}
	if err := checkLabels(labels); err != nil {
		return nil, err
	}
	if hasWriter(&s.shape) {
		return nil, ErrWritableVolume
	}
	ctx, end, err := s.engine.begin(ctx)
	if err != nil {
		return nil, err
	}
	defer end()
	if err := s.engine.checkRoom(); err != nil {
		return nil, err
	}
	var from *store.Snapshot
	err = s.transition(ctx, "fork", alive, func(ctx context.Context, _ State, r *run) (err error) {
		from, err = s.capture(ctx, r, false)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("fork: %w", err)
	}
	defer from.Release()

	s.mu.Lock()
	inherited, policy, shape := s.settings, s.policy, s.shape
	s.mu.Unlock()
	inherited.Checkpoints = Checkpoints{}
	if labels != nil {
		inherited.Labels = labels
	}
	forks := make([]*Sandbox, n)
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelism())
	for i := range forks {
		inherited.Created = time.Now().UTC()
		box := s.engine.newSandbox(store.NewID(), shape, inherited)
		box.policy, box.events = policy, s.events
		group.Go(func() (err error) {
			if err = context.Cause(ctx); err == nil {
				forks[i], err = box.launch(ctx, from, nil)
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		for _, box := range forks {
			if box != nil {
				_ = box.Close() // the first failure is the one to report
			}
		}
		return nil, fmt.Errorf("fork: %w", err)
	}
	return forks, nil
}

func describeSnapshot(name string, m *store.Manifest, saved settings) Snapshot {
	info := Snapshot{
		Name: name, Created: m.Created, Sandbox: m.Sandbox, Checkpoint: m.Checkpoint, Image: saved.Image,
		CPUs: m.Shape.CPUs, CPUModel: modelOf(&m.Shape), Memory: m.Shape.Memory, Disk: m.Shape.Disk, Network: m.Shape.Network, Labels: maps.Clone(saved.Labels),
	}
	for _, f := range m.Files {
		info.Size += f.Used
	}
	return info
}

// Snapshot describes one stored snapshot.
func (e *Engine) Snapshot(name string) (Snapshot, error) {
	manifest, err := e.store.Stat(store.Snapshots, name)
	if err != nil {
		return Snapshot{}, storeError("snapshot", err)
	}
	saved, err := decodeSettings(manifest)
	if err != nil {
		return Snapshot{}, fmt.Errorf("snapshot %q: %w", name, err)
	}
	return describeSnapshot(name, manifest, saved), nil
}

// Snapshots lists the stored snapshots, oldest first. If some cannot be read, it
// returns the others along with the error.
func (e *Engine) Snapshots() (all []Snapshot, err error) {
	names, err := e.store.List(store.Snapshots)
	for _, name := range names {
		if info, failure := e.Snapshot(name); failure == nil {
			all = append(all, info)
		} else if !errors.Is(failure, ErrNotFound) {
			err = errors.Join(err, failure)
		}
	}
	slices.SortStableFunc(all, func(a, b Snapshot) int { return a.Created.Compare(b.Created) })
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
	return storeError("snapshot", e.store.Remove(store.Snapshots, name))
}

// takeCheckpoints returns when the run ends, or at once if there is no rule.
func (s *Sandbox) takeCheckpoints(r *run) {
	every := s.current().Checkpoints.Every
	for every != 0 {
		select {
		case <-r.Done():
			return
		case <-time.After(every):
		}
		if s.State() != Running {
			continue
		}
		// Names sort by age, and say whose they are.
		name := fmt.Sprintf("%s.%s", s.id, time.Now().UTC().Format("20060102T150405.000"))
		_, err := s.snapshot(s.life, SnapshotOptions{Name: name}, true)
		if err != nil && r.Err() == nil && s.life.Err() == nil && !errors.Is(err, ErrState) && !errors.Is(err, ErrClosed) {
			s.engine.config.Logger.Error("a checkpoint failed", "sandbox", s.id, "error", err)
		}
	}
}

func (s *Sandbox) pruneCheckpoints(keep int) error {
	names, err := s.engine.store.List(store.Snapshots)
	var own []Snapshot
	for _, name := range names {
		if len(name) > len(s.id) && name[:len(s.id)] == s.id {
			if info, _ := s.engine.Snapshot(name); info.Checkpoint && info.Sandbox == s.id {
				own = append(own, info)
			}
		}
	}
	for _, info := range own[:max(len(own)-keep, 0)] {
		if failure := s.engine.RemoveSnapshot(info.Name); !errors.Is(failure, ErrNotFound) {
			err = errors.Join(err, failure)
		}
	}
	return err
}
