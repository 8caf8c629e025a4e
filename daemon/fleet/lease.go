package fleet

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/sys/boottime"
)

// A worker counts its lease from before it sent the renewal. Another ends the term only after it has
// seen the same version for twice that long. So the two need no common time, only clocks whose
// rates are within a factor of two.

// Holder renews one worker's lease.
type Holder struct {
	cluster Cluster
	log     *slog.Logger

	// renewing is held through a call to the cluster. It guards lease and resigned.
	renewing sync.Mutex
	lease    Lease
	resigned bool

	mu      sync.Mutex
	term    string
	until   time.Duration
	changed chan struct{}
}

// NewHolder has no term until Run has got one.
func NewHolder(cluster Cluster, worker string, duration time.Duration, log *slog.Logger) *Holder {
	return &Holder{cluster: cluster, log: log, lease: Lease{Worker: worker, Duration: duration}, changed: make(chan struct{})}
}

// Term returns the term's name, its end on the clock of package boottime, and a channel that is closed
// when either changes.
func (h *Holder) Term() (name string, until time.Duration, changed <-chan struct{}) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.term, h.until, h.changed
}

// IsValid reports whether the term has yet to lapse.
func (h *Holder) IsValid() bool {
	_, until, _ := h.Term()
	return boottime.Now() < until
}

// Run renews until ctx ends.
func (h *Holder) Run(ctx context.Context) {
	duration, failing := h.lease.Duration, false
	for wait := time.Duration(0); Sleep(ctx, wait); {
		try, cancel := context.WithTimeout(ctx, duration/2)
		err := h.renew(try)
		cancel()
		wait = duration / 5
		switch {
		case err != nil && !failing && ctx.Err() == nil:
			h.log.Warn("could not renew the lease", "error", err)
		case err == nil && failing:
			h.log.Info("the lease is renewed again")
		}
		if failing = err != nil; failing {
			wait = duration / 15
		}
	}
}

func (h *Holder) renew(ctx context.Context) error {
	h.renewing.Lock()
	defer h.renewing.Unlock()
	if h.resigned {
		return nil
	}
	next := h.lease
	if next.Version == "" {
		found, err := h.cluster.Lease(ctx, next.Worker)
		if err != nil && !errors.Is(err, ErrNoLease) {
			return err
		}
		// Only this worker ever writes a term, so one that is there is that of its last daemon.
		next.Version, next.Term = found.Version, found.Term
		if next.Term == "" {
			next.Term = next.Worker + strings.ToLower(rand.Text()[:12])
		}
	}

	sent := boottime.Now()
	h.lease.Version = ""
	written, err := h.cluster.PutLease(ctx, next)
	if err != nil {
		return err
	}
	h.lease.Term, h.lease.Version = written.Term, written.Version

	h.mu.Lock()
	defer h.mu.Unlock()
	if h.term != "" && h.term != next.Term {
		h.log.Error("this worker was taken for lost, and gives up the sandboxes that asked for recovery")
	}
	h.term, h.until = next.Term, sent+next.Duration
	close(h.changed)
	h.changed = make(chan struct{})
	return nil
}

// Resign removes the lease of a worker that has no sandbox left, so that it is not taken for lost.
func (h *Holder) Resign(ctx context.Context) error {
	h.renewing.Lock()
	defer h.renewing.Unlock()
	h.resigned = true
	lease, err := h.cluster.Lease(ctx, h.lease.Worker)
	if err == nil {
		err = h.cluster.RemoveLease(ctx, lease)
	}
	if errors.Is(err, ErrNoLease) {
		return nil
	}
	return err
}

// Watch finds the workers that are lost. It is for one goroutine.
type Watch struct {
	Cluster Cluster
	// Longest is the duration to assume of a lease that is gone.
	Longest time.Duration

	seen map[string]sighting // by worker
	// over has the time from which each term that no lease holds is safely over.
	over map[string]time.Time
}

type sighting struct {
	Lease
	since time.Time
}

// Reset is for a watcher that may have been cut off itself, as all are when the API server is down.
func (w *Watch) Reset() { w.seen = nil }

// Look ends the terms of the leases that have gone unrenewed. It returns those, and any whose term
// another has ended, for the caller to record and remove.
func (w *Watch) Look(ctx context.Context) (lost []Lease, err error) {
	leases, err := w.Cluster.Leases(ctx)
	if err != nil {
		w.Reset()
		return nil, err
	}
	seen := map[string]sighting{}
	for _, lease := range leases {
		w.Longest = max(w.Longest, lease.Duration)
		last := w.seen[lease.Worker]
		if last.Version != lease.Version {
			last = sighting{lease, time.Now()}
		}
		if lease.Term != "" && time.Since(last.since) >= 2*lease.Duration {
			last.Lease = w.depose(ctx, lease)
		}
		if seen[lease.Worker] = last; last.Term == "" {
			lost = append(lost, last.Lease)
		}
	}
	w.seen = seen
	return lost, nil
}

// depose returns the lease as it was, if its worker or another watcher has written first.
func (w *Watch) depose(ctx context.Context, lease Lease) Lease {
	ended := lease
	ended.Term = ""
	ended, err := w.Cluster.PutLease(ctx, ended)
	if err != nil {
		return lease
	}
	if w.over == nil {
		w.over = map[string]time.Time{}
	}
	w.over[lease.Term] = time.Now()
	return ended
}

// Awaits reports whether the last Over was given a term that no lease holds, so that there is more to do.
func (w *Watch) Awaits() bool { return len(w.over) > 0 }

// Over returns those of terms under which no guest can be running. Call it right after a Look that
// succeeded. A term that something else has ended may have had time left, so that is waited out.
func (w *Watch) Over(terms []string) map[string]bool {
	held := map[string]bool{}
	for _, last := range w.seen {
		held[last.Term] = true
	}
	safe, over := map[string]bool{}, map[string]time.Time{}
	for _, term := range terms {
		if held[term] {
			continue
		}
		from, known := w.over[term]
		if !known {
			from = time.Now().Add(2 * w.Longest)
		}
		over[term], safe[term] = from, !time.Now().Before(from)
	}
	w.over = over
	return safe
}
