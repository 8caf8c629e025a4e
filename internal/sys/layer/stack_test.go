package layer

import (
	"bytes"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func fileOf(t *testing.T, data []byte) *os.File {
	f, err := os.Create(filepath.Join(t.TempDir(), "file"))
	require.NoError(t, err)
	t.Cleanup(func() { _ = f.Close() })
	_, err = f.Write(data)
	require.NoError(t, err)
	return f
}

func deltaOf(t *testing.T, blocks []byte, below, size int64, pieces ...Piece) []byte {
	f := fileOf(t, blocks)
	require.NoError(t, FinishDelta(f, int64(len(blocks)), below, size, pieces))
	data, err := os.ReadFile(f.Name())
	require.NoError(t, err)
	return data
}

func stackOn(t *testing.T, s *Stack, delta []byte) (*Stack, error) {
	return s.With(int(fileOf(t, delta).Fd()), int64(len(delta)))
}

func TestAStackReadsTheNewestOfEachBlock(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	want := bytes.Repeat([]byte{0xff}, 16*BlockSize)
	s := NewStack(int(fileOf(t, want).Fd()), int64(len(want)))
	for depth := range MaxDeltas {
		want = append(want, make([]byte, random.IntN(2)*BlockSize)...)
		size := int64(len(want))
		var blocks []byte
		var pieces []Piece
		for at := random.Int64N(20) * BlockSize; at < size; at += random.Int64N(40) * BlockSize {
			p := Piece{Extent{at, min(at+(1+random.Int64N(3))*BlockSize, size)}, Erased}
			clear(want[p.Start:p.End])
			if random.IntN(3) > 0 {
				for i := p.Start; i < p.End; i += 512 {
					want[i] = byte(random.Int())
				}
				p.Offset, blocks = int64(len(blocks)), append(blocks, want[p.Start:p.End]...)
			}
			pieces, at = append(pieces, p), p.End
		}
		var err error
		s, err = stackOn(t, s, deltaOf(t, blocks, s.Size, size, pieces...))
		require.NoError(t, err)

		// A guest reads sectors, into several buffers.
		start := random.Int64N(size/512) * 512
		got := bytes.Repeat([]byte{1}, int(size-start))
		require.NoError(t, s.Read([][]byte{got[:512], got[512:]}, start))
		require.True(t, bytes.Equal(want[start:], got), "at depth %d", depth)
	}
	all, err := io.ReadAll(io.NewSectionReader(s, 0, 2*s.Size))
	require.NoError(t, err)
	require.True(t, bytes.Equal(want, all))
	_, err = stackOn(t, s, deltaOf(t, nil, s.Size, s.Size))
	require.ErrorIs(t, err, ErrCorrupt, "one too many")
}

func TestAFalseDeltaIsRefused(t *testing.T) {
	const b = BlockSize
	base, block := NewStack(-1, 2*b), make([]byte, b)
	good := deltaOf(t, block, 2*b, 3*b, Piece{Extent{2 * b, 3 * b}, 0})
	_, err := stackOn(t, base, good)
	require.NoError(t, err)
	withFooter := func(field int, value uint64) []byte {
		changed := bytes.Clone(good)
		binary.LittleEndian.PutUint64(changed[len(changed)-footerSize+8*field:], value)
		return changed
	}
	for name, delta := range map[string][]byte{
		"empty":               nil,
		"cut short":           good[:len(good)-1],
		"over another disk":   withFooter(2, b),
		"shorter than below":  deltaOf(t, nil, 2*b, b),
		"a huge count":        withFooter(4, 1<<60),
		"a negative count":    withFooter(4, 1<<63),
		"past the disk's end": deltaOf(t, block, 2*b, 2*b, Piece{Extent{2 * b, 3 * b}, 0}),
		"past the file's end": deltaOf(t, block, 2*b, 2*b, Piece{Extent{0, b}, 512}),
		"before the file":     deltaOf(t, block, 2*b, 2*b, Piece{Extent{0, b}, -2}),
		"out of order":        deltaOf(t, block, 2*b, 2*b, Piece{Extent{b, 2 * b}, 0}, Piece{Extent{0, b}, 0}),
	} {
		_, err := stackOn(t, base, delta)
		require.ErrorIs(t, err, ErrCorrupt, name)
	}
	_, err = stackOn(t, base, withFooter(1, deltaVersion+1))
	require.ErrorIs(t, err, ErrVersion)
}
