//go:build host

package gateway

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/egress/names"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
	"github.com/bulkhead-vm/bulkhead/internal/testkit/nettest"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

// The mock servers are on a machine of their own, whose link is the test's.
const (
	serverAddr = "10.99.0.2"
	hostAddr   = "10.99.0.1"
)

// A lab is a real Gateway between stand-in guests and a server. Only its
// resolver is a mock, and that puts every name on the server.
type lab struct {
	*world
	*Gateway
	server *nettest.Machine
}

func newLab(t testing.TB) *lab {
	l := &lab{world: newWorld(t), server: nettest.NewServer(t, serverAddr+"/24", hostAddr+"/24")}
	l.fallback = serverAddr
	l.Gateway = l.realGateway(setup.Upstream{})
	return l
}

func (l *lab) listen(port string) (listener net.Listener) {
	require.NoError(l.t, l.server.Do(func() (err error) {
		listener, err = net.Listen("tcp4", serverAddr+":"+port)
		return err
	}))
	l.t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func (l *lab) serve(h http.Handler) {
	serveOn(l.t, l.listen("80"), nil, h)
	serveOn(l.t, l.listen("443"), l.ca, h)
}

// A guest is a namespace on the far side of a Network's tap.
type guest struct {
	*box
	*nettest.Machine
	namespace *netfilter.Namespace
}

// guest does what package egress and the root helper would.
func (l *lab) guest(file string) guest {
	namespace, err := netfilter.New()
	require.NoError(l.t, err)
	tap := namespace.TakeTap()
	l.t.Cleanup(func() { require.NoError(l.t, errors.Join(namespace.Close(), tap.Close())) })
	files, err := namespace.OpenSockets()
	require.NoError(l.t, err)
	defer calls.CloseAll(files)
	listener, packets, err := netfilter.NewSockets(files)
	require.NoError(l.t, err)
	g := guest{
		l.serveGuest(l.Gateway, listener, packets, compile(l.t, ""), names.Saved{}),
		nettest.NewGuest(l.t, tap, fmt.Sprint(netfilter.GuestAddr, "/", netfilter.PrefixBits), netfilter.GuestMAC, netfilter.GatewayAddr), namespace,
	}
	g.update(file)
	return g
}

func (g guest) update(file string) {
	rules := compile(g.t, file)
	require.NoError(g.t, g.namespace.Apply(rules.Layers()...))
	g.Update(rules)
}

func (g guest) countDrops() {
	drops, err := g.namespace.Drops()
	require.NoError(g.t, err)
	g.Dropped(drops)
}

func (g guest) resolver(server string) *net.Resolver {
	return &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return g.DialContext(ctx, network, server)
	}}
}

func (g guest) connect(ctx context.Context, network, address string) (net.Conn, error) {
	host, port, _ := net.SplitHostPort(address)
	if _, err := netip.ParseAddr(host); err != nil {
		addrs, err := g.resolver(dnsAddr.String()).LookupNetIP(ctx, "ip4", host+".")
		if err != nil {
			return nil, err
		}
		host = addrs[0].String()
	}
	return g.DialContext(ctx, network, host+":"+port)
}

func (g guest) dial(network, address string) net.Conn {
	c, err := g.connect(g.t.Context(), network, address)
	require.NoError(g.t, err)
	g.t.Cleanup(func() { _ = c.Close() })
	return c
}

func (g guest) refused(address string) {
	_, err := g.connect(g.t.Context(), "tcp", address)
	require.ErrorIs(g.t, err, unix.ECONNREFUSED, address)
}

func (g guest) client(version int) *http.Client {
	c := g.box.client(version)
	c.Transport.(*http.Transport).DialContext = g.connect
	return c
}

func (g guest) denials() (lines []string) {
	for _, d := range g.Totals().Denials {
		lines = append(lines, d.String())
	}
	return lines
}

