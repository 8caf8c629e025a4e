package layer

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/iov"
)

// A top has no table, so after a crash nothing in it says which blocks it covers: holes
// are too coarse on some file systems. A file of marks says so, as of the last flush. It
// is a header, and then a bit for each block.
//
// The header is written at the first flush, and says that the layers below are whole
// and synced.
const (
	marksMagic = "BHMARKS\x01"
	chunkBytes = chunkBlocks / 8
)

// marks is a top's file of marks.
type marks struct {
	fd    int
	stale map[int64]bool // chunks
	// below holds the descriptors of layers that were tops, and may not be synced.
	below []int
	begun bool
}

// KeepMarks makes Flush durable, with the empty file fd for the top's marks. Call it
// after NewDisk and after each Advance. The caller keeps fd open until the next.
func (d *Disk) KeepMarks(fd int) {
	d.marks = &marks{fd: fd, stale: map[int64]bool{}}
	for _, l := range d.levels[:len(d.levels)-1] {
		d.marks.below = append(d.marks.below, l.fd)
	}
}

func (d *Disk) mark(e Extent, on bool) {
	d.top().blocks.mark(e, on)
	if d.marks == nil {
		return
	}
	for index := e.Start / BlockSize / chunkBlocks; index*chunkBlocks*BlockSize < e.End; index++ {
		if d.top().blocks[index] != nil {
			d.marks.stale[index] = true
		}
	}
}

// Flush implements blk.Disk. Without marks it does nothing, since the top then ends with
// its sandbox unless it joins a snapshot, which syncs it.
func (d *Disk) Flush() error {
	m := d.marks
	if m == nil {
		return nil
	}
	// Data goes first, or a mark could put a hole over what a layer below has.
	if err := Sync(append(m.below, d.top().fd)...); err != nil {
		return err
	}
	m.below = nil
	if m.begun && len(m.stale) == 0 {
		return nil
	}
	if err := iov.All([][]byte{[]byte(marksMagic)}).WriteAt(m.fd, 0); err != nil {
		return err
	}
	for index := range m.stale {
		chunk, _ := binary.Append(nil, binary.LittleEndian, d.top().blocks[index][:]) // words cannot fail
		if err := iov.All([][]byte{chunk}).WriteAt(m.fd, int64(len(marksMagic))+index*chunkBytes); err != nil {
			return err
		}
	}
	m.begun = true
	clear(m.stale)
	return Sync(m.fd)
}

// Sync syncs files' data. Its error is never ENOSPC, which would invite another try: Linux
// reports a failed write-back only once.
func Sync(fds ...int) error {
	for _, fd := range fds {
		if err := unix.Fdatasync(fd); err != nil {
			return fmt.Errorf("%w: %s", unix.EIO, err.Error())
		}
	}
	return nil
}

// Salvage makes a layer of a top that nothing writes to any more, as of its last flush.
// It reports false if there never was one.
func Salvage(top, marks *os.File, size int64) (flushed bool, err error) {
	magic := make([]byte, len(marksMagic))
	if _, err := marks.ReadAt(magic, 0); errors.Is(err, io.EOF) || err == nil && IsZero(magic) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	if string(magic) != marksMagic {
		return false, fmt.Errorf("a disk's marks are %w", ErrCorrupt)
	}
	// This is no more than the VMM held in memory.
	bits := make([]byte, (size/BlockSize+chunkBlocks-1)/chunkBlocks*chunkBytes)
	if _, err := marks.ReadAt(bits, int64(len(marksMagic))); err != nil && !errors.Is(err, io.EOF) {
		return false, err
	}
	var extents []Extent
	for block := range size / BlockSize {
		if bits[block/8]>>(block%8)&1 != 0 {
			extents = Append(extents, Extent{block * BlockSize, (block + 1) * BlockSize})
		}
	}
	return true, WriteTable(int(top.Fd()), size, extents)
}
