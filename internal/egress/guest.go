package egress

import (
	"net"
	"net/netip"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

// GuestMAC is the hardware address of every guest.
func GuestMAC() net.HardwareAddr {
	mac, _ := net.ParseMAC(netfilter.GuestMAC) // it is a constant
	return mac
}

// GuestNetwork is how every guest is set up, so that it can be done once, in the boot cache.
func GuestNetwork() *protocol.Network {
	router := netip.MustParseAddr(netfilter.GatewayAddr).As4()
	return &protocol.Network{
		Address: netip.MustParseAddr(netfilter.GuestAddr).As4(), PrefixBits: netfilter.PrefixBits,
		Gateway: router, Resolver: router,
	}
}
