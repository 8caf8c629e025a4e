package gateway

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

func TestAnAllowedNameCannotResolveIntoAClosedRange(t *testing.T) {
	w := newWorld(t)
	b := w.box("allow example.com\ndeny 11.0.0.64/30")
	for _, addr := range []string{"10.1.2.3", "::ffff:10.1.2.3", "fd12::1", "127.0.0.1", "11.0.0.99", "11.0.0.65"} {
		w.resolve("example.com", addr)
		assert.Equal(t, http.StatusForbidden, b.get("https://example.com").status, addr)
		assert.Contains(t, b.await(api.EventDial, false).Address, strings.TrimPrefix(addr, "::ffff:"))
	}
	_, dials := w.seen()
	assert.Empty(t, dials)

	// One good answer does not vouch for the rest, and a dead one costs nothing.
	w.serve(greet)
	w.resolve("example.com", "10.1.2.3", "11.0.0.2", sharedAddr)
	assert.Equal(t, 200, b.get("https://example.com").status)
	_, dials = w.seen()
	assert.ElementsMatch(t, []string{"11.0.0.2:443", sharedAddr + ":443"}, dials)
}

func TestAnInternalNameDoesNotOpenItsRange(t *testing.T) {
	w := newWorld(t)
	w.resolve("db.example.com", "10.1.2.3")
	w.resolve("www.example.com", "10.1.2.3")
	serveOn(t, w.listen("10.1.2.3:80"), nil, http.HandlerFunc(greet))
	b := w.box("allow db.example.com internal\nallow public")
	assert.Equal(t, 200, b.get("http://db.example.com").status)
	expectCut(t, b.dial("www.example.com:80"))
	assert.Equal(t, "--allow 'www.example.com internal'", b.await(api.EventDial, false).Flag)
	expectCut(t, b.dial("10.1.2.3:80"))
	expectCut(t, b.dial("11.0.0.99:80"))
	assert.Contains(t, b.await(api.EventConnect, false).Reason, "private address")
	assert.Contains(t, b.await(api.EventConnect, false).Reason, "host address")
}

func TestAFailedDialIsAnErrorAndNotADenial(t *testing.T) {
	w := newWorld(t)
	w.resolve("gone.example.com")
	b := w.box("allow *.example.com")
	assert.Equal(t, "Bulkhead could not complete GET gone.example.com:80/: the name does not resolve\n", b.get("http://gone.example.com").body)
	assert.Equal(t, http.StatusBadGateway, b.get("http://down.example.com").status)
	assert.EqualValues(t, 2, b.Totals().Traffic.Errors)
	assert.Empty(t, b.Totals().Denials)
	assert.Empty(t, b.upstreams.slots)
}

func TestRelaysLetTheServerSpeakFirstAndHalfClose(t *testing.T) {
	w := newWorld(t)
	echoOn(w.listen(sharedAddr+":25"), "220 ready\n")
	b := w.box("allow mail.example.com:25 passthrough\nallow tcp://" + sharedAddr + ":25")
	for _, address := range []string{"mail.example.com:25", sharedAddr + ":25"} {
		c := b.dial(address)
		expect(t, c, "220 ready\n")
		say(t, c, "\x16last words")
		require.NoError(t, closeWrite(c))
		rest, err := io.ReadAll(c)
		require.NoError(t, err)
		assert.Equal(t, "\x16last words", string(rest))
	}
	expectCut(t, b.dial("mail.example.com:26"))
	assert.Equal(t, "--allow mail.example.com:26", b.await(api.EventConnect, false).Flag)
}

func TestPassThroughShowsTheServersOwnCertificateForItsOwnName(t *testing.T) {
	w := newWorld(t)
	w.serve(greet)
	b := w.box("allow pinned.example.com passthrough\nallow other.example.com")
	assert.Equal(t, 200, status(t, tls.Client(b.dial("pinned.example.com:443"), trusting(w.ca, "pinned.example.com")), "GET / HTTP/1.0\r\n\r\n"))
	require.Error(t, tls.Client(b.dial("pinned.example.com:443"), trusting(w.ca, "other.example.com")).Handshake())
	assert.Contains(t, b.await(api.EventTLS, false).Reason, "other.example.com")
}

func (w *world) echoUDP(address string) {
	server, err := net.ListenPacket("udp", "127.0.0.1:0")
	require.NoError(w.t, err)
	w.t.Cleanup(func() { _ = server.Close() })
	w.label(address, server.LocalAddr())
	go echoPackets(server)
}

