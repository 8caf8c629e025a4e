// Package vsock is a virtio socket device. The host's end of each stream is a
// connected Unix socket that the caller hands in, so the device itself opens
// nothing, and a guest reaches only what it was offered. It does not trust the
// guest.
package vsock

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/iov"
	"github.com/bulkhead-vm/bulkhead/virtio"
)

// MaxStreams is the most streams that a device keeps open at once.
const MaxStreams = 1024

const (
	deviceID = 19 // VIRTIO_ID_VSOCK
	queueRX  = 0
	queueTX  = 1

	firstHostPort = 1 << 30
	// maxResets bounds the refusals owed to a guest that posts no buffers for them.
	maxResets = 2 * MaxStreams
	maxSaved  = MaxStreams + maxResets
)

// ErrTooManyStreams means that MaxStreams are open.
var ErrTooManyStreams = errors.New("too many vsock streams")

// Ports names a stream.
type Ports struct{ Host, Guest uint32 }

// State is what a copy of the guest needs. Streams are not copied, since their
// sockets belong to the original; the copy's are reset.
type State struct {
	LastHostPort uint32
	Streams      []Ports
}

// Device is a socket device. Put it on a transport before calling its methods.
type Device struct {
	link *virtio.Link

	// Under the loop's lock.
	streams      map[Ports]*stream
	offers       map[uint32]int // host port to socket
	ready        []*stream      // those with something for the guest, served in turn
	resets       []Ports
	lastHostPort uint32
}

// New returns a socket device.
func New() *Device {
	return &Device{streams: map[Ports]*stream{}, offers: map[uint32]int{}, lastHostPort: firstHostPort}
}

// Describe implements virtio.Device.
func (d *Device) Describe() virtio.Description {
	return virtio.Description{
		ID: deviceID,
		// Linux fills the receive queue at boot, with a page or more per entry.
		QueueSizes: []uint16{32, 128, 2},
		Config:     binary.LittleEndian.AppendUint64(nil, guestCID),
	}
}

// Attach implements virtio.Device.
func (d *Device) Attach(link *virtio.Link) { d.link = link }

// Connect joins socket to a port that the guest listens on. If the guest
// refuses, or resets the device as it does at boot, the socket is closed. The
// device owns socket, a Unix stream socket, from here on, even on error.
func (d *Device) Connect(port uint32, socket int) (err error) {
	d.link.Do(func() {
		ports := Ports{Guest: port}
		for ports.Host == 0 || d.streams[ports] != nil {
			d.lastHostPort = max(d.lastHostPort+1, firstHostPort)
			ports.Host = d.lastHostPort
		}
		err = d.open(ports, socket, opRequest)
	})
	d.link.Kick(queueRX)
	return err
}

// Offer joins socket to the guest's next connection to a host port. Ports with
// no offer refuse connections. The device owns socket as with Connect.
func (d *Device) Offer(port uint32, socket int) (err error) {
	d.link.Do(func() {
		if _, taken := d.offers[port]; taken || len(d.offers) >= MaxStreams {
			err = errors.Join(fmt.Errorf("vsock port %d cannot take another offer", port), unix.Close(socket))
			return
		}
		d.offers[port] = socket
	})
	return err
}

// Close closes the sockets still on offer. Closing the transport closes the rest.
func (d *Device) Close() (err error) {
	d.link.Do(func() {
		for _, socket := range d.offers {
			err = errors.Join(err, unix.Close(socket))
		}
		clear(d.offers)
	})
	return err
}

// Save returns the device's state.
func (d *Device) Save() (s State) {
	d.link.Do(func() {
		ports := append(slices.Collect(maps.Keys(d.streams)), d.resets...)
		s = State{LastHostPort: d.lastHostPort, Streams: ports[:min(len(ports), maxSaved)]}
	})
	return s
}

// Restore gives a new device a saved state. The guest gets a reset for each old
// stream, ahead of any new one. A transport reset event would race with new ones.
func (d *Device) Restore(s State) error {
	if len(s.Streams) > maxSaved {
		return ErrTooManyStreams
	}
	d.link.Do(func() { d.lastHostPort, d.resets = s.LastHostPort, slices.Clone(s.Streams) })
	d.link.Kick(queueRX)
	return nil
}

// Reset implements virtio.Device.
func (d *Device) Reset() {
	for _, s := range d.streams {
		d.drop(s)
	}
	d.ready, d.resets = nil, nil
}

// Notify implements virtio.Device.
func (d *Device) Notify(queue int) error {
	if queue == queueTX {
		if err := d.takeFromGuest(); err != nil {
			return err
		}
	}
	return d.giveToGuest()
}

