// Package bootcache keeps the automatic snapshots of fresh boots, from which creates start. Such
// a guest has run no user's code.
package bootcache

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// How many are kept in the state folder, and how many of those stay open.
const (
	maxStored = 64
	maxOpen   = 16
)

// Cache is safe for concurrent use.
type Cache struct {
	store *store.Store
	log   *slog.Logger

	mu      sync.Mutex
	entries []*entry // the latest last
}

type entry struct {
	key      string
	ready    chan struct{}
	snapshot *store.Snapshot // under the cache's lock; nil until ready
}

// New returns the cache of a state folder.
func New(home *store.Store, log *slog.Logger) *Cache { return &Cache{store: home, log: log} }

// Get returns a hold on the guest of that key, without its agent's disk and its root. If there is
// none, one caller's boot makes it and the others wait.
func (c *Cache) Get(ctx context.Context, key string, boot func() (*store.Snapshot, error)) (*store.Snapshot, error) {
	for {
		booted, pending, mine := c.lookUp(key)
		if booted != nil {
			return booted, nil
		}
		if mine {
			booted, err := c.load(key, boot)
			c.fill(pending, booted)
			if err != nil {
				return nil, err
			}
		}
		select {
		case <-pending.ready:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (c *Cache) load(key string, boot func() (*store.Snapshot, error)) (*store.Snapshot, error) {
	booted, err := c.store.Load(store.BootCaches, key)
	if err == nil {
		return booted, nil
	}
	if !errors.Is(err, store.ErrNotFound) {
		_ = c.store.Remove(store.BootCaches, key) // if it stays, the new one is just not kept
	}
	if booted, err = boot(); err != nil {
		return nil, err
	}
	// The cache must not keep an image in use.
	booted.AgentDisk.Release()
	booted.RootDisk.Release()
	booted.AgentDisk, booted.RootDisk = nil, nil
	err = errors.Join(c.store.PruneBootCaches(maxStored-1), c.store.Commit(store.BootCaches, key, booted))
	if err != nil && !errors.Is(err, store.ErrExists) {
		c.log.Warn("could not store a boot cache, so the next process will make it again", "error", err)
	}
	return booted, nil
}

// Discard forgets a guest that cannot be restored.
func (c *Cache) Discard(key string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dropLocked(func(e *entry) bool { return e.key == key })
	_ = c.store.Remove(store.BootCaches, key) // if it stays, the retry reports why it is bad
}

// lookUp returns a hold on a guest, or else its entry: to fill if it is mine, and
// otherwise to wait for.
func (c *Cache) lookUp(key string) (_ *store.Snapshot, _ *entry, mine bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.IndexFunc(c.entries, func(e *entry) bool { return e.key == key })
	if i < 0 {
		excess := len(c.entries) + 1 - maxOpen
		c.dropLocked(func(*entry) bool {
			excess--
			return excess >= 0
		})
		pending := &entry{key: key, ready: make(chan struct{})}
		c.entries = append(c.entries, pending)
		return nil, pending, true
	}
	found := c.entries[i]
	c.entries = append(slices.Delete(c.entries, i, i+1), found)
	if found.snapshot == nil {
		return nil, found, false
	}
	return found.snapshot.Clone(), nil, false
}

// fill takes nil after a failure.
func (c *Cache) fill(pending *entry, booted *store.Snapshot) {
	c.mu.Lock()
	defer c.mu.Unlock()
	pending.snapshot = booted
	if booted == nil {
		c.entries = slices.DeleteFunc(c.entries, func(other *entry) bool { return other == pending })
	}
	close(pending.ready)
}

// dropLocked closes the ready guests that match.
func (c *Cache) dropLocked(match func(*entry) bool) {
	c.entries = slices.DeleteFunc(c.entries, func(e *entry) bool {
		if e.snapshot == nil || !match(e) {
			return false
		}
		e.snapshot.Release()
		return true
	})
}

// Close lets go of the guests that are open.
func (c *Cache) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dropLocked(func(*entry) bool { return true })
}
