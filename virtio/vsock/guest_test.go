package vsock

import (
	"encoding/binary"
	"errors"
	"io"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/virtio/internal/driver"
)

// Figures of Linux 6.12 on x86-64.
const (
	linuxWindow   = 256 << 10
	linuxRXBuffer = 3776
	skbTruesize   = 576

	listenPort = 1024
)

// packet is struct virtio_vsock_hdr, laid out apart from the device's own code.
type packet struct {
	SrcCID, DstCID          uint64
	SrcPort, DstPort, Len   uint32
	Type, Op                uint16
	Flags, BufAlloc, FwdCnt uint32
}

func (p packet) bytes() []byte {
	b, _ := binary.Append(nil, binary.LittleEndian, p) // it cannot fail for a struct of integers
	return b
}

// guest follows net/vmw_vsock/virtio_transport_common.c, except that it never
// merges small packets, which not every kernel does.
type guest struct {
	*driver.Driver
	device *Device
	window uint32
	// terse makes it report progress only when its window is nearly spent, as
	// older kernels do, and not also when a socket's queue runs empty.
	terse bool

	socks    map[Ports]*sock
	accepted []*sock
	outbox   []driver.Request
	heard    [8]int // packets from the device, by operation
}

type sock struct {
	g                  *guest
	ports              Ports
	established, reset bool
	peerShut           uint32

	queue                      [][]byte
	offset                     int // into queue[0]
	used, fwdCnt, toldFwdCnt   uint32
	sent, peerWindow, peerDone uint32
}

func newGuest(t driver.T, o driver.Options) *guest {
	g := &guest{device: New(), window: linuxWindow, socks: map[Ports]*sock{}}
	g.Driver = driver.Boot(t, g.device, o)
	t.Cleanup(func() { require.NoError(t, g.device.Close()) })
	g.run()
	return g
}

// run lets the guest and the device talk until both are at rest.
func (g *guest) run() {
	rx, tx := g.Queues[queueRX], g.Queues[queueTX]
	for busy := true; busy; {
		for rx.Free() > 0 {
			rx.Add(driver.Request{Write: []int{linuxRXBuffer}})
		}
		rx.Kick()
		for ; len(g.outbox) > 0 && tx.Free() >= 2; g.outbox = g.outbox[1:] {
			tx.Add(g.outbox[0])
		}
		tx.Kick()
		g.Settle()
		replies := rx.TakeAll()
		for _, r := range replies {
			g.receive(r.Data[:r.Len])
		}
		busy = len(replies)+len(tx.TakeAll()) > 0
	}
	require.NoError(g.T, g.Transport.Err())
}

func (g *guest) post(p packet, data []byte) {
	g.outbox = append(g.outbox, driver.Request{Read: [][]byte{p.bytes(), data}})
}

func (g *guest) receive(raw []byte) {
	var p packet
	n, err := binary.Decode(raw, binary.LittleEndian, &p)
	if err != nil || p.SrcCID != 2 || p.DstCID != 3 || p.Type != 1 || int(p.Len) != len(raw)-n {
		require.FailNow(g.T, "bad packet", "%+v in %d bytes", p, len(raw))
	}
	g.heard[p.Op]++
	ports := Ports{Host: p.SrcPort, Guest: p.DstPort}
	s := g.socks[ports]
	switch {
	case s == nil && p.Op == opRequest && ports.Guest == listenPort:
		s = &sock{g: g, ports: ports, established: true}
		g.socks[ports], g.accepted = s, append(g.accepted, s)
		s.send(opResponse, 0, nil)
	case s == nil:
		if p.Op != opRST {
			(&sock{g: g, ports: ports}).send(opRST, 0, nil)
		}
		return
	case p.Op == opRST:
		s.reset, s.peerShut = true, shutdownBoth
		delete(g.socks, ports)
	case !s.established:
		require.EqualValues(g.T, opResponse, p.Op)
		s.established = true
	case p.Op == opRW:
		// virtio_transport_inc_rx_pkt
		if s.used+p.Len > g.window || uint32(len(s.queue)+1)*skbTruesize > g.window {
			require.FailNow(g.T, "Linux would reset the stream", "%d packets of %d bytes are queued", len(s.queue), s.used)
		}
		require.Zero(g.T, s.peerShut&shutdownSend, "data after a shutdown")
		s.queue, s.used = append(s.queue, raw[n:]), s.used+p.Len
	case p.Op == opCreditRequest:
		s.send(opCreditUpdate, 0, nil)
	case p.Op == opShutdown:
		if s.peerShut |= p.Flags; s.peerShut == shutdownBoth {
			if len(s.queue) == 0 {
				s.send(opRST, 0, nil)
			}
			delete(g.socks, ports)
		}
	default:
		require.EqualValues(g.T, opCreditUpdate, p.Op)
	}
	s.peerWindow, s.peerDone = p.BufAlloc, p.FwdCnt
}

