package remote

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"path"
	"time"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

const (
	window = 4 << 20
	// maxUpload is far below abandoned, after which Prune disregards an upload.
	maxUpload = 24 * time.Hour
)

// Parcel is what a worker adds to a sandbox that it sends.
type Parcel struct {
	// After is the generation that it was last resumed from, if any.
	After   string
	Secrets json.RawMessage
}

// Send moves a suspended sandbox to the remote store, unless there is none or it
// has volumes. After an error the state folder still has it.
func (s *Shelf) Send(ctx context.Context, id string, parcel Parcel) error {
	if s.objects == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, maxUpload)
	defer cancel()
	return s.retry(ctx, id, func(e *Entry) error {
		if !e.Local || len(e.Shape.Volumes) > 0 {
			return nil
		}
		parts, err := e.Parts()
		if err != nil {
			return err
		}
		if e.Secrets == nil {
			e.Secrets = parcel.Secrets
		}
		landed := false
		if e.offer != nil {
			// A claim for this copy may still be on its way. This takes its place in
			// the log, or else it could win after the copy is gone.
			if err = s.append(ctx, e, logRecord{Settings: e.Settings, Secrets: e.Secrets}); err == nil {
				landed, err = s.objects.has(ctx, e.key())
			}
		}
		if err == nil && !landed {
			err = s.publish(ctx, e, parts, parcel.After)
		}
		if err != nil {
			return err
		}
		for _, p := range parts {
			s.local.Remember(s.local.PathOf(store.Suspended, id, p), p)
		}
		return s.local.Remove(store.Suspended, id)
	})
}

// publish uploads the layers, and then the manifest. Until the last step the
// local copy can be resumed without the remote store.
func (s *Shelf) publish(ctx context.Context, e *Entry, parts []store.Part, after string) error {
	return s.uploadThen(ctx, s.filesOf(store.Suspended, e.id, parts), func(copies map[string]string) error {
		if e.offer == nil {
			generation := store.NewID()
			if s.worker != "" {
				generation = NextGeneration(after, "")
			}
			if err := s.makeOffer(ctx, e, generation); err != nil {
				return err
			}
		}
		if err := s.write(ctx, e.key(), published{e.Manifest, copies, e.Secrets}, true); !errors.Is(err, errPresent) {
			return err
		}
		return nil
	})
}

// File is a part, and where the state folder has it.
type File struct {
	store.Part
	Path string
}

func (s *Shelf) filesOf(shelf store.Shelf, name string, parts []store.Part) (files []File) {
	for _, p := range parts {
		files = append(files, File{p, s.local.PathOf(shelf, name, p)})
	}
	return files
}

// uploadThen uploads the files that the store lacks, and keeps Prune from all of them until record,
// which is given the copy of each, has returned.
func (s *Shelf) uploadThen(ctx context.Context, files []File, record func(copies map[string]string) error) error {
	if _, err := s.identify(ctx, true); err != nil {
		return err
	}
	var keys []string
	for _, f := range files {
		keys = append(keys, f.Key)
	}
	notice := path.Join(uploadsDir, store.NewID())
	if err := s.write(ctx, notice, keys, false); err != nil {
		return err
	}

	names := make([]string, len(files))
	group, uploading := errgroup.WithContext(ctx)
	group.SetLimit(s.width)
	for i, f := range files {
		group.Go(func() (err error) {
			if uploading.Err() != nil {
				return context.Cause(uploading)
			}
			names[i], err = s.upload(uploading, f)
			return err
		})
	}
	err := group.Wait()
	if err == nil {
		copies := map[string]string{}
		for i, key := range keys {
			copies[key] = names[i]
		}
		if err = record(copies); err != nil && !errors.Is(err, ErrChanged) {
			return err // it may yet land, so the notice stays
		}
	}
	_ = s.objects.remove(ctx, notice) // or else Prune does
	return err
}

// upload returns the name of a copy of p that Prune will leave alone, and makes
// one if need be. The caller has given notice.
func (s *Shelf) upload(ctx context.Context, p File) (string, error) {
	defer s.uploading.Take(p.Key)()
	copies, err := s.list(ctx, path.Join(layersDir, p.Key), 1)
	if err != nil {
		return "", err
	}
	for _, c := range copies {
		// In this order, since Prune removes the layer and then its mark.
		condemned, err := s.objects.has(ctx, path.Join(condemnedDir, p.Key, c.names[0]))
		if err != nil {
			return "", err
		}
		if condemned {
			continue
		}
		if there, err := s.objects.has(ctx, path.Join(layersDir, p.Key, c.names[0])); there || err != nil {
			return c.names[0], err
		}
	}

	name := store.NewID()
	return name, s.writeLarge(ctx, path.Join(layersDir, p.Key, name), func(packed io.Writer) error {
		encoder, err := zstd.NewWriter(packed, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithWindowSize(window), zstd.WithEncoderConcurrency(2))
		if err != nil {
			return err
		}
		err = s.local.Export(p.Path, p.Part, writerFunc(func(p []byte) (int, error) {
			if ctx.Err() != nil {
				return 0, context.Cause(ctx)
			}
			return encoder.Write(p)
		}))
		return errors.Join(err, encoder.Close())
	})
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }
