package fake

import (
	"encoding/binary"
	"errors"
	"maps"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/egress/link"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

// guestLink is a namespace. Its tap, and each of its sockets, is a file that holds its number.
type guestLink struct {
	id      uint64
	sockets atomic.Pointer[sockets]
	asking  sync.Mutex

	// These are under Host.mu.
	labels map[netip.Addr]string
	owned  bool
}

// heldLink is one engine's hold on a link.
type heldLink struct {
	*guestLink
	host   *Host
	closed chan struct{}
}

func linkID(fd int) (uint64, error) {
	id := make([]byte, 8)
	_, err := unix.Pread(fd, id, 0)
	return binary.LittleEndian.Uint64(id), err
}

func (l *guestLink) newFile() (*os.File, error) {
	fd, err := unix.MemfdCreate("link", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	f := os.NewFile(uintptr(fd), "link")
	return f, binary.Write(f, binary.LittleEndian, l.id)
}

func (h *Host) link(id uint64) *guestLink {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.links[id]
}

// Links counts those that an engine holds.
func (h *Host) Links() (n int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, l := range h.links {
		if l.owned {
			n++
		}
	}
	return n
}

// NewLink implements [egress.Host].
func (h *Host) NewLink() (_ link.Link, tap *os.File, err error) {
	if err := h.step("link.new", nil); err != nil {
		return nil, nil, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	l := &guestLink{id: uint64(len(h.links)), labels: map[netip.Addr]string{}, owned: true}
	h.links[l.id] = l
	tap, err = l.newFile()
	return &heldLink{l, h, make(chan struct{})}, tap, err
}

// AdoptLink implements [egress.Host].
func (h *Host) AdoptLink(tap *os.File) (link.Link, map[netip.Addr]string, error) {
	if err := h.step("link.adopt", nil); err != nil {
		return nil, nil, err
	}
	id, err := linkID(int(tap.Fd()))
	if err != nil {
		return nil, nil, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	l := h.links[id]
	if l.owned {
		return nil, nil, errors.New("the link still has an owner")
	}
	l.owned = true
	return &heldLink{l, h, make(chan struct{})}, maps.Clone(l.labels), nil
}

func (l *heldLink) OpenSockets() ([]*os.File, error) {
	if err := l.host.step("link.sockets", nil); err != nil {
		return nil, err
	}
	f, err := l.newFile()
	return []*os.File{f}, err
}

func (l *heldLink) Change(c link.Change) error {
	if err := l.host.step("link.change", nil); err != nil {
		return err
	}
	l.host.mu.Lock()
	defer l.host.mu.Unlock()
	for _, address := range c.Unlabel {
		delete(l.labels, address)
	}
	maps.Copy(l.labels, c.Label)
	return nil
}

func (l *heldLink) AwaitDrops() error {
	<-l.closed
	return net.ErrClosed
}

func (l *heldLink) TakeDrops() (netfilter.Drops, error) {
	return netfilter.Drops{}, l.host.step("link.drops", nil)
}

func (l *heldLink) Flows() ([]netfilter.Flow, error) { return nil, nil }

func (l *heldLink) Close() error {
	l.host.mu.Lock()
	defer l.host.mu.Unlock()
	l.owned = false
	close(l.closed)
	return nil
}
