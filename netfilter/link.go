package netfilter

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/netns"
)

const (
	tapName       = "tap0"
	loopbackIndex = 1 // LOOPBACK_IFINDEX in net/flow.h
)

// makeLink makes and configures the tap in the calling thread's namespace.
func makeLink() (tap *os.File, index int, err error) {
	// With its default limit on ICMP errors, the kernel would refuse the first
	// few denied datagrams at once and let the rest time out.
	if err := setSysctl("ipv4/icmp_ratemask", "0"); err != nil {
		return nil, 0, err
	}
	// No link-local address, and so no router solicitations. IPv6 itself stays
	// on, so that nftables sees and counts what the guest sends.
	if err := setSysctl("ipv6/conf/default/addr_gen_mode", "1"); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, 0, err
	}
	if tap, err = netns.OpenTap(tapName); err != nil {
		return nil, 0, err
	}
	if index, err = configureLink(); err != nil {
		_ = tap.Close()
		return nil, 0, fmt.Errorf("configure the tap: %w", err)
	}
	return tap, index, nil
}

// setSysctl acts on the calling thread's namespace.
func setSysctl(name, value string) error {
	if err := os.WriteFile("/proc/sys/net/"+name, []byte(value), 0); err != nil {
		return fmt.Errorf("set up the namespace, which needs /proc/sys writable: %w", err)
	}
	return nil
}

func configureLink() (index int, err error) {
	h, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return 0, err
	}
	defer h.Close()
	link, err := h.LinkByName(tapName)
	if err != nil {
		return 0, err
	}
	index = link.Attrs().Index
	gateway := &net.IPNet{IP: net.ParseIP(GatewayAddr).To4(), Mask: net.CIDRMask(PrefixBits, 32)}
	everywhere := &net.IPNet{IP: net.IPv4zero.To4(), Mask: net.CIDRMask(0, 32)}
	return index, errors.Join(
		h.LinkSetHardwareAddr(link, mac(GatewayMAC)),
		h.AddrAdd(link, &netlink.Addr{IPNet: gateway}),
		h.LinkSetUp(link),
		h.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loopbackIndex}}),
		// The guest is never asked where it is, so it cannot say "elsewhere".
		h.NeighAdd(&netlink.Neigh{
			LinkIndex: index, State: netlink.NUD_PERMANENT, IP: net.ParseIP(GuestAddr), HardwareAddr: mac(GuestMAC),
		}),
		// Every address but the guest's ends here, which is what tproxy needs.
		h.RouteAdd(&netlink.Route{
			LinkIndex: loopbackIndex, Dst: everywhere, Type: unix.RTN_LOCAL, Scope: netlink.SCOPE_HOST, Table: unix.RT_TABLE_MAIN,
		}),
	)
}

// mac parses one of this package's constants.
func mac(s string) net.HardwareAddr {
	addr, _ := net.ParseMAC(s)
	return addr
}
