package layer

import (
	"fmt"
	"slices"

	"github.com/bulkhead-vm/bulkhead/internal/sys/iov"
)

type level struct {
	fd     int
	blocks blockSet
}

// Chain reads through layers. The caller keeps their descriptors open.
type Chain struct {
	size   int64
	levels []level // oldest first
}

// OpenChain reads the tables of the layers in fds, which come oldest first.
func OpenChain(size int64, fds []int) (*Chain, error) {
	if len(fds) > MaxDepth {
		return nil, fmt.Errorf("chain is %w: it has %d layers, and the limit is %d", ErrCorrupt, len(fds), MaxDepth)
	}
	c := &Chain{size: size}
	for _, fd := range fds {
		extents, err := ReadTable(fd, size)
		if err != nil {
			return nil, err
		}
		blocks := blockSet{}
		for _, e := range extents {
			blocks.mark(e, true)
		}
		c.levels = append(c.levels, level{fd, blocks})
	}
	return c, nil
}

// source returns the descriptor that holds the block at offset, or -1, and for how many
// bytes that stays so, up to n.
func (c *Chain) source(offset int64, n int) (fd, _ int) {
	for _, l := range slices.Backward(c.levels) {
		var has bool
		has, n = l.blocks.run(offset, n)
		if has {
			return l.fd, n
		}
	}
	return -1, n
}

// ReadAt fills bufs, which make whole blocks, from offset.
func (c *Chain) ReadAt(bufs [][]byte, offset int64) error {
	for rest := iov.All(bufs); rest.Len > 0; {
		fd, n := c.source(offset, rest.Len)
		var run iov.Range
		run, rest = rest.Cut(n)
		if fd < 0 {
			run.Clear()
		} else if err := run.ReadAt(fd, offset); err != nil {
			return err
		}
		offset += int64(n)
	}
	return nil
}

// Merge writes to the empty file fd one layer, of at most limit extents, that
// stands for all but the oldest keep layers.
func (c *Chain) Merge(fd, keep, limit int) error {
	var extents []Extent
	for _, l := range c.levels[keep:] {
		extents = Union(extents, l.blocks.extents())
	}
	extents = Coalesce(extents, 0, limit)
	buf := make([]byte, 1<<20)
	for _, e := range extents {
		for offset := e.Start; offset < e.End; offset += int64(len(buf)) {
			piece := buf[:min(int64(len(buf)), e.End-offset)]
			if err := c.ReadAt([][]byte{piece}, offset); err != nil {
				return fmt.Errorf("read a layer: %w", err)
			}
			if err := WriteSparse(fd, piece, offset); err != nil {
				return fmt.Errorf("write the merged layer: %w", err)
			}
		}
	}
	return WriteTable(fd, c.size, extents)
}

var zeroBlock [BlockSize]byte

// IsZero reports whether p, a block or less, is all zeros.
func IsZero(p []byte) bool { return string(p) == string(zeroBlock[:len(p)]) }

// WriteSparse writes data over a hole in fd, and leaves blocks of zeros as holes.
func WriteSparse(fd int, data []byte, offset int64) error {
	start := 0
	flush := func(end int) error {
		return iov.All([][]byte{data[start:end]}).WriteAt(fd, offset+int64(start))
	}
	for i := 0; i+BlockSize <= len(data); i += BlockSize {
		if IsZero(data[i : i+BlockSize]) {
			if err := flush(i); err != nil {
				return err
			}
			start = i + BlockSize
		}
	}
	return flush(len(data))
}
