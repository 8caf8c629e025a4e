package engine

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/bootcache"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// Extras is what only the daemon and builds give a new sandbox.
type Extras struct {
	// Tenant is stored with it. A fork that is given none has its parent's.
	Tenant json.RawMessage
	// Retention is as in [Life]. A fork has its parent's.
	Retention time.Duration
	// FilesOnTimeout is as in [Life]. A fork has its parent's.
	FilesOnTimeout bool
	// Recover is as in [api.Spec].
	Recover time.Duration
	// Transient makes a sandbox that only its caller knows of, and must close. It counts against
	// the host's limits, and can be snapshotted. It has no record, notice, timeout or idleness,
	// is in no list or drain, and ends with the engine, even a durable one.
	Transient bool
	// OwnAuthority has a transient sandbox trust a certificate authority whose key ends with it,
	// so that no file that leaves the sandbox can make another machine trust this host.
	OwnAuthority bool
	// NoPull takes only a stored image. A daemon pulls for itself, with the credentials that its caller may use.
	NoPull bool
	// Service is for [Sandbox.StartService]. A copy of a snapshot has the snapshot's.
	Service *Service
	// Caches are mounted after the Spec's volumes, at any path. Their names start with [CachePrefix].
	Caches []api.Mount
}

// CheckSpec returns what any Create of spec would be refused for.
func CheckSpec(spec api.Spec) error {
	if err := checkSpec(&spec); err != nil {
		return err
	}
	_, err := compilePolicy(spec.Policy)
	return err
}

// Create makes a sandbox, and returns once it takes commands.
func (e *Engine) Create(ctx context.Context, spec api.Spec, extras Extras) (*Sandbox, error) {
	ctx, done, err := e.begin(ctx)
	if err != nil {
		return nil, err
	}
	defer done()
	box, err := e.create(ctx, spec, extras)
	if err != nil || extras.Recover == 0 {
		return box, err
	}
	// Its owner is not told of it until it could be recovered.
	if err := box.protect(ctx, box.current().run, extras.Recover); err != nil {
		box.discard("its first checkpoint failed")
		return nil, fmt.Errorf("upload its first checkpoint: %w", errors.Join(err, box.Close()))
	}
	return box, nil
}

func (e *Engine) create(ctx context.Context, spec api.Spec, extras Extras) (_ *Sandbox, err error) {
	if err := errors.Join(checkSpec(&spec), e.checkRecover(extras.Recover)); err != nil {
		return nil, err
	}
	if spec.Volumes, err = withCaches(spec.Volumes, extras.Caches); err != nil {
		return nil, err
	}
	policy, err := compilePolicy(spec.Policy)
	if err != nil {
		return nil, err
	}
	if _, err := e.machines(); err != nil {
		return nil, err
	}
	if err := e.checkDisk(); err != nil {
		return nil, err
	}
	if spec.Snapshot != "" {
		return e.createFromSnapshot(ctx, &spec, extras, policy)
	}

	shape := shapeOf(&spec, e.config.CPUModel)
	admitted, err := e.admit(1, shape.Memory)
	if err != nil {
		return nil, err
	}
	defer admitted.release()
	files, err := e.openBootFiles(ctx, &spec, !extras.NoPull)
	if err != nil {
		return nil, err
	}
	defer files.release()
	first := status{settings: files.defaults.with(&spec, extras)}.withPolicy(policy)
	first.settings.Service = extras.Service.on(files.defaults)
	box := e.newFromSpec(&spec, extras, shape, first)
	admitted.cover(box)
	if mustBoot(&spec) {
		err = box.launch(ctx, first, files.unbooted(shape), files, "")
	} else {
		err = box.launchCached(ctx, first, files)
	}
	if err != nil {
		return nil, err
	}
	return box, nil
}

