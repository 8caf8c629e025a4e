package gateway

import (
	"context"
	"errors"
	"fmt"
	"maps"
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

// labelled is a table with a map in place of its namespace.
type labelled struct {
	names
	labels map[netip.Addr]string
	err    error
}

func newLabelled() *labelled {
	l := &labelled{labels: map[netip.Addr]string{}}
	l.label = func(add map[netip.Addr]string, remove ...netip.Addr) error {
		if l.err == nil {
			for _, addr := range remove {
				delete(l.labels, addr)
			}
			maps.Copy(l.labels, add)
		}
		return l.err
	}
	return l
}

func (l *labelled) give(t *testing.T, name string) netip.Addr {
	addr, err := l.address(name)
	require.NoError(t, err)
	return addr
}

func TestAFullTableKeepsTheNamesInUse(t *testing.T) {
	table := newLabelled()
	require.NoError(t, table.restore(savedNames{}))
	used, unused := table.give(t, "used.example.com"), table.give(t, "unused.example.com")
	for i := range 70_000 {
		name := fmt.Sprintf("%063d.%063d.%063d.%057d.com", i, 0, 0, 0)
		if addr := table.give(t, name); table.name(addr) != name || table.name(used) != "used.example.com" {
			t.Fatalf("name %d at %s spoiled the table", i, addr)
		}
		if i == 2*maxNames {
			require.Empty(t, table.name(unused))
		}
	}
	assert.Len(t, table.byName, maxNames)
	restored, heir := newLabelled(), newLabelled()
	require.NoError(t, restored.restore(table.save()))
	assert.True(t, maps.Equal(table.labels, restored.labels))
	require.NoError(t, heir.inherit(table.labels))
	assert.Equal(t, used, heir.give(t, "used.example.com"))
}

func TestAnAddressIsGivenOnlyOnceItIsKept(t *testing.T) {
	table := newLabelled()
	require.NoError(t, table.restore(savedNames{}))
	table.err = errors.New("no memory")
	for range 2 {
		_, err := table.address("example.com")
		require.ErrorIs(t, err, table.err)
	}
	table.err = nil
	assert.Equal(t, "example.com", table.labels[table.give(t, "example.com")])
}

func TestBadSavedStateIsRefused(t *testing.T) {
	for data, want := range map[string]string{
		`{"version":2,"names":7}`: "upgrade Bulkhead",
		`{"version":1`:            "damaged",
		`{}`:                      "damaged",
		`{"version":1,"names":[{"name":"127.1","slot":1}]}`:                   "damaged",
		`{"version":1,"names":[{"name":"a","slot":1},{"name":"b","slot":1}]}`: "damaged",
	} {
		s, err := decodeSaved([]byte(data))
		if err == nil {
			err = newLabelled().restore(s.savedNames)
		}
		assert.ErrorContains(t, err, want, data)
	}
}

func FuzzSavedNames(f *testing.F) {
	f.Add([]byte(`{"version":1,"last":65535,"names":[{"name":"example.com","slot":1}]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		table, again := newLabelled(), newLabelled()
		if s, err := decodeSaved(data); err == nil && table.restore(s.savedNames) == nil {
			require.Equal(t, "new.example.com", table.name(table.give(t, "new.example.com")))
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
