package daemon

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/bulkhead-vm/bulkhead/api"
)

func (s *Server) all() []*sandbox {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.sandboxes))
}

func (s *Server) lookup(id string) *sandbox {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.sandboxes[id]
}

// search also finds a sandbox that another process or host has suspended. It returns
// nil if there is none.
func (s *Server) search(ctx context.Context, id string) (*sandbox, error) {
	if s.worker != nil {
		return s.worker.search(ctx, id)
	}
	box, err := s.engine.Sandbox(ctx, id)
	if errors.Is(err, api.ErrNotFound) || errors.Is(err, api.ErrInvalid) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	return s.wrap(box), nil
}

// find is the one way from a caller and an ID to a sandbox.
func (s *Server) find(c *call, id string) (*sandbox, error) {
	b, err := s.search(c.ctx, id)
	if gone, ok := errors.AsType[removed](err); ok {
		if e := endingOf(gone.Ending); c.owns(e.Owner) {
			return nil, e.refusal()
		}
		err = nil
	}
	if err == nil && (b == nil || !c.owns(b.owner)) {
		return nil, s.notFound(c.caller, id)
	}
	return b, err
}

// list has the engine look for what other processes and hosts have suspended, or taken.
func (s *Server) list(ctx context.Context) []*sandbox {
	boxes, err := s.engine.Sandboxes(ctx)
	if err != nil && ctx.Err() == nil {
		s.log.Error("some sandboxes cannot be read", "error", err)
	}
	return convert(boxes, s.wrap)
}

// owned returns the caller's sandboxes, oldest first.
func (s *Server) owned(c *call) []*sandbox {
	list := s.list
	if s.worker != nil {
		list = s.worker.share
	}
	boxes := slices.DeleteFunc(list(c.ctx), func(b *sandbox) bool { return !c.owns(b.owner) || b.State() == api.Closed })
	slices.SortFunc(boxes, func(a, b *sandbox) int { return a.position().compare(b.position()) })
	return boxes
}
