package api

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// Policy says what a sandbox may reach. The zero value allows nothing. Allow
// rules add up and a deny rule wins, so order never matters. It holds up to 20,000
// rules and 256 secrets.
//
// The host itself, loopback, link-local and private addresses stay closed, also
// behind an allowed name, unless a rule names them.
type Policy struct {
	Allow []Rule `json:"allow,omitempty"`
	Deny  []Rule `json:"deny,omitempty"`
	// Secrets are put into requests by the gateway, and never enter the guest. They
	// reach no disk and no snapshot, so a sandbox that is created from a snapshot
	// must be given them again.
	Secrets []Secret `json:"-"`
}

// Rule describes some traffic. Only Host is required.
type Rule struct {
	// Host is a name, "*.example.com" for every name below example.com at any
	// depth, an address, a CIDR range, or "public" for the public internet.
	Host string `json:"host"`
	// Ports defaults to 80 and 443 where a name is allowed, and otherwise to all.
	Ports []PortRange `json:"ports,omitempty"`
	// Protocol narrows an address or range to "tcp" or "udp"; the default is
	// both. Names are reached over TCP only.
	Protocol string `json:"protocol,omitempty"`
	// Methods narrows a name to these HTTP methods. "WEBSOCKET" counts as one.
	Methods []string `json:"methods,omitempty"`
	// Paths narrows a name to these URL paths and everything below them.
	Paths []string `json:"paths,omitempty"`
	// Internal lets an allowed name resolve to a private address, without
	// opening that address to anything else.
	Internal bool `json:"internal,omitempty"`
	// PassThrough relays an allowed name's bytes without reading them, so the guest
	// may reach other sites that share its address.
	PassThrough bool `json:"passthrough,omitempty"`
}

// PortRange is the ports from First to Last. A zero Last means First alone.
type PortRange struct {
	First uint16 `json:"first"`
	Last  uint16 `json:"last,omitempty"`
}

// Secret is a value that the gateway adds to TLS requests, in place of the placeholder
// that the guest holds. By default it goes only in headers.
type Secret struct {
	// Name is the environment variable that holds the placeholder.
	Name string `json:"name"`
	// Value is from 8 bytes to 16 KiB. It is left out when a Secret is printed or marshalled.
	Value string `json:"-"`
	// Hosts says where the value may go, as --allow takes rules for names, with
	// any ports, methods and paths. The policy must allow those hosts too.
	Hosts []string `json:"hosts"`
	// Headers says which request headers may carry it, and "*" means any. The default is
	// those that are known to carry credentials, such as Authorization and X-Api-Key.
	Headers []string `json:"headers,omitempty"`
	// Query names the parameters of a URL's query that may carry it, as their whole
	// value. "*" means any.
	Query []string `json:"query,omitempty"`
	// Body is the same for the fields of a form or of JSON, where "a.b" is the member b of a.
	Body []string `json:"body,omitempty"`
	// AWS makes it a part of AWS credentials: "key-id", "secret-key" or "session-token". The
	// guest signs with the placeholders, and the gateway signs again. The default goes by the names
	// AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN, unless Headers, Query or Body is set.
	AWS string `json:"aws,omitempty"`
	// Expires is when requests stop getting it. The default is never.
	Expires time.Time `json:"expires,omitzero"`
	// Unscrubbed leaves its hosts' responses unsearched for it, so a server that repeats
	// it gives it to the guest. That allows a value of under 8 bytes, ranges and any compression.
	Unscrubbed bool `json:"unscrubbed,omitempty"`
}

// String returns "443" or "8000-8099".
func (p PortRange) String() string {
	if p.Last == 0 || p.Last == p.First {
		return strconv.Itoa(int(p.First))
	}
	return strconv.Itoa(int(p.First)) + "-" + strconv.Itoa(int(p.Last))
}

// String returns the rule as --allow and policy files take it.
func (r Rule) String() string {
	var b strings.Builder
	if r.Protocol != "" {
		b.WriteString(r.Protocol + "://")
	}
	if strings.Contains(r.Host, ":") {
		b.WriteString("[" + r.Host + "]")
	} else {
		b.WriteString(r.Host)
	}
	separator := ":"
	for _, p := range r.Ports {
		b.WriteString(separator + p.String())
		separator = ","
	}
	if len(r.Methods) > 0 {
		b.WriteString(" methods=" + strings.Join(r.Methods, ","))
	}
	for _, p := range r.Paths {
		b.WriteString(" path=" + p)
	}
	if r.Internal {
		b.WriteString(" internal")
	}
	if r.PassThrough {
		b.WriteString(" passthrough")
	}
	return b.String()
}

// Format prints the name alone, for every verb.
func (s Secret) Format(f fmt.State, _ rune) { _, _ = fmt.Fprintf(f, "secret %q", s.Name) }
