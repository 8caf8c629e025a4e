package peer

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/sys/netns"
	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

const tapName = "tap0"

// Link is a network namespace with a tap and one listener, and no firewall or
// gateway, so that only a VMM's network device stands between it and the guest.
type Link struct {
	Listener net.Listener

	namespace *os.File
	cleanup   undo.Stack
}

// NewLink makes a link for one guest.
func NewLink() (_ *Link, err error) {
	l := &Link{}
	defer l.cleanup.OnError(&err)
	err = netns.Do(netns.EnterNew, func() (err error) {
		if l.namespace, err = netns.Current(); err != nil {
			return err
		}
		l.cleanup.Close(l.namespace)
		if err := setTap(unix.TUNSETPERSIST, 1); err != nil {
			return err
		}
		tap, err := netlink.LinkByName(tapName)
		if err != nil {
			return err
		}
		address := &netlink.Addr{IPNet: &net.IPNet{IP: net.ParseIP(netfilter.GatewayAddr), Mask: net.CIDRMask(netfilter.PrefixBits, 32)}}
		if err := errors.Join(netlink.AddrAdd(tap, address), netlink.LinkSetUp(tap)); err != nil {
			return err
		}
		if l.Listener, err = net.Listen("tcp", netfilter.GatewayAddr+":0"); err == nil {
			l.cleanup.Close(l.Listener)
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("make a link: %w", err)
	}
	return l, nil
}

// setTap makes the tap if need be, and changes one of its settings.
func setTap(request uint, value int) error {
	tap, err := netns.OpenTap(tapName)
	if err != nil {
		return err
	}
	return errors.Join(unix.IoctlSetInt(int(tap.Fd()), request, value), tap.Close())
}

// give lets a user open the tap by its name.
func (l *Link) give(user int) error {
	return l.do(func() error { return setTap(unix.TUNSETOWNER, user) })
}

func (l *Link) do(f func() error) error { return netns.Do(netns.Enter(l.namespace), f) }

// Network returns the guest's settings.
func (l *Link) Network() *protocol.Network {
	host := netip.MustParseAddr(netfilter.GatewayAddr).As4()
	return &protocol.Network{Address: netip.MustParseAddr(netfilter.GuestAddr).As4(), Gateway: host, Resolver: host, PrefixBits: netfilter.PrefixBits}
}

// OpenTap opens the tap as Bulkhead's VMM takes it.
func (l *Link) OpenTap() (tap *os.File, err error) {
	err = l.do(func() error { tap, err = netns.OpenTap(tapName); return err })
	return tap, err
}

// Close removes the link.
func (l *Link) Close() error { return l.cleanup.Run() }
