package remote

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/singleflight"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// The catalog holds what all of a fleet's workers know by name. A name has numbered versions, each
// written by a conditional put, and the last is in force. A version with no value is a removal.
//
// So that a create need not ask the store, a worker remembers what it has read until the stamp
// changes, and reads the stamp twice in each settling time. A writer changes the stamp, and if it must
// be seen everywhere it then waits that long.

// Kind is a folder of the catalog.
type Kind string

// The kinds. Only the first two have layers.
const (
	Snapshots  Kind = "snapshots"
	Images     Kind = "images"
	Templates  Kind = "templates"
	BuildLogs  Kind = "build-logs"
	HeldImages Kind = "held-images"
	Losses     Kind = "losses"
)

var kinds = []Kind{Snapshots, Images, Templates, BuildLogs, HeldImages, Losses}

const (
	stampKey = catalogDir + "/stamp"
	// longestMemory bounds the harm of a writer that died before it changed the stamp.
	longestMemory = 5 * time.Minute
	maxRemembered = 1 << 18
	// superseded is how long an old version stays, so that a slow writer meets it.
	superseded = time.Hour
)

// Item is one version of a name. It must not be changed.
type Item struct {
	Name string `json:"name"`
	// Value is nil if the name stands for nothing.
	Value  json.RawMessage   `json:"value,omitempty"`
	Copies map[string]string `json:"copies,omitempty"`

	kind Kind
	version
}

// Next returns what to give [Catalog.Put] once a put after i has succeeded.
func (i *Item) Next() *Item {
	return &Item{Name: i.Name, kind: i.kind, version: version{number: i.number + 1}}
}

// version has the time too, since a name that has been pruned starts again from 1.
type version struct {
	number   int64
	modified time.Time
}

func folderOf(kind Kind, name string) string {
	return path.Join(catalogDir, string(kind), fmt.Sprintf("%.16x", sha256.Sum256([]byte(name))))
}

// Catalog is safe for concurrent use.
type Catalog struct {
	shelf *Shelf
	// Settling is how long a change takes to reach every worker.
	Settling time.Duration
	syncing  singleflight.Group

	mu    sync.Mutex
	items map[string]remembered // by folder
	// era counts the changes that this worker has heard of.
	era     int
	stamp   string
	stamped time.Time // when the latest read of the stamp began
}

type remembered struct {
	*Item
	era int
	at  time.Time
}

// Catalog returns a view that remembers nothing yet.
func (s *Shelf) Catalog(settling time.Duration) *Catalog {
	return &Catalog{shelf: s, Settling: settling, items: map[string]remembered{}}
}

// Follow keeps what is remembered good, until ctx ends.
func (c *Catalog) Follow(ctx context.Context) {
	for ctx.Err() == nil {
		_ = c.Sync(ctx) // Get then asks for itself, and reports the failure
		select {
		case <-ctx.Done():
		case <-time.After(c.Settling / 2):
		}
	}
}

// Sync makes Get see every change that was finished before the call.
func (c *Catalog) Sync(ctx context.Context) error {
	began := time.Now()
	stamp, err := c.shelf.readPlain(ctx, stampKey)
	if err != nil && !errors.Is(err, errAbsent) {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if string(stamp) != c.stamp {
		c.stamp = string(stamp)
		c.era++
	}
	if began.After(c.stamped) {
		c.stamped = began
	}
	return nil
}

// Get is Latest, as of at most the settling time ago.
func (c *Catalog) Get(ctx context.Context, kind Kind, name string) (*Item, error) {
	c.mu.Lock()
	stale := time.Since(c.stamped) > c.Settling
	c.mu.Unlock()
	if stale {
		if _, err, _ := c.syncing.Do("", func() (any, error) { return nil, c.Sync(context.WithoutCancel(ctx)) }); err != nil {
			return nil, fmt.Errorf("the remote store: %w", err)
		}
	}
	c.mu.Lock()
	known, era := c.items[folderOf(kind, name)], c.era
	c.mu.Unlock()
	if known.Item != nil && known.era == era && time.Since(known.at) < longestMemory {
		return known.Item, nil
	}
	return c.Latest(ctx, kind, name)
}

// Latest reads what a name stands for now.
func (c *Catalog) Latest(ctx context.Context, kind Kind, name string) (*Item, error) {
	folder := folderOf(kind, name)
	for range maxTries {
		era := c.currentEra()
		versions, err := c.list(ctx, folder, 1)
		if err != nil {
			return nil, err
		}
		if len(versions) == 0 {
			return c.remember(folder, &Item{Name: name, kind: kind}, era), nil
		}
		if item, err := c.read(ctx, kind, folder, lastOf(versions), era); !errors.Is(err, errAbsent) {
			return item, err
		}
	}
	return nil, fmt.Errorf("%q: %w", name, ErrChanged)
}

// List returns the names of a kind that stand for something, in no order.
func (c *Catalog) List(ctx context.Context, kind Kind) (all []*Item, err error) {
	era := c.currentEra()
	folders, err := c.folders(ctx, kind)
	if err != nil {
		return nil, err
	}
	var mu sync.Mutex
	var group errgroup.Group
	group.SetLimit(parallel)
	for folder, versions := range folders {
		group.Go(func() error {
			item, err := c.read(ctx, kind, folder, lastOf(versions), era)
			mu.Lock()
			defer mu.Unlock()
			if err == nil && item.Value != nil {
				all = append(all, item)
			}
			if errors.Is(err, errAbsent) {
				return nil // it was a removal, and has been pruned
			}
			return err
		})
	}
	err = group.Wait()
	return all, err
}

func (c *Catalog) currentEra() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.era
}