func (e *Engine) newFromSpec(spec *api.Spec, extras Extras, shape store.Shape, first status) *Sandbox {
	box := e.newSandbox(e.newID(), shape, first.settings.Created)
	box.events = cmp.Or(newListener(spec.Events), box.events)
	box.ledger.transient, box.ownAuthority = extras.Transient, extras.OwnAuthority
	return box
}

// Warm does ahead of time what a Create of spec would otherwise wait for.
func (e *Engine) Warm(ctx context.Context, spec api.Spec) error {
	ctx, done, err := e.begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	if err := checkSpec(&spec); err != nil {
		return err
	}
	host, err := e.machines()
	if err != nil {
		return err
	}
	if spec.Snapshot != "" {
		if err := e.warmSnapshot(ctx, host, spec.Snapshot); err != nil {
			return err
		}
	} else {
		files, err := e.openBootFiles(ctx, &spec, true)
		if err != nil {
			return err
		}
		defer files.release()
		if !mustBoot(&spec) {
			booted, _, err := e.booted(ctx, shapeOf(&spec, e.config.CPUModel), files)
			if err != nil {
				return err
			}
			host.Expect(&machine.Options{From: booted, Prefault: bootcache.Prefault(booted)})
			booted.Release()
		}
	}
	if spec.Policy != nil {
		if _, err := e.authorities.Own(); err != nil {
			return err
		}
		if err := e.gateway.Warm(); err != nil {
			return err
		}
	}
	return host.FillSpares()
}

func (e *Engine) createFromSnapshot(ctx context.Context, spec *api.Spec, extras Extras, policy *compiledPolicy) (*Sandbox, error) {
	from, saved, err := e.loadSnapshot(ctx, spec.Snapshot)
	if err != nil {
		return nil, err
	}
	defer from.Release()
	shape := from.Shape
	if cmp.Or(spec.CPUs, shape.CPUs) != shape.CPUs || cmp.Or(spec.Memory, shape.Memory) != shape.Memory || cmp.Or(spec.Disk, shape.Disk) != shape.Disk {
		return nil, fmt.Errorf("%w size: snapshot %q has %d vCPUs, %d MiB of memory and %d MiB of disk, which cannot change",
			api.ErrInvalid, spec.Snapshot, shape.CPUs, shape.Memory>>20, shape.Disk>>20)
	}
	if asked := shapeOf(spec, shape.CPUModel); modelOf(&asked) != modelOf(&shape) {
		return nil, fmt.Errorf("%w CPU model: snapshot %q has %s, which cannot change", api.ErrInvalid, spec.Snapshot, modelOf(&shape))
	}
	if policy != nil && !shape.Network {
		return nil, fmt.Errorf("%w policy: snapshot %q has no network device", api.ErrInvalid, spec.Snapshot)
	}
	admitted, err := e.admit(1, shape.Memory)
	if err != nil {
		return nil, err
	}
	defer admitted.release()

	first := status{settings: saved.with(spec, extras)}.withPolicy(policy)
	box := e.newFromSpec(spec, extras, shape, first)
	admitted.cover(box)
	if err := box.launch(ctx, first, from, nil, ""); err != nil {
		return nil, fmt.Errorf("restore snapshot %q: %w", spec.Snapshot, err)
	}
	box.warnOfSecrets(first)
	return box, nil
}

// loadSnapshot opens a stored snapshot, which the caller must release.
func (e *Engine) loadSnapshot(ctx context.Context, name string) (*store.Snapshot, settings, error) {
	from, err := e.snapshots.load(ctx, name)
	return withSettings(from, err, "snapshot", name)
}

// loadSuspended is the same for the state folder's copy of a sandbox.
func (e *Engine) loadSuspended(id string) (*store.Snapshot, settings, error) {
	from, err := e.store.Load(store.Suspended, id)
	return withSettings(from, err, "sandbox", id)
}

func withSettings(from *store.Snapshot, err error, kind, name string) (*store.Snapshot, settings, error) {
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
