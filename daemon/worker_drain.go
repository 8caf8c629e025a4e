package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/internal/storage/remote"
)

const (
	// moveWidth is how many sandboxes a worker moves at a time.
	moveWidth = 16
	// maxOffers is how many workers are asked to take one sandbox.
	maxOffers = 3
	// resumeTime bounds the wait for one of them.
	resumeTime = 10 * time.Minute
	// patientPasses is how often a guest that does not answer is tried, before only its disk is moved.
	patientPasses = 2
)

// Leave is for a worker whose pod is ending. It moves every sandbox, for as long as that takes or ctx
// lasts, and then gives routers time to hear of it. It does nothing for any other daemon.
func (s *Server) Leave(ctx context.Context) error {
	w := s.worker
	if w == nil {
		return nil
	}
	if err := s.Drain(ctx); err != nil {
		return err
	}
	w.gone.Store(true)
	ctx, cancel := context.WithTimeout(ctx, w.Lease)
	defer cancel()
	err := w.holder.Resign(ctx)
	if w.joined.Load() {
		// It may once have been taken for lost.
		err = errors.Join(err, s.engine.Catalog().Update(ctx, remote.Losses, w.Name, func(json.RawMessage) (any, error) { return nil, nil }))
	}
	if err != nil {
		s.log.Warn("the worker has moved every sandbox, but may be reported as lost", "error", err)
	}
	time.Sleep(2 * w.peers.PollEvery())
	return nil
}

// drain tries again and again, since the alternative is the loss of a sandbox.
func (w *worker) drain(ctx context.Context) error {
	w.draining.Lock()
	defer w.draining.Unlock()
	s := w.server
	if err := s.engine.StopStarting(ctx); err != nil {
		return err
	}
	for pass := 0; ; pass++ {
		left := slices.DeleteFunc(s.all(), (*sandbox).IsRemote)
		if len(left) == 0 {
			return nil
		}
		if pass > 0 && !fleet.Sleep(ctx, w.Lease/15) || ctx.Err() != nil {
			return fmt.Errorf("%d sandboxes have not been moved: %w", len(left), context.Cause(ctx))
		}
		w.spread(ctx, left, func(b *sandbox) error { return w.move(ctx, b, pass) })
	}
}

// spread runs a step that hands a sandbox over, for each, with the other workers' loads kept fresh.
func (w *worker) spread(ctx context.Context, boxes []*sandbox, step func(*sandbox) error) {
	w.peers.Poll(ctx)
	polled, stop := context.WithCancel(ctx)
	var polling sync.WaitGroup
	defer polling.Wait()
	defer stop()
	polling.Go(func() {
		for fleet.Sleep(polled, w.Lease) {
			w.peers.Poll(context.WithoutCancel(polled)) // one that is cut short would mark them as down
		}
	})
	var group errgroup.Group
	group.SetLimit(moveWidth)
	for _, b := range boxes {
		group.Go(func() error {
			if err := step(b); err != nil && ctx.Err() == nil {
				w.server.meters.moves.WithLabelValues("failed").Inc()
				w.server.log.Warn("a sandbox has yet to be moved", "sandbox", b.ID(), "error", err)
			}
			return nil
		})
	}
	_ = group.Wait() // none fails
}

func (w *worker) move(ctx context.Context, b *sandbox, pass int) error {
	open, _, err := w.gates.shut(ctx, b.ID(), w.Lease/3)
	if err != nil {
		return err
	}
	defer open()
	if err := b.Drain(ctx); err != nil {
		if errors.Is(err, api.ErrUnresponsive) && pass >= patientPasses && !b.IsFenced() {
			b.Halt(fmt.Errorf("its worker was drained, and the guest gave %w", api.ErrUnresponsive))
		}
		return err
	}
	w.server.meters.moves.WithLabelValues("stored").Inc()
	return w.handOver(ctx, b)
}

// handOver has the emptiest worker resume a stored sandbox, if that was running. If none does, the
// fleet's first warden tries again, and so does the next request for it.
func (w *worker) handOver(ctx context.Context, b *sandbox) (err error) {
	if _, life := b.Life(); life.Drained == nil || !b.IsRemote() {
		return nil
	}
	var tried []*fleet.Peer
	for len(tried) < maxOffers {
		peer := w.peers.Emptiest(tried)
		if peer == nil {
			break
		}
		if !peer.HasAnswered() {
			peer.Poll(ctx) // or one that has just joined would look empty however many it took
			continue
		}
		done := peer.Expect()
		call, cancel := context.WithTimeout(ctx, resumeTime)
		err = peer.Call(call, http.MethodPost, fleet.ResumePath+b.ID(), nil)
		cancel()
		if done(err == nil); err == nil {
			w.server.meters.moves.WithLabelValues("resumed").Inc()
			_, _ = w.server.engine.Sandbox(ctx, b.ID()) // which closes the handle, if it has gone elsewhere
			return nil
		}
		tried = append(tried, peer)
		if ctx.Err() == nil {
			peer.Poll(ctx) // if it has filled up, the next sandbox is not offered to it
		}
	}
	return err
}

// resumeHere succeeds too if another worker has been first.
func (w *worker) resumeHere(ctx context.Context, id string) error {
	// This comes first, since the caller may be this worker's own drain, which has shut the gate.
	if w.server.engine.Draining() {
		return api.ErrDraining
	}
	leave, err := w.gates.enter(ctx, id)
	if err != nil {
		return err
	}
	defer leave()
	box, err := w.server.engine.Sandbox(ctx, id)
	if err == nil {
		err = box.ResumeIfDrained(ctx)
	}
	if errors.Is(err, api.ErrNotFound) {
		return nil
	}
	return err
}