func echoPackets(server net.PacketConn) {
	buffer := make([]byte, 1<<16)
	for {
		n, from, err := server.ReadFrom(buffer)
		if err != nil {
			return
		}
		_, _ = server.WriteTo(buffer[:n], from)
	}
}

func (b *box) sendUDP(fromPort uint16, to string) netfilter.Datagram {
	d := netfilter.Datagram{Guest: netip.AddrPortFrom(netip.MustParseAddr(netfilter.GuestAddr), fromPort), Remote: netip.MustParseAddrPort(to), Payload: []byte("ping")}
	b.fake.up <- d
	return d
}

func TestUDPFlowsAreCheckedCappedAndRevoked(t *testing.T) {
	w := newWorld(t)
	w.echoUDP(sharedAddr + ":123")
	b := w.boxWith(setup.Upstream{Limits: setup.TrafficLimits{Connections: 2}}, "allow udp://11.0.0.0/24:123")
	for port := range uint16(5) {
		assert.Equal(t, b.sendUDP(port+1, sharedAddr+":123"), <-b.fake.down)
	}
	b.udp.mu.Lock()
	assert.Len(t, b.udp.byKey, 2)
	b.udp.mu.Unlock()
	b.sendUDP(1, "11.0.0.99:123")
	assert.Contains(t, b.await(api.EventConnect, false).Reason, "host address")

	b.update("")
	b.sendUDP(5, sharedAddr+":123")
	assert.Equal(t, "udp", b.await(api.EventRevoke, false).Protocol)
	assert.Equal(t, "--allow udp://"+sharedAddr+":123", b.await(api.EventConnect, false).Flag)
	assert.Empty(t, b.fake.down)
}

//nolint:bodyclose // stream closes it
func TestAnUpdateCutsWhatItRevokesAndNothingElse(t *testing.T) {
	const kept = "allow kept.example.com\nallow kept.example.com:7 passthrough\n"
	w := newWorld(t)
	w.serve(duplex)
	echoOn(w.listen(sharedAddr+":7"), "")
	echoOn(w.listen("11.0.0.2:7"), "")
	w.resolve("moved.example.com", "11.0.0.2")
	b := w.box(kept + "allow *.example.com\nallow *.example.com:7 passthrough\nallow " + sharedAddr)

	keptConn := b.dial("kept.example.com:7")
	keptSend, keptResponse := stream(t, b.client(2), "https://kept.example.com")
	var conns []net.Conn
	for _, host := range []string{"gone.example.com", "moved.example.com", "inspected.example.com", sharedAddr} {
		conns = append(conns, b.dial(host+":7"))
		echoed(t, conns[len(conns)-1])
	}
	_, gone := stream(t, b.client(1), "https://gone.example.com")
	_, readOnly := stream(t, b.client(2), "https://read.example.com")

	b.update(kept + "allow moved.example.com:7 passthrough\ndeny 11.0.0.2\nallow inspected.example.com:7\nallow read.example.com methods=GET")
	for _, c := range conns {
		expectCut(t, c)
	}
	for _, response := range []*http.Response{gone, readOnly} {
		_, err := io.ReadAll(response.Body)
		require.Error(t, err)
	}
	assert.EqualValues(t, 1, b.Totals().Traffic.Denied["deny 11.0.0.2"])
	echoed(t, keptConn)
	say(t, keptSend, "more")
	expect(t, keptResponse.Body, "more")
}

func TestNoConnectionSlipsPastAnUpdate(t *testing.T) {
	w := newWorld(t)
	echoOn(w.listen(sharedAddr+":7"), "")
	b := w.box("")
	for range 30 {
		b.update("allow " + sharedAddr)
		conns := make([]net.Conn, 8)
		var dials sync.WaitGroup
		for i := range conns {
			dials.Go(func() { conns[i], _ = b.dialContext(t.Context(), "tcp", sharedAddr+":7") })
		}
		b.update("")
		dials.Wait()
		for _, c := range conns {
			expectCut(t, c)
			_ = c.Close()
		}
	}
}

