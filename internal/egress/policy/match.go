package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// Default is the Rule of a decision that no rule made.
const Default = "default"

// Decision is a Matcher's answer.
type Decision struct {
	Allowed bool
	Rule    string // the rule that decided, such as "deny *.example.com", or Default
	Reason  string // why it is denied, as a phrase
	Flag    string // the --allow flag that would allow it; "" if none can

	PassThrough bool // an allowed name's bytes are to be relayed unread
	Internal    bool // an allowed name may resolve to a private address
	Limited     bool // methods or paths are limited on this name and port
	AsPublic    bool // only [Public] gives the name an address, or passes it through
}

func deniedBy(r *rule) Decision {
	return Decision{Rule: r.text, Reason: "a deny rule covers it"}
}

func deniedByDefault(reason string, remedy Rule) Decision {
	return Decision{Rule: Default, Reason: reason, Flag: Flag(remedy)}
}

// NameRule returns the plainest rule that allows name on port.
func NameRule(name string, port uint16) Rule {
	if name == Public {
		return Rule{} // A host of that name must not suggest the whole internet.
	}
	if IsWebPort(port) {
		return Rule{Host: name}
	}
	return Rule{Host: name, Ports: []PortRange{{First: port}}}
}

// Lookup decides whether name gets an address.
func (m *Matcher) Lookup(name string) Decision {
	var allow *rule
	for _, r := range m.forName(name) {
		if r.deny && !isLimited(&r.Rule) && r.ports[0] == (PortRange{First: 1, Last: 65535}) {
			return deniedBy(r)
		}
		if !r.deny && allow == nil {
			allow = r
		}
	}
	if allow == nil {
		return deniedByDefault("no rule allows this name", NameRule(name, 443))
	}
	return Decision{Allowed: true, Rule: allow.text, AsPublic: allow.Host == Public}
}

// Connect decides on a TCP connection to name. Unless it passes through, each
// request on it must then be put to Request.
func (m *Matcher) Connect(name string, port uint16) Decision {
	d, _, _ := m.connect(name, port)
	return d
}

func (m *Matcher) connect(name string, port uint16) (d Decision, allows, denies []*rule) {
	for _, r := range m.forName(name) {
		switch {
		case !r.hasPort(port):
			continue
		case r.deny && !isLimited(&r.Rule):
			return deniedBy(r), nil, nil
		case r.deny:
			denies = append(denies, r)
		default:
			allows = append(allows, r)
		}
		d.Internal = d.Internal || r.Internal
		d.Limited = d.Limited || isLimited(&r.Rule)
	}
	if len(allows) == 0 {
		return deniedByDefault(fmt.Sprintf("no rule allows port %d of this name", port), NameRule(name, port)), nil, nil
	}
	if d.Internal {
		// Otherwise a broad rule for public hosts would lift the limits on a private one.
		allows = slices.DeleteFunc(allows, func(r *rule) bool { return !r.Internal })
	}
	first := allows[0]
	d.Allowed, d.Rule = true, first.text
	switch {
	case len(denies) > 0:
		// A deny rule on requests can win only where they are read.
	case first.PassThrough && first.Host != Public:
		d.PassThrough = true
	case slices.ContainsFunc(allows, m.opensAddresses) && !slices.ContainsFunc(allows, limitsItsName):
		d.PassThrough, d.AsPublic = true, true
	}
	return d, allows, denies
}

func limitsItsName(r *rule) bool { return r.Host != Public && isLimited(&r.Rule) }

// IsWebPort reports whether a rule for a name covers port by default.
func IsWebPort(port uint16) bool { return port == 80 || port == 443 }

