package engine

import (
	"cmp"
	"errors"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

const (
	// unusedCopy is how long a copy stays though there is room, so that what the fleet has removed goes too.
	unusedCopy = 24 * time.Hour
	trimEvery  = 10 * time.Minute
)

// cache bounds a worker's copies of its fleet's snapshots and images. Sandboxes keep the files that
// they run on, whatever is evicted.
type cache struct {
	engine *Engine
	opened time.Time
	grown  chan struct{}

	// mu is held through an eviction.
	mu     sync.Mutex
	used   map[cached]time.Time
	pinned map[cached]int
}

// cached names a copy.
type cached struct {
	name  string
	image bool
}

// weighed is a copy, with the bytes of each of its files.
type weighed struct {
	cached
	files    map[string]int64
	manifest *store.Manifest // of a snapshot
}

func (c *cache) open() error {
	home := c.engine.store
	c.opened, c.grown, c.pinned = time.Now(), make(chan struct{}, 1), map[cached]int{}
	done := home.User().Act()
	err := os.MkdirAll(home.Path(string(store.Cached)), 0o700)
	done()
	names, unlisted := home.List(store.Cached)
	for _, name := range names {
		if strings.HasPrefix(name, outgoingPrefix) {
			err = errors.Join(err, home.Remove(store.Cached, name))
		}
	}
	return errors.Join(err, unlisted)
}

// pin counts as a use, and keeps a copy until unpin.
func (c *cache) pin(which cached) (unpin func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, known := c.used[which]; !known {
		defer c.trimSoon()
	}
	c.used[which] = time.Now()
	c.pinned[which]++
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.pinned[which]--
		if c.pinned[which] == 0 {
			delete(c.pinned, which)
		}
	}
}

func (c *cache) trimSoon() {
	select {
	case c.grown <- struct{}{}:
	default:
	}
}

func (c *cache) keepTrimmed() {
	e := c.engine
	for e.closing.Err() == nil {
		wait := trimEvery
		busy, err := c.trim()
		if err != nil {
			e.log.Warn("could not trim the cache", "error", err)
		}
		if busy {
			wait = time.Second
		}
		select {
		case <-e.closing.Done():
		case <-c.grown:
		case <-time.After(wait):
		}
	}
}

func (c *cache) weigh() (all []weighed, err error) {
	e := c.engine
	names, err := e.store.List(store.Cached)
	for _, name := range slices.DeleteFunc(names, func(name string) bool { return strings.HasPrefix(name, outgoingPrefix) }) {
		w := weighed{cached: cached{name: name}, files: map[string]int64{}}
		// One that cannot be read weighs nothing, and goes with age.
		if w.manifest, _ = e.store.Stat(store.Cached, name); w.manifest != nil {
			for _, f := range w.manifest.Files {
				w.files[f.Sum] = f.Used
			}
		}
		all = append(all, w)
	}
	images, unread := e.images.Copies()
	for _, info := range images {
		w := weighed{cached: cached{info.Name, true}, files: map[string]int64{}}
		for _, l := range info.Layers {
			w.files[l.ID] = l.Size
		}
		all = append(all, w)
	}
	return all, errors.Join(err, unread)
}

// trim keeps the copies that were used last, as far as they fit, and the very last in any case. It
// reports whether a copy was in the middle of a use, so that there may be more to do.
func (c *cache) trim() (busy bool, err error) {
	e := c.engine
	all, err := c.weigh()
	_, size, unknown := e.store.Space()
	if unknown != nil {
		return false, unknown
	}
	c.mu.Lock()
	used := map[cached]time.Time{}
	for _, w := range all {
		used[w.cached] = cmp.Or(c.used[w.cached], c.opened)
	}
	busy = len(c.pinned) > 0
	c.mu.Unlock()
	slices.SortFunc(all, func(a, b weighed) int { return used[b.cached].Compare(used[a.cached]) })

	room, counted := cmp.Or(e.fleet.CacheBytes, size/4), map[string]bool{}
	for i, w := range all {
		for file, bytes := range w.files {
			if !counted[file] {
				counted[file], room = true, room-bytes
			}
		}
		if room < 0 && i > 0 || time.Since(used[w.cached]) > unusedCopy {
			err = errors.Join(err, c.evict(w))
		}
	}
	e.store.RemoveUnusedCopies()
	return busy, err
}

func (c *cache) evict(w weighed) error {
	e := c.engine
	if w.manifest != nil {
		defer e.forgetSnapshot(w.manifest)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pinned[w.cached] > 0 {
		return nil
	}
	delete(c.used, w.cached)
	if w.image {
		return e.images.Evict(w.name)
	}
	return e.store.Remove(store.Cached, w.name)
}
