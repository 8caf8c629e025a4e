package bulkhead

import (
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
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

// String returns the rule as [ParseAllow] and [ParseDeny] take it.
func (r Rule) String() string { return r.internal().String() }

// Secret is a value that the gateway adds to the headers of TLS requests, wherever
// it finds the placeholder that the guest holds.
type Secret struct {
	// Name is the environment variable that holds the placeholder.
	Name string `json:"name"`
	// Value is from 8 bytes to 16 KiB. It is left out when a Secret is printed or marshalled.
	Value string `json:"-"`
	// Hosts says where the value may go, as [ParseAllow] takes rules for names, with
	// any ports, methods and paths. The policy must allow those hosts too.
	Hosts []string `json:"hosts"`
	// Headers says which request headers may carry it, and "*" means any. The default is
	// those that are known to carry credentials, such as Authorization and X-Api-Key.
	Headers []string `json:"headers,omitempty"`
	// Expires is when requests stop getting it. The default is never.
	Expires time.Time `json:"expires,omitzero"`
	// Unscrubbed leaves its hosts' responses unsearched for it, so a server that repeats
	// it gives it to the guest. That allows a value of under 8 bytes, ranges and any compression.
	Unscrubbed bool `json:"unscrubbed,omitempty"`
}

// Placeholder returns what the guest holds. It depends on Name alone.
func (s Secret) Placeholder() string { return gateway.Placeholder(s.Name) }

// Format prints the name alone, for every verb.
func (s Secret) Format(f fmt.State, verb rune) { gateway.Secret(s).Format(f, verb) }

// ParseAllow reads an allow rule:
//
//	[SCHEME://]HOST[:PORTS][/PATH] [methods=M,M] [path=/P]... [internal] [passthrough]
//
// SCHEME is http or https, which imply their port, or tcp or udp. PORTS is a list
// such as 443,8000-8099, or * for all. A rule that could mean two things is
// [ErrInvalid].
func ParseAllow(text string) (Rule, error) {
	r, err := policy.ParseAllow(text)
	return ruleOf(r), invalidPolicy(err)
}

// ParseDeny reads a deny rule. It differs from [ParseAllow] in that a URL's scheme
// implies no port: a denied site is denied on all of them.
func ParseDeny(text string) (Rule, error) {
	r, err := policy.ParseDeny(text)
	return ruleOf(r), invalidPolicy(err)
}

// ParsePolicy reads a file of up to 8 MiB, whose lines are "allow RULE", "deny RULE"
// and comments after #. An error gives name and the line.
func ParsePolicy(name string, r io.Reader) (Policy, error) {
	p, err := policy.ParseFile(name, r)
	if err != nil {
		return Policy{}, invalidPolicy(err)
	}
	return policyOf(&p), nil
}

// policyError is [ErrInvalid] in words that say so already.
type policyError struct{ error }

func (e policyError) Unwrap() []error { return []error{ErrInvalid, e.error} }

func invalidPolicy(err error) error {
	if err == nil {
		return nil
	}
	return policyError{err}
}

// storedPolicy is a Policy without its secrets.
type storedPolicy = policy.Policy

type compiledPolicy struct {
	stored  *storedPolicy
	secrets []Secret
	rules   *gateway.Rules
}

// compilePolicy returns nil for nil. The result shares nothing with p.
func compilePolicy(p *Policy) (*compiledPolicy, error) {
	if p == nil {
		return nil, nil
	}
	stored := &storedPolicy{Allow: convertEach(p.Allow, Rule.internal), Deny: convertEach(p.Deny, Rule.internal)}
	rules, err := gateway.Compile(*stored, convertEach(p.Secrets, func(s Secret) gateway.Secret { return gateway.Secret(s) }))
	if err != nil {
		return nil, invalidPolicy(err)
	}
	return &compiledPolicy{stored, convertEach(p.Secrets, Secret.clone), rules}, nil
}

func policyOf(stored *storedPolicy) Policy {
	if stored == nil {
		return Policy{}
	}
	return Policy{Allow: convertEach(stored.Allow, ruleOf), Deny: convertEach(stored.Deny, ruleOf)}
}

func (s Secret) clone() Secret {
	s.Hosts, s.Headers = slices.Clone(s.Hosts), slices.Clone(s.Headers)
	return s
}

func (r Rule) internal() policy.Rule {
	return policy.Rule{
		Host: r.Host, Protocol: r.Protocol, Methods: slices.Clone(r.Methods), Paths: slices.Clone(r.Paths), Internal: r.Internal, PassThrough: r.PassThrough,
		Ports: convertEach(r.Ports, func(p PortRange) policy.PortRange { return policy.PortRange(p) }),
	}
}

func ruleOf(r policy.Rule) Rule {
	return Rule{
		Host: r.Host, Protocol: r.Protocol, Methods: slices.Clone(r.Methods), Paths: slices.Clone(r.Paths), Internal: r.Internal, PassThrough: r.PassThrough,
		Ports: convertEach(r.Ports, func(p policy.PortRange) PortRange { return PortRange(p) }),
	}
}

func convertEach[From, To any](list []From, convert func(From) To) (out []To) {
	out = slices.Grow(out, len(list))
	for _, item := range list {
		out = append(out, convert(item))
	}
	return out
}
