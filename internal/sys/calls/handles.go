package calls

import (
	"fmt"
	"maps"
	"sync"

	"github.com/bulkhead-vm/bulkhead/api"
)

// Handle names something that one end keeps for the other. None is used twice.
type Handle uint64

// Handles holds what the handles stand for. The zero value is empty, and is safe for
// concurrent use.
type Handles[T any] struct {
	mu    sync.Mutex
	last  Handle
	items map[Handle]T
}

// Add returns a new handle.
func (h *Handles[T]) Add(item T) Handle {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.items == nil {
		h.items = map[Handle]T{}
	}
	h.last++
	h.items[h.last] = item
	return h.last
}

// Get refuses a handle that was never given out, or has been removed.
func (h *Handles[T]) Get(handle Handle) (T, error) { return h.find(handle, false) }

// Remove is Get, and forgets the handle.
func (h *Handles[T]) Remove(handle Handle) (T, error) { return h.find(handle, true) }

func (h *Handles[T]) find(handle Handle, remove bool) (T, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	item, known := h.items[handle]
	if !known {
		return item, fmt.Errorf("handle %d: %w", handle, api.ErrClosed)
	}
	if remove {
		delete(h.items, handle)
	}
	return item, nil
}

// All returns what is held now.
func (h *Handles[T]) All() map[Handle]T {
	h.mu.Lock()
	defer h.mu.Unlock()
	return maps.Clone(h.items)
}
