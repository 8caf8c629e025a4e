package gateway

import (
	"encoding/binary"
	"io"
	"net"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

const (
	dnsTTL        = 60 // seconds; the address itself outlives it
	maxQueryBytes = 4096
)

// answer returns the reply to a DNS query, or nil for none. No query is ever
// forwarded, so DNS carries nothing out.
func (n *Network) answer(query []byte) []byte {
	var parser dnsmessage.Parser
	header, err := parser.Start(query)
	e := event{Kind: api.EventDNS}
	if err != nil || header.Response || len(query) > maxQueryBytes {
		n.audit.record(e.decided(refusal("not a DNS query")))
		return nil
	}
	reply := dnsmessage.Message{Header: dnsmessage.Header{
		ID: header.ID, OpCode: header.OpCode, Response: true, Authoritative: true,
		RecursionDesired: header.RecursionDesired, RecursionAvailable: true,
	}}
	var d policy.Decision
	if question, err := parser.Question(); err != nil || parser.SkipQuestion() != dnsmessage.ErrSectionDone { //nolint:errorlint // never wrapped
		reply.RCode, d = dnsmessage.RCodeFormatError, refusal("not a DNS query with one question")
	} else {
		reply.Questions = []dnsmessage.Question{question}
		e.Host = strings.ToLower(strings.TrimSuffix(question.Name.String(), "."))
		d = n.resolve(&reply, question)
	}
	n.audit.record(e.decided(d))
	packed, err := reply.Pack()
	if err != nil {
		return nil
	}
	return packed
}

func (n *Network) resolve(reply *dnsmessage.Message, q dnsmessage.Question) policy.Decision {
	if d := n.lookups.take(); !d.Allowed {
		reply.RCode = dnsmessage.RCodeServerFailure
		return d
	}
	defer n.lookups.give()
	if reply.OpCode != 0 || q.Class != dnsmessage.ClassINET {
		reply.RCode = dnsmessage.RCodeNotImplemented
		return refusal("not an ordinary DNS query")
	}
	d := refusal("not a host name")
	name, ok := policy.Name(q.Name.String())
	if ok {
		d = n.currentRules().Lookup(name)
	}
	// Other types get an empty success, since musl takes an error for AAAA to
	// mean that the name has no A record either.
	if !d.Allowed {
		reply.RCode = dnsmessage.RCodeNameError
	} else if q.Type == dnsmessage.TypeA {
		addr, err := n.names.Address(name)
		if err != nil {
			n.audit.record(event{Host: name}.failed(err.Error()))
			reply.RCode = dnsmessage.RCodeServerFailure
			return d
		}
		reply.Answers = []dnsmessage.Resource{{
			Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class, TTL: dnsTTL},
			Body:   &dnsmessage.AResource{A: addr.As4()},
		}}
	}
	return d
}

// serveDNS answers over TCP, where each message follows its length.
func (n *Network) serveDNS(c net.Conn) {
	for {
		_ = c.SetDeadline(time.Now().Add(helloTimeout))
		var size uint16
		if binary.Read(c, binary.BigEndian, &size) != nil || size > maxQueryBytes {
			return
		}
		query := make([]byte, size)
		if _, err := io.ReadFull(c, query); err != nil {
			return
		}
		reply := n.answer(query)
		if reply == nil {
			return
		}
		if _, err := c.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...)); err != nil {
			return
		}
	}
}
