//go:build host

package netfilter

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/netns"
	"github.com/bulkhead-vm/bulkhead/internal/testkit/nettest"
)

type fixture struct {
	*Namespace
	t        *testing.T
	guest    *nettest.Machine
	guestEnd *os.File
	tcp      net.Listener
	udp      *PacketConn
}

func setUp(t *testing.T, layers ...Layer) fixture {
	n, err := New()
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, n.Close()) })
	if len(layers) > 0 {
		require.NoError(t, n.Apply(layers...))
	}
	f := fixture{Namespace: n, t: t, guestEnd: n.TakeTap()}
	t.Cleanup(func() { require.NoError(t, f.guestEnd.Close()) })
	f.guest = nettest.NewGuest(t, f.guestEnd, fmt.Sprint(GuestAddr, "/", PrefixBits), GuestMAC, GatewayAddr)
	f.listen()
	return f
}

// listen opens the sockets, as a gateway would have them.
func (f *fixture) listen() {
	files, err := f.OpenSockets()
	require.NoError(f.t, err)
	f.tcp, f.udp, err = NewSockets(files)
	require.NoError(f.t, err)
	for _, file := range files {
		require.NoError(f.t, file.Close())
	}
	f.t.Cleanup(f.stopListening)
}

func (f *fixture) stopListening() { _, _ = f.tcp.Close(), f.udp.Close() }

func allow(prefix string, p Protocol, first, last uint16) Layer {
	return Layer{Allow: true, Ranges: []Range{{netip.MustParsePrefix(prefix), p, first, last}}}
}

func (f fixture) dial(network, address string) net.Conn {
	c, err := f.guest.DialContext(f.t.Context(), network, address)
	require.NoError(f.t, err, address)
	f.t.Cleanup(func() { _ = c.Close() })
	return c
}

// connect returns both ends of a connection that must be allowed.
func (f fixture) connect(address string) (guest, proxy net.Conn) {
	guest = f.dial("tcp", address)
	proxy, err := f.tcp.Accept()
	require.NoError(f.t, err)
	f.t.Cleanup(func() { _ = proxy.Close() })
	require.Equal(f.t, address, proxy.LocalAddr().String())
	return guest, proxy
}

func (f fixture) refused(address string) {
	_, err := f.guest.DialContext(f.t.Context(), "tcp", address)
	require.ErrorIs(f.t, err, unix.ECONNREFUSED, address)
}

func (f fixture) drops() Drops {
	d, err := f.Drops()
	require.NoError(f.t, err)
	return d
}

func (f fixture) send(c net.Conn, text string) {
	_, err := io.WriteString(c, text)
	require.NoError(f.t, err)
}

func TestHostEverythingIsRefusedAtOnceAndCounted(t *testing.T) {
	f := setUp(t)
	f.refused("192.0.2.1:443")
	f.refused(fmt.Sprint(GatewayAddr, ":", proxyPort))
	udp := f.dial("udp", "192.0.2.2:53")
	for range 100 { // well past the kernel's usual burst of ICMP errors
		f.send(udp, "x")
		_, err := udp.Read(make([]byte, 1))
		require.ErrorIs(t, err, unix.ECONNREFUSED)
	}
	ping := f.dial("ip4:icmp", GatewayAddr)
	f.send(ping, "\x08\x00\xf7\xff\x00\x00\x00\x00")
	_, err := ping.Read(make([]byte, 100))
	require.ErrorIs(t, err, unix.EHOSTUNREACH)

	require.NoError(t, f.WaitForDrops())
	d := f.drops()
	assert.ElementsMatch(t, []Destination{
		{TCP, netip.MustParseAddrPort("192.0.2.1:443"), 1},
		{TCP, netip.AddrPortFrom(netip.MustParseAddr(GatewayAddr), proxyPort), 1},
		{UDP, netip.MustParseAddrPort("192.0.2.2:53"), 100},
	}, d.Destinations)
	assert.Equal(t, Drops{Refused: 102, Protocol: 1, Destinations: d.Destinations}, d)
	assert.Zero(t, f.drops())
}

