package gateway

import (
	"context"
	"fmt"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/dns/dnsmessage"
)

// nameServer answers for one name, on loopback.
func nameServer(t *testing.T, name string, address [4]byte) (port uint16) {
	server, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	t.Cleanup(func() { _ = server.Close() })
	go func() {
		for buffer := make([]byte, 1500); ; {
			n, from, err := server.ReadFrom(buffer)
			var m dnsmessage.Message
			if err != nil || m.Unpack(buffer[:n]) != nil {
				return
			}
			m.Response, m.RecursionAvailable, m.Additionals = true, true, nil
			q := m.Questions[0]
			body := map[dnsmessage.Type]dnsmessage.ResourceBody{
				dnsmessage.TypeA:   &dnsmessage.AResource{A: address},
				dnsmessage.TypeSRV: &dnsmessage.SRVResource{Port: 7, Target: q.Name},
				dnsmessage.TypeTXT: &dnsmessage.TXTResource{TXT: []string{"a=", "b"}},
			}[q.Type]
			if q.Name.String() != name {
				m.RCode = dnsmessage.RCodeNameError
			} else if body != nil {
				m.Answers = []dnsmessage.Resource{{Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}, Body: body}}
			}
			answer, _ := m.Pack()
			_, _ = server.WriteTo(answer, from)
		}
	}()
	return server.LocalAddr().(*net.UDPAddr).AddrPort().Port()
}

func TestNamesResolveByTheHostsFiles(t *testing.T) {
	r := &hostResolver{port: nameServer(t, "db.corp.example.com.", [4]byte{192, 0, 2, 7}), files: func(context.Context) (HostFiles, error) {
		return HostFiles{
			Hosts: "# a comment\r\n\r\n192.0.2.1\tPinned.example.com. alias # another\r\n",
			// Nothing listens at the first.
			Resolvers: "nameserver 127.0.0.2\r\nnameserver 127.0.0.1\r\nsearch example.org corp.example.com\r\noptions\r\n",
		}, nil
	}}
	for name, want := range map[string]string{
		"pinned.example.com.": "[192.0.2.1]", "alias": "[192.0.2.1]", "db.corp.example.com.": "[192.0.2.7]", "db": "[192.0.2.7]", "db.": "[]",
	} {
		addrs, err := r.LookupNetIP(t.Context(), "ip", name)
		assert.Equal(t, want, fmt.Sprint(addrs), name)
		assert.Equal(t, want == "[]", err != nil, "%s: %v", name, err)
	}
	for query, want := range map[RecordQuery]Records{
		{"db.corp.example.com", recordSRV}: {SRV: []*net.SRV{{Target: "db.corp.example.com.", Port: 7}}},
		{"db.corp.example.com", recordTXT}: {TXT: [][]byte{[]byte("a=b")}},
		{"db", recordTXT}:                  {},
	} {
		got, err := query.Ask(t.Context(), r)
		require.NoError(t, err)
		assert.Equal(t, want, got, query)
	}
}