// Request decides on an HTTP request. The method of a WebSocket handshake is
// [WebSocket], and escapedPath is the path exactly as it will be forwarded.
func (m *Matcher) Request(name string, port uint16, method, escapedPath string) Decision {
	d, allows, denies := m.connect(name, port)
	if !d.Allowed || !d.Limited {
		return d
	}
	p, plain := readPath(escapedPath)
	for _, r := range denies {
		if r.deniesMethod(method) && (len(r.paths) == 0 || !plain ||
			slices.ContainsFunc(r.paths, func(prefix path) bool { return hasPrefix(p.loose, prefix.loose) })) {
			return deniedBy(r)
		}
	}
	for _, r := range allows {
		if (len(r.Methods) == 0 || slices.Contains(r.Methods, method)) && (len(r.paths) == 0 || plain && slices.ContainsFunc(r.paths, p.isSurelyUnder)) {
			d.Rule = r.text
			return d
		}
	}
	remedy := NameRule(name, port)
	remedy.Methods, remedy.Internal = []string{method}, d.Internal
	if _, err := cleanPath(escapedPath); err == nil && !strings.Contains(escapedPath, "*") {
		remedy.Paths = []string{escapedPath}
	}
	denial := Decision{Rule: d.Rule, Reason: "the rule does not cover this method and path"}
	if method == strings.ToUpper(method) {
		denial.Flag = Flag(remedy)
	}
	return denial
}

func (r *rule) deniesMethod(method string) bool {
	method = strings.ToUpper(method)
	return len(r.Methods) == 0 || slices.Contains(r.Methods, method) ||
		method == WebSocket && slices.Contains(r.Methods, "GET")
}

// Resolved decides whether the gateway may dial dst, an address of name.
func (m *Matcher) Resolved(name string, dst Destination) Decision {
	d, allows, _ := m.connect(name, dst.port)
	if !d.Allowed {
		return d
	}
	allow, deny := m.forAddress("tcp", dst)
	private := dst.class == ClassPrivate || dst.class == ClassShared
	switch {
	case deny != nil:
		return deniedBy(deny)
	case dst.class == ClassPublic || allow != nil || private && d.Internal:
		return d
	}
	remedy := addressRule("tcp", dst)
	if private {
		remedy = NameRule(name, dst.port)
		remedy.Internal = true
		remedy.PassThrough = d.PassThrough && (!d.AsPublic || !IsWebPort(dst.port))
		remedy.Methods, remedy.Paths = allows[0].Methods, allows[0].Paths
	}
	return deniedByDefault(fmt.Sprintf("the name resolves to a %s address", dst.class), remedy)
}

// Address decides on "tcp" or "udp" traffic that the guest sends to an address.
func (m *Matcher) Address(protocol string, dst Destination) Decision {
	allow, deny := m.forAddress(protocol, dst)
	switch {
	case deny != nil:
		return deniedBy(deny)
	case allow != nil:
		return Decision{Allowed: true, Rule: allow.text}
	case dst.class == ClassPublic:
		return deniedByDefault("no rule allows this address and port", addressRule(protocol, dst))
	}
	return deniedByDefault(fmt.Sprintf("no rule names this %s address and port", dst.class), addressRule(protocol, dst))
}

func addressRule(protocol string, dst Destination) Rule {
	if dst.class == ClassMetadata {
		return Rule{} // The guest must not be able to prompt anyone to open this.
	}
	return Rule{Host: dst.addr.String(), Protocol: protocol, Ports: []PortRange{{First: dst.port}}}
}

// forAddress finds a deny rule that covers dst, or else the narrowest allow
// rule. A rule opens a closed block only if it lies within that block.
func (m *Matcher) forAddress(protocol string, dst Destination) (allow, deny *rule) {
	for _, bits := range m.lengths {
		var prefix netip.Prefix
		if bits <= dst.addr.BitLen() {
			prefix, _ = dst.addr.Prefix(bits)
		}
		for _, r := range m.ranges[prefix] {
			switch {
			case r.Protocol != "" && r.Protocol != protocol || !r.hasPort(dst.port):
			case r.deny:
				return nil, r
			case allow == nil && bits >= dst.prefix.Bits():
				allow = r
			}
		}
	}
	return allow, nil
}
