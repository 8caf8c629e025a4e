// Package hostroute asks the kernel where an address leads.
package hostroute

import (
	"errors"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// IsHost reports whether the kernel would deliver a packet for a to this host.
// It asks each time, since addresses come and go, and sends nothing. If it
// cannot find out, it answers true, which closes the address.
func IsHost(a netip.Addr) bool {
	routes, err := netlink.RouteGet(a.AsSlice())
	if err != nil {
		return !errors.Is(err, unix.ENETUNREACH) && !errors.Is(err, unix.EHOSTUNREACH)
	}
	return len(routes) == 0 || routes[0].Type != unix.RTN_UNICAST
}
