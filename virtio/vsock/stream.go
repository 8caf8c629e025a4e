package vsock

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/iov"
	"github.com/bulkhead-vm/bulkhead/virtio"
)

const (
	// window is the credit that the guest gets, and so the most that a stream
	// buffers for a slow reader on the host.
	window = 128 << 10
	// maxPayload is VIRTIO_VSOCK_MAX_PKT_BUF_SIZE.
	maxPayload = 64 << 10
)

// stream joins a vsock connection to a socket. The byte counters wrap at
// 4 GiB, so only their differences mean anything.
type stream struct {
	ports  Ports
	socket int
	forget func()
	queued bool

	greeting     uint16 // the request or response still to send, if any
	established  bool
	abandoned    bool   // the host has closed its end
	guestShut    uint32 // shutdown flags from the guest
	hostShut     uint32 // shutdown flags for the guest
	hostShutTold uint32 // those of hostShut that it has been told

	// Towards the guest.
	readable     bool
	readShutDown bool
	credit       credit
	poll         poll

	// Towards the host.
	backlog       []byte
	retired       uint32
	retiredTold   uint32
	creditAsked   bool
	writeShutDown bool
}

// over reports whether neither side can have anything more for the other.
func (s *stream) over() bool {
	return s.guestShut == shutdownBoth && len(s.backlog) == 0 || s.hostShutTold == shutdownBoth
}

// receive takes a packet from the guest. It returns false if the guest is due a reset.
func (s *stream) receive(h header, data virtio.Buffers) bool {
	if s.guestShut == shutdownBoth {
		return h.op == opRST // only the backlog keeps s alive
	}
	s.credit.note(h)
	defer s.stopHostWriter()
	switch {
	case h.op == opRST:
		s.guestShut = shutdownBoth
		return true
	case h.op == opResponse && !s.established && s.greeting == 0:
		s.established = true
	case !s.established:
		s.guestShut = shutdownBoth
	case h.op == opRW && s.guestShut&shutdownSend == 0 && len(s.backlog)+int(h.length) <= window:
		s.forward(data)
	case h.op == opShutdown:
		s.guestShut |= h.flags & shutdownBoth
		s.drain()
	case h.op == opCreditRequest:
		s.creditAsked = true
	case h.op != opCreditUpdate:
		s.guestShut = shutdownBoth
	}
	return s.guestShut != shutdownBoth
}

// stopHostWriter fails the host's writes once the guest will read no more.
func (s *stream) stopHostWriter() {
	if s.guestShut&shutdownRcv == 0 || s.readShutDown || s.over() {
		return
	}
	s.readShutDown = true
	if unix.Shutdown(s.socket, unix.SHUT_RD) != nil {
		return
	}
	// A writer that polls for room wakes only when what it has sent is read.
	var unwanted [4096]byte
	for n := 1; n > 0; {
		n, _ = unix.Read(s.socket, unwanted[:])
	}
}

// forward sends data straight from guest memory, and keeps what does not fit.
func (s *stream) forward(data virtio.Buffers) {
	if len(s.backlog) == 0 {
		data.Skip(s.send(iov.All(data)))
	}
	for _, part := range data {
		s.backlog = append(s.backlog, part...)
	}
}

// send returns how much of r is done with. Once the host has stopped reading,
// that is all of it.
func (s *stream) send(r iov.Range) int {
	n, err := r.Send(s.socket)
	if err != nil && !errors.Is(err, unix.EAGAIN) {
		s.hostShut |= shutdownRcv
		n = r.Len
	}
	s.retired += uint32(n)
	return n
}

func (s *stream) drain() {
	if len(s.backlog) > 0 {
		s.backlog = s.backlog[s.send(iov.All([][]byte{s.backlog})):]
	}
	if len(s.backlog) > 0 {
		return
	}
	s.backlog = nil
	if s.guestShut == shutdownSend && !s.writeShutDown {
		s.writeShutDown = true
		_ = unix.Shutdown(s.socket, unix.SHUT_WR) // fails only if the host's end is gone
	}
}

func (s *stream) onSocketEvent(events uint32) {
	if events&^unix.EPOLLOUT != 0 {
		s.readable = true
	}
	s.drain()
	if events&unix.EPOLLHUP != 0 {
		s.abandoned = true
		s.hostShut |= shutdownRcv
		if s.guestShut&shutdownRcv != 0 {
			s.hostShut = shutdownBoth
		}
	}
}

// nextOp returns the kind of packet that the guest is due, or 0.
func (s *stream) nextOp() uint16 {
	sending := s.readable && s.hostShut&shutdownSend == 0 && s.guestShut&shutdownRcv == 0 && s.credit.bytes() > 0
	switch {
	case s.guestShut == shutdownBoth:
		return 0
	case s.greeting != 0 || !s.established:
		return s.greeting
	case s.hostShut != s.hostShutTold:
		return opShutdown
	case sending && !s.credit.crowded():
		return opRW
	case sending && !s.poll.resting:
		return opCreditRequest
	case s.creditAsked || s.retired-s.retiredTold > min(window, s.credit.window)/4:
		// Linux sends no more than the smaller of the two windows. Once it is
		// out of credit, all that is in the backlog or untold, so it always
		// reaches this threshold as the backlog drains.
		return opCreditUpdate
	}
	return 0
}

// produce makes the next packet for the guest, with any data in payload.
func (s *stream) produce(payload iov.Range) (header, bool) {
	h := toGuest(s.ports, s.nextOp())
	switch h.op {
	case 0:
		return h, false
	case opRW:
		payload, _ = payload.Cut(min(payload.Len, s.credit.bytes(), maxPayload))
		n, err := payload.Read(s.socket)
		if n == 0 {
			s.readable = false
			if !errors.Is(err, unix.EAGAIN) {
				s.hostShut |= shutdownSend
			}
			return h, false
		}
		h.length = uint32(n)
		s.credit.spend(h.length)
		s.poll.stop()
	case opCreditRequest:
		s.poll.rest()
	case opShutdown:
		h.flags, s.hostShutTold = s.hostShut, s.hostShut
	}
	h.bufAlloc, h.fwdCnt = window, s.retired
	s.greeting, s.retiredTold, s.creditAsked = 0, s.retired, false
	return h, true
}
