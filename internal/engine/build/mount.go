package build

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/builder/job"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

const (
	maxMounts = 64
	maxSecret = 1 << 20
	// maxPrivate is how many copies a private cache can have.
	maxPrivate = 16
	// A step looks again for a cache that is in use after these pauses, since another process may have it.
	firstPause = 10 * time.Millisecond
	lastPause  = 250 * time.Millisecond
)

// MountKind says what a mount shows.
type MountKind = job.MountKind

// The kinds of mount. Nothing in one is in a layer.
const (
	Bind   = job.Bind
	Cache  = job.Cache
	Tmpfs  = job.Tmpfs
	Secret = job.Secret
)

// Sharing says what a step does when another has its cache.
type Sharing int

// A cache is a disk, which only one guest can write to. So Shared waits, as Locked does.
const (
	Shared Sharing = iota
	// Private takes another copy of the cache, which starts afresh.
	Private
	Locked
)

// Mount is what a command sees at a path, in place of the image's files.
type Mount struct {
	Kind MountKind
	// Target is below the command's folder unless it is absolute.
	Target   string
	ReadOnly bool
	// From and Path are what a Bind shows a copy of, or what a new Cache starts with.
	From *Source
	Path string
	// ID names a Cache, and defaults to its Target. Its owner, mode and source are part of its name.
	ID      string
	Sharing Sharing
	// These are for a Cache, by default 0755, or for a Secret, by default 0400.
	UID, GID uint32
	Mode     *uint32
	// Size bounds a Tmpfs, by default to half of the guest's memory.
	Size int64
	// Data is a Secret's content. It is not in the cache's key.
	Data []byte
}

// completeMounts fills in the defaults, and puts each mount after those that it lies in.
func completeMounts(given []Mount, dir string) ([]Mount, error) {
	if len(given) > maxMounts {
		return nil, fmt.Errorf("%w number of mounts %d: the limit is %d", api.ErrInvalid, len(given), maxMounts)
	}
	mounts := slices.Clone(given)
	for i := range mounts {
		m := &mounts[i]
		m.Target = absolute(dir, m.Target)
		m.ID = cmp.Or(m.ID, m.Target)
		mode := uint32(0o755)
		if m.Kind == Secret {
			mode, m.ReadOnly = 0o400, true
		}
		m.Mode = cmp.Or(m.Mode, &mode)
		if err := m.check(); err != nil {
			return nil, err
		}
	}
	if n := len(cachesOf(mounts)); n > api.MaxVolumes {
		return nil, fmt.Errorf("%w number of cache mounts %d: one step can have %d", api.ErrInvalid, n, api.MaxVolumes)
	}
	slices.SortStableFunc(mounts, func(a, b Mount) int { return strings.Compare(a.Target, b.Target) })
	return mounts, nil
}

func (m *Mount) check() error {
	if err := checkPaths(m.Target, m.Path, m.ID); err != nil {
		return err
	}
	var fault string
	switch {
	case !slices.Contains([]MountKind{Bind, Cache, Tmpfs, Secret}, m.Kind):
		fault = "it is of no known kind"
	case m.Target == "/" || m.Target == "/dev" || m.Target == "/proc" || strings.HasPrefix(m.Target+"/", "/dev/.bulkhead/"):
		fault = "the sandbox needs what is there"
	case m.Kind == Bind && m.From == nil:
		fault = "it has no source"
	case *m.Mode > 0o7777 || m.Size < 0:
		fault = "its mode or its size is out of range"
	case len(m.Data) > maxSecret:
		fault = fmt.Sprintf("its secret has %d bytes, and the limit is %d", len(m.Data), maxSecret)
	case m.From != nil:
		return m.From.check()
	default:
		return nil
	}
	return fmt.Errorf("%w mount at %.200q: %s", api.ErrInvalid, m.Target, fault)
}

func (k key) addMount(m Mount) key { return k.add(m.Kind, m.Target, m.ReadOnly, m.Size).addContent(m) }

// addContent adds what tells one cache from another.
func (k key) addContent(m Mount) key {
	k = k.add(m.ID, m.UID, m.GID, *m.Mode, m.From != nil)
	if m.From != nil {
		k = k.add(m.Path).addSource(*m.From)
	}
	return k
}

// cacheMount is a cache that a step mounts, once or more.
type cacheMount struct {
	id      string
	private bool
}

func cacheID(m Mount) string { return key{}.addContent(m).sum()[:32] }

func cachesOf(mounts []Mount) (caches []cacheMount) {
	for _, m := range mounts {
		if m.Kind == Cache && indexOfCache(caches, m) < 0 {
			caches = append(caches, cacheMount{cacheID(m), m.Sharing == Private})
		}
	}
	return caches
}

func indexOfCache(caches []cacheMount, m Mount) int {
	id := cacheID(m)
	return slices.IndexFunc(caches, func(c cacheMount) bool { return c.id == id })
}

// chooseVolumes returns a volume for each cache that was free just now, or else [api.ErrInUse].
func (b *Builder) chooseVolumes(caches []cacheMount) (volumes []api.Mount, err error) {
	for i, c := range caches {
		name, err := b.chooseVolume(c)
		if err != nil {
			return nil, err
		}
		volumes = append(volumes, api.Mount{Volume: name, Path: job.Caches + strconv.Itoa(i)})
	}
	return volumes, nil
}

func (b *Builder) chooseVolume(c cacheMount) (name string, err error) {
	for i := 0; i == 0 || c.private && i < maxPrivate && errors.Is(err, api.ErrInUse); i++ {
		name = fmt.Sprintf("%s%s.%d", b.cache.volumePrefix, c.id, i)
		if err = b.engine.Store().CheckVolumeFree(name); errors.Is(err, api.ErrNotFound) {
			err = b.engine.CreateCache(name, b.options.Spec.Disk)
		}
		if errors.Is(err, api.ErrExists) {
			err = api.ErrInUse // by the step that has just made it
		}
	}
	return name, err
}

func (b *Builder) mount(ctx context.Context, box *engine.Sandbox, m Mount, caches []cacheMount) error {
	order := &job.Mount{Kind: m.Kind, Target: m.Target, ReadOnly: m.ReadOnly, UID: m.UID, GID: m.GID, Mode: *m.Mode, Size: m.Size}
	var data producer
	switch {
	case m.Kind == Secret:
		data = produceBytes(m.Data)
	case m.Kind != Tmpfs && m.From != nil:
		order.Input = new(job.Input)
		*order.Input, data = b.read(*m.From, job.Selection{Paths: []string{m.Path}, Literal: true})
	}
	if m.Kind == Cache {
		order.Volume = job.Caches + strconv.Itoa(indexOfCache(caches, m))
	}
	return do(ctx, box, job.Job{Mount: order}, data, nil)
}
