package emulate

import (
	"encoding/binary"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// Bochs has no virtio, and its serial ports cost thousands of instructions a byte. So
// its streams cross in slots on a disk that both sides read and write, and a serial
// port is only the bell: a byte names a channel, and says that its slot is full or that
// it has been read. Each channel has one slot each way, so a
// slow reader holds back that channel alone.
const (
	// The ports are the first channels, and the file systems the rest.
	channelRoot  = portCount
	channelCount = channelRoot + 1 + maxShares

	bellFilled, bellEmptied = 0x40, 0x80

	slotsStart = 512 << 20 // past the boot image
	slotSize   = 256 << 10
	slotHeader = 4 // the length
	// slotAlign is what direct I/O needs, and holds most messages whole.
	slotAlign = 4096
)

type side int

const (
	outside side = iota
	inside
)

// mailbox is one side of all the channels.
type mailbox struct {
	side side
	disk *os.File
	bell io.ReadWriter

	filled, emptied [channelCount]chan struct{}
	// failed has the first error, which is the end of every channel.
	failed chan error
	done   chan struct{}
}

func newMailbox(s side, disk *os.File, bell io.ReadWriter) *mailbox {
	m := &mailbox{side: s, disk: disk, bell: bell, failed: make(chan error, 1), done: make(chan struct{})}
	for i := range channelCount {
		m.filled[i], m.emptied[i] = make(chan struct{}, 1), make(chan struct{}, 1)
		m.emptied[i] <- struct{}{}
	}
	go func() {
		defer close(m.done)
		m.fail(m.listen())
	}()
	return m
}

func (m *mailbox) fail(err error) {
	select {
	case m.failed <- err:
	default:
	}
}

func (m *mailbox) listen() error {
	for rings := make([]byte, 2*channelCount); ; {
		n, err := m.bell.Read(rings)
		if err != nil {
			return err
		}
		for _, ring := range rings[:n] {
			if ring == 0 {
				continue // Bochs's UART now and then receives a NUL that nobody sent
			}
			channel, news := int(ring&^(bellFilled|bellEmptied)), &m.filled
			if ring&bellEmptied != 0 {
				news = &m.emptied
			}
			if channel >= channelCount || len(news[channel]) > 0 {
				return fmt.Errorf("the bell rang %#x out of turn", ring)
			}
			news[channel] <- struct{}{}
		}
	}
}

func (m *mailbox) await(news <-chan struct{}) bool {
	select {
	case <-news:
		return true
	case <-m.done:
		return false
	}
}

// carry joins a channel to a new socket, and returns the socket's other end. That
// reads the end of the file once the bell has been closed.
func (m *mailbox) carry(channel int) (*os.File, error) {
	ours, theirs, err := socketPair()
	if err != nil {
		return nil, err
	}
	go m.pump(func(slot []byte) error { return m.send(channel, ours, slot) })
	go func() {
		defer ours.Close()
		m.pump(func(slot []byte) error { return m.receive(channel, ours, slot) })
	}()
	return theirs, nil
}

// pump gives move a buffer that is aligned for direct I/O.
func (m *mailbox) pump(move func(slot []byte) error) {
	slot, err := unix.Mmap(-1, 0, slotSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err == nil {
		err = move(slot)
		_ = unix.Munmap(slot) // it was mapped just above
	}
	if err != nil {
		m.fail(err)
	}
}

func slotOffset(writer side, channel int) int64 {
	return slotsStart + int64(2*channel+int(writer))*slotSize
}

func slotSpan(length int) int { return (slotHeader + length + slotAlign - 1) &^ (slotAlign - 1) }

func (m *mailbox) send(channel int, src io.Reader, slot []byte) error {
	for m.await(m.emptied[channel]) {
		n, err := src.Read(slot[slotHeader:])
		if err != nil {
			break // its user has closed it
		}
		binary.LittleEndian.PutUint32(slot, uint32(n))
		if _, err := m.disk.WriteAt(slot[:slotSpan(n)], slotOffset(m.side, channel)); err != nil {
			return err
		}
		if _, err := m.bell.Write([]byte{byte(channel) | bellFilled}); err != nil {
			return err
		}
	}
	return nil
}

func (m *mailbox) receive(channel int, dst io.Writer, slot []byte) error {
	offset := slotOffset(1-m.side, channel)
	for m.await(m.filled[channel]) {
		if _, err := m.disk.ReadAt(slot[:slotAlign], offset); err != nil {
			return err
		}
		n := int(binary.LittleEndian.Uint32(slot))
		if n > slotSize-slotHeader {
			return fmt.Errorf("a message of %d bytes does not fit its slot", n)
		}
		if _, err := m.disk.ReadAt(slot[slotAlign:slotSpan(n)], offset+slotAlign); err != nil {
			return err
		}
		if _, err := m.bell.Write([]byte{byte(channel) | bellEmptied}); err != nil {
			return err
		}
		if _, err := dst.Write(slot[slotHeader:][:n]); err != nil {
			break // its user has closed it
		}
	}
	return nil
}

func socketPair() (ours, theirs *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	return os.NewFile(uintptr(fds[0]), "emulated host"), os.NewFile(uintptr(fds[1]), "emulated host"), nil
}
