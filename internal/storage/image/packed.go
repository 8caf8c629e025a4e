package image

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"runtime"
	"sync"
	"time"

	"github.com/klauspost/compress/gzip"
)

const (
	mediaOCILayer     = "application/vnd.oci.image.layer.v1.tar"
	mediaOCIGzipLayer = mediaOCILayer + "+gzip"
)

// maxPacked bounds the memory of packedLayers at a few MiB.
const maxPacked = 10_000

// packedLayer describes a stored layer as it leaves the store.
type packedLayer struct {
	blob   descriptor
	diffID string
}

type packedKey struct {
	id      string
	gzipped bool
}

// packedLayers spares a base being read again for each image on it.
type packedLayers struct {
	mu    sync.Mutex
	known map[packedKey]packedLayer
}

func (p *packedLayers) get(key packedKey) (packedLayer, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	layer, ok := p.known[key]
	return layer, ok
}

func (p *packedLayers) put(key packedKey, layer packedLayer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.known == nil || len(p.known) == maxPacked {
		p.known = map[packedKey]packedLayer{}
	}
	p.known[key] = layer
}

// packing turns a stored image into OCI's blobs. A blob's digest must be known before the blob
// is sent, and the store keeps no tars, so each layer is written twice: first only to be hashed.
// That takes no disk and little memory. The tars are opaque bytes here.
type packing struct {
	store   *Store
	image   *Image
	gzipped bool
}

// describe returns the descriptor of the layer at index i.
func (p *packing) describe(ctx context.Context, i int) (packedLayer, error) {
	key, cache := packedKey{p.image.Layers[i].ID, p.gzipped}, &p.store.Registries.packed
	if layer, ok := cache.get(key); ok {
		return layer, nil
	}
	layer, err := p.pack(ctx, i, io.Discard)
	if err == nil {
		cache.put(key, layer)
	}
	return layer, err
}

// write writes the blob that describe has described.
func (p *packing) write(ctx context.Context, i int, want packedLayer, w io.Writer) error {
	got, err := p.pack(ctx, i, w)
	if err == nil && got.blob.Digest != want.blob.Digest {
		return fmt.Errorf("%w: layer %d has changed in the store; remove the image, and get it again", ErrDigest, i+1)
	}
	return err
}

func (p *packing) pack(ctx context.Context, i int, w io.Writer) (layer packedLayer, err error) {
	blobSum := sha256.New()
	tarSum := blobSum
	count := writerFunc(func(data []byte) (int, error) {
		layer.blob.Size += int64(len(data))
		return len(data), nil
	})
	out := bufio.NewWriterSize(io.MultiWriter(blobSum, count, w), readBufferSize)
	if p.gzipped {
		layer.blob.MediaType, tarSum = mediaOCIGzipLayer, sha256.New()
		err = p.compress(ctx, i, out, tarSum)
	} else {
		layer.blob.MediaType = mediaOCILayer
		err = p.store.WriteLayer(ctx, p.image, i, out)
	}
	if err == nil {
		err = out.Flush()
	}
	if err != nil {
		return packedLayer{}, fmt.Errorf("layer %d of %d: %w", i+1, len(p.image.Layers), err)
	}
	layer.blob.Digest, layer.diffID = hashDigest(blobSum), hashDigest(tarSum)
	return layer, nil
}

func (p *packing) compress(ctx context.Context, i int, packed, plain io.Writer) error {
	compressor := gzip.NewWriter(packed)
	if err := p.store.WriteLayer(ctx, p.image, i, io.MultiWriter(plain, compressor)); err != nil {
		return err
	}
	return compressor.Close()
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(data []byte) (int, error) { return f(data) }

// documents are what goes with an image's layers.
type documents struct{ Config, Manifest []byte }

// packedManifest is a manifest or an index, with the fields that only a writer needs.
type packedManifest struct {
	SchemaVersion int          `json:"schemaVersion"`
	MediaType     string       `json:"mediaType"`
	Manifests     []descriptor `json:"manifests,omitzero"`
	Config        descriptor   `json:"config,omitzero"`
	Layers        []descriptor `json:"layers,omitzero"`
}

type packedConfig struct {
	Created time.Time `json:"created,omitzero"`
	Author  string    `json:"author,omitempty"`
	platform
	Config Config `json:"config"`
	RootFS struct {
		Type    string   `json:"type"`
		DiffIDs []string `json:"diff_ids"`
	} `json:"rootfs"`
	History []History `json:"history,omitempty"`
}

// documents depend on nothing but the image, so that a second push changes nothing.
func (p *packing) documents(layers []packedLayer) (docs documents, err error) {
	info := &p.image.Info
	config := packedConfig{Author: info.Author, platform: platform{OS: "linux", Architecture: runtime.GOARCH}, Config: info.Config, History: info.History}
	if n := len(info.History); n > 0 {
		config.Created = info.History[n-1].Created
	}
	config.RootFS.Type, config.RootFS.DiffIDs = "layers", []string{}
	m := packedManifest{SchemaVersion: 2, MediaType: mediaOCIManifest, Layers: []descriptor{}}
	for _, layer := range layers {
		config.RootFS.DiffIDs = append(config.RootFS.DiffIDs, layer.diffID)
		m.Layers = append(m.Layers, layer.blob)
	}
	if docs.Config, err = json.Marshal(config); err != nil {
		return docs, err
	}
	m.Config = describeDocument(mediaOCIConfig, docs.Config)
	docs.Manifest, err = json.Marshal(m)
	return docs, err
}

func describeDocument(mediaType string, data []byte) descriptor {
	return descriptor{MediaType: mediaType, Digest: digestOf(data), Size: int64(len(data))}
}
