package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// Matcher is a compiled policy. It is immutable, so sandboxes may share one.
// The names that its methods take must have come from [Name].
type Matcher struct {
	names      map[string][]*rule // by Host: "example.com", "*.example.com" or "public"
	ranges     map[netip.Prefix][]*rule
	lengths    []int // the prefix lengths in ranges, longest first
	deniesName bool
	rules      int
	portRanges int
}

type rule struct {
	Rule
	deny  bool
	text  string      // "allow example.com"
	ports []PortRange // Ports, or the default
	paths []path
}

func (r *rule) hasPort(port uint16) bool {
	return slices.ContainsFunc(r.ports, func(p PortRange) bool { return p.First <= port && port <= p.Last })
}

// Compile checks p and compiles it. Rules need not be in canonical form.
func Compile(p Policy) (*Matcher, error) {
	m := newMatcher()
	for i, list := range [][]Rule{p.Allow, p.Deny} {
		for _, r := range list {
			cleaned, err := clean(r, i == 1)
			if err == nil {
				err = m.add(cleaned, i == 1)
			}
			if err != nil {
				return nil, fmt.Errorf("%w: rule %s: %w", ErrInvalid, quote(r.String()), err)
			}
		}
	}
	for _, r := range m.names[Public] {
		if m.opensAddresses(r) {
			m.addRange(netip.PrefixFrom(netip.IPv4Unspecified(), 0), r)
		}
	}
	return m, nil
}

// opensAddresses reports whether r is a plain [Public]. Inspection contains nothing under
// one, since the guest could dial the address instead.
func (m *Matcher) opensAddresses(r *rule) bool {
	return r.Host == Public && !m.deniesName && !isLimited(&r.Rule)
}

func newMatcher() *Matcher {
	return &Matcher{names: map[string][]*rule{}, ranges: map[netip.Prefix][]*rule{}}
}

// add takes a clean rule.
func (m *Matcher) add(clean Rule, deny bool) error {
	r := &rule{Rule: clean, deny: deny, text: "allow " + clean.String(), ports: clean.Ports}
	if deny {
		r.text = "deny " + clean.String()
	}
	prefix, isAddress := parsePrefix(r.Host)
	if len(r.ports) == 0 {
		r.ports = allPorts()
		if !deny && !isAddress && r.Host != Public {
			r.ports = []PortRange{{First: 80, Last: 80}, {First: 443, Last: 443}}
		}
	}
	m.rules++
	if m.rules > MaxRules {
		return fmt.Errorf("the policy has more than %d rules; use wildcards and ranges", MaxRules)
	}
	m.portRanges += len(r.ports)
	if m.portRanges > MaxPortRanges {
		return fmt.Errorf("the policy lists more than %d ports; use port ranges", MaxPortRanges)
	}
	if isAddress {
		m.addRange(prefix, r)
		return nil
	}
	for _, text := range r.Paths {
		p, _ := readPath(text)
		r.paths = append(r.paths, p)
	}
	for _, other := range m.names[r.Host] {
		if r.PassThrough != other.PassThrough && !deny && !other.deny && overlap(r.ports, other.ports) {
			return fmt.Errorf("%q covers the same port, and only one of them is passthrough; give them different ports", other.text)
		}
	}
	m.names[r.Host] = append(m.names[r.Host], r)
	m.deniesName = m.deniesName || deny
	return nil
}

func (m *Matcher) addRange(p netip.Prefix, r *rule) {
	m.ranges[p] = append(m.ranges[p], r)
	if !slices.Contains(m.lengths, p.Bits()) {
		m.lengths = append(m.lengths, p.Bits())
		slices.SortFunc(m.lengths, func(a, b int) int { return b - a })
	}
}

// overlap takes sorted ranges.
func overlap(a, b []PortRange) bool {
	for len(a) > 0 && len(b) > 0 {
		switch {
		case a[0].Last < b[0].First:
			a = a[1:]
		case b[0].Last < a[0].First:
			b = b[1:]
		default:
			return true
		}
	}
	return false
}

// forName returns the rules that cover name, the most specific first.
func (m *Matcher) forName(name string) []*rule {
	var rules []*rule
	if name != Public {
		rules = append(rules, m.names[name]...)
	}
	for _, parent, ok := strings.Cut(name, "."); ok; _, parent, ok = strings.Cut(parent, ".") {
		rules = append(rules, m.names["*."+parent]...)
	}
	// A name without a dot would be tried in the host's search domains.
	if strings.Contains(name, ".") {
		rules = append(rules, m.names[Public]...)
	}
	return rules
}

// Span is a block of IPv4 destinations.
type Span struct {
	Prefix   netip.Prefix
	Protocol string // "tcp", "udp", or "" for both
	Ports    []PortRange
}

// Tier is a set of spans with one verdict.
type Tier struct {
	Allow bool
	Spans []Span
}

// Tiers returns the policy's IPv4 address rules for a packet filter: the first
// tier that holds a destination decides, and one that none holds is denied.
// That agrees with [Matcher.Address], except that tiers know nothing of the
// host's own addresses. The caller must not change the spans.
func (m *Matcher) Tiers() []Tier {
	const denied, single, metadata, named, closed, broad = 0, 1, 2, 3, 4, 5
	tiers := []Tier{single: {Allow: true}, named: {Allow: true}, broad: {Allow: true}}
	for prefix, rules := range m.ranges {
		if !prefix.Addr().Is4() {
			continue
		}
		tier := broad
		if prefix.IsSingleIP() {
			tier = single
		} else if slices.ContainsFunc(blocks(), func(b block) bool {
			return b.class != ClassPublic && b.prefix.Bits() <= prefix.Bits() && b.prefix.Contains(prefix.Addr())
		}) {
			tier = named
		}
		for _, r := range rules {
			t := &tiers[tier]
			if r.deny {
				t = &tiers[denied]
			}
			t.Spans = append(t.Spans, Span{prefix, r.Protocol, r.ports})
		}
	}
	for _, b := range blocks() {
		inside := func(s Span) bool { return s.Prefix.Overlaps(b.prefix) }
		tier := closed
		if b.class == ClassMetadata && slices.ContainsFunc(tiers[named].Spans, inside) {
			tier = metadata
		} else if b.class == ClassPublic || !slices.ContainsFunc(tiers[broad].Spans, inside) {
			continue
		}
		tiers[tier].Spans = append(tiers[tier].Spans, Span{Prefix: b.prefix, Ports: allPorts()})
	}
	return slices.DeleteFunc(tiers, func(t Tier) bool { return len(t.Spans) == 0 })
}

// NamePorts returns the TCP ports on which any name is allowed.
func (m *Matcher) NamePorts() []PortRange {
	var ports []PortRange
	for _, rules := range m.names {
		for _, r := range rules {
			if !r.deny {
				ports = append(ports, r.ports...)
			}
		}
	}
	return mergePorts(ports)
}