//nolint:bodyclose // stream closes it
func TestCloseEndsEverythingThoughTheGuestStalls(t *testing.T) {
	w := newWorld(t)
	w.serve(duplex)
	echoOn(w.listen(sharedAddr+":7"), "")
	b := w.box("allow example.com\nallow " + sharedAddr)
	c := b.dial(sharedAddr + ":7")
	echoed(t, c)
	b.dial("example.com:443")
	b.dial(dnsAddr.String())
	for version := 1; version <= 2; version++ {
		send, _ := stream(t, b.client(version), "https://example.com")
		go func() { _, _ = send.Write(make([]byte, 32<<20)) }() // and the echo is never read
	}
	b.Close()
	expectCut(t, c)
	assert.Empty(t, b.connections.slots)
	assert.Empty(t, b.requests.slots)
	assert.Empty(t, b.upstreams.slots)
}

//nolint:bodyclose // stream closes it
func TestLimitsRefuseAtOnceAndSayWhich(t *testing.T) {
	w := newWorld(t)
	w.serve(duplex)
	echoOn(w.listen(sharedAddr+":7"), "")
	limited := func(l setup.TrafficLimits) *box {
		return w.boxWith(setup.Upstream{Limits: l}, "allow example.com\nallow "+sharedAddr)
	}
	// The bound only ends a failing test: one a second is soon outrun.
	soon := func(what string, refused func() bool) {
		for range 200 {
			if refused() {
				return
			}
		}
		t.Errorf("%s were never limited", what)
	}

	b := limited(setup.TrafficLimits{Connections: 1})
	echoed(t, b.dial(sharedAddr+":7"))
	expectCut(t, b.dial(sharedAddr+":7"))
	assert.Equal(t, "the sandbox is at its limit of 1 connections at once", b.await(api.EventConnect, false).Reason)

	b = limited(setup.TrafficLimits{Requests: 1})
	stream(t, b.client(2), "https://example.com")
	assert.Equal(t, http.StatusTooManyRequests, b.get("https://example.com").status)

	b = limited(setup.TrafficLimits{HeaderBytes: 1000})
	assert.Equal(t, 200, b.get("http://example.com", "Cookie", strings.Repeat("x", 800)).status)
	assert.Equal(t, 431, b.get("http://example.com", "Cookie", strings.Repeat("x", 1001)).status)
	assert.EqualValues(t, 1, b.Totals().Traffic.Denied[api.RuleLimit])

	b = limited(setup.TrafficLimits{RequestsPerSecond: 1})
	soon("requests", func() bool { return b.get("http://example.com").status == http.StatusTooManyRequests })
	b = limited(setup.TrafficLimits{LookupsPerSecond: 1})
	soon("lookups", func() bool { return !b.lookup("example.com").IsValid() })
	b = limited(setup.TrafficLimits{ConnectionsPerSecond: 1})
	soon("connections", func() bool { b.dial(sharedAddr + ":7"); return b.Totals().Traffic.Denied[api.RuleLimit] > 0 })

	require.ErrorContains(t, Check(&setup.Upstream{Limits: setup.TrafficLimits{Requests: -1}}), "out of range")
}

func TestAFloodOfDenialsIsCountedAndHidesNothingAllowed(t *testing.T) {
	b := newWorld(t).boxWith(setup.Upstream{Limits: setup.TrafficLimits{LookupsPerSecond: maxLimit}}, "allow example.com")
	const flood = 8000
	for i := range flood {
		b.lookup(fmt.Sprintf("n%d.example.org", i/2))
	}
	c := b.Totals().Traffic
	assert.EqualValues(t, flood, c.Denied["default"])
	assert.NotZero(t, c.OmittedEvents)
	assert.EqualValues(t, flood-len(b.events), c.OmittedEvents)
	b.lookup("example.com")
	assert.Equal(t, "example.com", b.await(api.EventDNS, true).Host)
	require.Len(t, b.Totals().Denials, MaxDenials)
	assert.EqualValues(t, 2, b.Totals().Denials[0].Count)
	assert.Equal(t, "n0.example.org: no rule allows this name; to allow it, add --allow n0.example.org", b.Totals().Denials[0].String())
}

func TestTheGuestsTextIsSafeToPrint(t *testing.T) {
	b := newWorld(t).box("")
	b.lookup("\x1b[2j$(id)\n.example.com")
	assert.Equal(t, `\x1b[2j$(id)\n.example.com: not a host name`, b.Totals().Denials[0].String())
	line, err := json.Marshal(<-b.events)
	require.NoError(t, err)
	assert.Contains(t, string(line), `"kind":"dns","allowed":false,"rule":"default","reason":"not a host name"`)
}
