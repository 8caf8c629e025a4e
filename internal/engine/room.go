package engine

import (
	"cmp"
	"fmt"
	"slices"
	"syscall"

	"github.com/bulkhead-vm/bulkhead/api"
)

// crowded is the share of the sandboxes' memory bound at which no more are started.
const crowded = 0.8

// fullError is [api.ErrFull], and the errno for what is short.
type fullError struct {
	short syscall.Errno
	why   string
}

func (e *fullError) Error() string   { return api.ErrFull.Error() + ": " + e.why }
func (e *fullError) Unwrap() []error { return []error{api.ErrFull, e.short} }

// MemoryPressure says how near all sandboxes together are to their bound. From 1 on nothing
// more starts, and at 1.25 the kernel kills a sandbox.
func (e *Engine) MemoryPressure() float64 { return e.jails.MemoryShare() / crowded }

// checkDisk keeps room for the sandboxes that there are to write, and to be suspended.
func (e *Engine) checkDisk() error {
	free, size, err := e.store.Space()
	if reserve := cmp.Or(e.config.DiskReserve, min(size/20, 4<<30)); err == nil && free < reserve {
		return &fullError{syscall.ENOSPC, fmt.Sprintf("its state folder has %d MiB free, and %d MiB are kept in reserve", free>>20, reserve>>20)}
	}
	return err
}

// An arrival holds room for sandboxes that are on their way to running.
type arrival struct {
	engine            *Engine
	sandboxes, memory int64
	done              chan struct{}
}

// cover keeps a sandbox from being counted twice, once it runs.
func (a *arrival) cover(s *Sandbox) {
	a.engine.mu.Lock()
	defer a.engine.mu.Unlock()
	s.arrival = a
}

// release follows once they run, or have failed to. It does nothing for nil.
func (a *arrival) release() {
	if a == nil {
		return
	}
	a.engine.mu.Lock()
	defer a.engine.mu.Unlock()
	delete(a.engine.arrivals, a)
	close(a.done)
}

// admit holds room for n guests of that much memory each.
func (e *Engine) admit(n int, memory int64) (*arrival, error) {
	if e.MemoryPressure() >= 1 {
		return nil, &fullError{syscall.ENOMEM, fmt.Sprintf("its sandboxes hold over %.0f%% of the memory that they may have", 100*crowded)}
	}
	a := &arrival{e, int64(n), int64(n) * memory, make(chan struct{})}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.draining {
		return nil, api.ErrDraining
	}
	if err := e.checkBoundsLocked(*a); err != nil {
		return nil, err
	}
	e.arrivals[a] = true
	return a, nil
}

// holdRoom is for a sandbox that had been admitted, and is between two runs.
func (s *Sandbox) holdRoom() *arrival {
	e := s.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	s.arrival = &arrival{e, 1, s.shape.Memory, make(chan struct{})}
	e.arrivals[s.arrival] = true
	return s.arrival
}

func (e *Engine) checkBoundsLocked(total arrival) error {
	c := &e.config
	if c.MaxSandboxes == 0 && c.MaxMemory == 0 {
		return nil
	}
	for a := range e.arrivals {
		total.sandboxes += a.sandboxes
		total.memory += a.memory
	}
	for _, handles := range []map[string]*Sandbox{e.sandboxes, e.transients} {
		for _, box := range handles {
			if !e.arrivals[box.arrival] && slices.Contains(alive, box.State()) {
				total.sandboxes++
				total.memory += box.shape.Memory
			}
		}
	}
	switch {
	case c.MaxSandboxes != 0 && total.sandboxes > c.MaxSandboxes:
		return fmt.Errorf("%w: it takes %d sandboxes", api.ErrFull, c.MaxSandboxes)
	case c.MaxMemory != 0 && total.memory > c.MaxMemory:
		return fmt.Errorf("%w: it takes %d bytes of guest memory", api.ErrFull, c.MaxMemory)
	}
	return nil
}

// admitUnlessAlive is for a sandbox that is to get a new run, in place of any that it has.
func (s *Sandbox) admitUnlessAlive(now status) (*arrival, error) {
	if slices.Contains(alive, now.state) {
		return nil, nil
	}
	admitted, err := s.engine.admit(1, s.shape.Memory)
	if err == nil {
		admitted.cover(s)
	}
	return admitted, err
}
