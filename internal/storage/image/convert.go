package image

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"github.com/klauspost/compress/zstd"

	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// converterVersion is a part of every layer's ID. Raise it with any change that
// gives other bytes for the same layers.
const converterVersion = "1"

// emptyID is the ID of the empty image's disk.
var emptyID = layerID{Kind: ociLayer}.over("")

// layerID says what a layer is made from.
type layerID struct {
	Kind    tarKind
	DiffIDs []string
	// Origin hashes the registry and the blobs that it comes from, if it is pulled. It is no part of the ID.
	Origin string
}

// over returns the layer's ID when it lies on parent, which may be empty.
func (l layerID) over(parent string) string {
	what := string(l.Kind)
	if parent != "" {
		what = "delta " + parent
	}
	return hashID("bulkhead erofs " + converterVersion + " " + what + " " + strings.Join(l.DiffIDs, " "))
}

func hashID(text string) string { return strings.TrimPrefix(digestOf([]byte(text)), "sha256:") }

// conversion is the part of a job that reads what is not trusted. It reaches the store only
// through calls.
type conversion struct {
	order
	store  calls.Peer
	ref    reference
	budget budget
	// spooled is set when layers come from an archive that was itself unpacked.
	// They then earn no credit against Limits.Ratio, or nesting would square it.
	spooled bool

	// The job's layers as far as they have been opened, and the disk up to each.
	files  []*os.File
	stacks []*layer.Stack
}

// convert carries out an order. For a pull or an import, it describes the image that the job's
// layers now make.
func convert(ctx context.Context, store calls.Peer, o order) (_ Info, err error) {
	c := &conversion{order: o, store: store, budget: budget{Limits: o.Limits.withDefaults()}}
	defer func() { calls.CloseAll(c.files) }()
	switch o.Source {
	case fromLayer:
		return Info{}, c.extend(ctx)
	case toRegistry:
		return Info{}, c.push(ctx)
	case toTar:
		return Info{}, c.writeTopLayer(ctx)
	}
	if c.ref, err = parseReference(o.Name); err != nil {
		return Info{}, err
	}
	switch o.Source {
	case fromRegistry:
		return c.pull(ctx)
	case fromFolder:
		return c.importFolder(ctx)
	}
	return c.importTar(ctx)
}

func (c *conversion) report(ctx context.Context, p Progress) {
	_, _ = reportProgress.Call(ctx, c.store, p) // it fails only as the conversion ends
}

// readLayer has read take in a layer's blob and return its diff ID, and checks both.
func (c *conversion) readLayer(ctx context.Context, p *plan, i int, progress *Progress, read func(io.Reader) (string, error)) error {
	r, err := p.openLayer(ctx, i)
	if err != nil {
		return err
	}
	defer r.Close()
	blob := c.watch(ctx, newVerifier(r, p.layers[i]), progress)
	diffID, err := read(blob)
	if _, local := errors.AsType[*fs.PathError](err); local || errors.Is(err, ErrLimit) {
		return err
	}
	// Damage in transit shows first as a baffling decoding error. The rest of
	// the blob tells whether that is the cause.
	if _, blobErr := io.Copy(io.Discard, blob); blobErr != nil {
		return blobErr
	}
	if err == nil && diffID != p.diffIDs[i] {
		return mismatch("the unpacked layer", diffID, p.diffIDs[i])
	}
	return err
}

// watch reports and counts the bytes that come from r.
func (c *conversion) watch(ctx context.Context, r io.Reader, progress *Progress) io.Reader {
	return &watchedReader{r: r, after: func(n int) error {
		if n > 0 {
			progress.Done += int64(n)
			c.report(ctx, *progress)
		}
		if !c.spooled {
			c.budget.packed += int64(n)
		}
		if err := c.budget.checkSize(progress.Done); err != nil {
			return err
		}
		return ctx.Err()
	}}
}

// unpack applies a tar stream, compressed or not, and returns its diff ID.
func unpack(ctx context.Context, t *tree, r io.Reader, kind tarKind) (string, error) {
	return digestTar(r, func(stream io.Reader) error { return t.apply(ctx, stream, kind) })
}

// digestTar has read take in all of a tar stream, compressed or not, and returns its diff ID.
func digestTar(r io.Reader, read func(io.Reader) error) (string, error) {
	sum := sha256.New()
	stream, err := decompress(r)
	if err == nil {
		defer stream.Close()
		err = read(io.TeeReader(stream, sum))
	}
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF):
		return "", damaged(fmt.Errorf("%w: %w", ErrTruncated, err))
	case errors.Is(err, zstd.ErrWindowSizeExceeded), errors.Is(err, zstd.ErrDecoderSizeExceeded):
		return "", fmt.Errorf("the zstd window is %w of %d bytes; compress with a smaller --long", ErrLimit, maxZstdWindow)
	case errors.Is(err, tar.ErrHeader):
		return "", fmt.Errorf("not a tar archive, or a damaged one: %w", err)
	}
	return hashDigest(sum), err
}
