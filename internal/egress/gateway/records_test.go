package gateway

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/dns/dnsmessage"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/egress/names"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

var _ recordResolver = net.DefaultResolver

// recordBox returns a box whose host finds records with find.
func recordBox(t *testing.T, file string, find func(context.Context, RecordQuery) (Records, error)) *box {
	w := newWorld(t)
	g := w.gateway(setup.Upstream{})
	g.records = find
	return w.boxOn(g, compile(t, file), names.Saved{})
}

func (b *box) askUDP(name string, kind dnsmessage.Type) (reply dnsmessage.Message) {
	b.fake.up <- netfilter.Datagram{Remote: dnsAddr, Payload: question(name, kind)}
	require.NoError(b.t, reply.Unpack((<-b.fake.down).Payload))
	return reply
}

func TestOnlyAllowedNamesAndListedServicesReachTheHostsResolver(t *testing.T) {
	const srv, txt = dnsmessage.TypeSRV, dnsmessage.TypeTXT
	const asked, empty, denied = "asked", "empty", "denied"
	const one, wild = "allow db.example.com:27017 passthrough", "allow *.example.com\ndeny bad.example.com"
	for _, c := range []struct {
		file, name string
		kind       dnsmessage.Type
		want       string
	}{
		{one, "_MongoDB._tcp.dB.example.com", srv, asked},
		{one, "db.example.com", txt, asked},
		{one, "_http._tcp.db.example.com", srv, empty},
		{one, "_data._tcp.db.example.com", srv, denied},
		{one, "data._mongodb._tcp.db.example.com", srv, denied},
		{one, "_mongodb._tcp.data.db.example.com", srv, denied},
		{one, "_mongodb._tcp.db.example.com", txt, denied},
		{one, "_mongodb._tcp.db.example.com", dnsmessage.TypeA, denied},
		{one, "data.db.example.com", txt, denied},
		{one + "\ndeny *.db.example.com", "_mongodb._tcp.db.example.com", srv, denied},
		{"allow _own._tcp.example.com", "_own._tcp.example.com", srv, asked},
		{wild, "_own._tcp.db.example.com", srv, asked},
		{wild, "_https._tcp.db.example.com", srv, empty},
		{wild, "_mongodb._tcp.bad.example.com", srv, denied},
		{wild, "bad.example.com", txt, denied},
		{"allow public", "_mongodb._tcp.example.com", srv, asked},
		{"allow public", "_ldap._tcp.db.svc.cluster.local", srv, denied},
		{"allow public", "router.home.arpa", txt, denied},
		{"allow public\nallow db.cluster.local internal", "_mongodb._tcp.db.cluster.local", srv, asked},
	} {
		heard := make(chan string, 1)
		b := recordBox(t, c.file, func(_ context.Context, q RecordQuery) (Records, error) {
			heard <- q.Name
			return Records{}, nil
		})
		reply := b.askUDP(c.name, c.kind)
		assert.Equal(t, c.want == denied, reply.RCode == dnsmessage.RCodeNameError, c)
		e := <-b.events
		assert.Equal(t, c.want != denied, e.Allowed, c)
		assert.Equal(t, recordKind(c.kind), e.Record, c)
		require.Equal(t, c.want == asked, len(heard) == 1, c)
		if c.want == asked {
			assert.Equal(t, strings.ToLower(c.name), <-heard)
		}
	}
}

func TestLongRecordsComeOverTCPAndOpenNoTarget(t *testing.T) {
	found := Records{TXT: [][]byte{[]byte(strings.Repeat("\xffx", 400))}}
	for i := range uint16(40) {
		found.SRV = append(found.SRV, &net.SRV{Target: fmt.Sprintf("shard%d.example.com.", i), Port: 27017, Priority: i, Weight: 1})
	}
	b := recordBox(t, "allow db.example.com", func(context.Context, RecordQuery) (Records, error) { return found, nil })
	assert.True(t, b.askUDP("db.example.com", dnsmessage.TypeTXT).Truncated)
	overTCP := net.Resolver{PreferGo: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return b.dialContext(ctx, "tcp", dnsAddr.String())
	}}
	_, servers, err := overTCP.LookupSRV(t.Context(), "mongodb", "tcp", "db.example.com.")
	require.NoError(t, err)
	assert.Equal(t, found.SRV, servers)
	texts, err := overTCP.LookupTXT(t.Context(), "db.example.com.")
	require.NoError(t, err)
	assert.Equal(t, []string{string(found.TXT[0])}, texts)
	assert.False(t, b.lookup("shard0.example.com").IsValid())
}

func TestASlowNameServerHoldsUpNothingElse(t *testing.T) {
	fail := make(chan struct{})
	b := recordBox(t, "allow example.com", func(ctx context.Context, _ RecordQuery) (Records, error) {
		select {
		case <-fail:
		case <-ctx.Done():
		}
		return Records{}, errors.New("no answer")
	})
	for range maxRecordLookups {
		b.fake.up <- netfilter.Datagram{Remote: dnsAddr, Payload: question("example.com", dnsmessage.TypeTXT)}
	}
	assert.Len(t, b.askUDP("example.com", dnsmessage.TypeA).Answers, 1)
	assert.Equal(t, dnsmessage.RCodeServerFailure, b.askUDP("example.com", dnsmessage.TypeTXT).RCode)
	assert.Equal(t, api.RuleLimit, b.await(api.EventDNS, false).Rule)
	fail <- struct{}{}
	assert.Equal(t, "the name does not resolve: no answer", b.await(api.EventError, false).Reason)
	b.Close()
	assert.Empty(t, b.recordLookups.slots)
}

func TestAResolverOfAddressesAloneHasNoRecords(t *testing.T) {
	reply := newWorld(t).box("allow example.com").askUDP("example.com", dnsmessage.TypeTXT)
	assert.Equal(t, dnsmessage.RCodeSuccess, reply.RCode)
	assert.Empty(t, reply.Answers)
}
