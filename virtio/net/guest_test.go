package net

import (
	"encoding/binary"
	"errors"
	"os"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/virtio"
	"github.com/bulkhead-vm/bulkhead/virtio/internal/driver"
)

var guestMAC = [6]byte{2, 0, 0, 0, 0, 2}

// linuxBuffer is the smallest mergeable buffer that Linux posts.
const linuxBuffer = 1536

// guest sends and receives frames, each behind its virtio header.
type guest struct{ *driver.Driver }

func (g guest) post(count int, sizes ...int) {
	rx := g.Queues[queueRX]
	for range count {
		rx.Add(driver.Request{Write: sizes})
	}
	rx.Kick()
}

func (g guest) refill() { g.post(g.Queues[queueRX].Free(), linuxBuffer) }

// take returns the frames that have arrived, with their buffer counts zeroed.
func (g guest) take() (frames [][]byte) {
	for replies := g.Queues[queueRX].TakeAll(); len(replies) > 0; {
		count := int(binary.LittleEndian.Uint16(replies[0].Data[10:]))
		require.True(g.T, count >= 1 && count <= len(replies), "a frame's buffers arrive together")
		require.True(g.T, count == 1 || g.Features&featureMrgRxbuf != 0)
		var frame []byte
		for i, r := range replies[:count] {
			require.True(g.T, i == count-1 || r.Len == len(r.Data), "only the last buffer may be partly used")
			frame = append(frame, r.Data[:r.Len]...)
		}
		clear(frame[10:12])
		frames, replies = append(frames, frame), replies[count:]
	}
	return frames
}

func (g guest) receive() [][]byte {
	g.Settle()
	require.NoError(g.T, g.Transport.Err())
	return g.take()
}

func (g guest) send(pieces ...[]byte) { g.Queues[queueTX].Do(driver.Request{Read: pieces}) }

// frame returns a header and n bytes of noise.
func frame(flags, gso byte, segment uint16, n int) []byte {
	h := make([]byte, headerSize)
	h[0], h[1] = flags, gso
	binary.LittleEndian.PutUint16(h[4:], segment)
	return append(h, driver.Noise(n, n)...)
}

func plain(n int) []byte { return frame(0, gsoNone, 0, n) }

// wire is a socket that keeps message boundaries, in place of a tap.
type wire struct {
	t        driver.T
	fd       int
	device   virtio.Device
	offloads []offloads // each that the device set
}

func newWire(t driver.T, c Config) *wire {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, errors.Join(err, unix.SetNonblock(fds[0], true)))
	c.Tap, c.MAC = os.NewFile(uintptr(fds[1]), "tap"), guestMAC
	t.Cleanup(func() { require.NoError(t, errors.Join(unix.Close(fds[0]), c.Tap.Close())) })
	w := &wire{t: t, fd: fds[0]}
	w.device, err = New(c)
	require.NoError(t, err)
	w.device.(*device).setOffloads = func(o offloads) error {
		w.offloads = append(w.offloads, o)
		return nil
	}
	return w
}

func boot(t driver.T, c Config, o driver.Options) (guest, *wire) {
	w := newWire(t, c)
	return guest{driver.Boot(t, w.device, o)}, w
}

// offer reports whether there was room for the frame.
func (w *wire) offer(frame []byte) bool {
	_, err := unix.Write(w.fd, frame)
	if !errors.Is(err, unix.EAGAIN) {
		require.NoError(w.t, err)
	}
	return err == nil
}

func (w *wire) send(frames ...[]byte) {
	for _, f := range frames {
		require.True(w.t, w.offer(f))
	}
}

func (w *wire) receive() (frames [][]byte) {
	room := make([]byte, 2*maxFrame)
	for {
		n, err := unix.Read(w.fd, room)
		if errors.Is(err, unix.EAGAIN) {
			return frames
		}
		require.NoError(w.t, err)
		frames = append(frames, append([]byte(nil), room[:n]...))
	}
}
