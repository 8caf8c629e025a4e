package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/egress"
	"github.com/bulkhead-vm/bulkhead/internal/egress/authority"
	"github.com/bulkhead-vm/bulkhead/internal/engine/bootcache"
	"github.com/bulkhead-vm/bulkhead/internal/engine/helper"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/storage/remote"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
)

// Options sets up an [Engine]. Beyond Config, it has what an embedder cannot set.
type Options struct {
	setup.Config
	// Front, if set, has Open start the root helper and make this process that user, for
	// good. The engine must be durable. Roots lists files that it must still be able to reach.
	Front *account.User
	Roots []string
	// RelievePressure is what Config.Idle does while memory is short, even if that is zero.
	RelievePressure bool
	// Watch is Config.Notices, with the sandbox.
	Watch func(*Sandbox, api.Notice)
	// Fleet, if set, makes the engine a worker.
	Fleet *Fleet

	// Jails, Network and LiveRoot stand in for the host's own.
	Jails    helper.Jails
	Network  egress.Host
	LiveRoot string
	// GatewayRetry is [egress.Config.LastRetry], for a fake gateway that is killed all the time.
	GatewayRetry time.Duration
}

// Engine makes and owns sandboxes. It is safe for concurrent use.
type Engine struct {
	config      setup.Config
	log         *slog.Logger
	watch       func(*Sandbox, api.Notice)
	events      *listener // for the sandboxes that have none of their own
	store       *store.Store
	shelf       *remote.Shelf
	snapshots   snapshotShelf
	images      *image.Store
	authorities *authority.Folder
	bootCache   *bootcache.Cache
	helper      *helper.Client
	jails       helper.Jails
	gateway     *egress.Egress
	reached     []*account.Folder
	liveRoot    string
	liveDir     string // empty unless durable

	// These are nil outside a fleet.
	fleet   *Fleet
	catalog *remote.Catalog
	cache   *cache

	// closing ends the calls in progress, which work counts.
	closing context.Context
	stop    context.CancelCauseFunc
	work    sync.WaitGroup
	close   func() error

	hostMu sync.Mutex
	host   *machine.Host // from the first sandbox on

	// finding keeps a suspended sandbox from getting two handles.
	finding   sync.Mutex
	notifying sync.Mutex

	mu         sync.Mutex
	sandboxes  map[string]*Sandbox
	transients map[string]*Sandbox
	awaited    map[string]error // why each has yet to be adopted
	arrivals   map[*arrival]bool
	draining   bool
}

// Open opens the state folder, and reclaims whatever dead processes left there.
// Whether the host can run sandboxes is checked when the first is made.
func Open(o Options) (_ *Engine, err error) {
	config, err := WithDefaults(o.Config)
	if err != nil {
		return nil, err
	}
	e := &Engine{
		config: config, log: config.Logger, watch: o.Watch, fleet: o.Fleet, events: newListener(config.Events), liveRoot: cmp.Or(o.LiveRoot, liveRoot),
		sandboxes: map[string]*Sandbox{}, transients: map[string]*Sandbox{}, awaited: map[string]error{}, arrivals: map[*arrival]bool{},
	}
	if err := e.openStores(&o); err != nil {
		return nil, err
	}
	e.closing, e.stop = context.WithCancelCause(context.Background())
	e.close = sync.OnceValue(e.shutDown)
	if config.Durable {
		if err := e.adoptAll(); err != nil {
			return nil, errors.Join(err, e.Close())
		}
	}
	if config.Idle != 0 || o.RelievePressure {
		e.work.Go(e.relievePressure)
	}
	if e.fleet != nil {
		e.startFleet()
	}
	return e, nil
}

func (e *Engine) openStores(o *Options) (err error) {
	var cleanup undo.Stack
	defer cleanup.OnError(&err)
	c := &e.config
	if o.Front != nil {
		if err := store.HandOver(c.StateDir, *o.Front); err != nil {
			return err
		}
	}
	if err := e.openState(); err != nil {
		return err
	}
	cleanup.Push(func() error { return e.store.Close(!c.Durable) })
	if c.Durable {
		if err := e.claimLiveDir(); err != nil {
			return err
		}
	}
	if err := e.openShelf(); err != nil {
		return err
	}
	if err := e.openImages(o); err != nil {
		return err
	}
	e.snapshots = ownSnapshots{e.store}
	if e.fleet != nil {
		if err := e.openFleet(); err != nil {
			return err
		}
	}
	cleanup.Push(e.closeReached)
	if err := e.reach(o.Roots); err != nil {
		return err
	}
	e.authorities = &authority.Folder{Path: e.store.Path("gateway"), User: e.store.User()}
	e.bootCache = bootcache.New(e.store, e.log)
	return e.openHelper(o)
}

