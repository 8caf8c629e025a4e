// Package policy says where a sandbox may connect. It reads rules as people
// type them ([ParseAllow], [ParseFile]), compiles them into an immutable
// [Matcher], and classifies addresses ([Classify]). It sends no packets.
//
// Rules come from the operator and are trusted to mean what they say; one that
// could mean two things is refused. Everything put to a Matcher comes from the
// guest or from DNS, and is hostile.
//
// Nothing is allowed by default. Allow rules add up, and a deny rule wins over
// all of them, so order never matters.
package policy

import (
	"errors"
	"strconv"
	"strings"
)

// Limits on a policy. Anything past them is refused.
const (
	MaxRules      = 20_000  // allow and deny rules together
	MaxPortRanges = 50_000  // ports and port ranges in all rules together
	MaxRuleBytes  = 4096    // the text of one rule
	MaxFileBytes  = 8 << 20 // a policy file
)

// Public is the Host of a rule that allows the public internet: every name
// with a dot in it and every public address, on every port unless the rule
// lists some. Ports 80 and 443 of a name are inspected, and the rest pass
// through. If the rule limits methods or paths, or the policy denies any name,
// it allows inspected names only, since any other way out would avoid the limit.
const Public = "public"

// WebSocket stands for a WebSocket handshake among a rule's Methods. It is not
// a GET, because it lets the guest write.
const WebSocket = "WEBSOCKET"

// ErrInvalid is wrapped by every error about a rule or a policy.
var ErrInvalid = errors.New("invalid network policy")

// Policy is a sandbox's rules. The zero value allows nothing.
type Policy struct {
	Allow []Rule `json:"allow,omitempty"`
	Deny  []Rule `json:"deny,omitempty"`
}

// Rule describes some traffic. Only Host is required.
type Rule struct {
	// Host is a name, "*.example.com" for every name below example.com at any
	// depth, an address, a CIDR range, or "public".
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
	// PassThrough relays an allowed name's bytes without reading them.
	PassThrough bool `json:"passthrough,omitempty"`
}

// PortRange is the ports from First to Last. A zero Last means First alone.
type PortRange struct {
	First uint16 `json:"first"`
	Last  uint16 `json:"last,omitempty"`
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

// Flag returns the --allow flag for the rule, quoted for a POSIX shell. It
// returns "" if the rule is not valid, so its fields may come from the guest.
func (r Rule) Flag() string {
	r, err := r.clean(false)
	if err != nil {
		return ""
	}
	text := r.String()
	if strings.Trim(text, nameBytes+":/,") != "" {
		text = "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
	}
	return "--allow " + text
}

// IsName reports whether a rule in canonical form is for a name or a wildcard,
// and not for addresses or the public internet.
func (r Rule) IsName() bool {
	_, isAddress := parsePrefix(r.Host)
	return !isAddress && r.Host != Public
}