func (s *sock) header(op uint16) packet {
	return packet{
		SrcCID: 3, DstCID: 2, SrcPort: s.ports.Guest, DstPort: s.ports.Host,
		Type: 1, Op: op, BufAlloc: s.g.window, FwdCnt: s.fwdCnt,
	}
}

func (s *sock) send(op uint16, flags uint32, data []byte) {
	p := s.header(op)
	p.Flags, p.Len, s.toldFwdCnt = flags, uint32(len(data)), s.fwdCnt
	s.g.post(p, data)
}

func (s *sock) shutdown(flags uint32) {
	s.send(opShutdown, flags, nil)
	s.g.run()
}

// write sends as much as credit allows, and returns how much that was.
func (s *sock) write(data []byte) int {
	limit := min(s.peerWindow, s.g.window)
	n := min(len(data), int(limit-min(limit, s.sent-s.peerDone)))
	for at := 0; at < n; at += maxPayload {
		s.send(opRW, 0, data[at:min(n, at+maxPayload)])
	}
	s.sent += uint32(n)
	return n
}

// read is virtio_transport_stream_do_dequeue.
func (s *sock) read(most int) (data []byte) {
	for len(data) < most && len(s.queue) > 0 {
		first := s.queue[0]
		n := min(most-len(data), len(first)-s.offset)
		data = append(data, first[s.offset:s.offset+n]...)
		s.offset += n
		if s.offset == len(first) {
			s.queue, s.offset = s.queue[1:], 0
			s.used, s.fwdCnt = s.used-uint32(len(first)), s.fwdCnt+uint32(len(first))
		}
	}
	untold := s.fwdCnt - s.toldFwdCnt
	if untold > 0 && (s.g.window-untold < maxPayload || len(s.queue) == 0 && !s.g.terse) {
		s.send(opCreditUpdate, 0, nil)
	}
	return data
}

// end is the host's end of a stream. It never blocks.
type end struct {
	t  driver.T
	fd int
}

// pair returns the host's end and the device's, which is in blocking mode.
func pair(t driver.T) (*end, int) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, errors.Join(err, unix.SetNonblock(fds[0], true)))
	e := &end{t, fds[0]}
	t.Cleanup(e.close)
	return e, fds[1]
}

func (e *end) close() {
	if e.fd >= 0 {
		require.NoError(e.t, unix.Close(e.fd))
	}
	e.fd = -1
}

func (e *end) write(data []byte) int {
	n, err := unix.SendmsgN(e.fd, data, nil, nil, unix.MSG_NOSIGNAL)
	if !errors.Is(err, unix.EAGAIN) {
		require.NoError(e.t, err)
	}
	return max(n, 0)
}

// read returns up to most bytes, and io.EOF at the end of the stream.
func (e *end) read(most int) ([]byte, error) {
	data := make([]byte, most)
	n, err := unix.Read(e.fd, data)
	switch {
	case n == 0:
		err = io.EOF
	case errors.Is(err, unix.EAGAIN):
		err = nil
	}
	return data[:max(n, 0)], err
}

func (e *end) requireRead(want string) {
	e.t.Helper()
	data, err := e.read(len(want) + 1)
	require.NoError(e.t, err)
	require.Equal(e.t, want, string(data))
}

func (e *end) requireEOF() {
	e.t.Helper()
	_, err := e.read(1)
	require.ErrorIs(e.t, err, io.EOF)
}

// connect opens a stream from the host.
func (g *guest) connect() (*end, *sock) {
	host, socket := pair(g.T)
	before := len(g.accepted)
	require.NoError(g.T, g.device.Connect(listenPort, socket))
	g.run()
	require.Len(g.T, g.accepted, before+1)
	return host, g.accepted[before]
}

// dial opens a stream from the guest.
func (g *guest) dial(ports Ports) *sock {
	s := &sock{g: g, ports: ports}
	g.socks[ports] = s
	s.send(opRequest, 0, nil)
	g.run()
	return s
}

func (g *guest) requireRoundTrip(host *end, s *sock) {
	g.T.Helper()
	host.write([]byte("ping"))
	g.run()
	require.Equal(g.T, "ping", string(s.read(5)))
	s.write([]byte("pong"))
	g.run()
	host.requireRead("pong")
}

func (g *guest) openStreams() int { return len(g.device.Save().Streams) }
