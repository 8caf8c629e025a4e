package bulkhead

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"runtime"
	"slices"
	"sync"

	"github.com/bulkhead-vm/bulkhead/cgroups"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/storage/remote"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/jailer"
)

// Engine makes and owns sandboxes. It is safe for concurrent use. If its process
// dies, its running sandboxes die too, and the next [Open] cleans up after them,
// unless it is [Config.Durable].
type Engine struct {
	config    Config
	store     *store.Store
	shelf     *remote.Shelf
	images    *image.Store
	templates templateCache
	networks  networks
	liveDir   string // empty unless durable

	// closing ends the calls in progress, which work counts.
	closing context.Context
	stop    context.CancelCauseFunc
	work    sync.WaitGroup
	close   func() error

	hostMu sync.Mutex
	host   *machine.Host // from the first sandbox on

	mu        sync.Mutex
	sandboxes map[string]*Sandbox
	awaited   map[string]error // why each has yet to be adopted
}

// Open opens the state folder, and reclaims whatever dead processes left there.
// Whether the host can run sandboxes is checked when the first is made.
func Open(config Config) (_ *Engine, err error) {
	e := &Engine{sandboxes: map[string]*Sandbox{}, awaited: map[string]error{}}
	if e.config, err = config.withDefaults(); err != nil {
		return nil, err
	}
	owner := ""
	if config.Durable {
		owner = durableOwner
	}
	if e.store, err = store.Open(e.config.StateDir, owner); errors.Is(err, fs.ErrPermission) {
		return nil, fmt.Errorf("%w; run as root, or name another state folder", err)
	} else if err != nil {
		return nil, err
	}
	err = e.store.Reclaim(func(owner string, parents []string) error { return machine.ReclaimGroups(owner, parents, nil) })
	if err != nil {
		// What is stuck now is tried again by the next engine.
		e.config.Logger.Warn("could not reclaim all that an earlier process left", "error", err)
	}
	if err = e.openShelf(); err == nil {
		e.images, err = image.Open(e.store.Path("images"))
	}
	if err != nil {
		return nil, errors.Join(err, e.store.Close(!config.Durable))
	}
	e.images.Limits = e.config.ImageLimits.internal()
	e.closing, e.stop = context.WithCancelCause(context.Background())
	e.close = sync.OnceValue(e.shutDown)
	if config.Durable {
		if err := e.adoptAll(); err != nil {
			return nil, errors.Join(err, e.Close())
		}
	}
	return e, nil
}

// Close closes every sandbox, as [Sandbox.Close] does, and then the engine. A
// durable engine leaves its sandboxes running.
func (e *Engine) Close() error { return e.close() }

func (e *Engine) shutDown() error {
	e.mu.Lock()
	e.stop(ErrClosed)
	e.mu.Unlock()
	e.work.Wait()

	boxes := e.handles()
	if e.config.Durable && len(boxes) > 0 {
		e.store.KeepAnchors()
	}
	errs := make([]error, len(boxes))
	var closers sync.WaitGroup
	for i, box := range boxes {
		closers.Go(func() {
			if e.config.Durable {
				errs[i] = box.leave()
			} else {
				errs[i] = box.Close()
			}
		})
	}
	closers.Wait()
	e.templates.close()
	e.shelf.Close()
	// This works only if it is empty.
	if e.liveDir != "" && os.Remove(e.liveDir) == nil {
		_ = os.Remove(e.liveDir + homeSuffix) // it means nothing by itself
	}
	clean, err := true, errors.Join(errors.Join(errs...), e.networks.close())
	if e.host != nil {
		var failure error
		clean, failure = e.host.Close()
		err = errors.Join(err, failure)
	}
	return errors.Join(err, e.store.Close(clean && !e.config.Durable))
}

// begin starts a call that Close must wait for, and cuts short.
func (e *Engine) begin(ctx context.Context) (_ context.Context, end func(), err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closing.Err() != nil {
		return nil, nil, ErrClosed
	}
	if ctx.Err() != nil {
		return nil, nil, context.Cause(ctx)
	}
	e.work.Add(1)
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(e.closing, func() { cancel(ErrClosed) })
	return ctx, func() { stop(); cancel(nil); e.work.Done() }, nil
}

func (e *Engine) machines() (*machine.Host, error) {
	e.hostMu.Lock()
	defer e.hostMu.Unlock()
	if e.host != nil {
		return e.host, nil
	}
	c := &e.config
	config := machine.Config{
		Store: e.store, VMM: c.asset(assetVMM), Spares: c.Spares, Timeout: c.Timeout, Durable: c.Durable,
		IDs: jailer.IDRange{First: c.FirstID, Count: c.IDs}, NoCoreScheduling: c.NoCoreScheduling, Logger: c.Logger, Held: e.noteHeld,
	}
	var err error
	for _, check := range []func(*Config) Check{checkVirtualization, checkPrivilege, checkHostKernel, checkPrograms} {
		if result := check(c); result.Problem != "" {
			return nil, fmt.Errorf("%w: %s; %s", ErrHost, result.Problem, result.Remedy)
		}
	}
	if !c.NoCgroups {
		if config.Cgroups, err = cgroups.Open(c.CgroupParent); err == nil {
			err = config.Cgroups.BoundMemory(c.MemoryLimit)
		}
		if err != nil {
			return nil, fmt.Errorf("%w: %w; %s", ErrHost, err, withoutCgroups)
		}
	}
	if e.host, err = machine.NewHost(config); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrHost, err)
	}
	return e.host, nil
}

func (e *Engine) handles() []*Sandbox {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Collect(maps.Values(e.sandboxes))
}

// parallelism is how many machines one call starts at a time. Past this they only
// wait for each other's locks in the kernel, and each holds a thread meanwhile.
func parallelism() int { return min(runtime.GOMAXPROCS(0), 16) }

// storeError says what kind of thing an error from the store is about.
func storeError(kind string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, store.ErrName):
		return fmt.Errorf("%w %s %w", ErrInvalid, kind, err)
	case kind == "volume":
		return err
	}
	return fmt.Errorf("%s %w", kind, err)
}
