package control

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func pair(t *testing.T) (a, b *Conn) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	require.NoError(t, err)
	a, b = &Conn{File: os.NewFile(uintptr(fds[0]), "a")}, &Conn{File: os.NewFile(uintptr(fds[1]), "b")}
	t.Cleanup(func() { _, _ = a.File.Close(), b.File.Close() })
	return a, b
}

func frame(files, text, blob uint32, body string) []byte {
	data, _ := binary.Append(nil, binary.LittleEndian, []uint32{files, text, blob})
	return append(data, body...)
}

// receive sends data with copies of a descriptor, and checks that none stays open.
func receive(t *testing.T, data []byte, copies int) (*Message, error) {
	a, b := pair(t)
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	defer reader.Close()
	var fds []int
	for range copies {
		fds = append(fds, int(writer.Fd()))
	}
	_, err = unix.SendmsgN(int(a.File.Fd()), data, unix.UnixRights(fds...), nil, 0)
	require.NoError(t, errors.Join(err, a.File.Close(), writer.Close()))
	m, err := b.Receive()
	if err == nil {
		m.Files.Close()
	}
	require.NoError(t, b.File.Close())
	hungUp := []unix.PollFd{{Fd: int32(reader.Fd())}}
	_, _ = unix.Poll(hungUp, 0) // a failure leaves Revents empty
	require.EqualValues(t, unix.POLLHUP, hungUp[0].Revents, "a descriptor has leaked")
	return m, err
}

func TestMessagesKeepTheirFilesInOrder(t *testing.T) {
	a, b := pair(t)
	sent := &Message{Op: OpLoad, Machine: &Machine{CPUs: 2}, Blob: bytes.Repeat([]byte{7}, MaxBlob), Files: Files{}}
	defer sent.Files.Close()
	for i, role := range []Role{Top, DiskLayers, DiskLayers, DiskLayers} {
		fd, err := unix.MemfdCreate(fmt.Sprint(i), unix.MFD_CLOEXEC)
		require.NoError(t, err)
		sent.Files[role] = append(sent.Files[role], fd)
	}
	done := make(chan error, 1)
	go func() { done <- errors.Join(a.Send(sent), a.Send(&Message{Op: OpPing})) }()
	got, err := b.Receive()
	require.NoError(t, err)
	assert.Equal(t, sent.Machine, got.Machine)
	assert.True(t, bytes.Equal(sent.Blob, got.Blob))
	assert.Equal(t, -1, got.Files.One(DiskLayers))
	fds := append(got.Files.Take(Top), got.Files.Take(DiskLayers)...)
	defer CloseAll(fds)
	require.Len(t, fds, 4)
	for i, fd := range fds {
		name, _ := os.Readlink(fmt.Sprint("/proc/self/fd/", fd))
		assert.Contains(t, name, fmt.Sprint("memfd:", i))
	}
	got, err = b.Receive()
	require.NoError(t, errors.Join(err, <-done))
	assert.Equal(t, OpPing, got.Op)
	assert.Empty(t, got.Files)
}

func TestMalformedMessagesAreRefused(t *testing.T) {
	for name, c := range map[string]struct {
		data   []byte
		copies int
		want   error
	}{
		"a file too few":  {frame(2, 2, 0, "aa{}"), 1, ErrMalformed},
		"a file too many": {frame(0, 2, 0, "{}"), 1, ErrMalformed},
		"very many files": {frame(200, 2, 0, ""), 200, ErrMalformed},
		"long text":       {frame(1, maxJSON+1, 0, ""), 1, ErrMalformed},
		"long blob":       {frame(1, 2, MaxBlob+1, "a{}"), 1, ErrMalformed},
		"not JSON":        {frame(1, 2, 0, "a{]"), 1, ErrMalformed},
		"cut short":       {frame(1, 2, 5, "a{}"), 1, io.ErrUnexpectedEOF},
	} {
		_, err := receive(t, c.data, c.copies)
		assert.ErrorIs(t, err, c.want, name)
	}
}

func TestErrorsKeepTheirCauseAndAreSafeToPrint(t *testing.T) {
	assert.Nil(t, NewError(nil))
	for _, c := range causes {
		assert.ErrorIs(t, NewError(fmt.Errorf("wrapped: %w", c.err)), c.err)
	}
	hostile := &Error{Message: "\x1b[2J" + string(bytes.Repeat([]byte("a"), 5000)), Cause: "unknown"}
	assert.NotContains(t, hostile.Error(), "\x1b")
	assert.Less(t, len(hostile.Error()), 1100)
	assert.NoError(t, hostile.Unwrap())
}

func FuzzReceive(f *testing.F) {
	const text = `{"Op":"ended","Error":{"Message":"x","Cause":"panic"},"Machine":{"Disks":[{}]}}`
	f.Add(frame(1, uint32(len(text)), 4, "a"+text+"blob"), byte(1))
	f.Add(frame(0, 4, 0, "null"), byte(0))
	f.Fuzz(func(t *testing.T, data []byte, copies byte) {
		if len(data) == 0 || len(data) > 32<<10 {
			return // one send must take it all
		}
		if m, err := receive(t, data, int(copies%80)); err == nil && m.Error != nil {
			require.NotContains(t, m.Error.Error(), "\x1b")
		}
	})
}
