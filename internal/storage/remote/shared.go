package remote

import (
	"context"
	"errors"
	"path"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// Share gives the other hosts something small that never changes, for good.
func (s *Shelf) Share(ctx context.Context, name string, data []byte) error {
	if _, err := s.identify(ctx, true); err != nil {
		return err
	}
	if err := s.write(ctx, path.Join(sharedDir, name), data, true); !errors.Is(err, errPresent) {
		return err
	}
	return nil
}

// Shared returns what a host has shared, or [store.ErrNotFound].
func (s *Shelf) Shared(ctx context.Context, name string) (data []byte, err error) {
	if store.CheckName(name) != nil {
		return nil, store.ErrNotFound
	}
	if _, err = s.identify(ctx, false); err == nil {
		err = s.read(ctx, path.Join(sharedDir, name), &data)
	}
	if errors.Is(err, ErrNoRemote) || errors.Is(err, errUnmade) || errors.Is(err, errAbsent) {
		err = store.ErrNotFound
	}
	return data, err
}
