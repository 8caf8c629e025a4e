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

// fetch gives e a local copy, and locks that.
func (s *Shelf) fetch(ctx context.Context, e *Entry) error {
	identity, err := s.identify(ctx, true)
	if err != nil {
		return err
	}
	e.offer = &store.Offer{Store: identity, Generation: e.Generation, Token: store.NewID(), Made: time.Now().UTC()}
	e.lock, err = s.local.Import(store.Suspended, e.id, &e.Manifest, e.offer, s.source(ctx, e.copies))
	if errors.Is(err, store.ErrExists) {
		return ErrChanged
	}
	if err != nil {
		// Once it is claimed, its layers can be pruned.
		if claim, _ := s.follow(ctx, e); claim.Owner != "" {
			return ErrChanged
		}
		return err
	}
	e.Local = true
	return nil
}

func (s *Shelf) source(ctx context.Context, copies map[string]string) store.Source {
	return store.Source{Width: s.width, Open: func(p store.Part) (io.ReadCloser, error) {
		if store.CheckName(copies[p.Key]) != nil {
			return nil, fmt.Errorf("%w: its record does not say where a layer is", store.ErrCorrupt)
		}
		return s.download(ctx, path.Join(layersDir, p.Key, copies[p.Key]), p.MaxStream)
	}}
}

// download opens a layer that unpacks to at most size bytes.
func (s *Shelf) download(ctx context.Context, key string, size int64) (io.ReadCloser, error) {
	first, err := s.objects.get(ctx, key, 0)
	if errors.Is(err, errAbsent) {
		return nil, fmt.Errorf("%w: %s is missing", store.ErrCorrupt, key)
	} else if err != nil {
		return nil, err
	}
	body := &resuming{ReadCloser: first, open: func(offset int64) (io.ReadCloser, error) { return s.objects.get(ctx, key, offset) }}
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

// maxBreaks is how often in a row a transfer may break with nothing gained.
const maxBreaks = 3

// resuming reads an object that never changes, and asks for the rest whenever its transfer breaks.
type resuming struct {
	io.ReadCloser
	open   func(offset int64) (io.ReadCloser, error)
	offset int64
	breaks int
}

func (r *resuming) Read(p []byte) (int, error) {
	for {
		n, err := r.ReadCloser.Read(p)
		if n > 0 {
			r.offset, r.breaks = r.offset+int64(n), 0
		}
		if err == nil || errors.Is(err, io.EOF) || r.breaks == maxBreaks {
			return n, err
		}
		r.breaks++
		rest, failure := r.open(r.offset)
		if failure != nil {
			return n, err
		}
		_ = r.Close() // it has broken
		r.ReadCloser = rest
		if n > 0 {
			return n, nil
		}
	}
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
