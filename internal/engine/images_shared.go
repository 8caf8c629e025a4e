package engine

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/storage/remote"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// sharedImages implements [image.Shared] with a fleet's catalog. A layer is there under its checksum,
// as a sandbox's root is, so the two share it.
type sharedImages struct{ *Engine }

// sharedImage is stored.
type sharedImage struct {
	image.Published
	Files []store.Member `json:"files"`
}

func decodeImage(item *remote.Item) (shared sharedImage, err error) {
	if json.Unmarshal(item.Value, &shared) != nil || len(shared.Files) != len(shared.Layers) {
		err = fmt.Errorf("the fleet's record of image %q is %w; remove it", item.Name, api.ErrCorrupt)
	}
	return shared, err
}

func (s sharedImages) Find(name string) (*image.Published, error) {
	item, err := s.catalog.Get(s.closing, remote.Images, name)
	if err != nil || item.Value == nil {
		return nil, err
	}
	shared, err := decodeImage(item)
	shared.Receive = func(layer int, path string) error {
		defer s.cache.trimSoon()
		part, err := store.RootPart(shared.Files[layer])
		if err := errors.Join(err, s.checkDisk()); err != nil {
			return err
		}
		return s.store.Receive(path, part, s.catalog.Source(s.closing, item).Open)
	}
	return &shared.Published, err
}

func (s sharedImages) List() (all []image.Info, err error) {
	items, err := s.catalog.List(s.closing, remote.Images)
	for _, item := range items {
		shared, failure := decodeImage(item)
		if err = errors.Join(err, failure); failure == nil {
			all = append(all, shared.Info)
		}
	}
	return all, err
}

func (s sharedImages) Publish(ctx context.Context, p image.Published, disks []*os.File, paths []string) error {
	shared := sharedImage{Published: p}
	var files []remote.File
	for i, disk := range disks {
		member, err := s.store.Describe(disk)
		if err != nil {
			return err
		}
		part, err := store.RootPart(member)
		if err != nil {
			return err
		}
		shared.Files, files = append(shared.Files, member), append(files, remote.File{Part: part, Path: paths[i]})
		s.store.Remember(paths[i], part)
	}
	defer s.cache.trimSoon()
	err := s.catalog.Update(ctx, remote.Images, p.Name, func(json.RawMessage) (any, error) { return shared, nil }, files...)
	if err == nil {
		s.catalog.Settle(ctx)
	}
	return err
}

func (s sharedImages) Remove(name string) (found bool, err error) {
	err = s.catalog.Update(s.closing, remote.Images, name, func(there json.RawMessage) (any, error) {
		found = there != nil
		return nil, nil
	})
	if found && err == nil {
		s.catalog.Settle(s.closing)
	}
	return found, err
}

func (s sharedImages) Pin(name string) (unpin func()) {
	return s.cache.pin(cached{name: name, image: true})
}
