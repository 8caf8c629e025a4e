package daemon

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"math"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

// Worker makes a daemon one of a fleet's. Its engine needs a remote store, and a state folder of its own.
type Worker struct {
	// Name is what [fleet.WorkerName] returns.
	Name    string
	Cluster fleet.Cluster
	// TLS is what [fleet.TLS] returns. Give Serve a listener with it.
	TLS *tls.Config
	// Lease is by default [fleet.DefaultLease].
	Lease time.Duration
	// CacheBytes is as in [engine.Fleet].
	CacheBytes int64
	// Ranges are the cluster's, besides those that it tells of.
	Ranges []netip.Prefix
}

// worker is a Server's part in its fleet.
type worker struct {
	Worker
	server *Server
	holder *fleet.Holder
	peers  *fleet.Peers
	gates  gates
	// addresses is nil until the cluster has told of them.
	addresses atomic.Pointer[addressSet]
	// joined is set once the remote store has answered, and gone once a drain has left nothing.
	joined, gone atomic.Bool
	// isKeeper is set while it is the first warden.
	isKeeper atomic.Bool

	// life outlasts the engine, whose guests need the lease until it has closed.
	life context.Context
	end  context.CancelFunc
	work sync.WaitGroup

	draining sync.Mutex

	mu    sync.Mutex
	roots map[string]time.Time // by fleet.RootTag
}

// newWorker starts to hold the lease, which the adoption of a sandbox may need.
func newWorker(s *Server, config Worker, log *slog.Logger) *worker {
	config.Lease = cmp.Or(config.Lease, fleet.DefaultLease)
	w := &worker{
		Worker: config, server: s, holder: fleet.NewHolder(config.Cluster, config.Name, config.Lease, log),
		peers: fleet.NewPeers(config.TLS, config.Lease), roots: map[string]time.Time{},
	}
	w.life, w.end = context.WithCancel(context.Background())
	w.work.Go(func() { w.holder.Run(w.life) })
	w.work.Go(func() { w.peers.Follow(w.life, w.Cluster, false) })
	w.work.Go(func() {
		w.Cluster.FollowAddresses(w.life, func(ranges []netip.Prefix) { w.addresses.Store(newAddressSet(slices.Concat(ranges, w.Ranges))) })
	})
	return w
}

func (w *worker) forEngine() *engine.Fleet {
	return &engine.Fleet{
		Worker: w.Name, IsCluster: w.isCluster, CacheBytes: w.CacheBytes, Settling: min(w.Lease/8, time.Second),
		Term: func() (engine.Term, <-chan struct{}) {
			name, until, changed := w.holder.Term()
			return engine.Term{Name: name, Until: until}, changed
		},
	}
}

// start follows the opening of the engine.
func (w *worker) start() {
	s := w.server
	w.work.Go(func() {
		for wait := time.Duration(0); fleet.Sleep(s.stopping, wait); wait = w.Lease / 3 {
			err := s.engine.JoinFleet(s.stopping)
			if err == nil {
				s.countStored()
				w.joined.Store(true)
				w.keepWatch(s.stopping)
			} else if s.stopping.Err() == nil {
				s.log.Error("the worker is not ready, since the remote store cannot be used", "error", err)
			}
		}
	})
	w.work.Go(func() { w.keepCost(s.stopping) })
}

// close takes nil.
func (w *worker) close() {
	if w != nil {
		w.end()
		w.work.Wait()
	}
}

// whyUnready takes nil.
func (w *worker) whyUnready() error {
	switch {
	case w == nil:
		return nil
	case !w.joined.Load():
		return errors.New("it has yet to reach the remote store")
	case !w.holder.IsValid():
		return errors.New("it has not renewed its lease")
	case !w.peers.Known() || w.addresses.Load() == nil:
		return errors.New("it has yet to hear from the cluster")
	}
	return nil
}

// exists says yes when in doubt.
func (w *worker) exists(name string) bool {
	if p := w.peers.Get(name); p.State().Ready || name == w.Name {
		return true
	}
	ctx, cancel := context.WithTimeout(w.life, w.Lease)
	defer cancel()
	lease, err := w.Cluster.Lease(ctx, name)
	return !errors.Is(err, fleet.ErrNoLease) && (err != nil || lease.Term != "")
}

// addressSet finds an address among any number of ranges.
type addressSet struct {
	ranges  map[netip.Prefix]bool
	lengths []int
}

func newAddressSet(ranges []netip.Prefix) *addressSet {
	set := &addressSet{ranges: map[netip.Prefix]bool{}}
	for _, prefix := range ranges {
		if set.ranges[prefix.Masked()] = true; !slices.Contains(set.lengths, prefix.Bits()) {
			set.lengths = append(set.lengths, prefix.Bits())
		}
	}
	return set
}

// isCluster says yes of every address until it knows better.
func (w *worker) isCluster(a netip.Addr) bool {
	set := w.addresses.Load()
	return set == nil || slices.ContainsFunc(set.lengths, func(bits int) bool {
		prefix, err := a.Prefix(bits)
		return err == nil && set.ranges[prefix]
	})
}

// keepCost tells the cluster of the worker's load in twentieths, so that few changes are written.
func (w *worker) keepCost(ctx context.Context) {
	const steps = 20
	for told := 0; fleet.Sleep(ctx, 2*w.Lease); {
		load, _ := w.load()
		cost := int(math.Ceil(load * steps))
		if cost == told {
			continue
		}
		if err := w.Cluster.SetCost(ctx, cost); err == nil {
			told = cost
		} else if ctx.Err() == nil {
			w.server.log.Warn("could not set the pod's deletion cost", "error", err)
		}
	}
}

// syncCatalog makes a snapshot that another worker has only just taken known here. It reports whether there is a catalog.
func (s *Server) syncCatalog(ctx context.Context) bool {
	return s.worker != nil && s.engine.Catalog().Sync(ctx) == nil
}
