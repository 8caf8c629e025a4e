// Package layer keeps a guest's memory or disk as a chain of sparse files.
//
// A layer holds its data at the data's own offsets, and after them a table of
// the extents that it covers. A block comes from the newest layer that covers
// it, and is zero if none does. docs/snapshots.md gives the format.
//
// Tables are not trusted, since a VMM wrote them.
package layer

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/sys/iov"
)

const (
	// BlockSize is the unit of every extent.
	BlockSize = 4096
	// MaxDepth is the most layers that a chain may have.
	MaxDepth = 8
	// MaxMappings is the most extents in a layer of memory. Each costs a mapping.
	MaxMappings = 1024

	magic      = "BHLAYER\x00"
	version    = 1
	headerSize = 32
	extentSize = 16
)

var (
	// ErrCorrupt means that a file is not a whole layer.
	ErrCorrupt = api.ErrCorrupt
	// ErrVersion means that a later release wrote the file.
	ErrVersion = api.ErrVersion
)

// MaxFileSize bounds the length of a layer over size bytes.
func MaxFileSize(size int64) int64 { return size + headerSize + maxExtents(size)*extentSize }

func maxExtents(size int64) int64 { return (size/BlockSize + 1) / 2 }

// WriteTable completes the layer in fd, which is over size bytes.
func WriteTable(fd int, size int64, extents []Extent) error {
	table := append(make([]byte, 0, headerSize+len(extents)*extentSize), magic...)
	table = binary.LittleEndian.AppendUint64(table, version)
	table = binary.LittleEndian.AppendUint64(table, uint64(size))
	table = binary.LittleEndian.AppendUint64(table, uint64(len(extents)))
	for _, e := range extents {
		table = binary.LittleEndian.AppendUint64(table, uint64(e.Start))
		table = binary.LittleEndian.AppendUint64(table, uint64(e.End))
	}
	if err := iov.All([][]byte{table}).WriteAt(fd, size); err != nil {
		return fmt.Errorf("write the layer's table: %w", err)
	}
	return nil
}

// ReadTable returns the extents of the layer in fd, which must be over size bytes.
func ReadTable(fd int, size int64) ([]Extent, error) {
	var header [headerSize]byte
	if err := readTablePart(fd, header[:], size); err != nil {
		return nil, err
	}
	count := binary.LittleEndian.Uint64(header[24:])
	switch v := binary.LittleEndian.Uint64(header[8:]); {
	case string(header[:8]) != magic || v == 0:
		return nil, fmt.Errorf("layer is %w: it has no table", ErrCorrupt)
	case v > version:
		return nil, fmt.Errorf("layer has format %d: %w", v, ErrVersion)
	case binary.LittleEndian.Uint64(header[16:]) != uint64(size) || count > uint64(maxExtents(size)):
		return nil, fmt.Errorf("layer is %w: its table does not fit its size", ErrCorrupt)
	}
	// In pieces, so that a false count costs no memory.
	var extents []Extent
	buf := make([]byte, min(count, 4096)*extentSize)
	for end := int64(-1); uint64(len(extents)) < count; {
		piece := buf[:min(uint64(len(buf)), (count-uint64(len(extents)))*extentSize)]
		if err := readTablePart(fd, piece, size+headerSize+int64(len(extents))*extentSize); err != nil {
			return nil, err
		}
		for ; len(piece) > 0; piece = piece[extentSize:] {
			e := Extent{int64(binary.LittleEndian.Uint64(piece)), int64(binary.LittleEndian.Uint64(piece[8:]))}
			if e.Start <= end || e.End <= e.Start || e.End > size || (e.Start|e.End)%BlockSize != 0 {
				return nil, fmt.Errorf("layer is %w: extent %d is out of place", ErrCorrupt, len(extents))
			}
			extents, end = append(extents, e), e.End
		}
	}
	return extents, nil
}

func readTablePart(fd int, p []byte, offset int64) error {
	err := iov.All([][]byte{p}).ReadAt(fd, offset)
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("layer is %w: its table is cut short", ErrCorrupt)
	}
	if err != nil {
		return fmt.Errorf("read the layer's table: %w", err)
	}
	return nil
}