func (e *Engine) openState() (err error) {
	owner := ""
	if e.config.Durable {
		owner = durableOwner
	}
	e.store, err = store.Open(e.config.StateDir, owner)
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w; run as root, or name another state folder", err)
	}
	if err != nil {
		return err
	}
	err = e.store.Reclaim(func(owner string, pools []string) error { return helper.ReclaimGroups(owner, pools, nil) })
	if err != nil {
		// What is stuck now is tried again by the next engine.
		e.log.Warn("could not reclaim all that an earlier process left", "error", err)
	}
	return nil
}

// Close closes every sandbox, and then the engine. A durable engine leaves its sandboxes running.
func (e *Engine) Close() error { return e.close() }

func (e *Engine) shutDown() error {
	e.mu.Lock()
	e.stop(api.ErrClosed)
	e.mu.Unlock()
	e.work.Wait()

	boxes, closeOne := e.Handles(), (*Sandbox).Close
	if e.config.Durable {
		closeOne = (*Sandbox).leave
		if len(boxes) > 0 {
			e.store.KeepAnchors()
		}
	}
	err := errors.Join(each(boxes, len(boxes), closeOne), e.closeTransients())
	e.bootCache.Close()
	e.shelf.Close()
	// This works only if it is empty.
	if e.liveDir != "" && os.Remove(e.liveDir) == nil {
		_ = os.Remove(e.liveDir + homeSuffix) // it means nothing by itself
	}

	err = errors.Join(err, e.gateway.Close())
	clean := !e.config.Durable
	if e.host != nil {
		nothingLeft, failure := e.host.Close()
		clean, err = clean && nothingLeft, errors.Join(err, failure)
	}
	return errors.Join(err, e.helper.Close(), e.closeReached(), e.store.Close(clean))
}

// begin starts a call that Close must wait for, and cuts short.
func (e *Engine) begin(ctx context.Context) (_ context.Context, end func(), err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closing.Err() != nil {
		return nil, nil, api.ErrClosed
	}
	if ctx.Err() != nil {
		return nil, nil, context.Cause(ctx)
	}
	e.work.Add(1)
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(e.closing, func() { cancel(api.ErrClosed) })
	return ctx, func() {
		stop()
		cancel(nil)
		e.work.Done()
	}, nil
}

func (e *Engine) machines() (_ *machine.Host, err error) {
	e.hostMu.Lock()
	defer e.hostMu.Unlock()
	if e.host == nil {
		e.host, err = machine.NewHost(machine.Config{
			Store: e.store, Jails: e.jails, Spares: e.config.Spares, Timeout: e.config.Timeout, Logger: e.log, Held: e.noteHeld,
		})
	}
	return e.host, err
}

// Handles returns the sandboxes that the engine has now, with no look at any store.
func (e *Engine) Handles() []*Sandbox {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Collect(maps.Values(e.sandboxes))
}

// Handle returns one of those, or nil.
func (e *Engine) Handle(id string) *Sandbox {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.sandboxes[id]
}

// Store returns the state folder.
func (e *Engine) Store() *store.Store { return e.store }

// Logger returns the engine's.
func (e *Engine) Logger() *slog.Logger { return e.log }

// each calls f on every item, width at a time, and joins the errors.
func each[T any](items []T, width int, f func(T) error) error {
	errs := make([]error, len(items))
	var group errgroup.Group
	group.SetLimit(max(width, 1))
	for i, item := range items {
		group.Go(func() error {
			errs[i] = f(item)
			return nil
		})
	}
	_ = group.Wait() // none fails
	return errors.Join(errs...)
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
		return fmt.Errorf("%w %s %w", api.ErrInvalid, kind, err)
	case kind == "volume":
		return err
	}
	return fmt.Errorf("%s %w", kind, err)
}