func TestHostRefusalsPastTheListAreStillCounted(t *testing.T) {
	f := setUp(t)
	for port := range maxDestinations + 10 {
		f.refused(fmt.Sprint("192.0.2.1:", port+1))
	}
	d := f.drops()
	assert.Len(t, d.Destinations, maxDestinations)
	assert.EqualValues(t, maxDestinations+10, d.Refused)
}

func TestHostTheFirstLayerDecides(t *testing.T) {
	deny := allow("192.0.2.128/25", TCP, 1, 65535)
	deny.Allow = false
	f := setUp(t, allow("192.0.2.200/32", TCP, 65535, 65535), deny, allow("192.0.2.0/24", TCP, 80, 90), allow("0.0.0.0/0", UDP, 91, 91))
	for _, address := range []string{"192.0.2.0:80", "192.0.2.127:90", "192.0.2.200:65535"} {
		f.connect(address)
	}
	for _, address := range []string{"192.0.2.1:79", "192.0.2.1:91", "192.0.2.128:80", "192.0.2.200:65534", "198.51.100.1:80"} {
		f.refused(address)
	}
}

func TestHostDatagramsKeepTheirAddressesAndSize(t *testing.T) {
	f := setUp(t, allow("192.0.2.0/24", UDP, 5000, 5000))
	c := f.dial("udp", "192.0.2.9:5000")
	for _, size := range []int{0, 1, 1472, 1473, maxPayload} {
		sent := bytes.Repeat([]byte{'x'}, size)
		f.send(c, string(sent))
		d, err := f.udp.Receive()
		require.NoError(t, err)
		require.Equal(t, "192.0.2.9:5000", d.Remote.String())
		require.Equal(t, c.LocalAddr().String(), d.Guest.String())
		require.NoError(t, f.udp.Send(d))
		got := make([]byte, 1<<16)
		n, err := c.Read(got)
		require.NoError(t, err)
		require.Equal(t, sent, got[:n])
	}
}

func TestHostOnlyTheGuestsOwnIPv4AddressesPass(t *testing.T) {
	f := setUp(t, allow("192.0.2.0/24", UDP, 1, 65535))
	genuine := f.dial("udp", "192.0.2.1:9")
	// Frames stay in order, so what was sent before has been judged by now.
	expectOnlyGenuine := func(want Drops) {
		f.send(genuine, "genuine")
		d, err := f.udp.Receive()
		require.NoError(t, err)
		require.Equal(t, "genuine", string(d.Payload))
		require.Equal(t, want, f.drops())
	}
	expectOnlyGenuine(Drops{})
	gatewayAt := func(ip string) {
		require.NoError(t, f.guest.Netlink.NeighSet(&netlink.Neigh{
			LinkIndex: f.guest.Link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: net.ParseIP(ip), HardwareAddr: mac(GatewayMAC),
		}))
	}

	f.guest.AddAddress(t, "198.51.100.7/32")
	require.NoError(t, f.guest.Do(func() error {
		c, err := net.DialUDP("udp", &net.UDPAddr{IP: net.ParseIP("198.51.100.7")}, genuine.RemoteAddr().(*net.UDPAddr))
		if err == nil {
			defer c.Close()
			f.send(c, "another address")
		}
		return err
	}))
	expectOnlyGenuine(Drops{Forged: 1})

	require.NoError(t, f.guest.Netlink.LinkSetHardwareAddr(f.guest.Link, mac("02:00:00:00:00:99")))
	gatewayAt(GatewayAddr)
	f.send(genuine, "another card")
	require.NoError(t, f.guest.Netlink.LinkSetHardwareAddr(f.guest.Link, mac(GuestMAC)))
	expectOnlyGenuine(Drops{Forged: 1})

	f.guest.AddAddress(t, "2001:db8::2/64")
	gatewayAt("2001:db8::1")
	f.send(f.dial("udp", "[2001:db8::1]:9"), "IPv6")
	f.refused("192.0.2.1:9")
	assert.NotZero(t, f.drops().IPv6)
}

