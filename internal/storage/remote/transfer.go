package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

const (
	window = 4 << 20
	// maxUpload is far below abandoned, after which Prune disregards an upload.
	maxUpload = 24 * time.Hour
)

// Send moves a suspended sandbox to the remote store, unless there is none or it
// has volumes. After an error the state folder still has it.
func (s *Shelf) Send(ctx context.Context, id string) error {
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
		landed := false
		if e.offer != nil {
			// A claim for this copy may still be on its way. This takes its place in
			// the log, or else it could win after the copy is gone.
			if err = s.append(ctx, e, logRecord{Settings: e.Settings}); err == nil {
				landed, err = s.objects.has(ctx, e.key())
			}
		}
		if err == nil && !landed {
			err = s.publish(ctx, e, parts)
		}
		if err != nil {
			return err
		}
		s.local.Remember(id, parts)
		return s.local.Remove(store.Suspended, id)
	})
}

// publish uploads the layers, and then the manifest. Until the last step the
// local copy can be resumed without the remote store.
func (s *Shelf) publish(ctx context.Context, e *Entry, parts []store.Part) error {
	identity, err := s.identify(ctx, true)
	if err != nil {
		return err
	}
	var keys []string
	for _, p := range parts {
		keys = append(keys, p.Key)
	}
	notice := path.Join(uploadsDir, store.NewID())
	if err := s.write(ctx, notice, keys, false); err != nil {
		return err
	}
	copies := map[string]string{}
	for _, p := range parts {
		if copies[p.Key], err = s.upload(ctx, e.id, p); err != nil {
			break
		}
	}
	if err == nil && e.offer == nil {
		e.Generation = store.NewID()
		err = s.local.SetOffer(e.id, &store.Offer{Store: identity, Generation: e.Generation, Token: store.NewID()})
	}
	if err == nil {
		if err := s.write(ctx, e.key(), published{e.Manifest, copies}, true); err != nil && !errors.Is(err, errPresent) {
			return err // it may yet land, so the notice stays
		}
	}
	_ = s.objects.remove(ctx, notice) // or else Prune does
	return err
}

// upload returns the name of a copy of p that Prune will leave alone, and makes
// one if need be. The caller has given notice.
func (s *Shelf) upload(ctx context.Context, id string, p store.Part) (string, error) {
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
		err = s.local.Export(id, p, writerFunc(func(p []byte) (int, error) {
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

// fetch gives e a local copy, and locks that.
func (s *Shelf) fetch(ctx context.Context, e *Entry) error {
	identity, err := s.identify(ctx, true)
	if err != nil {
		return err
	}
	e.offer = &store.Offer{Store: identity, Generation: e.Generation, Token: store.NewID()}
	e.lock, err = s.local.Import(e.id, &e.Manifest, e.offer, func(p store.Part) (io.ReadCloser, error) {
		return s.download(ctx, path.Join(layersDir, p.Key, e.copies[p.Key]), p.MaxStream)
	})
	if errors.Is(err, store.ErrExists) {
		return ErrChanged
	}
	if err != nil {
		// Once it is claimed, its layers can be pruned.
		if owner, _ := s.follow(ctx, e); owner != "" {
			return ErrChanged
		}
		return err
	}
	e.Local = true
	return nil
}

// download opens a layer that unpacks to at most size bytes.
func (s *Shelf) download(ctx context.Context, key string, size int64) (io.ReadCloser, error) {
	body, err := s.objects.get(ctx, key)
	if errors.Is(err, errAbsent) {
		return nil, fmt.Errorf("%w: %s is missing", store.ErrCorrupt, key)
	} else if err != nil {
		return nil, err
	}
	u := &unpacker{body: body}
	// Frames that hold nothing could otherwise go on for ever.
	source, err := s.sealer.Load().open(io.LimitReader(readerFunc(u.readBody), size+size/64+4096), key)
	if err != nil {
		return nil, errors.Join(cmp.Or(u.failure, err), body.Close())
	}
	if u.decoder, err = zstd.NewReader(source, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(window)); err != nil {
		return nil, errors.Join(err, body.Close())
	}
	return u, nil
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

// unpacker decompresses a layer, and tells a failed transfer from a damaged one.
type unpacker struct {
	body    io.ReadCloser
	decoder *zstd.Decoder
	failure error
}

func (u *unpacker) readBody(p []byte) (int, error) {
	n, err := u.body.Read(p)
	if errors.Is(err, io.ErrUnexpectedEOF) {
		u.failure = errors.New("the connection was closed half way")
	} else if err != nil && !errors.Is(err, io.EOF) {
		u.failure = err
	}
	return n, err
}

func (u *unpacker) Read(p []byte) (int, error) {
	n, err := u.decoder.Read(p)
	switch {
	case u.failure != nil:
		return n, u.failure
	case err != nil && !errors.Is(err, io.EOF):
		return n, fmt.Errorf("%w: %s", store.ErrCorrupt, err.Error())
	}
	return n, err
}

func (u *unpacker) Close() error {
	u.decoder.Close()
	return u.body.Close()
}
