package store

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzPieces(f *testing.F) {
	f.Add([]byte("\x00\x10\x00\x00\x00\x00\x00\x00\x02\x00\x00\x00ab\x00\x20\x00\x00\x00\x00\x00\x00\x01\x00\x00\x00c"), uint32(8193))
	f.Add([]byte("\x00\xf0\xff\xff\xff\xff\xff\xff\x00\x10\x00\x00"), uint32(4096))
	f.Fuzz(func(t *testing.T, stream []byte, size uint32) {
		var end int64
		err := readPieces(bytes.NewReader(stream), int64(size), func(offset int64, piece []byte) error {
			require.GreaterOrEqual(t, offset, end)
			end = offset + int64(len(piece))
			require.LessOrEqual(t, end, int64(size))
			return nil
		})
		if err != nil {
			require.ErrorIs(t, err, ErrCorrupt)
		}
	})
}
