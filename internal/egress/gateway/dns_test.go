package gateway

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/dns/dnsmessage"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/egress/names"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

func TestDNSIsAnsweredWithoutLeavingTheHost(t *testing.T) {
	w := newWorld(t)
	b := w.box("allow *.example.com\ndeny bad.example.com")
	for _, c := range []struct {
		name    string
		kind    dnsmessage.Type
		code    dnsmessage.RCode
		answers int
	}{
		{"WwW.Example.com", dnsmessage.TypeA, dnsmessage.RCodeSuccess, 1},
		{"www.example.com", dnsmessage.TypeAAAA, dnsmessage.RCodeSuccess, 0},
		{"www.example.com", dnsmessage.TypeMX, dnsmessage.RCodeSuccess, 0},
		{"example.com", dnsmessage.TypeA, dnsmessage.RCodeNameError, 0},
		{"bad.example.com", dnsmessage.TypeA, dnsmessage.RCodeNameError, 0},
		{"www.example.com.example.org", dnsmessage.TypeAAAA, dnsmessage.RCodeNameError, 0},
	} {
		b.fake.up <- netfilter.Datagram{Remote: dnsAddr, Payload: question(c.name, c.kind)}
		var reply dnsmessage.Message
		require.NoError(t, reply.Unpack((<-b.fake.down).Payload))
		assert.Equal(t, c.code, reply.RCode, c)
		assert.Len(t, reply.Answers, c.answers, c)
		assert.Equal(t, c.name+".", reply.Questions[0].Name.String())
	}
	overTCP := net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return b.dialContext(ctx, "tcp", dnsAddr.String())
	}}
	addrs, err := overTCP.LookupNetIP(t.Context(), "ip", "www.example.com.")
	require.NoError(t, err)
	assert.Equal(t, []netip.Addr{b.lookup("www.example.com")}, addrs)
	lookups, dials := w.seen()
	assert.Empty(t, lookups)
	assert.Empty(t, dials)
}

func TestAddressesSurviveAForkButNotItsPolicy(t *testing.T) {
	w := newWorld(t)
	w.serve(greet)
	parent := w.box("allow *.example.com")
	a, b := parent.lookup("a.example.com"), parent.lookup("b.example.com")
	fork := w.boxOn(parent.gateway, compile(t, "allow b.example.com\nallow c.example.com"), parent.names.Save())
	assert.NotContains(t, []netip.Addr{a, b}, fork.lookup("c.example.com"))
	assert.Equal(t, "hello from b.example.com", fork.get("http://"+b.String(), "Host", "b.example.com").body)
	expectCut(t, fork.dial(a.String()+":80"))
	assert.Equal(t, "--allow a.example.com", fork.await(api.EventConnect, false).Flag)
	expectCut(t, fork.dial("44.128.200.1:80"))
}

func TestAnAddressFromTheFirstReleaseStillStandsForItsName(t *testing.T) {
	w := newWorld(t)
	w.serve(greet)
	stored, err := names.FromLabels(map[netip.Addr]string{netip.MustParseAddr("198.18.1.2"): "a.example.com"})
	require.NoError(t, err)
	b := w.boxOn(w.gateway(setup.Upstream{}), compile(t, "allow a.example.com"), stored)
	assert.Equal(t, "hello from a.example.com", b.get("http://198.18.1.2", "Host", "a.example.com").body)
	assert.Equal(t, "44.128.1.2", b.lookup("a.example.com").String())
}

func TestRulesForTheSyntheticRangeApplyOnlyToWhatNamesResolveTo(t *testing.T) {
	const inRange = "44.128.7.7"
	w := newWorld(t)
	w.serve(greet)
	serveOn(t, w.listen(inRange+":80"), nil, http.HandlerFunc(greet))
	w.resolve("inside.example.com", inRange)
	b := w.box("allow *.example.com\ndeny 44.0.0.0/8")
	addr := b.lookup("a.example.com")
	assert.True(t, addr.IsGlobalUnicast() && !addr.IsPrivate(), addr)
	assert.Equal(t, 200, b.get("http://a.example.com").status)

	b.update("allow *.example.com")
	assert.Contains(t, b.get("http://inside.example.com").body, "resolves to a reserved address; to allow it, add --allow tcp://"+inRange+":80")
	b.update("allow *.example.com\nallow " + inRange)
	assert.Equal(t, 200, b.get("http://inside.example.com").status)
	expectCut(t, b.dial(inRange+":80"))
	assert.Equal(t, "the gateway gave this address to no name", b.await(api.EventConnect, false).Reason)
}

func FuzzAnswer(f *testing.F) {
	f.Add(question("example.com", dnsmessage.TypeA))
	f.Add(question("example.org", dnsmessage.TypeALL))
	f.Add([]byte("\x00\x07\x00\x00\x00\x02\x00\x00\x00\x00\x00\x00\xc0\x0c"))
	b := newWorld(f).boxWith(setup.Upstream{Limits: setup.TrafficLimits{LookupsPerSecond: maxLimit}}, "allow example.com")
	f.Fuzz(func(t *testing.T, query []byte) {
		packed := b.answer(query).pack(maxUDPReply)
		if packed == nil {
			return
		}
		var reply dnsmessage.Message
		require.NoError(t, reply.Unpack(packed))
		require.LessOrEqual(t, len(packed), 512)
		for _, answer := range reply.Answers {
			require.Regexp(t, `(?i)^example\.com\.$`, answer.Header.Name.String())
		}
	})
}
