package image

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

const readBufferSize = 256 << 10

func digestOf(data []byte) string {
	sum := sha256.Sum256(data)
	return "sha256:" + hex.EncodeToString(sum[:])
}

func hashDigest(h hash.Hash) string { return "sha256:" + hex.EncodeToString(h.Sum(nil)) }

// verifier reads a blob, and ends with io.EOF only if the blob has the size and
// the digest that its descriptor gives. An empty digest is not checked.
type verifier struct {
	r    io.Reader
	want descriptor
	hash hash.Hash
	read int64
	err  error
}

func newVerifier(r io.Reader, want descriptor) *verifier {
	return &verifier{r: r, want: want, hash: sha256.New()}
}

func (v *verifier) Read(p []byte) (int, error) {
	if v.err != nil {
		return 0, v.err
	}
	n, err := v.r.Read(p)
	v.read += int64(n)
	if v.want.Digest != "" {
		v.hash.Write(p[:n])
	}
	ended := errors.Is(err, io.EOF)
	switch {
	case v.read > v.want.Size:
		n, err = 0, damaged(fmt.Errorf("%w: the blob is longer than its stated %d bytes", ErrDigest, v.want.Size))
	case (ended || errors.Is(err, io.ErrUnexpectedEOF)) && v.read < v.want.Size:
		err = damaged(fmt.Errorf("%w: got %d of %d bytes", ErrTruncated, v.read, v.want.Size))
	case ended && v.want.Digest != "" && hashDigest(v.hash) != v.want.Digest:
		err = mismatch("the blob", hashDigest(v.hash), v.want.Digest)
	}
	v.err = err
	return n, err
}

func mismatch(what, got, want string) error {
	return damaged(fmt.Errorf("%w: %s has digest %s, not %s", ErrDigest, what, got, want))
}

func damaged(err error) error {
	return fmt.Errorf("%w; the source is damaged, so push or save the image again", err)
}

// readDocument reads a whole index, manifest or config.
func readDocument(r io.Reader) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxDocument+1))
	if len(data) > maxDocument {
		return nil, errDocumentSize()
	}
	return data, err
}

func errDocumentSize() error {
	return fmt.Errorf("a manifest, config or reply is %w of %d bytes", ErrLimit, maxDocument)
}

// decompress goes by content, since media types and file names are often wrong.
func decompress(r io.Reader) (io.ReadCloser, error) {
	buffered := bufio.NewReaderSize(r, readBufferSize)
	head, err := buffered.Peek(tarBlock)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	has := func(offset int, magic string) bool {
		return len(head) > offset && bytes.HasPrefix(head[offset:], []byte(magic))
	}
	switch {
	case has(0, "\x1f\x8b\x08"):
		member, err := gzip.NewReader(buffered)
		if err != nil {
			return nil, err
		}
		member.Multistream(false)
		return io.NopCloser(&gzipMembers{member, buffered}), nil
	case has(0, "\x28\xb5\x2f\xfd"), has(1, "\x2a\x4d\x18") && head[0]&0xf0 == 0x50: // or a skippable frame
		d, err := zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
		if err != nil {
			return nil, err
		}
		return d.IOReadCloser(), nil
	case has(0, "\xfd7zXZ\x00"), has(0, "BZh") && has(4, "1AY&SY"):
		return nil, errors.New("xz and bzip2 are not supported; decompress the file first, or use gzip or zstd")
	}
	return io.NopCloser(buffered), nil
}

// gzipMembers reads one gzip member after another. As gzip(1) does, it accepts
// zeros after a member, with which bsdtar pads what it writes to a pipe.
type gzipMembers struct {
	member *gzip.Reader
	source *bufio.Reader
}

func (g *gzipMembers) Read(p []byte) (int, error) {
	for {
		n, err := g.member.Read(p)
		if !errors.Is(err, io.EOF) {
			return n, err
		}
		if n > 0 {
			return n, nil
		}
		for next := byte(0); next == 0; {
			if next, err = g.source.ReadByte(); err != nil {
				return 0, err
			}
		}
		_ = g.source.UnreadByte() // cannot fail after ReadByte
		if err := g.member.Reset(g.source); err != nil {
			return 0, err
		}
		g.member.Multistream(false)
	}
}
