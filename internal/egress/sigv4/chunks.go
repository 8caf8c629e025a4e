package sigv4

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"slices"
	"strconv"
	"strings"
)

const (
	// A chunk's signature comes before its data, so each is held whole. SDKs send 64 to 128 KiB.
	maxChunkBytes   = 1 << 20
	maxTrailerBytes = 16 << 10

	chunkMark   = ";chunk-signature="
	trailerMark = "x-amz-trailer-signature:"
	lineEnd     = "\r\n"
)

// ErrChunk means that a body's signed chunks cannot be signed again.
var ErrChunk = errors.New("the request's signed chunks are malformed, incomplete or over 1 MiB each")

// chunks is an aws-chunked body with new signatures, each of which covers the one before.
// Nothing else changes, so neither does its length.
type chunks struct {
	io.Closer
	source   *bufio.Reader
	signer   signer
	previous string
	trailer  bool

	buffer, ready []byte
	err           error
}

func newChunks(body io.ReadCloser, k signer, seed string, trailer bool) *chunks {
	return &chunks{Closer: body, source: bufio.NewReader(body), signer: k, previous: seed, trailer: trailer}
}

func (c *chunks) Read(p []byte) (int, error) {
	if len(c.ready) == 0 && c.err == nil {
		c.ready, c.err = c.next()
	}
	if len(c.ready) == 0 {
		return 0, c.err
	}
	n := copy(p, c.ready)
	c.ready = c.ready[n:]
	return n, nil
}

// next returns the last chunk with what follows it, and io.EOF.
func (c *chunks) next() ([]byte, error) {
	line, err := c.source.ReadSlice('\n')
	digits, rest, _ := strings.Cut(string(line), chunkMark)
	size, bad := strconv.ParseUint(digits, 16, 32)
	if err != nil || bad != nil || size > maxChunkBytes || len(rest) != hexBytes+len(lineEnd) {
		return nil, ErrChunk
	}
	if size == 0 {
		return c.last(digits)
	}
	whole := len(line) + int(size) + len(lineEnd)
	c.buffer = slices.Grow(c.buffer[:0], whole)[:whole]
	data := c.buffer[len(line):]
	if _, err := io.ReadFull(c.source, data); err != nil || string(data[size:]) != lineEnd {
		return nil, ErrChunk
	}
	copy(c.buffer, c.signChunk(digits, data[:size]))
	return c.buffer, nil
}

// signChunk returns the line that goes before the data.
func (c *chunks) signChunk(digits string, data []byte) string {
	c.previous = c.signer.sign(Algorithm+"-PAYLOAD", c.previous, hash(nil), hash(data))
	return digits + chunkMark + c.previous + lineEnd
}

func (c *chunks) last(digits string) ([]byte, error) {
	line := c.signChunk(digits, nil)
	rest, err := io.ReadAll(io.LimitReader(c.source, maxTrailerBytes+1))
	if err != nil || len(rest) > maxTrailerBytes {
		return nil, ErrChunk
	}
	if c.trailer {
		fields, signature, _ := bytes.Cut(rest, []byte(trailerMark))
		if len(signature) < hexBytes {
			return nil, ErrChunk
		}
		copy(signature, c.signer.sign(Algorithm+"-TRAILER", c.previous, hash(canonicalTrailer(string(fields)))))
	}
	return append([]byte(line), rest...), io.EOF
}

// canonicalTrailer takes either line ending, since clients differ.
func canonicalTrailer(fields string) (text []byte) {
	for line := range strings.Lines(fields) {
		if name, value, ok := strings.Cut(line, ":"); ok {
			text = append(text, strings.ToLower(name)+":"+strings.TrimSpace(value)+"\n"...)
		}
	}
	return text
}
