package peer

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/netns"
	"github.com/bulkhead-vm/bulkhead/internal/undo"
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
		tap := &netlink.Tuntap{LinkAttrs: netlink.LinkAttrs{Name: tapName}, Mode: netlink.TUNTAP_MODE_TAP, Flags: netlink.TUNTAP_NO_PI | netlink.TUNTAP_VNET_HDR}
		address := &netlink.Addr{IPNet: &net.IPNet{IP: net.ParseIP(netfilter.GatewayAddr), Mask: net.CIDRMask(netfilter.PrefixBits, 32)}}
		if err := errors.Join(netlink.LinkAdd(tap), netlink.AddrAdd(tap, address), netlink.LinkSetUp(tap)); err != nil {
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
