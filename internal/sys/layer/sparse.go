package layer

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// EachPiece reads what is not a hole, in pieces that start on a block.
func EachPiece(f *os.File, use func(offset int64, piece []byte) error) error {
	info, err := f.Stat()
	if err != nil {
		return err
	}
	buf := make([]byte, min(info.Size(), 256<<10)+BlockSize)
	buf = buf[:len(buf)&^(BlockSize-1)]
	for offset := int64(0); offset < info.Size(); {
		start, err := unix.Seek(int(f.Fd()), offset, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return nil
		}
		end, holeErr := unix.Seek(int(f.Fd()), start, unix.SEEK_HOLE)
		if err != nil || holeErr != nil { // the file system does not say
			start, end = offset, info.Size()
		}
		end = (max(end, start+1) + BlockSize - 1) &^ (BlockSize - 1)
		for offset = start &^ (BlockSize - 1); offset < end; offset += int64(len(buf)) {
			n, err := f.ReadAt(buf[:min(int64(len(buf)), end-offset)], offset)
			if err != nil && err != io.EOF {
				return err
			}
			if err := use(offset, buf[:n]); err != nil {
				return err
			}
		}
		offset = end
	}
	return nil
}

// EachBlock visits the blocks that are not all zeros.
func EachBlock(f *os.File, use func(offset int64, block []byte) error) error {
	return EachPiece(f, func(offset int64, piece []byte) error {
		for i := 0; i < len(piece); i += BlockSize {
			if block := piece[i:min(i+BlockSize, len(piece))]; !IsZero(block) {
				if err := use(offset+int64(i), block); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// CopySparse copies in to the empty file out, and keeps its holes.
func CopySparse(out, in *os.File) error {
	info, err := in.Stat()
	if err != nil {
		return err
	}
	if unix.IoctlFileClone(int(out.Fd()), int(in.Fd())) == nil {
		return nil
	}
	err = EachPiece(in, func(offset int64, piece []byte) error { return WriteSparse(int(out.Fd()), piece, offset) })
	if err != nil {
		return fmt.Errorf("copy %s: %w", in.Name(), err)
	}
	return out.Truncate(info.Size())
}
