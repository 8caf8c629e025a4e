package engine

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/remote"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

const workerFile = "worker.json"

// Fleet makes a durable engine one of the workers that share a remote store. Its snapshots and images
// are then the fleet's, and the state folder has only copies.
type Fleet struct {
	// Worker ends the ID of each sandbox that is made here.
	Worker string
	// Term returns the worker's, and a channel that is closed when that changes.
	Term func() (Term, <-chan struct{})
	// IsCluster says which addresses guests must not take for public ones.
	IsCluster func(netip.Addr) bool
	// CacheBytes bounds the copies. Zero is a quarter of the state folder's file system.
	CacheBytes int64
	// Settling is as in [remote.Catalog].
	Settling time.Duration
}

// Term is an unbroken hold of a worker's lease. The zero value is none yet.
type Term struct {
	Name string
	// Until is when it lapses, on the clock of package boottime, unless it is renewed.
	Until time.Duration
}

var errNoVolumes = fmt.Errorf("a fleet has no volumes, since one could not follow its sandbox to another worker; use a snapshot, or a larger disk: %w",
	errors.ErrUnsupported)

// openFleet follows the opening of the shelf and the images.
func (e *Engine) openFleet() error {
	if e.config.Remote == "" || !e.config.Durable {
		return fmt.Errorf("%w worker: it needs a remote store", api.ErrInvalid)
	}
	if err := e.claimForWorker(); err != nil {
		return err
	}
	e.catalog = e.shelf.Catalog(e.fleet.Settling)
	e.cache = &cache{engine: e, used: map[cached]time.Time{}}
	e.snapshots, e.images.Shared = &sharedSnapshots{engine: e}, sharedImages{e}
	return e.cache.open()
}

// claimForWorker refuses a state folder with things of its own, which a worker would hide or evict.
func (e *Engine) claimForWorker() error {
	var worker string
	err := e.store.ReadRecord(e.store.Path(workerFile), &worker)
	if !errors.Is(err, fs.ErrNotExist) {
		if err == nil && worker != e.fleet.Worker {
			err = fmt.Errorf("%w state folder: it is that of worker %s, and each needs an empty one", api.ErrInvalid, worker)
		}
		return err
	}
	done := e.store.User().Act()
	for _, dir := range []string{string(store.Snapshots), string(store.Suspended), keptDir, "volumes", "catalog", "images/names"} {
		if entries, _ := os.ReadDir(e.store.Path(dir)); len(entries) > 0 {
			done()
			return fmt.Errorf("%w state folder: it has %s of its own, and a worker needs an empty one", api.ErrInvalid, dir)
		}
	}
	done()
	return e.store.WriteRecord(e.store.Path(workerFile), e.fleet.Worker)
}

func (e *Engine) startFleet() {
	e.work.Go(e.followTerm)
	e.work.Go(e.cache.keepTrimmed)
}

// JoinFleet readies the remote store, and then keeps what is known of its catalog fresh. Call it until it succeeds.
func (e *Engine) JoinFleet(ctx context.Context) error {
	ctx, done, err := e.begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	if err := e.shelf.Join(ctx); err != nil {
		return err
	}
	e.work.Go(func() { e.catalog.Follow(e.closing) })
	return nil
}

// Catalog returns the fleet's, or nil.
func (e *Engine) Catalog() *remote.Catalog { return e.catalog }

// Shelf returns what holds the suspended sandboxes.
func (e *Engine) Shelf() *remote.Shelf { return e.shelf }

// Lifetime ends when the engine closes.
func (e *Engine) Lifetime() context.Context { return e.closing }

func (e *Engine) worker() string {
	if e.fleet == nil {
		return ""
	}
	return e.fleet.Worker
}

func (e *Engine) newID() string { return store.NewID() + e.worker() }

// Forget drops the handle of a sandbox that is in the remote store, unless it is busy. The next
// lookup gives it another.
func (s *Sandbox) Forget() {
	if !s.tryTurn() {
		return
	}
	defer s.yield()
	if s.IsRemote() {
		_ = s.drop() // a record that stays is adopted, and forgotten again
	}
}
