package gateway

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/dns/dnsmessage"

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
		{"www.example.com", dnsmessage.TypeTXT, dnsmessage.RCodeSuccess, 0},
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
	fork := newBox(t, parent.gateway).start(Options{Rules: compile(t, "allow b.example.com\nallow c.example.com"), Saved: parent.Save()})
	assert.NotContains(t, []netip.Addr{a, b}, fork.lookup("c.example.com"))
	assert.Equal(t, "hello from b.example.com", fork.get("http://"+b.String(), "Host", "b.example.com").body)
	expectCut(t, fork.dial(a.String()+":80"))
	assert.Equal(t, "--allow a.example.com", fork.await(KindConnect, false).Flag)
	expectCut(t, fork.dial("198.18.200.1:80"))
}

func TestAFullTableKeepsTheNamesInUse(t *testing.T) {
	var table names
	require.NoError(t, table.restore(nil))
	used, unused := table.address("used.example.com"), table.address("unused.example.com")
	for i := range 70_000 {
		name := fmt.Sprintf("%063d.%063d.%063d.%057d.com", i, 0, 0, 0)
		if addr := table.address(name); table.name(addr) != name || table.name(used) != "used.example.com" {
			t.Fatalf("name %d at %s spoiled the table", i, addr)
		}
		if i == 2*maxNames {
			require.Empty(t, table.name(unused))
		}
	}
	assert.Len(t, table.byName, maxNames)
	require.NoError(t, new(names).restore(table.save()))
}

func TestBadSavedStateIsRefused(t *testing.T) {
	for data, want := range map[string]string{
		`{"version":2,"names":7}`: "upgrade Bulkhead",
		`{"version":1`:            "damaged",
		`{}`:                      "damaged",
		`{"version":1,"names":[{"name":"127.1","slot":1}]}`:                   "damaged",
		`{"version":1,"names":[{"name":"a","slot":1},{"name":"b","slot":1}]}`: "damaged",
	} {
		assert.ErrorContains(t, new(names).restore([]byte(data)), want, data)
	}
}

func FuzzSavedNames(f *testing.F) {
	f.Add([]byte(`{"version":1,"last":65535,"names":[{"name":"example.com","slot":1}]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		var table, again names
		if table.restore(data) == nil {
			require.Equal(t, "new.example.com", table.name(table.address("new.example.com")))
			require.NoError(t, again.restore(table.save()))
			require.Equal(t, table.save(), again.save())
		}
	})
}

func FuzzAnswer(f *testing.F) {
	f.Add(question("example.com", dnsmessage.TypeA))
	f.Add(question("example.org", dnsmessage.TypeALL))
	f.Add([]byte("\x00\x07\x00\x00\x00\x02\x00\x00\x00\x00\x00\x00\xc0\x0c"))
	b := newBox(f, newWorld(f).gateway(Config{})).start(Options{Rules: compile(f, "allow example.com"), Limits: Limits{LookupsPerSecond: maxLimit}})
	f.Fuzz(func(t *testing.T, query []byte) {
		packed := b.answer(query)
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
