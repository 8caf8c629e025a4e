package daemon

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-vm/bulkhead"
)

// drainWidth is how many sandboxes are stored or restored at a time. They share one disk.
const drainWidth = 8

var errDraining = refuse(http.StatusServiceUnavailable, "the host is being drained, and starts no sandbox")

// drained marks a sandbox that was running when its host was drained. It is stored.
type drained struct {
	// By is the DurableID of the engine that is to resume it. Any host wakes it on demand.
	By string `json:"by"`
	// At is when its deadline stopped.
	At time.Time `json:"at"`
}

func eachSandbox(boxes []*sandbox, f func(*sandbox) error) (err error) {
	var mu sync.Mutex
	var group errgroup.Group
	group.SetLimit(drainWidth)
	for _, b := range boxes {
		group.Go(func() error {
			if failure := f(b); failure != nil {
				mu.Lock()
				defer mu.Unlock()
				err = errors.Join(err, fmt.Errorf("sandbox %s: %w", b.ID(), failure))
			}
			return nil
		})
	}
	_ = group.Wait() // none fails
	return err
}

// Drain suspends every sandbox, and starts no more. Those that were running resume when
// this state folder's daemon next starts, with the time that they had left.
func (s *Server) Drain(ctx context.Context) error {
	s.mu.Lock()
	s.draining = true
	var arriving []*claim
	for c := range s.claims {
		arriving = append(arriving, c)
	}
	s.mu.Unlock()
	for _, c := range arriving {
		select {
		case <-c.done:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	s.log.Info("draining")
	err := eachSandbox(s.all(), func(b *sandbox) error { return b.change(ctx, func() error { return b.drain(ctx) }) })
	if err != nil {
		s.log.Error("some sandboxes could not be drained", "error", err)
	} else {
		s.log.Info("drained")
	}
	return err
}

// drain needs the turn.
func (b *sandbox) drain(ctx context.Context) error {
	switch b.State() {
	case bulkhead.Paused:
		return b.park(ctx, "drain")
	case bulkhead.Running:
		mark := &drained{By: b.server.engine.DurableID(), At: time.Now().UTC()}
		return b.suspendAs(ctx, "drain", func(r *record) { r.Drained = mark })
	}
	return nil
}

// resumeDrained leaves one that cannot resume to be woken on demand.
func (s *Server) resumeDrained(ctx context.Context) error {
	ours := func(b *sandbox) bool {
		return b.record().Drained != nil && b.record().Drained.By == s.engine.DurableID()
	}
	err := eachSandbox(slices.DeleteFunc(s.all(), func(b *sandbox) bool { return !ours(b) }), func(b *sandbox) error {
		return b.change(ctx, func() error {
			if b.refresh(); !ours(b) || b.State() != bulkhead.Suspended {
				return nil
			}
			return b.resume(ctx)
		})
	})
	if err != nil && ctx.Err() == nil {
		s.log.Error("some drained sandboxes could not be resumed", "error", err)
	}
	return err
}

func (s *Server) startDrain(c *call, _ *none) (none, error) {
	if !c.operator {
		return none{}, errOperatorOnly
	}
	return none{}, s.Drain(c.ctx)
}

func (s *Server) cancelDrain(c *call, _ *none) (none, error) {
	if !c.operator {
		return none{}, errOperatorOnly
	}
	s.mu.Lock()
	s.draining = false
	s.mu.Unlock()
	return none{}, s.resumeDrained(c.ctx)
}
