package layer

import (
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"sort"

	"github.com/bulkhead-vm/bulkhead/internal/sys/iov"
)

// A delta is a file that changes and lengthens a read-only disk. Unlike a layer it is
// packed, so that thousands over one large base are small even in a backup that keeps no
// holes. It holds blocks, then its pieces, then a footer. docs/image-store.md gives the format.
const (
	// MaxDeltas is the most deltas that a stack may have.
	MaxDeltas = 127
	// Erased is the Offset of a piece that reads as zeros.
	Erased = -1

	deltaMagic   = "BHDELTA\x00"
	deltaVersion = 1
	pieceSize    = 24
	footerSize   = 40
)

// Piece says where in a delta's file an extent of the disk is.
type Piece struct {
	Extent
	Offset int64
}

// FinishDelta completes a delta whose blocks end at end, and which takes a disk of below
// bytes to size bytes. The pieces are sorted and do not overlap.
func FinishDelta(f io.WriterAt, end, below, size int64, pieces []Piece) error {
	table := make([]byte, 0, len(pieces)*pieceSize+footerSize)
	put := func(numbers ...int64) {
		for _, n := range numbers {
			table = binary.LittleEndian.AppendUint64(table, uint64(n))
		}
	}
	for _, p := range pieces {
		put(p.Start, p.End, p.Offset)
	}
	table = append(table, deltaMagic...)
	put(deltaVersion, below, size, int64(len(pieces)))
	_, err := f.WriteAt(table, end)
	return err
}

type delta struct {
	fd     int
	pieces []Piece
}

// Stack reads a plain file through the deltas over it. The caller keeps their descriptors
// open. It is safe for concurrent use.
type Stack struct {
	// Size is the length of the disk.
	Size   int64
	deltas []delta // oldest first, with the plain file as one of a single piece
}

// NewStack starts a stack on the first size bytes of the plain file base.
func NewStack(base int, size int64) *Stack {
	return &Stack{Size: size, deltas: []delta{{base, []Piece{{Extent: Extent{0, size}}}}}}
}

// With returns a stack that has on top of s the delta in fd, a file of length bytes.
func (s *Stack) With(fd int, length int64) (*Stack, error) {
	if len(s.deltas) > MaxDeltas {
		return nil, fmt.Errorf("the root is %w: it has over %d deltas", ErrCorrupt, MaxDeltas)
	}
	var footer [footerSize]byte
	if length >= footerSize {
		if err := readTablePart(fd, footer[:], length-footerSize); err != nil {
			return nil, err
		}
	}
	version, below, size, count := number(footer[:], 1), number(footer[:], 2), number(footer[:], 3), number(footer[:], 4)
	switch {
	case string(footer[:8]) != deltaMagic || version < 1:
		return nil, fmt.Errorf("a delta of the root is %w: it has no table", ErrCorrupt)
	case version > deltaVersion:
		return nil, fmt.Errorf("a delta of the root has format %d: %w", version, ErrVersion)
	case below != s.Size || size < below || size%BlockSize != 0 || count < 0 || count > (length-footerSize)/pieceSize:
		return nil, fmt.Errorf("a delta of the root is %w: it does not fit what is under it", ErrCorrupt)
	}
	pieces, err := readPieces(fd, length-footerSize-count*pieceSize, count, size)
	if err != nil {
		return nil, err
	}
	return &Stack{Size: size, deltas: append(slices.Clip(s.deltas), delta{fd, pieces})}, nil
}

func number(b []byte, index int) int64 { return int64(binary.LittleEndian.Uint64(b[8*index:])) }

// readPieces reads the table a part at a time, so that a false count costs no memory.
func readPieces(fd int, table, count, size int64) ([]Piece, error) {
	pieces := make([]Piece, 0, min(count, 4096))
	buf := make([]byte, min(count, 1024)*pieceSize)
	for end := int64(0); int64(len(pieces)) < count; {
		done := int64(len(pieces))
		part := buf[:min(int64(len(buf)), (count-done)*pieceSize)]
		if err := readTablePart(fd, part, table+done*pieceSize); err != nil {
			return nil, err
		}
		for entry := range slices.Chunk(part, pieceSize) {
			p := Piece{Extent{number(entry, 0), number(entry, 1)}, number(entry, 2)}
			onDisk := p.Start >= end && p.End > p.Start && p.End <= size
			inFile := p.Offset == Erased || p.Offset >= 0 && p.Offset <= table-(p.End-p.Start)
			if !onDisk || !inFile {
				return nil, fmt.Errorf("a delta of the root is %w: piece %d is out of place", ErrCorrupt, len(pieces))
			}
			pieces, end = append(pieces, p), p.End
		}
	}
	return pieces, nil
}

// Locate says where the byte at offset is, or Erased, and for how many bytes up to most
// the rest follow it.
func (s *Stack) Locate(offset, most int64) (fd int, at, n int64) {
	for _, d := range slices.Backward(s.deltas) {
		i := sort.Search(len(d.pieces), func(i int) bool { return d.pieces[i].End > offset })
		if i == len(d.pieces) {
			continue
		}
		p := d.pieces[i]
		if p.Start > offset {
			most = min(most, p.Start-offset)
			continue
		}
		if p.Offset != Erased {
			p.Offset += offset - p.Start
		}
		return d.fd, p.Offset, min(most, p.End-offset)
	}
	return -1, Erased, most
}

// Read fills bufs from offset. They must end within the disk.
func (s *Stack) Read(bufs [][]byte, offset int64) error {
	for rest := iov.All(bufs); rest.Len > 0; {
		fd, at, n := s.Locate(offset, int64(rest.Len))
		var run iov.Range
		run, rest = rest.Cut(int(n))
		if at == Erased {
			run.Clear()
		} else if err := run.ReadAt(fd, at); err != nil {
			return err
		}
		offset += n
	}
	return nil
}

// ReadAt implements io.ReaderAt.
func (s *Stack) ReadAt(p []byte, offset int64) (int, error) {
	if offset < 0 || offset >= s.Size {
		return 0, io.EOF
	}
	n := int(min(int64(len(p)), s.Size-offset))
	if err := s.Read([][]byte{p[:n]}, offset); err != nil {
		return 0, err
	}
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}
