package build

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// maxItems bounds a scope's steps and cache mounts together, however small they are.
const maxItems = 2048

// An item is a step's image or a cache mount's volume.
type item struct {
	used time.Time
	// parts is the space that it takes. Items share the parts that have one ID.
	parts []image.Layer
	// wanted is false for an image that no later build could find.
	wanted bool
	// remove leaves what is in use, and says whether it is gone.
	remove func() (bool, error)
}

// usage counts each part once.
type usage struct {
	users map[string]int
	bytes int64
}

func usageOf(items []item) *usage {
	u := &usage{users: map[string]int{}}
	for _, it := range items {
		for _, part := range it.parts {
			u.users[part.ID]++
			if u.users[part.ID] == 1 {
				u.bytes += part.Size
			}
		}
	}
	return u
}

func (u *usage) drop(it item) {
	for _, part := range it.parts {
		u.users[part.ID]--
		if u.users[part.ID] == 0 {
			u.bytes -= part.Size
		}
	}
}

// CacheBytes returns the space that a scope's cached steps and cache mounts take. It leaves out the
// layers of base images, and those of the images that the caller has counted already.
func CacheBytes(e *engine.Engine, scope string, counted ...image.Info) (int64, error) {
	items, err := newCache(e, scope).list()
	var others []item
	for _, info := range counted {
		others = append(others, item{parts: info.Layers})
	}
	return usageOf(append(items, others...)).bytes - usageOf(others).bytes, err
}

// Prune empties a scope's cache of all that no build is using. It returns how much smaller that has
// made the cache, though the layers that images have too stay on the disk.
func Prune(ctx context.Context, e *engine.Engine, scope string) (freed int64, err error) {
	before, _ := CacheBytes(e, scope) // the trim meets the same failure
	err = newCache(e, scope).trim(ctx, -1)
	after, _ := CacheBytes(e, scope)
	return max(before-after, 0), err
}

// trim removes what is not wanted, and then what was used longest ago until the rest fits.
func (c *cache) trim(ctx context.Context, limit int64) error {
	items, err := c.list()
	// Of one build's steps the last goes first, since it holds the layers of the others.
	slices.SortFunc(items, func(a, b item) int { return cmp.Or(a.used.Compare(b.used), len(b.parts)-len(a.parts)) })
	u, left := usageOf(items), len(items)
	for _, wanted := range []bool{false, true} {
		for _, it := range items {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			if it.wanted != wanted || wanted && u.bytes <= limit && left <= maxItems {
				continue
			}
			gone, failure := it.remove()
			err = errors.Join(err, failure)
			if gone {
				u.drop(it)
				left--
			}
		}
	}
	return err
}

// list returns the items that can be read, along with any error.
func (c *cache) list() ([]item, error) {
	items, err := c.listImages()
	volumes, _ := c.home.Volumes() // a user's own that cannot be read is no concern of a build's
	for _, v := range volumes {
		if !strings.HasPrefix(v.Name, c.volumePrefix) {
			continue
		}
		// One that fails has just been removed.
		if size, written, err := c.home.VolumeUse(v.Name); err == nil {
			items = append(items, item{written, []image.Layer{{ID: v.Name, Size: size}}, true, func() (bool, error) {
				return removed(c.home.RemoveVolume(v.Name))
			}})
		}
	}
	return items, err
}

func (c *cache) listImages() (items []item, err error) {
	done := c.home.User().Act()
	files, err := os.ReadDir(c.dir)
	done()
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, file := range files {
		id, ok := strings.CutPrefix(file.Name(), imagePrefix)
		if !ok {
			continue
		}
		it, own, failure := c.describe(id)
		if errors.Is(failure, fs.ErrNotExist) {
			continue
		}
		if failure != nil {
			err = errors.Join(err, failure)
			continue
		}
		if own > 0 {
			info, missing := c.engine.ImageStore().Stat(c.namePrefix + id)
			it.parts, it.wanted = info.Layers[max(len(info.Layers)-own, 0):], it.wanted && missing == nil
		}
		items = append(items, it)
	}
	return items, err
}

// describe leaves out the item's parts, and says how many it has.
func (c *cache) describe(id string) (_ item, own int, err error) {
	defer c.home.User().Act()()
	f, err := os.Open(c.path(imagePrefix + id))
	if err != nil {
		return item{}, 0, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return item{}, 0, err
	}
	r, finished := readRecord(f)
	return item{used: info.ModTime(), wanted: finished && links(f) > 1, remove: func() (bool, error) { return c.removeImage(id, info) }}, r.Own, nil
}

// removeImage leaves one that a build has finished or used since it was seen.
func (c *cache) removeImage(id string, seen fs.FileInfo) (bool, error) {
	done := c.home.User().Act()
	f, err := c.lock(imagePrefix+id, os.O_RDONLY, unix.LOCK_EX|unix.LOCK_NB)
	done()
	if errors.Is(err, fs.ErrNotExist) {
		return true, nil
	}
	if f == nil {
		return false, err
	}
	defer func() { _ = store.Unlock(f) }() // nothing was written
	if now, err := f.Stat(); err != nil || !now.ModTime().Equal(seen.ModTime()) {
		return false, err
	}
	if gone, err := removed(c.engine.ImageStore().Remove(c.namePrefix + id)); !gone {
		return false, err
	}

	defer c.home.User().Act()()
	if r, ok := readRecord(f); ok {
		if step, err := os.Stat(c.path(stepPrefix + r.Step)); err == nil && os.SameFile(step, seen) {
			_ = os.Remove(c.path(stepPrefix + r.Step)) // with no image it is only a miss
		}
	}
	return true, os.Remove(f.Name())
}

// removed reads the result of a removal.
func removed(err error) (bool, error) {
	switch {
	case err == nil, errors.Is(err, api.ErrNotFound), errors.Is(err, image.ErrNotFound):
		return true, nil
	case errors.Is(err, api.ErrInUse), errors.Is(err, image.ErrInUse):
		return false, nil
	}
	return false, err
}
