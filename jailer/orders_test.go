package jailer

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

var sampleOrders = orders{
	limits: Limits{OpenFiles: 1, Threads: 2, FileSize: 3 << 40}, files: 4, stdin: 5, program: 6,
	filter: []unix.SockFilter{{Code: 7, Jt: 8, Jf: 9, K: 10}, {K: 1 << 31}},
}

func memoryFile(t testing.TB) int {
	fd, err := unix.MemfdCreate("orders", unix.MFD_CLOEXEC)
	require.NoError(t, err)
	return fd
}

func encode(t testing.TB, o orders) []byte {
	fd := memoryFile(t)
	defer unix.Close(fd)
	require.NoError(t, o.send(fd))
	b := make([]byte, 64<<10)
	n, err := unix.Pread(fd, b, 0)
	require.NoError(t, err)
	return b[:n]
}

func decode(t testing.TB, b []byte) (o orders, err error) {
	fd := memoryFile(t)
	defer unix.Close(fd)
	_, err = unix.Pwrite(fd, b, 0)
	require.NoError(t, err)
	err = o.receive(fd)
	return o, err
}

func TestOrdersArriveWholeOrNotAtAll(t *testing.T) {
	b := encode(t, sampleOrders)
	got, err := decode(t, b)
	require.NoError(t, err)
	assert.Equal(t, sampleOrders, got)
	for n := range len(b) {
		_, err := decode(t, b[:n])
		require.ErrorIs(t, err, errParentGone, "%d bytes", n)
	}
	b[0]++
	_, err = decode(t, b)
	assert.ErrorContains(t, err, "build both from one release")
	_, err = decode(t, encode(t, orders{filter: make([]unix.SockFilter, unix.BPF_MAXINSNS+1)}))
	assert.ErrorContains(t, err, "too long")
}

func FuzzOrders(f *testing.F) {
	f.Add(encode(f, sampleOrders))
	f.Add(encode(f, orders{}))
	f.Add(append(encode(f, orders{})[:ordersSize-1], 2))
	f.Fuzz(func(t *testing.T, b []byte) {
		if o, err := decode(t, b); err == nil {
			require.True(t, bytes.HasPrefix(b, encode(t, o)))
		}
	})
}
