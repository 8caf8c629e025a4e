package engine

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"golang.org/x/sync/singleflight"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/remote"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// snapshotShelf keeps snapshots by name. Its errors are as the store's.
type snapshotShelf interface {
	stat(name string) (*store.Manifest, error)
	// list returns those that can be read, along with any error.
	list() (map[string]*store.Manifest, error)
	commit(ctx context.Context, name string, taken *store.Snapshot) error
	load(ctx context.Context, name string) (*store.Snapshot, error)
	remove(name string) error
}

// ownSnapshots are in the state folder.
type ownSnapshots struct{ *store.Store }

func (o ownSnapshots) stat(name string) (*store.Manifest, error) {
	return o.Stat(store.Snapshots, name)
}
func (o ownSnapshots) remove(name string) error { return o.Remove(store.Snapshots, name) }

func (o ownSnapshots) commit(_ context.Context, name string, taken *store.Snapshot) error {
	return o.Commit(store.Snapshots, name, taken)
}

func (o ownSnapshots) load(_ context.Context, name string) (*store.Snapshot, error) {
	return o.Load(store.Snapshots, name)
}

func (o ownSnapshots) list() (map[string]*store.Manifest, error) {
	names, err := o.List(store.Snapshots)
	all := map[string]*store.Manifest{}
	for _, name := range names {
		if m, failure := o.stat(name); failure == nil {
			all[name] = m
		} else if !errors.Is(failure, api.ErrNotFound) {
			err = errors.Join(err, failure)
		}
	}
	return all, err
}

// sharedSnapshots are in a fleet's catalog.
type sharedSnapshots struct {
	engine   *Engine
	fetching singleflight.Group
}

// sharedSnapshot is stored.
type sharedSnapshot struct {
	// Copy is what each worker calls its copy. Unlike the name, it never comes to stand for another.
	Copy     string         `json:"copy"`
	Manifest store.Manifest `json:"manifest"`
}

func decodeShared(item *remote.Item) (shared sharedSnapshot, err error) {
	switch {
	case item.Value == nil:
		err = api.ErrNotFound
	case json.Unmarshal(item.Value, &shared) != nil:
		err = api.ErrCorrupt
	default:
		err = shared.Manifest.Check()
	}
	if err != nil {
		err = fmt.Errorf("%q: %w", item.Name, err)
	}
	return shared, err
}

func (s *sharedSnapshots) find(name string) (item *remote.Item, shared sharedSnapshot, err error) {
	if err := store.CheckName(name); err != nil {
		return nil, shared, err
	}
	if item, err = s.engine.catalog.Get(s.engine.closing, remote.Snapshots, name); err == nil {
		shared, err = decodeShared(item)
	}
	return item, shared, err
}

func (s *sharedSnapshots) stat(name string) (*store.Manifest, error) {
	_, shared, err := s.find(name)
	return &shared.Manifest, err
}

func (s *sharedSnapshots) list() (map[string]*store.Manifest, error) {
	items, err := s.engine.catalog.List(s.engine.closing, remote.Snapshots)
	all := map[string]*store.Manifest{}
	for _, item := range items {
		shared, failure := decodeShared(item)
		if err = errors.Join(err, failure); failure == nil {
			all[item.Name] = &shared.Manifest
		}
	}
	return all, err
}

func (s *sharedSnapshots) commit(ctx context.Context, name string, taken *store.Snapshot) error {
	e, own := s.engine, cached{name: store.NewID()}
	saved, err := decodeSettings(&taken.Manifest)
	if err == nil {
		err = e.shareAuthority(ctx, saved.Authority)
	}
	if err != nil {
		return err
	}
	defer e.cache.pin(own)()
	if err := e.store.Commit(store.Cached, own.name, taken); err != nil {
		return err
	}
	files, err := e.catalog.Files(own.name, &taken.Manifest)
	if err == nil {
		err = e.catalog.Update(ctx, remote.Snapshots, name, func(there json.RawMessage) (any, error) {
			if there != nil {
				return nil, fmt.Errorf("%q %w", name, api.ErrExists)
			}
			return sharedSnapshot{own.name, taken.Manifest}, nil
		}, files...)
	}
	if err != nil {
		return errors.Join(err, e.store.Remove(store.Cached, own.name))
	}
	for _, f := range files {
		e.store.Remember(f.Path, f.Part)
	}
	return nil
}

func (s *sharedSnapshots) load(ctx context.Context, name string) (*store.Snapshot, error) {
	e := s.engine
	item, shared, err := s.find(name)
	if err != nil {
		return nil, err
	}
	defer e.cache.pin(cached{name: shared.Copy})()
	from, err := e.store.Load(store.Cached, shared.Copy)
	if errors.Is(err, api.ErrCorrupt) {
		err = errors.Join(api.ErrNotFound, e.store.Remove(store.Cached, shared.Copy))
	}
	if !errors.Is(err, api.ErrNotFound) {
		return from, err
	}
	// A fetch is the engine's, and goes on for the next caller if this one leaves.
	fetched := s.fetching.DoChan(shared.Copy, func() (any, error) {
		ctx, done, err := e.begin(context.Background())
		if err != nil {
			return nil, err
		}
		defer done()
		defer e.cache.trimSoon()
		if err := e.checkDisk(); err != nil {
			return nil, err
		}
		return nil, e.catalog.Fetch(ctx, item, shared.Copy, &shared.Manifest)
	})
	select {
	case result := <-fetched:
		if result.Err != nil && !errors.Is(result.Err, api.ErrExists) {
			return nil, fmt.Errorf("%q: fetch it from the remote store: %w", name, result.Err)
		}
		return e.store.Load(store.Cached, shared.Copy)
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (s *sharedSnapshots) remove(name string) error {
	e := s.engine
	if err := store.CheckName(name); err != nil {
		return err
	}
	var shared sharedSnapshot
	err := e.catalog.Update(e.closing, remote.Snapshots, name, func(there json.RawMessage) (any, error) {
		if there == nil {
			return nil, fmt.Errorf("%q %w", name, api.ErrNotFound)
		}
		_ = json.Unmarshal(there, &shared) // even one that is damaged can go
		return nil, nil
	})
	if err == nil {
		_ = e.store.Remove(store.Cached, shared.Copy) // this worker may have none
		e.catalog.Settle(e.closing)
	}
	return err
}
