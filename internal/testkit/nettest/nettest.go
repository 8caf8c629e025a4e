// Package nettest makes network namespaces that stand in for guests and for
// remote servers in tests. It needs root.
package nettest

import (
	"context"
	"errors"
	"net"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/netns"
)

// Machine is a network namespace that lasts as long as its test.
type Machine struct {
	// Netlink configures the machine, and Link is its one device besides loopback.
	Netlink *netlink.Handle
	Link    netlink.Link

	namespace *os.File
}

func newMachine(t testing.TB) *Machine {
	m := &Machine{}
	require.NoError(t, netns.Do(netns.EnterNew, func() (err error) {
		if m.namespace, err = netns.Current(); err != nil {
			return err
		}
		// The machine sends nothing that its test did not ask for.
		if err = os.WriteFile("/proc/sys/net/ipv6/conf/default/addr_gen_mode", []byte("1"), 0); err != nil {
			return err
		}
		m.Netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE)
		return err
	}))
	t.Cleanup(func() {
		m.Netlink.Close()
		_ = m.namespace.Close()
	})
	require.NoError(t, m.Netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}))
	return m
}

// Do runs f inside the machine. The sockets and processes that f makes stay there.
func (m *Machine) Do(f func() error) error {
	return netns.Do(netns.Enter(m.namespace), f)
}

// DialContext dials a numeric address from the machine.
func (m *Machine) DialContext(ctx context.Context, network, address string) (c net.Conn, err error) {
	err = m.Do(func() error {
		c, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return c, err
}

// Run runs cmd in the machine, and returns all that it printed.
func (m *Machine) Run(cmd *exec.Cmd) (string, error) {
	var out strings.Builder
	cmd.Stdout, cmd.Stderr = &out, &out
	err := m.Do(cmd.Start)
	if err == nil {
		err = cmd.Wait()
	}
	return out.String(), err
}

// AddAddress gives the machine an address, written as in 192.0.2.1/24.
func (m *Machine) AddAddress(t testing.TB, cidr string) {
	addr, err := netlink.ParseAddr(cidr)
	require.NoError(t, err)
	addr.Flags = unix.IFA_F_NODAD
	require.NoError(t, m.Netlink.AddrAdd(m.Link, addr))
}

func (m *Machine) bringUp(t testing.TB, cidr, mac string) {
	var err error
	m.Link, err = m.Netlink.LinkByName("eth0")
	require.NoError(t, err)
	if mac != "" {
		hardware, err := net.ParseMAC(mac)
		require.NoError(t, err)
		require.NoError(t, m.Netlink.LinkSetHardwareAddr(m.Link, hardware))
	}
	m.AddAddress(t, cidr)
	require.NoError(t, m.Netlink.LinkSetUp(m.Link))
}

// NewServer returns a machine at cidr, on a link where this host is hostCIDR.
func NewServer(t testing.TB, cidr, hostCIDR string) *Machine {
	m := newMachine(t)
	veth := &netlink.Veth{LinkAttrs: netlink.NewLinkAttrs(), PeerName: "eth0", PeerNamespace: netlink.NsFd(m.namespace.Fd())}
	veth.Name = "nettest"
	require.NoError(t, netlink.LinkAdd(veth))
	t.Cleanup(func() { require.NoError(t, netlink.LinkDel(veth)) })
	addr, err := netlink.ParseAddr(hostCIDR)
	require.NoError(t, err)
	require.NoError(t, errors.Join(netlink.AddrAdd(veth, addr), netlink.LinkSetUp(veth)))
	m.bringUp(t, cidr, "")
	return m
}

// NewGuest returns a machine whose frames are copied to and from tap, as a VMM
// would, behind a 12-byte virtio header and with offloads on.
func NewGuest(t testing.TB, tap *os.File, cidr, mac, gateway string) *Machine {
	m := newMachine(t)
	var inner int
	require.NoError(t, m.Do(func() (err error) {
		inner, err = unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
		return err
	}))
	request, err := unix.NewIfreq("eth0")
	require.NoError(t, err)
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	require.NoError(t, unix.IoctlIfreq(inner, unix.TUNSETIFF, request))
	require.NoError(t, unix.IoctlSetPointerInt(inner, unix.TUNSETVNETHDRSZ, 12))
	outer, err := unix.FcntlInt(tap.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	require.NoError(t, err)

	var ends [2]*os.File
	for i, fd := range []int{inner, outer} {
		require.NoError(t, unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, unix.TUN_F_CSUM|unix.TUN_F_TSO4))
		require.NoError(t, unix.SetNonblock(fd, true))
		ends[i] = os.NewFile(uintptr(fd), "tap")
	}
	var pumps sync.WaitGroup
	for i := range ends {
		pumps.Go(func() {
			frame := make([]byte, 1<<17)
			for {
				n, err := ends[i].Read(frame)
				if err != nil {
					return
				}
				_, _ = ends[1-i].Write(frame[:n]) // A link may lose frames.
			}
		})
	}
	t.Cleanup(func() {
		_, _ = ends[0].Close(), ends[1].Close()
		pumps.Wait()
	})
	m.bringUp(t, cidr, mac)
	require.NoError(t, m.Netlink.RouteAdd(&netlink.Route{LinkIndex: m.Link.Attrs().Index, Gw: net.ParseIP(gateway)}))
	return m
}
