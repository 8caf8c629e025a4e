package iov

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

func tempFile(t *testing.T) (*os.File, int) {
	f, err := os.Create(filepath.Join(t.TempDir(), "file"))
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, f.Close()) })
	return f, int(f.Fd())
}

func TestARangeMovesExactlyItsOwnBytes(t *testing.T) {
	file, fd := tempFile(t)
	rapid.Check(t, func(t *rapid.T) {
		count := rapid.SampledFrom([]int{0, 1, 5, MaxParts, 3 * MaxParts}).Draw(t, "parts")
		parts := rapid.SliceOfN(rapid.SliceOfN(rapid.ByteMin(1), 0, 4), count, count).Draw(t, "data")
		flat := bytes.Join(parts, nil)
		skip := rapid.IntRange(0, len(flat)).Draw(t, "skip")
		n := rapid.IntRange(0, len(flat)-skip).Draw(t, "length")
		_, r := All(parts).Cut(skip)
		r, _ = r.Cut(n)

		require.NoError(t, file.Truncate(0))
		require.NoError(t, file.Truncate(7))
		require.NoError(t, r.WriteAt(fd, 7))
		stored, err := os.ReadFile(file.Name())
		require.NoError(t, err)
		require.Equal(t, string(flat[skip:skip+n]), string(stored[7:]))

		r.Clear()
		cleared := slices.Clone(flat)
		clear(cleared[skip : skip+n])
		require.Equal(t, cleared, bytes.Join(parts, nil))

		require.NoError(t, r.ReadAt(fd, 7))
		require.Equal(t, flat, bytes.Join(parts, nil))
	})
}

func TestReadingPastTheEndIsAnError(t *testing.T) {
	file, fd := tempFile(t)
	require.NoError(t, file.Truncate(3))
	require.ErrorIs(t, All([][]byte{make([]byte, 4)}).ReadAt(fd, 0), io.ErrUnexpectedEOF)
}

func TestSendNeverBlocksAndReportsAClosedPeer(t *testing.T) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	require.NoError(t, err)
	defer unix.Close(pair[0])
	r := All([][]byte{[]byte("ab"), make([]byte, 1<<20)})
	for err == nil {
		_, err = r.Send(pair[0])
	}
	require.ErrorIs(t, err, unix.EAGAIN)

	got := [][]byte{{9}, {9, 9}}
	n, err := All(got).Read(pair[1])
	require.NoError(t, err)
	require.Equal(t, 3, n)
	require.Equal(t, [][]byte{{'a'}, {'b', 0}}, got)

	require.NoError(t, unix.Shutdown(pair[1], unix.SHUT_RD))
	_, err = r.Send(pair[0])
	require.ErrorIs(t, err, unix.EPIPE)
	require.NoError(t, unix.Close(pair[1]))
}

func TestNothingIsAllocated(t *testing.T) {
	_, fd := tempFile(t)
	r := All([][]byte{make([]byte, 10), make([]byte, 20)})
	require.Zero(t, testing.AllocsPerRun(20, func() {
		_, _ = r.WriteAt(fd, 0), r.ReadAt(fd, 0)
		_, _ = r.Send(fd)
	}))
}
