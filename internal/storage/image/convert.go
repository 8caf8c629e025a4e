package image

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"strings"

	"github.com/klauspost/compress/zstd"

	"github.com/bulkhead-vm/bulkhead/internal/storage/erofs"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
)

// converterVersion is a part of every DiskID. Raise it with any change that
// gives other bytes for the same layers.
const converterVersion = "1"

func diskID(kind tarKind, diffIDs []string) string {
	recipe := fmt.Sprint("bulkhead erofs ", converterVersion, " ", kind, " ", strings.Join(diffIDs, " "))
	return strings.TrimPrefix(digestOf([]byte(recipe)), "sha256:")
}

// conversion is the part of a pull or an import that reads what is not trusted. It reaches
// the store only through calls.
type conversion struct {
	order
	store  calls.Peer
	ref    reference
	budget budget
	// spooled is set when layers come from an archive that was itself unpacked.
	// They then earn no credit against Limits.Ratio, or nesting would square it.
	spooled bool
}

// convert carries out an order, and describes the image that its last disk holds.
func convert(ctx context.Context, store calls.Peer, o order) (Info, error) {
	ref, err := parseReference(o.Name)
	if err != nil {
		return Info{}, err
	}
	c := &conversion{order: o, store: store, ref: ref, budget: budget{Limits: o.Limits.withDefaults()}}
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

func (c *conversion) newDisk(ctx context.Context) (*os.File, error) {
	_, files, err := createDisk.Exchange(ctx, c.store, calls.None{}, 1)
	if err != nil {
		return nil, err
	}
	return files[0], nil
}

// run makes p's disk, unless the store has it.
func (c *conversion) run(ctx context.Context, p *plan) (Info, error) {
	info := Info{Digest: p.digest, DiskID: diskID(ociLayer, p.diffIDs), Config: p.config}
	stored, err := claimDisk.Call(ctx, c.store, info.DiskID)
	if err == nil && !stored {
		err = c.build(ctx, p)
	}
	return info, err
}

func (c *conversion) build(ctx context.Context, p *plan) error {
	progress := Progress{Layers: len(p.layers)}
	for _, layer := range p.layers {
		progress.Total += min(layer.Size, math.MaxInt64/(2*maxLayers))
	}
	if err := c.budget.checkSize(progress.Total); err != nil {
		return err
	}
	f, err := c.newDisk(ctx)
	if err != nil {
		return err
	}
	defer f.Close()
	t := newTree(erofs.NewWriter(f), &c.budget)
	for i := range p.layers {
		progress.Layer = i + 1
		c.report(ctx, progress)
		if err := c.addLayer(ctx, t, p, i, &progress); err != nil {
			return fmt.Errorf("layer %d of %d: %w", i+1, len(p.layers), err)
		}
	}
	return finishDisk(t, f)
}

func finishDisk(t *tree, f *os.File) error {
	if err := t.disk.Finish(t.root); err != nil {
		return err
	}
	return f.Sync()
}

func (c *conversion) addLayer(ctx context.Context, t *tree, p *plan, i int, progress *Progress) error {
	r, err := p.openLayer(ctx, i)
	if err != nil {
		return err
	}
	defer r.Close()
	blob := c.watch(ctx, newVerifier(r, p.layers[i]), progress)
	diffID, err := unpack(ctx, t, blob, ociLayer)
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
	sum := sha256.New()
	stream, err := decompress(r)
	if err == nil {
		defer stream.Close()
		err = t.apply(ctx, io.TeeReader(stream, sum), kind)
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
