package gateway

import (
	"crypto/tls"
	"encoding/json"
	"errors"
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

	"github.com/bulkhead-vm/bulkhead/netfilter"
)

func TestAnAllowedNameCannotResolveIntoAClosedRange(t *testing.T) {
	w := newWorld(t)
	b := w.box("allow example.com\ndeny 11.0.0.64/30")
	for _, addr := range []string{"10.1.2.3", "::ffff:10.1.2.3", "fd12::1", "127.0.0.1", "11.0.0.99", "11.0.0.65"} {
		w.resolve("example.com", addr)
		assert.Equal(t, http.StatusForbidden, b.get("https://example.com").status, addr)
		assert.Contains(t, b.await(KindDial, false).Address, strings.TrimPrefix(addr, "::ffff:"))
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
	assert.Contains(t, b.get("http://www.example.com").body, "add --allow 'www.example.com internal'")
	expectCut(t, b.dial("10.1.2.3:80"))
	expectCut(t, b.dial("11.0.0.99:80"))
	assert.Contains(t, b.await(KindConnect, false).Reason, "private address")
	assert.Contains(t, b.await(KindConnect, false).Reason, "host address")
}

func TestAFailedDialIsAnErrorAndNotADenial(t *testing.T) {
	w := newWorld(t)
	w.resolve("gone.example.com")
	b := w.box("allow *.example.com")
	assert.Equal(t, "Bulkhead could not complete GET gone.example.com:80/: the name does not resolve\n", b.get("http://gone.example.com").body)
	assert.Equal(t, http.StatusBadGateway, b.get("http://down.example.com").status)
	assert.EqualValues(t, 2, b.Counters().Errors)
	assert.Empty(t, b.Denials())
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
	assert.Equal(t, "--allow mail.example.com:26", b.await(KindConnect, false).Flag)
}

func TestPassThroughShowsTheServersOwnCertificateForItsOwnName(t *testing.T) {
	w := newWorld(t)
	w.serve(greet)
	b := w.box("allow pinned.example.com passthrough\nallow other.example.com")
	assert.Equal(t, 200, status(t, tls.Client(b.dial("pinned.example.com:443"), trusting(w.ca, "pinned.example.com")), "GET / HTTP/1.0\r\n\r\n"))
	require.Error(t, tls.Client(b.dial("pinned.example.com:443"), trusting(w.ca, "other.example.com")).Handshake())
	assert.Contains(t, b.await(KindTLS, false).Reason, "other.example.com")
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
	d := netfilter.Datagram{Guest: netip.AddrPortFrom(b.gateway.Guest().Address.Addr(), fromPort), Remote: netip.MustParseAddrPort(to), Payload: []byte("ping")}
	b.fake.up <- d
	return d
}

func TestUDPFlowsAreCheckedCappedAndRevoked(t *testing.T) {
	w := newWorld(t)
	w.echoUDP(sharedAddr + ":123")
	b := newBox(t, w.gateway(Config{})).start(Options{Rules: compile(t, "allow udp://11.0.0.0/24:123"), Limits: Limits{Connections: 2}})
	for port := range uint16(5) {
		assert.Equal(t, b.sendUDP(port+1, sharedAddr+":123"), <-b.fake.down)
	}
	b.udp.mu.Lock()
	assert.Len(t, b.udp.byKey, 2)
	b.udp.mu.Unlock()
	b.sendUDP(1, "11.0.0.99:123")
	assert.Contains(t, b.await(KindConnect, false).Reason, "host address")

	b.update("")
	b.sendUDP(5, sharedAddr+":123")
	assert.Equal(t, "udp", b.await(KindRevoke, false).Protocol)
	assert.Equal(t, "--allow udp://"+sharedAddr+":123", b.await(KindConnect, false).Flag)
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
	assert.EqualValues(t, 1, b.Counters().Denied["deny 11.0.0.2"])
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
		require.NoError(t, b.Update(nil))
		dials.Wait()
		for _, c := range conns {
			expectCut(t, c)
			_ = c.Close()
		}
	}
}

