package bulkhead

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// Create makes a sandbox, and returns once it takes commands. ctx bounds only
// this call. The caller must close the sandbox, or the engine.
func (e *Engine) Create(ctx context.Context, spec Spec) (*Sandbox, error) {
	ctx, end, err := e.begin(ctx)
	if err != nil {
		return nil, err
	}
	defer end()
	policy, err := compilePolicy(spec.Policy)
	if err := cmp.Or(spec.check(), err); err != nil {
		return nil, err
	}
	if _, err := e.machines(); err != nil {
		return nil, err
	}
	if err := e.checkRoom(); err != nil {
		return nil, err
	}
	if spec.Snapshot != "" {
		return e.createFromSnapshot(ctx, &spec, policy)
	}

	files, err := e.openBootFiles(ctx, &spec)
	if err != nil {
		return nil, err
	}
	defer files.release()
	box := e.newSandbox(store.NewID(), spec.shape(e.config.CPUModel), files.defaults.with(&spec))
	if spec.Events != nil {
		box.events = spec.Events
	}
	box.setPolicy(policy)
	if spec.Cold || len(spec.Volumes) > 0 {
		return box.launch(ctx, files.unbooted(box.shape), files)
	}
	for retried := false; ; retried = true {
		template, key, err := e.template(ctx, box.shape, files)
		if err != nil {
			return nil, err
		}
		launched, err := box.launch(ctx, template, nil)
		template.Release()
		// A template is only a cache.
		if retried || !errors.Is(err, ErrCPU) && !errors.Is(err, ErrCorrupt) {
			return launched, err
		}
		e.discardTemplate(key)
	}
}

// Warm does ahead of time what a Create of spec would otherwise wait for: it
// pulls the image, makes the template, and fills the pool of spare jails.
func (e *Engine) Warm(ctx context.Context, spec Spec) error {
	ctx, end, err := e.begin(ctx)
	if err != nil {
		return err
	}
	defer end()
	if err := spec.check(); err != nil {
		return err
	}
	host, err := e.machines()
	if err != nil {
		return err
	}
	if spec.Snapshot == "" {
		files, err := e.openBootFiles(ctx, &spec)
		if err != nil {
			return err
		}
		defer files.release()
		if !spec.Cold && len(spec.Volumes) == 0 {
			template, _, err := e.template(ctx, spec.shape(e.config.CPUModel), files)
			if err != nil {
				return err
			}
			host.Expect(&machine.Options{From: template, Prefault: hintsOf(template).Prefault})
			template.Release()
		}
	}
	if spec.Policy != nil {
		if err := e.fillNetworks(); err != nil {
			return err
		}
	}
	return host.FillSpares()
}

func (b *bootFiles) unbooted(shape store.Shape) *store.Snapshot {
	return &store.Snapshot{Manifest: store.Manifest{Shape: shape}, AgentDisk: b.agent, RootDisk: b.root}
}

func (e *Engine) createFromSnapshot(ctx context.Context, spec *Spec, policy *compiledPolicy) (*Sandbox, error) {
	from, saved, err := e.load(store.Snapshots, "snapshot", spec.Snapshot)
	if err != nil {
		return nil, err
	}
	defer from.Release()
	shape := from.Shape
	if cmp.Or(spec.CPUs, shape.CPUs) != shape.CPUs || cmp.Or(spec.Memory, shape.Memory) != shape.Memory || cmp.Or(spec.Disk, shape.Disk) != shape.Disk {
		return nil, fmt.Errorf("%w size: snapshot %q has %d vCPUs, %d MiB of memory and %d MiB of disk, which cannot change",
			ErrInvalid, spec.Snapshot, shape.CPUs, shape.Memory>>20, shape.Disk>>20)
	}
	if asked := spec.shape(shape.CPUModel); modelOf(&asked) != modelOf(&shape) {
		return nil, fmt.Errorf("%w CPU model: snapshot %q has %s, which cannot change", ErrInvalid, spec.Snapshot, modelOf(&shape))
	}
	if policy != nil && !shape.Network {
		return nil, fmt.Errorf("%w policy: snapshot %q has no network device", ErrInvalid, spec.Snapshot)
	}
	box := e.newSandbox(store.NewID(), shape, saved.with(spec))
	if spec.Events != nil {
		box.events = spec.Events
	}
	if policy != nil {
		box.setPolicy(policy)
	}
	if box, err = box.launch(ctx, from, nil); err != nil {
		return nil, fmt.Errorf("restore snapshot %q: %w", spec.Snapshot, err)
	}
	box.warnOfSecrets()
	return box, nil
}

// load opens a stored snapshot, which the caller must release.
func (e *Engine) load(shelf store.Shelf, kind, name string) (*store.Snapshot, settings, error) {
	from, err := e.store.Load(shelf, name)
	if err != nil {
		return nil, settings{}, storeError(kind, err)
	}
	saved, err := decodeSettings(&from.Manifest)
	if err != nil {
		from.Release()
		return nil, saved, fmt.Errorf("%s %q: %w", kind, name, err)
	}
	return from, saved, nil
}
