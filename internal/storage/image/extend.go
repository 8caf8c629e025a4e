package image

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"reflect"
	"slices"
)

// Extend stores under name the image that an OCI layer makes of parent, or of nothing if that
// is nil. With a nil layer too, it is the empty image. The steps follow the parent's history,
// and the last is the layer's. Extend does not trust the layer, and returns only once it has
// stopped reading.
func (s *Store) Extend(ctx context.Context, parent *Image, layer io.Reader, name string, config Config, steps ...History) (Info, error) {
	j, err := s.newImport(name, nil)
	if err != nil {
		return Info{}, err
	}
	defer j.release()
	info := Info{Config: config}
	if parent != nil {
		info.Author, info.History = parent.Author, parent.History
	}
	if parent == nil || parent.DiskID == emptyID {
		info.History = fitHistory(info.History, 0)
	} else if err := j.standOn(ctx, parent); err != nil {
		return Info{}, err
	}
	if len(j.chain) == MaxLayers {
		return Info{}, fmt.Errorf("the image would be %w of %d layers; join some of its steps, or start from an image with fewer", ErrLimit, MaxLayers)
	}
	if len(steps) == 0 {
		steps = []History{{}}
	}
	info.History = slices.Concat(info.History, fitHistory(steps, 0))
	info.History[len(info.History)-1].EmptyLayer = false

	if layer == nil {
		layer = &bytes.Reader{}
	}
	j.writeTar = func(w io.Writer) error {
		_, err := io.Copy(w, layer)
		return err
	}
	below := len(j.chain)
	if _, err := j.convert(ctx, order{Source: fromLayer, Layers: below}); err != nil {
		return Info{}, printableError{err}
	}
	if len(j.chain) != below+1 {
		return Info{}, errUnmade
	}
	if info.Digest, err = describedDigest(j.top(), info); err != nil {
		return Info{}, err
	}
	return j.commit(ctx, info)
}

// Tag stores img's files under name, with config. The steps follow its history, and have no
// layer. With the same config and no steps, the image keeps its digest.
func (s *Store) Tag(ctx context.Context, img *Image, name string, config Config, steps ...History) (Info, error) {
	j, err := s.newImport(name, nil)
	if err != nil {
		return Info{}, err
	}
	defer j.release()
	if err := j.standOn(ctx, img); err != nil {
		return Info{}, err
	}
	info := Info{Digest: img.Digest, Author: img.Author, Config: config, History: slices.Concat(img.History, fitHistory(steps, 0))}
	if len(steps) > 0 || !reflect.DeepEqual(config, img.Config) {
		if info.Digest, err = describedDigest(j.top(), info); err != nil {
			return Info{}, err
		}
	}
	return j.commit(ctx, info)
}

// describedDigest stands in for the digest of a manifest, which an image that is made here
// has only once it is exported.
func describedDigest(diskID string, info Info) (string, error) {
	text, err := json.Marshal([]any{diskID, info.Author, info.Config, info.History})
	if len(text) > maxDocument {
		return "", fmt.Errorf("the image's config and history are %w of %d bytes", ErrLimit, maxDocument)
	}
	return digestOf(text), err
}

// extend lays the tar stream over the job's layers.
func (c *conversion) extend(ctx context.Context) error {
	r, done, err := c.openTar(ctx)
	if err != nil {
		return err
	}
	defer done()
	// The layers below were held to the ratio when they came.
	c.budget.add(c.Below)
	c.budget.RatioGrace += max(c.Below.Stream, c.Below.Content)
	return c.makeLayer(ctx, c.Layers, func(t *tree) (layerID, error) {
		diffID, err := unpack(ctx, t, c.watch(ctx, r, &Progress{}), ociLayer)
		if diffID == digestOf(nil) && c.Layers == 0 {
			return layerID{Kind: ociLayer}, err
		}
		return layerID{Kind: ociLayer, DiffIDs: []string{diffID}}, err
	})
}
