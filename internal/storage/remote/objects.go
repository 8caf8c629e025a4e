package remote

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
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
	// get reads from an offset, or returns errAbsent if there is no such object.
	get(ctx context.Context, key string, offset int64) (io.ReadCloser, error)
	has(ctx context.Context, key string) (bool, error)
	// put with ifAbsent returns errPresent rather than replace an object.
	put(ctx context.Context, key string, data *io.SectionReader, ifAbsent bool) error
	// remove does nothing if there is no such object.
	remove(ctx context.Context, key string) error
	// list visits every object below a folder, by its key from there.
	list(ctx context.Context, folder string, visit func(key string, modified time.Time) error) error
	// prepare makes the place where objects go, if that is for its user to do.
	prepare() error
	close()
}

func (s *Shelf) readPlain(ctx context.Context, key string) ([]byte, error) {
	r, err := s.objects.get(ctx, key, 0)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	return io.ReadAll(io.LimitReader(r, maxRecord+maxRecord/64))
}

func (s *Shelf) writePlain(ctx context.Context, key string, data []byte, ifAbsent bool) error {
	return s.objects.put(ctx, key, io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data))), ifAbsent)
}

// read reads a sealed record.
func (s *Shelf) read(ctx context.Context, key string, body any) error {
	data, err := s.readPlain(ctx, key)
	if err != nil {
		return err
	}
	plain, err := s.sealer.Load().open(bytes.NewReader(data), key)
	if err == nil {
		data, err = io.ReadAll(plain)
	}
	if err != nil {
		return fmt.Errorf("%s in the remote store is %w", key, err)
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
	var sealed bytes.Buffer
	err = s.sealer.Load().seal(&sealed, key, func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	})
	if err != nil {
		return err
	}
	return s.writePlain(ctx, key, sealed.Bytes(), ifAbsent)
}

// writeLarge seals what fill writes by way of a file, which has a length and can be sent
// again after a failure.
func (s *Shelf) writeLarge(ctx context.Context, key string, fill func(io.Writer) error) error {
	sealed, err := s.local.NewScratch()
	if err != nil {
		return err
	}
	defer sealed.Close()
	if err := s.sealer.Load().seal(sealed, key, fill); err != nil {
		return err
	}
	size, err := sealed.Seek(0, io.SeekCurrent)
	if err != nil {
		return err
	}
	return s.objects.put(ctx, key, io.NewSectionReader(sealed, 0, size), false)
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
		seen++
		if seen > maxListed {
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
