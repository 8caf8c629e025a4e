package engine

import (
	"maps"
	"slices"
)

// isTransient is as in [Extras].
func (s *Sandbox) isTransient() bool { return s.ledger.transient }

// handlesLocked returns the map that s belongs in. Lists, drains and lookups see only one of them.
func (e *Engine) handlesLocked(s *Sandbox) map[string]*Sandbox {
	if s.isTransient() {
		return e.transients
	}
	return e.sandboxes
}

func (e *Engine) closeTransients() error {
	e.mu.Lock()
	boxes := slices.Collect(maps.Values(e.transients))
	e.mu.Unlock()
	return each(boxes, len(boxes), (*Sandbox).Close)
}
