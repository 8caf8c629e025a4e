package remote

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/store"
)

const (
	maxRecord = 8 << 20
	maxListed = 1 << 20
)

var (
	errAbsent  = errors.New("no such object")
	errPresent = errors.New("the object exists")
	errTooMany = fmt.Errorf("it lists more than %d objects", maxListed)
)

// objects is a folder or a bucket. An object appears whole and durably, and every
// later read or listing sees it.
type objects interface {
	// get returns errAbsent if there is no such object.
	get(ctx context.Context, key string) (io.ReadCloser, error)
	has(ctx context.Context, key string) (bool, error)
	// put with ifAbsent returns errPresent rather than replace an object.
	put(ctx context.Context, key string, data *io.SectionReader, ifAbsent bool) error
	// remove does nothing if there is no such object.
	remove(ctx context.Context, key string) error
	// list visits every object below a folder, by its key from there.
	list(ctx context.Context, folder string, visit func(key string, modified time.Time) error) error
	close()
}

func (s *Shelf) read(ctx context.Context, key string, body any) error {
	r, err := s.objects.get(ctx, key)
	if err != nil {
		return err
	}
	defer r.Close()
	data, err := io.ReadAll(io.LimitReader(r, maxRecord))
	if err != nil {
		return err
	}
	if err := store.DecodeRecord(data, body); err != nil {
		return fmt.Errorf("%s in the remote store %w", key, err)
	}
	return nil
}

func (s *Shelf) write(ctx context.Context, key string, body any, ifAbsent bool) error {
	data, err := store.EncodeRecord(body)
	if err != nil {
		return err
	}
	if len(data) > maxRecord {
		return fmt.Errorf("the record takes %d bytes, and the remote store's limit is %d", len(data), maxRecord)
	}
	return s.objects.put(ctx, key, io.NewSectionReader(strings.NewReader(string(data)), 0, int64(len(data))), ifAbsent)
}

// listed is an object whose key, from the folder that was listed, is made of names
// that this package could have given.
type listed struct {
	names    []string
	modified time.Time
}

// list returns the objects that lie depth names below folder, and ignores others.
func (s *Shelf) list(ctx context.Context, folder string, depth int) (all []listed, err error) {
	seen := 0
	err = s.objects.list(ctx, folder, func(key string, modified time.Time) error {
		if seen++; seen > maxListed {
			return errTooMany
		}
		names := strings.SplitN(key, "/", depth)
		for _, name := range names {
			if len(names) != depth || store.CheckName(name) != nil {
				return nil
			}
		}
		all = append(all, listed{names, modified})
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("list %s in the remote store: %w", folder, err)
	}
	return all, nil
}

// identify returns the store's identity, which tells it from one that is mounted
// or configured in its place. The first call also tries its conditional put.
func (s *Shelf) identify(ctx context.Context) (string, error) {
	if s.objects == nil {
		return "", ErrNoRemote
	}
	var identity struct {
		ID string `json:"id"`
	}
	err := s.probe(ctx)
	if err == nil {
		err = s.read(ctx, identityKey, &identity)
	}
	if errors.Is(err, errAbsent) {
		identity.ID = store.NewID()
		if err = s.write(ctx, identityKey, identity, true); errors.Is(err, errPresent) {
			err = s.read(ctx, identityKey, &identity)
		}
	}
	if err != nil {
		return "", fmt.Errorf("the remote store: %w", err)
	}
	return identity.ID, nil
}

func (s *Shelf) probe(ctx context.Context) error {
	if s.probed.Load() {
		return nil
	}
	for range 2 {
		if err := s.write(ctx, probeKey, store.NewID(), true); errors.Is(err, errPresent) {
			s.probed.Store(true)
			return nil
		} else if err != nil {
			return err
		}
	}
	return fmt.Errorf("it ignores If-None-Match on a PUT, so two hosts could run one sandbox: %w", errors.ErrUnsupported)
}
