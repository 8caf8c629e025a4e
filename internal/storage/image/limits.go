package image

import (
	"cmp"
	"context"
	"fmt"
	"io"
)

// Limits bounds what one image may cost. Each counts over all layers, with the
// files that later layers replace. A field that is not positive takes its default.
type Limits struct {
	// Size bounds the bytes read, and the bytes unpacked. Default 128 GiB.
	Size int64
	// Ratio bounds the bytes unpacked for each byte read, beyond the first
	// RatioGrace bytes. Defaults 100 and 1 GiB.
	Ratio, RatioGrace int64
	// Entries bounds files, folders, links and whiteouts. Default 2,000,000.
	Entries int64
	// Path bounds the bytes in an entry's path. Default 4096.
	Path int
	// Metadata bounds the bytes of names, link targets and extended attributes,
	// which are held in memory. Default 256 MiB.
	Metadata int64
}

// Limits that no real image comes near, and so are not settings.
const (
	maxPlannedLayers = 1024
	maxDocument      = 8 << 20 // an index, manifest, config or token
	maxIndexDepth    = 8
	maxZstdWindow    = 128 << 20 // as in zstd's own decoder
	maxSymlinks      = 40        // followed for one path, as in Linux
	maxPathSteps     = 4096      // components looked at for one path
	maxDepth         = 2048      // of folders
)

func (l Limits) withDefaults() Limits {
	return Limits{
		Size:       cmp.Or(max(l.Size, 0), 128<<30),
		Ratio:      cmp.Or(max(l.Ratio, 0), 100),
		RatioGrace: cmp.Or(max(l.RatioGrace, 0), 1<<30),
		Entries:    cmp.Or(max(l.Entries, 0), 2_000_000),
		Path:       cmp.Or(max(l.Path, 0), 4096),
		Metadata:   cmp.Or(max(l.Metadata, 0), 256<<20),
	}
}

// budget is what one conversion has used of its limits.
type budget struct {
	Limits
	packed int64 // bytes that came from outside
	// Both are bounded, since a tar stream can be large with no content, and
	// sparse files can be large in a small stream.
	stream, content   int64
	entries, metadata int64
}

// usage is what one layer adds to a budget. It is stored.
type usage struct {
	Stream   int64 `json:"stream"`
	Content  int64 `json:"content"`
	Entries  int64 `json:"entries"`
	Metadata int64 `json:"metadata"`
}

func (u usage) plus(v usage) usage {
	return usage{u.Stream + v.Stream, u.Content + v.Content, u.Entries + v.Entries, u.Metadata + v.Metadata}
}

func (u usage) minus(v usage) usage {
	return u.plus(usage{-v.Stream, -v.Content, -v.Entries, -v.Metadata})
}

func (b *budget) used() usage { return usage{b.stream, b.content, b.entries, b.metadata} }

// add counts a layer that is not unpacked again.
func (b *budget) add(u usage) {
	sum := b.used().plus(u)
	b.stream, b.content, b.entries, b.metadata = sum.Stream, sum.Content, sum.Entries, sum.Metadata
}

func (b *budget) check() error {
	if err := b.checkUnpacked(max(b.stream, b.content)); err != nil {
		return err
	}
	return b.checkEntries()
}

func (b *budget) checkSize(n int64) error {
	if n > b.Size {
		return fmt.Errorf("the image is %w of %d bytes unpacked; use a smaller image or raise the limit", ErrLimit, b.Size)
	}
	return nil
}

func (b *budget) checkUnpacked(n int64) error {
	if (n-b.RatioGrace)/b.Ratio > b.packed {
		return fmt.Errorf("the image looks like a decompression bomb: %d bytes unpack to %d or more, %w of %d to 1",
			b.packed, n, ErrLimit, b.Ratio)
	}
	return b.checkSize(n)
}

func (b *budget) addEntry(metadata int) error {
	b.entries++
	b.metadata += int64(metadata)
	return b.checkEntries()
}

func (b *budget) checkEntries() error {
	if b.entries > b.Entries {
		return fmt.Errorf("the image is %w of %d entries; use a smaller image or raise the limit", ErrLimit, b.Entries)
	}
	if b.metadata > b.Metadata {
		return fmt.Errorf("the image is %w of %d bytes of names, link targets and attributes", ErrLimit, b.Metadata)
	}
	return nil
}

// meter returns a reader that counts r's bytes in *counter, and fails once they
// are too many or ctx is done.
func (b *budget) meter(ctx context.Context, r io.Reader, counter *int64) io.Reader {
	return &watchedReader{r: r, after: func(n int) error {
		*counter += int64(n)
		return cmp.Or(ctx.Err(), b.checkUnpacked(*counter))
	}}
}

// watchedReader calls after on each read, and repeats its first error for ever.
type watchedReader struct {
	r     io.Reader
	after func(n int) error
	err   error
}

func (w *watchedReader) Read(p []byte) (int, error) {
	if w.err != nil {
		return 0, w.err
	}
	n, err := w.r.Read(p)
	if w.err = w.after(n); w.err != nil {
		return 0, w.err
	}
	w.err = err
	return n, err
}