func TestHostAGuestGainsNothingByChoosingAddresses(t *testing.T) {
	l := newLab(t)
	l.serve(http.HandlerFunc(greet))
	g := l.guest("allow good.example.com internal")
	assert.Equal(t, "hello from good.example.com", do(t, g.client(2), "GET", "https://good.example.com").body)

	assert.Equal(t, 200, do(t, g.client(1), "GET", "http://198.18.0.1", "Host", "good.example.com").status, "as a guest of the first release has it")

	_, err := g.connect(t.Context(), "tcp", "other.example.com:443")
	require.ErrorContains(t, err, "no such host")
	g.refused(serverAddr + ":443")
	g.countDrops()
	assert.Equal(t, serverAddr, g.await(api.EventPacket, false).Host)
	g.refused(hostAddr + ":443")
	g.refused(routerAddr.String() + ":443")
	g.refused("good.example.com:22")
	_, err = g.resolver(serverAddr+":53").LookupHost(t.Context(), "other.example.com.")
	require.ErrorContains(t, err, "refused")
	assert.Equal(t, 403, do(t, g.client(1), "GET", "https://good.example.com", "Host", "other.example.com").status)

	lookups, _ := l.seen()
	assert.Equal(t, []string{"good.example.com."}, slices.Compact(lookups))
	g.countDrops()
	g.Close()
	assert.ElementsMatch(t, []string{
		"other.example.com: no rule allows this name; to allow it, add --allow other.example.com",
		"tcp 10.99.0.2:443: no rule names this private address and port; to allow it, add --allow tcp://10.99.0.2:443",
		"udp 10.99.0.2:53: no rule names this private address and port; to allow it, add --allow udp://10.99.0.2:53",
		"tcp 10.99.0.1:443: no rule names this host address and port; to allow it, add --allow tcp://10.99.0.1:443",
		"tcp 198.19.0.1:443: the gateway serves only DNS",
		"tcp good.example.com:22: no rule allows port 22 of this name; to allow it, add --allow good.example.com:22",
		"GET good.example.com:443/: the request's host is other.example.com, but the connection is to good.example.com",
	}, g.denials())
	g.refused("44.128.0.1:443")
}

func TestHostTheHostIsClosedEvenInsideAnAllowedRange(t *testing.T) {
	l := newLab(t)
	echoOn(l.listen("7"), "")
	onHost, err := net.Listen("tcp4", hostAddr+":7")
	require.NoError(t, err)
	defer onHost.Close()
	echoOn(onHost, "")
	l.resolve("host.example.com", hostAddr)
	const file = "allow 10.99.0.0/24\nallow host.example.com:7 internal passthrough\n"
	g := l.guest(file)
	echoed(t, g.dial("tcp", serverAddr+":7"))
	for _, address := range []string{hostAddr + ":7", "host.example.com:7"} {
		// The reset can overtake the dial.
		if c, err := g.connect(t.Context(), "tcp", address); err == nil {
			expectCut(t, c)
			_ = c.Close()
		}
	}
	assert.Len(t, g.Totals().Denials, 2)
	g.update(file + "allow " + hostAddr)
	echoed(t, g.dial("tcp", hostAddr+":7"))
}

func TestHostALargeUpdateCutsTCPAndUDP(t *testing.T) {
	l := newLab(t)
	echoOn(l.listen("7"), "")
	echoOn(l.listen("9999"), "")
	require.NoError(t, l.server.Do(func() error {
		server, err := net.ListenPacket("udp4", serverAddr+":7")
		if err == nil {
			t.Cleanup(func() { _ = server.Close() })
			go echoPackets(server)
		}
		return err
	}))
	g := l.guest("allow " + serverAddr + ":7")
	tcp, udp := g.dial("tcp", serverAddr+":7"), g.dial("udp", serverAddr+":7")
	echoed(t, tcp)
	echoed(t, udp)

	var file strings.Builder
	for i := range 2500 {
		fmt.Fprintf(&file, "allow %s:%d\nallow n%d.example.com:9999 internal passthrough\n", serverAddr, 9999-2*i, i)
	}
	g.update(file.String())
	// The guest hears of it without sending anything.
	_, err := tcp.Read(make([]byte, 1))
	require.ErrorIs(t, err, unix.ECONNRESET)
	expectCut(t, udp)
	g.refused(serverAddr + ":9998")
	echoed(t, g.dial("tcp", serverAddr+":9999"))
	echoed(t, g.dial("tcp", "n2499.example.com:9999"))
}