func TestHostApplyCutsOpenConnections(t *testing.T) {
	f := setUp(t, allow("192.0.2.0/24", TCP, 80, 81))
	kept, keptProxy := f.connect("192.0.2.1:80")
	cut, _ := f.connect("192.0.2.1:81")
	require.NoError(t, f.Apply(allow("192.0.2.0/24", TCP, 80, 80)))
	f.send(cut, "x")
	_, err := cut.Read(make([]byte, 1))
	require.ErrorIs(t, err, unix.ECONNRESET)
	f.send(kept, "x")
	_, err = keptProxy.Read(make([]byte, 1))
	require.NoError(t, err)

	require.NoError(t, f.Apply())
	f.refused("192.0.2.1:80")
}

func manyRanges(n int) Layer {
	layer := Layer{Allow: true}
	for i := range n {
		layer.Ranges = append(layer.Ranges, Range{netip.MustParsePrefix("192.0.2.1/32"), TCP, uint16(2*i + 1), uint16(2*i + 1)})
	}
	return layer
}

func TestHostFiveThousandRangesApplyWholeOrNotAtAll(t *testing.T) {
	f := setUp(t, allow("192.0.2.2/32", TCP, 80, 80))
	// One message that the kernel refuses goes out with the next batch.
	f.table.rule(&nftables.Chain{Table: f.table.table, Name: "deliver"}, verdict(expr.VerdictJump, "missing"))
	require.Error(t, f.Apply(manyRanges(5000)))
	f.connect("192.0.2.2:80")
	f.refused("192.0.2.1:1")
	f.refused("192.0.2.1:9999")

	require.NoError(t, f.Apply(manyRanges(5000)))
	f.refused("192.0.2.2:80")
	for _, port := range []int{1, 1023, 1025, 5001, 9999} {
		f.connect(fmt.Sprint("192.0.2.1:", port))
		f.refused(fmt.Sprint("192.0.2.1:", port+1))
	}
}

func TestHostApplySucceedsWhenItsAcknowledgementsAreLost(t *testing.T) {
	f := setUp(t)
	require.NoError(t, f.table.socket.SetReadBuffer(1))
	require.NoError(t, f.Apply(manyRanges(5000)))
	f.connect("192.0.2.1:9999")
	require.NoError(t, f.Apply())
	f.refused("192.0.2.1:9999")
}

func TestHostNothingPassesWhileTheSocketsAreClosed(t *testing.T) {
	f := setUp(t, allow("0.0.0.0/0", TCP, 1, 65535))
	f.connect("192.0.2.1:80")
	f.stopListening()
	f.refused("192.0.2.1:80")
	f.listen()
	f.connect("192.0.2.1:80")
	f.stopListening()
	require.NoError(t, f.Close())
	f.refused("192.0.2.1:80")
	assert.ErrorIs(t, f.Apply(), net.ErrClosed)
	assert.ErrorIs(t, f.WaitForDrops(), net.ErrClosed)
	_, err := f.udp.Receive()
	assert.ErrorIs(t, err, net.ErrClosed)
}

func TestHostNamespacesLeaveTheHostAsItWas(t *testing.T) {
	host := func() (state []any) {
		links, err := netlink.LinkList()
		require.NoError(t, err)
		routes, err := netlink.RouteList(nil, netlink.FAMILY_ALL)
		require.NoError(t, err)
		tables, err := new(nftables.Conn).ListTables()
		require.NoError(t, err)
		threads, err := filepath.Glob("/proc/self/task/*/ns/net")
		require.NoError(t, err)
		namespaces := map[string]bool{}
		for _, thread := range threads {
			if target, err := os.Readlink(thread); err == nil {
				namespaces[target] = true
			}
		}
		return []any{len(links), routes, tables, namespaces}
	}
	descriptors := func() int {
		entries, err := os.ReadDir("/proc/self/fd")
		require.NoError(t, err)
		return len(entries)
	}
	before, open := host(), descriptors()
	namespaces := make([]*Namespace, 10)
	var wg sync.WaitGroup
	for i := range namespaces {
		wg.Go(func() {
			var err error
			if namespaces[i], err = New(); assert.NoError(t, err) {
				assert.NoError(t, namespaces[i].Apply(manyRanges(3)))
			}
		})
	}
	wg.Wait()
	assert.Equal(t, before, host())
	for _, n := range namespaces {
		require.NoError(t, n.Close())
	}
	assert.Equal(t, open, descriptors())
}

