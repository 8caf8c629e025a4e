package engine

import (
	"cmp"
	"maps"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/ext4"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// CreateVolume makes an empty volume, which any user in a guest can write to.
func (e *Engine) CreateVolume(v api.Volume) (api.Volume, error) {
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
		all = append(all, describeVolume(v))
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