func (d *Device) open(ports Ports, socket int, greeting uint16) (err error) {
	if len(d.streams) >= MaxStreams && !d.evict() {
		return errors.Join(ErrTooManyStreams, unix.Close(socket))
	}
	if err := unix.SetNonblock(socket, true); err != nil {
		return errors.Join(fmt.Errorf("make a vsock stream non-blocking: %w", err), unix.Close(socket))
	}
	s := &stream{ports: ports, socket: socket, greeting: greeting, established: greeting == opResponse}
	s.poll.wake = func() { d.pollAgain(s) }
	s.forget, err = d.link.Watch(socket, unix.EPOLLIN|unix.EPOLLOUT|unix.EPOLLRDHUP, func(events uint32) error {
		s.onSocketEvent(events)
		d.settle(s)
		return d.giveToGuest()
	})
	if err != nil {
		return errors.Join(err, unix.Close(socket))
	}
	d.streams[ports] = s
	d.settle(s)
	return nil
}

// evict resets a stream that lives on only because the guest leaves its data unread.
func (d *Device) evict() bool {
	for _, s := range d.streams {
		if s.abandoned {
			d.drop(s)
			d.refuse(s.ports)
			return true
		}
	}
	return false
}

func (d *Device) pollAgain(s *stream) {
	d.link.Do(func() {
		if d.streams[s.ports] == s {
			s.poll.resting = false
			d.settle(s)
		}
	})
	d.link.Kick(queueRX)
}

func (d *Device) drop(s *stream) {
	s.forget()
	s.poll.stop()
	_ = unix.Close(s.socket) // nothing is left to lose
	delete(d.streams, s.ports)
	d.ready = slices.DeleteFunc(d.ready, func(other *stream) bool { return other == s })
}

// settle ends s if it is over, and queues it if it has something for the guest.
func (d *Device) settle(s *stream) {
	switch {
	case s.over():
		d.drop(s)
	case !s.queued && s.nextOp() != 0:
		s.queued = true
		d.ready = append(d.ready, s)
	}
}

func (d *Device) refuse(ports Ports) {
	if len(d.resets) < maxResets {
		d.resets = append(d.resets, ports)
	}
}

func (d *Device) takeFromGuest() error {
	q := d.link.Queue(queueTX)
	for {
		chain, err := q.Pop()
		if chain == nil {
			return err
		}
		var raw [headerSize]byte
		if !chain.Readable.Take(raw[:]) {
			return fmt.Errorf("%w: vsock packet without a header", virtio.ErrMalformed)
		}
		h := decodeHeader(&raw)
		if int(h.length) > chain.Readable.Len() {
			return fmt.Errorf("%w: vsock packet shorter than its length", virtio.ErrMalformed)
		}
		chain.Readable.Truncate(int(h.length))
		if h.srcCID == guestCID && h.dstCID == hostCID {
			d.route(h, chain.Readable)
		}
		q.Push(chain.Head, 0)
	}
}

func (d *Device) route(h header, data virtio.Buffers) {
	ports := Ports{Host: h.dstPort, Guest: h.srcPort}
	s := d.streams[ports]
	socket, offered := d.offers[ports.Host]
	switch {
	case s != nil && h.kind == typeStream:
		if !s.receive(h, data) {
			d.refuse(ports)
		}
		d.settle(s)
	case offered && h.kind == typeStream && h.op == opRequest:
		delete(d.offers, ports.Host)
		if d.open(ports, socket, opResponse) != nil {
			d.refuse(ports)
			return
		}
		d.streams[ports].credit.note(h)
	case h.op != opRST:
		d.refuse(ports)
	}
}

func (d *Device) giveToGuest() error {
	q := d.link.Queue(queueRX)
	for q != nil && len(d.resets)+len(d.ready) > 0 {
		chain, err := q.Pop()
		if chain == nil {
			return err
		}
		room := iov.All(chain.Writable)
		if room.Len <= headerSize {
			return fmt.Errorf("%w: vsock receive buffer of %d bytes", virtio.ErrMalformed, room.Len)
		}
		_, payload := room.Cut(headerSize)
		h, ok := d.nextPacket(payload)
		if !ok {
			q.Unpop(1)
			return nil
		}
		raw := h.encode()
		chain.Writable.Put(raw[:])
		q.Push(chain.Head, headerSize+int(h.length))
	}
	return nil
}

func (d *Device) nextPacket(payload iov.Range) (header, bool) {
	if len(d.resets) > 0 {
		h := toGuest(d.resets[0], opRST)
		d.resets = d.resets[1:]
		return h, true
	}
	for len(d.ready) > 0 {
		s := d.ready[0]
		d.ready, s.queued = slices.Delete(d.ready, 0, 1), false
		h, ok := s.produce(payload)
		d.settle(s)
		if ok {
			return h, true
		}
	}
	return header{}, false
}
