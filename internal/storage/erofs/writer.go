package erofs

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

const (
	superOffset     = 1024
	superMagic      = 0xe0f5e1e2
	compatChecksum  = 0x1
	compatMtime     = 0x2
	maxBlocks       = math.MaxUint32 - 1 // all ones is EROFS_NULL_ADDR
	writeBufferSize = 1 << 20
)

var (
	le    = binary.LittleEndian
	zeros [BlockSize]byte

	errTooLarge = errors.New("the disk would pass EROFS's limit of 16 TiB")
)

// Writer writes one disk: the superblock, file data in the order it came, whole
// blocks of folders and long links, and then the inodes. After an error the
// output is of no use.
type Writer struct {
	f       *os.File
	buf     []byte // whole blocks that belong at flushed
	flushed int64

	// A delta has these. Its file starts with the disk's byte at origin.
	base   *base
	origin int64
}

// NewWriter returns a Writer to f, which must be an empty regular file.
func NewWriter(f *os.File) *Writer {
	return &Writer{f: f, buf: make([]byte, 0, writeBufferSize), flushed: BlockSize}
}

// WriteData stores the next size bytes of r as one file's content.
func (w *Writer) WriteData(r io.Reader, size int64) (Extent, error) {
	start := w.nextBlock()
	switch {
	case size < 0:
		return Extent{}, fmt.Errorf("a size of %d is %w", size, ErrInvalid)
	case size == 0:
		return Extent{}, nil
	case size > (maxBlocks-start)*BlockSize:
		return Extent{}, errTooLarge
	}
	for left := size; left > 0; {
		free := w.buf[len(w.buf):cap(w.buf)]
		n := min(left, int64(len(free)))
		if _, err := io.ReadFull(r, free[:n]); err != nil {
			if errors.Is(err, io.EOF) {
				err = io.ErrUnexpectedEOF
			}
			return Extent{}, err
		}
		padded := roundUp(n, BlockSize)
		clear(free[n:padded])
		w.buf = w.buf[:len(w.buf)+int(padded)]
		left -= n
		if len(w.buf) == cap(w.buf) {
			if err := w.flush(); err != nil {
				return Extent{}, err
			}
		}
	}
	return Extent{size: size, block: uint32(start)}, nil
}

// ReadData returns the content that WriteData stored at e. It is for use before
// Finish, on a file that is open for reading too.
func (w *Writer) ReadData(e Extent) (*io.SectionReader, error) {
	if err := w.flush(); err != nil {
		return nil, err
	}
	// The data may end in a hole.
	if err := w.f.Truncate(w.flushed - w.origin); err != nil {
		return nil, err
	}
	return io.NewSectionReader(w.f, e.span().Start-w.origin, e.size), nil
}

func (w *Writer) nextBlock() int64 { return (w.flushed + int64(len(w.buf))) / BlockSize }

// flush writes the buffer out, unless it is all zeros and can stay a hole.
func (w *Writer) flush() error {
	for block := range slices.Chunk(w.buf, BlockSize) {
		if !bytes.Equal(block, zeros[:]) {
			if _, err := w.f.WriteAt(w.buf, w.flushed-w.origin); err != nil {
				return err
			}
			break
		}
	}
	w.flushed += int64(len(w.buf))
	w.buf = w.buf[:0]
	return nil
}

// Finish writes the tree under root and completes the disk. Data that the tree
// does not refer to is erased and its space given back. Finish neither syncs nor
// closes the file.
func (w *Writer) Finish(root *Node) error {
	if err := w.flush(); err != nil {
		return err
	}
	dataEnd := w.nextBlock()
	l, err := newLayout(root, dataEnd, w.base)
	if err != nil {
		return err
	}
	if err := w.f.Truncate(l.endBlock*BlockSize - w.origin); err != nil {
		return err
	}
	if err := w.eraseUnused(l, dataEnd); err != nil {
		return err
	}
	if err := l.write(w.f, w.origin); err != nil {
		return err
	}
	if w.base != nil {
		w.base.patch(superOffset, superblock(l))
		return w.base.finish(w.f, l.endBlock*BlockSize)
	}
	_, err = w.f.WriteAt(superblock(l), superOffset)
	return err
}

// eraseUnused is about secrecy as well as space: a guest can read its raw disk,
// and a file that a later image layer deleted must not be there.
func (w *Writer) eraseUnused(l *layout, dataEnd int64) error {
	next := max(w.origin/BlockSize, 1)
	used := []Extent{{block: uint32(dataEnd)}}
	for i := range l.inodes {
		if n := l.inodes[i].node; n.Mode&unix.S_IFMT == unix.S_IFREG && int64(n.Data.block) >= next {
			used = append(used, n.Data)
		}
	}
	slices.SortFunc(used, func(a, b Extent) int { return cmp.Compare(a.block, b.block) })
	for _, e := range used {
		if gap := int64(e.block) - next; gap > 0 {
			if err := w.erase(next*BlockSize-w.origin, gap*BlockSize); err != nil {
				return fmt.Errorf("erase replaced files: %w", err)
			}
		}
		next = int64(e.block) + blocksFor(e.size)
	}
	return nil
}

func (w *Writer) erase(offset, size int64) error {
	var err error = unix.EINTR
	for errors.Is(err, unix.EINTR) {
		err = unix.Fallocate(int(w.f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, size)
	}
	if !errors.Is(err, unix.EOPNOTSUPP) {
		return err
	}
	for end := offset + size; offset < end; offset += BlockSize {
		if _, err := w.f.WriteAt(zeros[:], offset); err != nil {
			return err
		}
	}
	return nil
}

// superblock returns struct erofs_super_block and the rest of its block, which
// the checksum covers.
func superblock(l *layout) []byte {
	b := make([]byte, BlockSize-superOffset)
	le.PutUint32(b[0:], superMagic)
	le.PutUint32(b[8:], compatChecksum|compatMtime)
	b[12] = 12                                    // blkszbits
	le.PutUint16(b[14:], uint16(l.inodes[0].nid)) // root_nid
	le.PutUint64(b[16:], uint64(l.count))         // inos
	le.PutUint32(b[36:], uint32(l.endBlock))      // blocks
	le.PutUint32(b[40:], uint32(l.nidBlock))      // meta_blkaddr
	// The kernel's crc32c leaves out the final inversion.
	le.PutUint32(b[4:], ^crc32.Checksum(b, crc32.MakeTable(crc32.Castagnoli)))
	return b
}
