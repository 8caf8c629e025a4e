package layer

import (
	"bytes"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSalvageHasWhatWasFlushedAndNothingElse(t *testing.T) {
	const size = 3 * chunkBlocks * BlockSize
	top, err := os.CreateTemp(t.TempDir(), "")
	require.NoError(t, err)
	marks, err := os.CreateTemp(t.TempDir(), "")
	require.NoError(t, err)
	d := NewDisk(&Chain{size: size}, int(top.Fd()))
	d.KeepMarks(int(marks.Fd()))
	write := func(block, count int64) {
		require.NoError(t, d.WriteAt([][]byte{bytes.Repeat([]byte{1}, int(count*BlockSize))}, block*BlockSize))
	}
	write(chunkBlocks-1, 3)
	flushed, err := Salvage(top, marks, size)
	require.NoError(t, err)
	require.False(t, flushed)

	write(7, 1)
	require.NoError(t, d.Flush())
	require.NoError(t, d.Discard(7*BlockSize, BlockSize))
	require.NoError(t, d.Flush())
	write(2*chunkBlocks, 1)
	flushed, err = Salvage(top, marks, size)
	require.NoError(t, err)
	require.True(t, flushed)
	extents, err := ReadTable(int(top.Fd()), size)
	require.NoError(t, err)
	require.Equal(t, []Extent{{(chunkBlocks - 1) * BlockSize, (chunkBlocks + 2) * BlockSize}}, extents)
}
