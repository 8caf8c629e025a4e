package daemon

import (
	"errors"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
)

// adopt takes charge of a sandbox, unless that has been done.
func (s *Server) adopt(box *bulkhead.Sandbox) (*sandbox, error) {
	info := box.Info()
	saved, err := readRecord(info.Labels)
	if err != nil {
		return nil, err
	}
	b := &sandbox{
		Sandbox: box, server: s, guest: envd.New(box), owner: saved.Owner, created: info.Created,
		load: loadOf(1, info.CPUs, info.Memory, info.Disk), turn: make(chan struct{}, 1), lastUsed: time.Now(),
		activity: activity{at: time.Now()},
	}
	b.saved.Store(saved)
	b.timer = time.AfterFunc(math.MaxInt64, b.tend)
	b.turn <- struct{}{}
	defer b.yield()
	s.mu.Lock()
	other := s.sandboxes[info.ID]
	if other == nil || other.Sandbox != box {
		other, s.sandboxes[info.ID] = b, b
	}
	s.mu.Unlock()
	if other != b {
		return other, nil
	}
	go b.reportEnd()
	if info.State != bulkhead.Suspended && saved.stopped() {
		return b, b.amend(s.stopping, (*record).restart)
	}
	return b, nil
}

// inherit adopts a sandbox that this daemon did not start.
func (s *Server) inherit(box *bulkhead.Sandbox) {
	b, err := s.adopt(box)
	if err != nil {
		s.log.Error("a sandbox cannot be adopted", "sandbox", box.ID(), "error", err)
	}
	if b != nil && b.State() == bulkhead.Running {
		b.guest.EnforceTimeouts()
	}
}

// heed acts on one of the engine's notices.
func (s *Server) heed(n bulkhead.Notice) {
	if n.Kind != bulkhead.NoticeAdopted {
		if b := s.lookup(n.Sandbox); b != nil {
			b.announce(string(n.Kind), "")
		}
		return
	}
	go func() {
		select {
		case <-s.opened:
			if box, err := s.engine.Sandbox(n.Sandbox); err == nil {
				s.inherit(box)
			}
		case <-s.stopping.Done():
		}
	}()
}

// adoptAll takes charge of the engine's sandboxes that are in one of states.
func (s *Server) adoptAll(states ...bulkhead.State) {
	boxes, err := s.engine.Sandboxes()
	if err != nil {
		s.log.Error("some sandboxes cannot be read", "error", err)
	}
	for _, box := range boxes {
		if b := s.lookup(box.ID()); b != nil && b.Sandbox == box || !slices.Contains(states, box.State()) {
			continue
		}
		s.inherit(box)
	}
	for _, b := range s.all() {
		if b.State() == bulkhead.Closed {
			b.forget()
		}
	}
}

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
func (s *Server) search(id string) (*sandbox, error) {
	if b := s.lookup(id); b != nil {
		if b.State() == bulkhead.Suspended {
			// Otherwise whatever has the turn finds out.
			if b.tryTurn() {
				b.refresh()
				b.yield()
			}
		}
		if b.State() != bulkhead.Closed {
			return b, nil
		}
	}
	box, err := s.engine.Sandbox(id)
	if errors.Is(err, bulkhead.ErrNotFound) || errors.Is(err, bulkhead.ErrInvalid) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return s.adopt(box)
}

// find is the one way from a caller and an ID to a sandbox.
func (s *Server) find(who caller, id string) (*sandbox, error) {
	b, err := s.search(id)
	if err == nil && (b == nil || !who.owns(b.owner)) {
		return nil, missing("sandbox", id)
	}
	return b, err
}

// owned returns the caller's sandboxes, oldest first.
func (s *Server) owned(who caller) []*sandbox {
	s.adoptAll(bulkhead.Suspended)
	boxes := slices.DeleteFunc(s.all(), func(b *sandbox) bool { return !who.owns(b.owner) || b.State() == bulkhead.Closed })
	slices.SortFunc(boxes, func(a, b *sandbox) int { return a.position().compare(b.position()) })
	return boxes
}
