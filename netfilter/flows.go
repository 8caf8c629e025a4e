package netfilter

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/netns"
)

// Flow is one of the guest's TCP connections.
type Flow struct {
	GuestPort uint16 `json:"port"`
	// Remote is the other end, as the guest sees it.
	Remote netip.AddrPort `json:"remote"`
}

// inside runs f on a thread in the namespace.
func (n *Namespace) inside(what string, f func() error) error {
	return n.withTable(what, func(*table) error {
		return netns.Do(func() error { return unix.Setns(int(n.self.Fd()), unix.CLONE_NEWNET) }, f)
	})
}

// Flows lists the connections on which the guest may still expect something. The kernel
// knows of more than their owner does: one that is closed may still have data to deliver.
func (n *Namespace) Flows() (flows []Flow, err error) {
	const timeWait, listen = 6, 10 // from net/tcp_states.h
	var table []byte
	err = n.inside("list connections", func() (err error) {
		table, err = os.ReadFile("/proc/thread-self/net/tcp")
		return err
	})
	for line := range strings.Lines(string(table)) {
		var slot, local, peer, state uint32
		var localPort, peerPort uint16
		_, heading := fmt.Sscanf(line, "%d: %x:%x %x:%x %x", &slot, &local, &localPort, &peer, &peerPort, &state)
		if heading == nil && state != timeWait && state != listen {
			address := netip.AddrFrom4([4]byte(binary.NativeEndian.AppendUint32(nil, local)))
			flows = append(flows, Flow{peerPort, netip.AddrPortFrom(address, localPort)})
		}
	}
	return flows, err
}

// Reset ends connections that a restored guest had in another namespace.
//
// A guest takes a reset only with the exact sequence number, which is not known here. But it
// answers a stray SYN with an ACK that has it (RFC 5961, section 4), and the kernel answers
// that with the reset.
func (n *Namespace) Reset(flows []Flow) error {
	return n.inside("reset connections", func() error {
		raw, err := transparentSocket("raw", unix.SOCK_RAW, unix.IPPROTO_TCP, func(int) error { return nil })
		if err != nil {
			return err
		}
		defer raw.Close()
		guest := netip.MustParseAddr(GuestAddr).As4()
		for _, f := range flows {
			if !f.Remote.Addr().Is4() {
				return errors.New("a connection needs an IPv4 address")
			}
			source := unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: f.Remote.Addr().As4()})
			// One that cannot be sent is reset when the guest next uses it.
			_ = unix.Sendmsg(int(raw.Fd()), strayedSYN(f, guest), source, &unix.SockaddrInet4{Addr: guest}, unix.MSG_DONTWAIT)
		}
		return nil
	})
}

func strayedSYN(f Flow, guest [4]byte) []byte {
	const size, syn = 20, 0x02
	segment := make([]byte, size)
	binary.BigEndian.PutUint16(segment[0:], f.Remote.Port())
	binary.BigEndian.PutUint16(segment[2:], f.GuestPort)
	segment[12], segment[13] = size/4<<4, syn

	sum := uint32(unix.IPPROTO_TCP + size)
	for covered := append(append(f.Remote.Addr().AsSlice(), guest[:]...), segment...); len(covered) > 0; covered = covered[2:] {
		sum += uint32(binary.BigEndian.Uint16(covered))
	}
	sum = sum&0xffff + sum>>16
	binary.BigEndian.PutUint16(segment[16:], ^uint16(sum+sum>>16))
	return segment
}
