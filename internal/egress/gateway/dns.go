package gateway

import (
	"encoding/binary"
	"io"
	"math"
	"net"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

const (
	dnsTTL        = 60 // seconds; the address itself outlives it
	maxQueryBytes = 4096
	// A reply that is too long for UDP tells the guest to ask again over TCP.
	maxUDPReply, maxTCPReply = 512, math.MaxUint16
)

// A dnsReply is the reply to one query. No query is ever forwarded. An address is made up here,
// and for SRV and TXT records the gateway asks a question of its own, with nothing of the guest's
// in it but an allowed name.
type dnsReply struct {
	dnsmessage.Message
	// fetch, if set, must be called once to complete the reply. It waits for the host's resolver.
	fetch func()
}

// pack returns nil if there is nothing to send.
func (r *dnsReply) pack(limit int) []byte {
	if r == nil {
		return nil
	}
	if r.fetch != nil {
		r.fetch()
	}
	packed, err := r.Pack()
	switch {
	case err != nil || len(packed) > maxTCPReply:
		r.RCode = dnsmessage.RCodeServerFailure
	case len(packed) > limit:
		r.Truncated = true
	default:
		return packed
	}
	r.Answers = nil
	packed, _ = r.Pack() // it is nil on an error
	return packed
}

// answer returns nil for what is not a query. It never waits for a server.
func (n *Network) answer(query []byte) *dnsReply {
	var parser dnsmessage.Parser
	header, err := parser.Start(query)
	e := event{Kind: api.EventDNS}
	if err != nil || header.Response || len(query) > maxQueryBytes {
		n.audit.record(e.decided(refusal("not a DNS query")))
		return nil
	}
	reply := &dnsReply{Message: dnsmessage.Message{Header: dnsmessage.Header{
		ID: header.ID, OpCode: header.OpCode, Response: true, Authoritative: true,
		RecursionDesired: header.RecursionDesired, RecursionAvailable: true,
	}}}
	var d policy.Decision
	if question, err := parser.Question(); err != nil || parser.SkipQuestion() != dnsmessage.ErrSectionDone { //nolint:errorlint // never wrapped
		reply.RCode, d = dnsmessage.RCodeFormatError, refusal("not a DNS query with one question")
	} else {
		reply.Questions = []dnsmessage.Question{question}
		e.Host, e.Record = strings.ToLower(strings.TrimSuffix(question.Name.String(), ".")), recordKind(question.Type)
		d = n.resolve(reply, question)
	}
	n.audit.record(e.decided(d))
	return reply
}

func (n *Network) resolve(reply *dnsReply, q dnsmessage.Question) policy.Decision {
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
	if kind := recordKind(q.Type); ok && kind != "" {
		return n.resolveRecords(reply, RecordQuery{name, kind})
	}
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
		reply.add(&dnsmessage.AResource{A: addr.As4()})
	}
	return d
}

func (r *dnsReply) add(body dnsmessage.ResourceBody) {
	q := r.Questions[0]
	r.Answers = append(r.Answers, dnsmessage.Resource{Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class, TTL: dnsTTL}, Body: body})
}

// answerUDP keeps a slow name server from holding up the guest's other datagrams.
func (n *Network) answerUDP(d netfilter.Datagram) {
	reply := n.answer(d.Payload)
	send := func() {
		d.Payload = reply.pack(maxUDPReply)
		if d.Payload != nil {
			_ = n.packets.Send(d) // UDP may lose it.
		}
	}
	if reply != nil && reply.fetch != nil {
		n.workers.Go(send)
	} else {
		send()
	}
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
		reply := n.answer(query).pack(maxTCPReply)
		if reply == nil {
			return
		}
		_ = c.SetDeadline(time.Now().Add(helloTimeout))
		if _, err := c.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...)); err != nil {
			return
		}
	}
}