func TestAFailedUpdateChangesNothing(t *testing.T) {
	w := newWorld(t)
	echoOn(w.listen(sharedAddr+":7"), "")
	b := w.box("allow " + sharedAddr)
	c := b.dial(sharedAddr + ":7")
	echoed(t, c)
	b.fake.applyErr = errors.New("out of memory")
	require.ErrorContains(t, b.Update(compile(t, "allow example.com")), "out of memory")
	echoed(t, c)
	assert.False(t, b.lookup("example.com").IsValid())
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
	require.NoError(t, b.Close())
	expectCut(t, c)
	assert.Empty(t, b.connections.slots)
	assert.Empty(t, b.requests.slots)
	assert.Empty(t, b.upstreams.slots)
	assert.ErrorIs(t, b.Update(nil), net.ErrClosed)
	assert.ErrorIs(t, b.Start(Options{}), net.ErrClosed)
}

//nolint:bodyclose // stream closes it
func TestLimitsRefuseAtOnceAndSayWhich(t *testing.T) {
	w := newWorld(t)
	w.serve(duplex)
	echoOn(w.listen(sharedAddr+":7"), "")
	limited := func(l Limits) *box {
		return newBox(t, w.gateway(Config{})).start(Options{Rules: compile(t, "allow example.com\nallow "+sharedAddr), Limits: l})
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

	b := limited(Limits{Connections: 1})
	echoed(t, b.dial(sharedAddr+":7"))
	expectCut(t, b.dial(sharedAddr+":7"))
	assert.Equal(t, "the sandbox is at its limit of 1 connections at once", b.await(KindConnect, false).Reason)

	b = limited(Limits{Requests: 1})
	stream(t, b.client(2), "https://example.com")
	assert.Equal(t, http.StatusTooManyRequests, b.get("https://example.com").status)

	b = limited(Limits{HeaderBytes: 1000})
	assert.Equal(t, 200, b.get("http://example.com", "Cookie", strings.Repeat("x", 800)).status)
	assert.Equal(t, 431, b.get("http://example.com", "Cookie", strings.Repeat("x", 1001)).status)
	assert.EqualValues(t, 1, b.Counters().Denied[RuleLimit])

	b = limited(Limits{RequestsPerSecond: 1})
	soon("requests", func() bool { return b.get("http://example.com").status == http.StatusTooManyRequests })
	b = limited(Limits{LookupsPerSecond: 1})
	soon("lookups", func() bool { return !b.lookup("example.com").IsValid() })
	b = limited(Limits{ConnectionsPerSecond: 1})
	soon("connections", func() bool { b.dial(sharedAddr + ":7"); return b.Counters().Denied[RuleLimit] > 0 })

	require.ErrorContains(t, newBox(t, b.gateway).Start(Options{Limits: Limits{Requests: -1}}), "out of range")
}

func TestAFloodOfDenialsIsCountedAndHidesNothingAllowed(t *testing.T) {
	b := newBox(t, newWorld(t).gateway(Config{})).start(Options{Rules: compile(t, "allow example.com"), Limits: Limits{LookupsPerSecond: maxLimit}})
	const flood = 8000
	for i := range flood {
		b.lookup(fmt.Sprintf("n%d.example.org", i/2))
	}
	c := b.Counters()
	assert.EqualValues(t, flood, c.Denied["default"])
	assert.NotZero(t, c.OmittedEvents)
	assert.EqualValues(t, flood-len(b.events), c.OmittedEvents)
	b.lookup("example.com")
	assert.Equal(t, "example.com", b.await(KindDNS, true).Host)
	require.Len(t, b.Denials(), maxDenials)
	assert.EqualValues(t, 2, b.Denials()[0].Count)
	assert.Equal(t, "n0.example.org: no rule allows this name; to allow it, add --allow n0.example.org", b.Denials()[0].String())
}

func TestTheGuestsTextIsSafeToPrint(t *testing.T) {
	b := newWorld(t).box("")
	b.lookup("\x1b[2j$(id)\n.example.com")
	assert.Equal(t, `\x1b[2j$(id)\n.example.com: not a host name`, b.Denials()[0].String())
	line, err := json.Marshal(<-b.events)
	require.NoError(t, err)
	assert.Contains(t, string(line), `"kind":"dns","allowed":false,"rule":"default","reason":"not a host name"`)
}