// duplicate returns the tap as a VMM would hold it.
func (f fixture) duplicate() *os.File {
	fd, err := unix.FcntlInt(f.guestEnd.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	require.NoError(f.t, err)
	return os.NewFile(uintptr(fd), "tap")
}

func TestHostAnAdoptedNamespaceKeepsItsLabelsButNotItsRules(t *testing.T) {
	f := setUp(t, allow("192.0.2.0/24", TCP, 1, 80))
	labels := map[netip.Addr]string{}
	for i := range 600 {
		labels[netip.AddrFrom4([4]byte{198, 18, byte(i >> 8), byte(i)})] = fmt.Sprintf("%0*d", MaxLabelBytes, i)
	}
	gone := netip.MustParseAddr("198.18.0.7")
	require.NoError(t, f.Label(labels))
	require.Error(t, f.Label(map[netip.Addr]string{netip.MustParseAddr("198.18.9.9"): labels[gone] + "x"}))
	require.NoError(t, f.Label(nil, gone))
	delete(labels, gone)

	for range 2 {
		tap := f.duplicate()
		_, err := Adopt(tap)
		require.ErrorContains(t, err, "still has an owner")
		_, proxy := f.connect("192.0.2.1:1")
		f.stopListening()
		require.NoError(t, errors.Join(proxy.Close(), f.Close()))

		n, err := Adopt(tap)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, n.Close()) })
		require.NoError(t, tap.Close())
		f.Namespace = n
		f.listen()
		f.refused("192.0.2.1:80")
		require.NoError(t, f.WaitForDrops())
		kept, err := f.Labels()
		require.NoError(t, err)
		assert.True(t, maps.Equal(labels, kept))
		require.NoError(t, f.Apply(allow("192.0.2.0/24", TCP, 1, 80)))
		f.connect("192.0.2.1:80")
	}
}

func TestHostAdoptRefusesWhatIsNotOurs(t *testing.T) {
	refused := func(f *os.File, why string) {
		t.Helper()
		defer f.Close()
		_, err := Adopt(f)
		require.ErrorIs(t, err, ErrForeign)
		require.ErrorContains(t, err, why)
	}
	for path, why := range map[string]string{"/dev/null": "other kind of file", "/dev/net/tun": "find its network namespace"} {
		f, err := os.Open(path)
		require.NoError(t, err)
		refused(f, why)
	}
	var bare, linked *os.File
	require.NoError(t, netns.Do(netns.EnterNew, func() (err error) { bare, err = netns.OpenTap(tapName); return err }))
	refused(bare, "no link to a guest")
	require.NoError(t, netns.Do(netns.EnterNew, func() (err error) { linked, _, err = makeLink(); return err }))
	refused(linked, "no table")

	// A namespace that is right in every other way, but that the caller is in.
	f := setUp(t)
	tap := f.duplicate()
	defer tap.Close()
	namespace, err := namespaceOf(tap)
	require.NoError(t, errors.Join(err, f.Close()))
	defer namespace.Close()
	err = netns.Do(func() error { return unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET) }, func() error {
		_, err := Adopt(tap)
		return err
	})
	require.ErrorIs(t, err, ErrForeign)
	require.ErrorContains(t, err, "own network namespace")
	assert.Empty(t, MissingModules())
}
