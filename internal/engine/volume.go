package engine

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/ext4"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// CachePrefix starts the names of the volumes that builds keep their cache mounts in. They are in
// no list, and no Spec can name one.
const CachePrefix = "bulkhead-build-cache."

func checkNotCache(name string) error {
	if strings.HasPrefix(name, CachePrefix) {
		return fmt.Errorf("%w volume %.140q: names that start with %q are kept for builds", api.ErrInvalid, name, CachePrefix)
	}
	return nil
}

// withCaches returns all that a sandbox mounts.
func withCaches(volumes, caches []api.Mount) ([]api.Mount, error) {
	for _, m := range volumes {
		if err := checkNotCache(m.Volume); err != nil {
			return nil, err
		}
	}
	if n := len(volumes) + len(caches); n > api.MaxVolumes {
		return nil, fmt.Errorf("%w number of volumes and cache mounts %d: the limit is %d", api.ErrInvalid, n, api.MaxVolumes)
	}
	return slices.Concat(volumes, caches), nil
}

// CheckVolumes says why the engine has none, if it cannot.
func (e *Engine) CheckVolumes() error {
	if e.fleet != nil {
		return errNoVolumes
	}
	return nil
}

// CreateVolume makes an empty volume, which any user in a guest can write to.
func (e *Engine) CreateVolume(v api.Volume) (api.Volume, error) {
	if err := e.CheckVolumes(); err != nil {
		return api.Volume{}, err
	}
	if err := checkNotCache(v.Name); err != nil {
		return api.Volume{}, err
	}
	stored := &store.Volume{Name: v.Name, Size: cmp.Or(v.Size, api.DefaultDisk), Labels: maps.Clone(v.Labels)}
	if err := cmp.Or(checkSize("volume", stored.Size, ext4.MinSize, ext4.MaxSize), checkLabels(v.Labels)); err != nil {
		return api.Volume{}, err
	}
	if err := e.checkDisk(); err != nil {
		return api.Volume{}, err
	}
	if err := e.store.CreateVolume(stored); err != nil {
		return api.Volume{}, storeError("volume", err)
	}
	return describeVolume(stored), nil
}

// Volumes lists the volumes by name. If some cannot be read, it returns the
// others along with the error.
func (e *Engine) Volumes() (all []api.Volume, err error) {
	stored, err := e.store.Volumes()
	for _, v := range stored {
		if !strings.HasPrefix(v.Name, CachePrefix) {
			all = append(all, describeVolume(v))
		}
	}
	return all, err
}

// RemoveVolume removes a volume and all that it holds. It returns [ErrInUse] if a
// sandbox has it, running or suspended.
func (e *Engine) RemoveVolume(name string) error {
	return storeError("volume", e.store.RemoveVolume(name))
}

func describeVolume(v *store.Volume) api.Volume {
	return api.Volume{Name: v.Name, Size: v.Size, Labels: v.Labels, Created: v.Created}
}

// CreateCache makes an empty volume whose name starts with [CachePrefix].
func (e *Engine) CreateCache(name string, size int64) error {
	if err := e.checkDisk(); err != nil {
		return err
	}
	return storeError("volume", e.store.CreateVolume(&store.Volume{Name: name, Size: size}))
}
