package gateway

import (
	"context"
	"errors"
	"net"
	"slices"
	"strings"

	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/net/publicsuffix"

	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

const (
	recordSRV, recordTXT = "SRV", "TXT"

	maxRecordLookups = 64  // at once, for one sandbox
	maxTXTString     = 255 // a longer record has several
)

// services may be looked up at any allowed name. A label of the guest's own choice would carry
// its data to the name's servers, so this is a list and no pattern.
var services = []string{
	"_mongodb", "_postgresql", "_ldap", "_ldaps", "_kerberos", "_etcd-client", "_etcd-client-ssl",
	"_imap", "_imaps", "_submission", "_submissions", "_caldavs", "_carddavs", "_sip", "_sips",
	"_xmpp-client", "_xmpps-client", "_xmpp-server", "_matrix-fed",
}

// webServices have no records. apt would follow one, and send its request on a connection to
// another name, which inspection refuses.
var webServices = []string{"_http", "_https"}

// RecordQuery asks for the SRV or TXT records of a name from [policy.Name].
type RecordQuery struct{ Name, Kind string }

// Records answers a RecordQuery.
type Records struct {
	SRV []*net.SRV
	TXT [][]byte
}

// recordResolver is the part of *net.Resolver that a [setup.Resolver] may have too.
type recordResolver interface {
	LookupSRV(ctx context.Context, service, proto, name string) (string, []*net.SRV, error)
	LookupTXT(ctx context.Context, name string) ([]string, error)
}

// Ask finds nothing if the name has no such records, or the resolver knows only addresses.
func (q RecordQuery) Ask(ctx context.Context, resolver setup.Resolver) (found Records, err error) {
	r, able := resolver.(recordResolver)
	if !able {
		return found, nil
	}
	rooted := q.Name + "." // or the host's search domains would make other names of it
	if q.Kind == recordSRV {
		_, found.SRV, err = r.LookupSRV(ctx, "", "", rooted)
	} else {
		var texts []string
		texts, err = r.LookupTXT(ctx, rooted)
		for _, text := range texts {
			found.TXT = append(found.TXT, []byte(text))
		}
	}
	if failure, ok := errors.AsType[*net.DNSError](err); ok && failure.IsNotFound {
		return Records{}, nil
	}
	return found, err
}

// recordKind returns "" for the types that the gateway answers by itself.
func recordKind(t dnsmessage.Type) string {
	switch t {
	case dnsmessage.TypeSRV:
		return recordSRV
	case dnsmessage.TypeTXT:
		return recordTXT
	}
	return ""
}

// service splits the name in an SRV query such as _mongodb._tcp.example.com.
func (q RecordQuery) service() (service, host string) {
	service, host, found := strings.Cut(q.Name, "._tcp.")
	if !found || q.Kind != recordSRV {
		return "", q.Name
	}
	return service, host
}

func (q RecordQuery) decide(r *Rules) policy.Decision {
	isDenied := func(d policy.Decision) bool { return !d.Allowed && d.Rule != policy.Default }
	service, host := q.service()
	d, ofHost := r.Lookup(q.Name), r.Lookup(host)
	listed := slices.Contains(services, service) || slices.Contains(webServices, service)
	switch {
	case isDenied(d):
	case isDenied(ofHost):
		d = ofHost
	case listed && (!d.Allowed || d.AsPublic && ofHost.Allowed):
		d = ofHost
	}
	if d.AsPublic && !hasPublicSuffix(q.Name) {
		// The host's resolver knows its own network too, as in cluster.local.
		d = refusal("the name is not on the public internet")
		d.Flag = policy.Flag(policy.Rule{Host: q.Name})
	}
	return d
}

func hasPublicSuffix(name string) bool {
	suffix, icann := publicsuffix.PublicSuffix(name)
	return (icann || strings.Contains(suffix, ".")) && !strings.HasSuffix(name, ".arpa")
}

// resolveRecords leaves the wait for the host's resolver to reply.fetch.
func (n *Network) resolveRecords(reply *dnsReply, q RecordQuery) policy.Decision {
	d := q.decide(n.currentRules())
	if !d.Allowed {
		reply.RCode = dnsmessage.RCodeNameError
		return d
	}
	if service, _ := q.service(); slices.Contains(webServices, service) {
		return d
	}
	if over := n.recordLookups.take(); !over.Allowed {
		reply.RCode = dnsmessage.RCodeServerFailure
		return over
	}
	reply.fetch = func() {
		defer n.recordLookups.give()
		ctx, cancel := context.WithTimeout(n.ctx, dialTimeout)
		defer cancel()
		found, err := n.gateway.records(ctx, q)
		if err != nil {
			n.audit.record(event{Host: q.Name, Record: q.Kind}.failed("the name does not resolve: " + err.Error()))
			reply.RCode = dnsmessage.RCodeServerFailure
			return
		}
		found.addTo(reply)
	}
	return d
}

// addTo opens nothing: the guest must look up a target like any other name.
func (r Records) addTo(reply *dnsReply) {
	for _, srv := range r.SRV {
		if srv == nil {
			continue
		}
		if target, err := dnsmessage.NewName(strings.TrimSuffix(srv.Target, ".") + "."); err == nil {
			reply.add(&dnsmessage.SRVResource{Priority: srv.Priority, Weight: srv.Weight, Port: srv.Port, Target: target})
		}
	}
	for _, text := range r.TXT {
		var pieces []string
		for len(text) > maxTXTString {
			pieces, text = append(pieces, string(text[:maxTXTString])), text[maxTXTString:]
		}
		reply.add(&dnsmessage.TXTResource{TXT: append(pieces, string(text))})
	}
}
