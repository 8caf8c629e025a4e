package build

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

// A scope's cache is a folder with a file for each of its internal images, which is made before the
// image and removed after it. So a crash loses track of none. A build holds a shared lock on those
// that it uses, and sets their time. A finished step's file has a second name, from its key.
const (
	cacheDir    = "builds"
	imagePrefix = "image-"
	stepPrefix  = "step-"
)

// record is the content of a finished step's file. It is stored.
type record struct {
	// Image is the file's first name, and Step its second, without their prefixes.
	Image string `json:"image"`
	Step  string `json:"step"`
	// Own is how many of the image's layers, at the top, steps have made.
	Own int `json:"own"`
}

// cache is one scope's.
type cache struct {
	engine *engine.Engine
	home   *store.Store
	dir    string
	// These start the names of its images and volumes.
	namePrefix, volumePrefix string
	// used is the time of all that this build uses, so that none of its steps outlives one below it.
	used time.Time
}

func newCache(e *engine.Engine, scope string) *cache {
	id := fmt.Sprintf("%.16x", sha256.Sum256([]byte(scope)))
	return &cache{
		engine: e, home: e.Store(), dir: e.Store().Path(cacheDir, id), used: time.Now(),
		namePrefix: image.StepsPrefix + id + ":", volumePrefix: engine.CachePrefix + id + ".",
	}
}

// entry is a locked file of the cache.
type entry struct {
	cache *cache
	file  *os.File
	id    string
	name  string // its image's
}

func (c *cache) path(name string) string { return filepath.Join(c.dir, name) }

func (e *entry) release() error { return store.Unlock(e.file) }

// lock returns nil if the file has been removed, or if it may not wait and another has it.
func (c *cache) lock(name string, flags, how int) (*os.File, error) {
	f, err := os.OpenFile(c.path(name), flags, 0o600)
	if err != nil {
		return nil, err
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(f.Fd()), how)
	}
	if err == nil && links(f) > 0 {
		return f, nil
	}
	if errors.Is(err, unix.EWOULDBLOCK) {
		err = nil
	}
	return nil, errors.Join(os.NewSyscallError("flock", err), f.Close())
}

func links(f *os.File) uint64 {
	var stat unix.Stat_t
	_ = unix.Fstat(int(f.Fd()), &stat) // the descriptor is known to be good
	return stat.Nlink
}

// newEntry reserves a name for an image, which the next trim removes unless it is published.
func (c *cache) newEntry() (*entry, error) {
	defer c.home.User().Act()()
	if err := os.MkdirAll(c.dir, 0o700); err != nil {
		return nil, err
	}
	for {
		id := store.NewID()
		f, err := c.lock(imagePrefix+id, os.O_RDWR|os.O_CREATE|os.O_EXCL, unix.LOCK_SH)
		if err != nil {
			return nil, err
		}
		if f == nil {
			continue // a trim took it for a dead build's
		}
		if err := wholefile.SyncFolder(c.dir); err != nil {
			return nil, errors.Join(err, f.Close())
		}
		return &entry{c, f, id, c.namePrefix + id}, nil
	}
}

// publish makes e the result of a step, in place of any other. Its image must be stored.
func (e *entry) publish(sum string, own int) error {
	c := e.cache
	defer c.home.User().Act()()
	if err := json.NewEncoder(e.file).Encode(record{e.id, sum, own}); err != nil {
		return err
	}
	if err := os.Chtimes(e.file.Name(), c.used, c.used); err != nil {
		return err
	}
	if err := os.Remove(c.path(stepPrefix + sum)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	// Another build may have just finished the same step.
	if err := os.Link(e.file.Name(), c.path(stepPrefix+sum)); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// find returns a step's result, or nil.
func (c *cache) find(sum string) (_ *entry, own int) {
	defer c.home.User().Act()()
	f, _ := c.lock(stepPrefix+sum, os.O_RDONLY, unix.LOCK_SH)
	if f == nil {
		return nil, 0
	}
	r, ok := readRecord(f)
	if !ok || r.Step != sum {
		_ = store.Unlock(f) // nothing was written
		return nil, 0
	}
	_ = os.Chtimes(f.Name(), c.used, c.used) // at worst it is trimmed sooner
	return &entry{c, f, r.Image, c.namePrefix + r.Image}, r.Own
}

func readRecord(f *os.File) (r record, ok bool) {
	err := json.NewDecoder(io.NewSectionReader(f, 0, 4096)).Decode(&r)
	return r, err == nil && store.CheckName(r.Image) == nil && store.CheckName(r.Step) == nil && r.Own > 0
}