func (c *Catalog) list(ctx context.Context, folder string, depth int) ([]listed, error) {
	if c.shelf.sealer.Load() == nil {
		if _, err := c.shelf.identify(ctx, true); err != nil {
			return nil, err
		}
	}
	return c.shelf.list(ctx, folder, depth)
}

func (c *Catalog) folders(ctx context.Context, kind Kind) (map[string][]listed, error) {
	top := path.Join(catalogDir, string(kind))
	all, err := c.list(ctx, top, 2)
	folders := map[string][]listed{}
	for _, o := range all {
		folder := path.Join(top, o.names[0])
		folders[folder] = append(folders[folder], o)
	}
	return folders, err
}

func versionOf(o listed) version {
	number, _ := strconv.ParseInt(o.names[len(o.names)-1], 10, 64) // no worker wrote any other
	return version{number, o.modified}
}

func lastOf(versions []listed) (last version) {
	for _, o := range versions {
		if v := versionOf(o); v.number > last.number {
			last = v
		}
	}
	return last
}

func versionKey(folder string, number int64) string {
	return path.Join(folder, strconv.FormatInt(number, 10))
}

func (c *Catalog) read(ctx context.Context, kind Kind, folder string, v version, era int) (*Item, error) {
	c.mu.Lock()
	item := c.items[folder].Item
	c.mu.Unlock()
	if item == nil || item.number != v.number || !item.modified.Equal(v.modified) {
		item = &Item{kind: kind, version: v}
		if err := c.shelf.read(ctx, versionKey(folder, v.number), item); err != nil {
			return nil, err
		}
	}
	return c.remember(folder, item, era), nil
}

func (c *Catalog) remember(folder string, item *Item, era int) *Item {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.items) >= maxRemembered {
		clear(c.items)
	}
	if item.kind != BuildLogs { // which are large, and seldom read
		c.items[folder] = remembered{item, era, time.Now()}
	}
	return item
}

// Put stores the version after prev, with the files that its value describes. A nil value removes
// the name. It returns [ErrChanged] if prev is not the last.
func (c *Catalog) Put(ctx context.Context, prev *Item, value any, files ...File) (err error) {
	next := &Item{Name: prev.Name}
	if value != nil {
		if next.Value, err = json.Marshal(value); err != nil {
			return err
		}
	}
	write := func(copies map[string]string) error {
		next.Copies = copies
		return c.write(ctx, versionKey(folderOf(prev.kind, prev.Name), prev.number+1), next)
	}
	if len(files) == 0 {
		return write(nil)
	}
	return c.shelf.uploadThen(ctx, files, write)
}

func (c *Catalog) write(ctx context.Context, key string, next *Item) error {
	err := c.shelf.write(ctx, key, next, true)
	// A put that was sent twice meets itself.
	if there := (&Item{}); errors.Is(err, errPresent) {
		if c.shelf.read(ctx, key, there) != nil || string(there.Value) != string(next.Value) {
			return ErrChanged
		}
		err = nil
	}
	c.mu.Lock()
	c.era++
	c.mu.Unlock()
	if err != nil {
		return err
	}
	return c.shelf.writePlain(ctx, stampKey, []byte(store.NewID()), false)
}

// Update stores what change makes of a name's latest value, which may be nil. It may call change again.
func (c *Catalog) Update(ctx context.Context, kind Kind, name string, change func(json.RawMessage) (any, error), files ...File) error {
	for range maxTries {
		prev, err := c.Latest(ctx, kind, name)
		if err != nil {
			return err
		}
		value, err := change(prev.Value)
		if err != nil || value == nil && prev.Value == nil {
			return err
		}
		if err := c.Put(ctx, prev, value, files...); !errors.Is(err, ErrChanged) {
			return err
		}
	}
	return fmt.Errorf("%q: %w", name, ErrChanged)
}

// Settle returns once every worker's Get sees what has been put.
func (c *Catalog) Settle(ctx context.Context) {
	select {
	case <-ctx.Done():
	case <-time.After(c.Settling):
	}
}

// Files returns those of a cached snapshot.
func (c *Catalog) Files(name string, m *store.Manifest) ([]File, error) {
	parts, err := m.Parts()
	return c.shelf.filesOf(store.Cached, name, parts), err
}

// Source gives an item's files.
func (c *Catalog) Source(ctx context.Context, item *Item) store.Source {
	return c.shelf.source(ctx, item.Copies)
}

// Fetch makes a cached snapshot of an item's files.
func (c *Catalog) Fetch(ctx context.Context, item *Item, name string, m *store.Manifest) error {
	if err := c.shelf.check(m); err != nil {
		return err
	}
	claim, err := c.shelf.local.Import(store.Cached, name, m, nil, c.Source(ctx, item))
	if err != nil {
		return err
	}
	return store.Unlock(claim)
}
