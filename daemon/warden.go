package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/internal/storage/remote"
)

// The first few ready workers are the wardens, which watch the leases and recover what a lost worker
// had. The very first also keeps the sandboxes that are in the remote store: it counts them, ends
// them at their deadlines, and resumes those that a drain has left there. It prunes the store too.

const (
	wardens = 3
	// countEvery is how soon what a key has stored through one worker counts on the others.
	countEvery      = 5 * time.Minute
	pruneFleetEvery = 30 * time.Minute
)

// keepWatch returns when ctx ends. Its jobs are apart so that a slow store holds up no takeover.
func (w *worker) keepWatch(ctx context.Context) {
	s := w.server
	var jobs sync.WaitGroup
	defer jobs.Wait()
	every := func(period time.Duration, what string, job func(context.Context) error) {
		jobs.Go(func() {
			for fleet.Sleep(ctx, period) {
				if err := job(ctx); err != nil && ctx.Err() == nil {
					s.log.Warn("could not "+what, "error", err)
				}
			}
		})
	}
	watch := &fleet.Watch{Cluster: w.Cluster, Longest: w.Lease}
	var searched time.Time
	every(w.Lease/5, "watch the other workers", func(ctx context.Context) error { return w.watchLeases(ctx, watch, &searched) })
	var idle map[*sandbox]bool
	every(w.Lease, "keep the suspended sandboxes", func(ctx context.Context) error {
		idle = w.keepStored(ctx, idle)
		return nil
	})
	every(countEvery, "count what keys have stored", func(context.Context) error {
		s.countStored()
		return nil
	})
	every(pruneFleetEvery, "prune the remote store", w.prune)
}

func (w *worker) isAmongFirst(n int) bool {
	return !w.server.engine.Draining() && w.holder.IsValid() && slices.Contains(w.peers.Wardens(n), w.peers.Get(w.Name))
}

// watchLeases looks for checkpoints of terms that are over after each loss, and otherwise once in a lease's time.
func (w *worker) watchLeases(ctx context.Context, watch *fleet.Watch, searched *time.Time) error {
	if !w.isAmongFirst(wardens) {
		watch.Reset()
		return nil
	}
	look, cancel := context.WithTimeout(ctx, w.Lease)
	lost, err := watch.Look(look)
	cancel()
	if err != nil || len(lost) == 0 && (time.Since(*searched) < w.Lease || !w.isAmongFirst(1) && !watch.Awaits()) {
		return err
	}
	*searched = time.Now()
	err = w.recoverAll(ctx, watch)
	for _, lease := range lost {
		err = errors.Join(err, w.recordLoss(ctx, lease))
	}
	return err
}

func (w *worker) recordLoss(ctx context.Context, lease fleet.Lease) error {
	s := w.server
	err := s.engine.Catalog().Update(ctx, remote.Losses, lease.Worker, func(json.RawMessage) (any, error) { return loss{time.Now().UTC()}, nil })
	if err == nil {
		err = w.Cluster.RemoveLease(ctx, lease)
	}
	if err == nil {
		s.meters.losses.Inc()
		s.log.Error("a worker is lost", "worker", lease.Worker)
	} else if errors.Is(err, fleet.ErrConflict) || errors.Is(err, fleet.ErrNoLease) {
		return nil // it is back, or another warden was first
	}
	return err
}

func (w *worker) recoverAll(ctx context.Context, watch *fleet.Watch) error {
	s := w.server
	checkpoints, err := s.engine.Shelf().Checkpoints(ctx, "")
	if err != nil {
		return err
	}
	over := watch.Over(convert(checkpoints, func(c remote.Checkpoint) string { return remote.TermOf(c.Tenure) }))
	var promoted []*sandbox
	for _, c := range checkpoints {
		if !over[remote.TermOf(c.Tenure)] {
			continue
		}
		if failure := s.engine.Shelf().Promote(ctx, c); failure != nil {
			err = errors.Join(err, failure)
		} else if box, _ := s.engine.Sandbox(ctx, c.Sandbox); box != nil {
			promoted = append(promoted, s.wrap(box))
		}
	}
	w.handOverStranded(ctx, promoted, 0)
	return err
}

// handOverStranded takes those that have waited in the store for at least age.
func (w *worker) handOverStranded(ctx context.Context, boxes []*sandbox, age time.Duration) {
	boxes = slices.DeleteFunc(boxes, func(b *sandbox) bool {
		_, life := b.Life()
		return !b.IsRemote() || life.Drained == nil || age > 0 && time.Since(life.Drained.At) < age
	})
	if len(boxes) > 0 {
		w.spread(ctx, boxes, func(b *sandbox) error { return w.handOver(ctx, b) })
	}
}

// keepStored has any other worker forget the stored sandboxes that it had the last time too, and returns the rest.
func (w *worker) keepStored(ctx context.Context, before map[*sandbox]bool) (idle map[*sandbox]bool) {
	s := w.server
	if w.isKeeper.Store(w.isAmongFirst(1)); w.isKeeper.Load() {
		w.handOverStranded(ctx, s.list(ctx), w.Lease)
		return nil
	}
	idle = map[*sandbox]bool{}
	for _, b := range s.all() {
		if !b.IsRemote() {
			continue
		}
		if idle[b] = true; !before[b] {
			continue
		}
		open, empty, err := w.gates.shut(ctx, b.ID(), 0)
		if err != nil {
			break
		}
		if empty {
			b.Forget()
		}
		open()
	}
	return idle
}

func (w *worker) prune(ctx context.Context) error {
	e := w.server.engine
	if !w.isKeeper.Load() {
		return nil
	}
	_, err := e.PruneRemote(ctx)
	known := map[string]bool{}
	return errors.Join(err, e.Catalog().Prune(ctx), e.Shelf().ExpireLogs(ctx, func(name string) bool {
		if _, asked := known[name]; !asked {
			known[name] = w.exists(name)
		}
		return known[name]
	}))
}
