package daemon

import (
	"context"
	"sync"
	"time"
)

// gates keeps requests for a sandbox apart from its move. The zero value has every gate open.
type gates struct {
	mu   sync.Mutex
	byID map[string]*gate // those that are shut, or have someone inside
}

type gate struct {
	inside  int
	entered time.Time
	// opened is set while it is shut, and closed when that ends. emptied is closed when the last has left meanwhile.
	opened, emptied chan struct{}
}

// lock returns a sandbox's gate once that is open, with g.mu held.
func (g *gates) lock(ctx context.Context, id string) (*gate, error) {
	for {
		g.mu.Lock()
		if g.byID == nil {
			g.byID = map[string]*gate{}
		}
		if g.byID[id] == nil {
			g.byID[id] = &gate{}
		}
		opened := g.byID[id].opened
		if opened == nil {
			return g.byID[id], nil
		}
		g.mu.Unlock()
		select {
		case <-opened:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// enter waits out a move, and then counts a request until leave.
func (g *gates) enter(ctx context.Context, id string) (leave func(), err error) {
	its, err := g.lock(ctx, id)
	if err != nil {
		return nil, err
	}
	defer g.mu.Unlock()
	its.inside, its.entered = its.inside+1, time.Now()
	return func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		its.inside--
		if its.inside == 0 && its.opened != nil {
			close(its.emptied)
		}
		g.tidyLocked(id, its)
	}, nil
}

// shut holds new requests until open. It first gives those inside until they are as old as grace, and
// reports whether all have left.
func (g *gates) shut(ctx context.Context, id string, grace time.Duration) (open func(), empty bool, err error) {
	its, err := g.lock(ctx, id)
	if err != nil {
		return nil, false, err
	}
	its.opened, its.emptied = make(chan struct{}), make(chan struct{})
	empty, left := its.inside == 0, time.Until(its.entered.Add(grace))
	g.mu.Unlock()
	if !empty {
		select {
		case <-its.emptied:
			empty = true
		case <-time.After(left):
		}
	}
	return func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		close(its.opened)
		its.opened = nil
		g.tidyLocked(id, its)
	}, empty, nil
}

func (g *gates) tidyLocked(id string, its *gate) {
	if its.inside == 0 && its.opened == nil {
		delete(g.byID, id)
	}
}

// enter is that of a worker's gates. On any other daemon it does nothing.
func (s *Server) enter(c *call, id string) (leave func(), err error) {
	if s.worker == nil || id == "" {
		return func() {}, nil
	}
	return s.worker.gates.enter(c.ctx, id)
}
