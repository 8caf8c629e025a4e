// Package netfilter gives a virtual machine a network that leads nowhere but
// to its owner. [New] makes a network namespace whose only device, besides
// loopback, is a tap. nftables there refuses everything, except that it hands
// the TCP and UDP destinations given to [Namespace.Apply] to its sockets, which
// a proxy serves, in any process. No packet is ever forwarded, and the host's own
// firewall and routes are never touched.
//
// The guest is not trusted, and neither is whoever holds the tap. Packets that
// are not IPv4, or not from [GuestMAC] and [GuestAddr], are dropped.
//
// The namespace has no name and no process. It is held only by descriptors,
// the tap's included, and vanishes when the last of them closes. So it
// outlives its owner while a VMM holds the tap, and [Adopt] gives it another.
//
// It needs CAP_SYS_ADMIN, CAP_NET_ADMIN and CAP_NET_RAW, a writable /proc/sys,
// and a kernel with tun, nf_tables, nfnetlink_log, nft_log, nft_tproxy and
// nft_reject_inet. It does not use connection tracking.
package netfilter

import (
	"errors"
	"fmt"
	"net"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/netns"
	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
)

// The link is the same in every namespace, so a guest keeps its configuration
// when it is restored into another. The guest takes GuestAddr/PrefixBits, with
// GatewayAddr as its default route. The addresses are from the range that
// RFC 2544 sets aside for tests, so they hide no real host.
const (
	GuestAddr   = "198.19.0.2"
	GatewayAddr = "198.19.0.1"
	PrefixBits  = 30
	GuestMAC    = "02:62:68:00:00:02"
	GatewayMAC  = "02:62:68:00:00:01"
	MTU         = 1500
)

// Namespace is one guest's network. Its methods are safe for concurrent use.
type Namespace struct {
	self *os.File // the namespace, which the tap cannot name once its caller has closed it
	bell *bell

	mu      sync.Mutex
	tap     *os.File // until it is taken
	table   *table   // nil once closed
	release undo.Stack
}

// New makes a namespace that refuses everything. This is the slow step, and it
// can be taken ahead of need.
func New() (*Namespace, error) {
	return build(netns.EnterNew, false, func(n *Namespace) (index int, err error) {
		if n.tap, index, err = makeLink(); err == nil {
			n.release.Push(n.closeTap)
		}
		return index, err
	})
}

// build sets up the namespace that enter moves to. link returns its tap's index.
func build(enter func() error, adopted bool, link func(*Namespace) (int, error)) (_ *Namespace, err error) {
	n := &Namespace{}
	defer n.release.OnError(&err)
	err = netns.Do(enter, func() error {
		index, err := link(n)
		if err != nil {
			return err
		}
		if n.self, err = os.Open("/proc/thread-self/ns/net"); err != nil {
			return err
		}
		n.release.Close(n.self)
		// The bell is the owner's lock, so it comes before any change.
		if n.bell, err = newBell(); adopted && errors.Is(err, unix.EPERM) {
			return fmt.Errorf("the namespace still has an owner: %w", unix.EADDRINUSE)
		} else if err != nil {
			return err
		}
		n.release.Close(n.bell)
		if n.table, err = newTable(index, adopted); err != nil {
			return err
		}
		n.release.Push(n.table.conn.CloseLasting)
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("netfilter: %w", err)
	}
	return n, nil
}

// TakeTap hands over the guest's end of the link, once. Each read or write is one Ethernet
// frame behind a 12-byte virtio_net_hdr_v1. It is in blocking mode, with no offloads set:
// those depend on what the guest's driver accepts. The link lasts while a copy is open.
func (n *Namespace) TakeTap() *os.File {
	n.mu.Lock()
	defer n.mu.Unlock()
	tap := n.tap
	n.tap = nil
	return tap
}

func (n *Namespace) closeTap() error {
	if n.tap == nil {
		return nil
	}
	return n.tap.Close()
}

// Apply replaces what is allowed. The first layer that holds a packet's
// destination decides, and a packet that none holds is refused: with a reset for
// TCP and an ICMP error for the rest, so that the sender fails at once.
//
// The change is one transaction. If Apply returns nil it is in force, for
// connections already open too; otherwise the previous layers still are.
func (n *Namespace) Apply(layers ...Layer) error {
	return n.withTable("apply rules", func(t *table) error { return t.apply(layers) })
}

// Drops returns what was refused or dropped since the previous call.
func (n *Namespace) Drops() (d Drops, err error) {
	err = n.withTable("read counters", func(t *table) error { return t.takeDrops(&d) })
	return d, err
}

// WaitForDrops blocks until [Namespace.Drops] may have something new, which it
// learns within about a tenth of a second. After Close the error is net.ErrClosed.
func (n *Namespace) WaitForDrops() error { return n.bell.wait() }

func (n *Namespace) withTable(what string, f func(*table) error) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	err := net.ErrClosed
	if n.table != nil {
		err = f(n.table)
	}
	if err != nil {
		return fmt.Errorf("netfilter: %s: %w", what, err)
	}
	return nil
}

// Close leaves open the sockets, and a tap that has been taken.
// It can wait some milliseconds for the kernel, and may be called twice.
func (n *Namespace) Close() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.table = nil
	if err := n.release.Run(); err != nil && !errors.Is(err, os.ErrClosed) {
		return fmt.Errorf("netfilter: close: %w", err)
	}
	return nil
}
