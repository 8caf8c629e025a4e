package policy

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/idna"
)

const (
	nameBytes    = "abcdefghijklmnopqrstuvwxyz0123456789-_."
	methodBytes  = "ABCDEFGHIJKLMNOPQRSTUVWXYZ-_"
	maxNameBytes = 253
	maxLabel     = 63
	maxMethod    = 32
)

// Name returns the form of a host name that a Matcher takes: lower case, with
// no trailing dot. It is for names off the wire, so it takes ASCII only, and it
// refuses anything that a resolver could read as an address.
func Name(s string) (name string, ok bool) {
	s = strings.TrimSuffix(s, ".")
	if len(s) > maxNameBytes || !isASCII(s) {
		return "", false
	}
	s = strings.ToLower(s)
	if strings.Trim(s, nameBytes) != "" || endsInNumber(s) {
		return "", false
	}
	for label := range strings.SplitSeq(s, ".") {
		if label == "" || len(label) > maxLabel || label[0] == '-' {
			return "", false
		}
	}
	return s, true
}

func isASCII(s string) bool {
	return !strings.ContainsFunc(s, func(r rune) bool { return r >= utf8.RuneSelf })
}

// endsInNumber spots what inet_aton(3) accepts: 2130706433, 0x7f.1, 0177.0.0.1.
func endsInNumber(s string) bool {
	last := s[strings.LastIndexByte(s, '.')+1:]
	if hex, ok := strings.CutPrefix(last, "0x"); ok {
		return strings.Trim(hex, "0123456789abcdef") == ""
	}
	return last != "" && strings.Trim(last, "0123456789") == ""
}

// parsePrefix reads an address or a CIDR range.
func parsePrefix(s string) (netip.Prefix, bool) {
	if s == "" || !strings.Contains(s, ":") && (s[0] < '0' || s[0] > '9') {
		return netip.Prefix{}, false
	}
	if strings.Contains(s, "/") {
		p, err := netip.ParsePrefix(s)
		return p, err == nil
	}
	a, err := netip.ParseAddr(s)
	return netip.PrefixFrom(a, a.BitLen()), err == nil && a.Zone() == ""
}

func prefixText(p netip.Prefix) string {
	if p.IsSingleIP() {
		return p.Addr().String()
	}
	return p.String()
}

// clean checks a rule and returns its one canonical form, which shares no
// memory with r. Text and the Go API both come through here.
func clean(r Rule, deny bool) (Rule, error) {
	var err error
	r.Protocol = strings.ToLower(r.Protocol)
	if r.Protocol != "" && r.Protocol != "tcp" && r.Protocol != "udp" {
		return r, fmt.Errorf("unknown protocol %q; use tcp or udp", r.Protocol)
	}
	if r.Ports, err = cleanPorts(r.Ports); err != nil {
		return r, err
	}
	if r.Methods, err = cleanList(r.Methods, cleanMethod); err != nil {
		return r, err
	}
	if r.Paths, err = cleanList(r.Paths, cleanPath); err != nil {
		return r, err
	}
	if slices.Contains(r.Paths, "/") {
		r.Paths = nil
	}
	if deny && (r.Internal || r.PassThrough) {
		return r, errors.New("internal and passthrough belong on allow rules; remove them")
	}
	if prefix, ok := parsePrefix(r.Host); ok {
		err = cleanAddress(&r, prefix, deny)
	} else {
		err = cleanName(&r, deny)
	}
	if err == nil && len(r.String()) > MaxRuleBytes {
		err = fmt.Errorf("longer than %d bytes; split it into several rules", MaxRuleBytes)
	}
	return r, err
}

func isLimited(r *Rule) bool { return len(r.Methods) > 0 || len(r.Paths) > 0 }

func cleanAddress(r *Rule, p netip.Prefix, deny bool) error {
	if p != p.Masked() {
		return fmt.Errorf("could mean one address or a range; write %s or %s", p.Addr(), p.Masked())
	}
	if v4 := unwrap(p.Addr()); v4.Is4() && p.Addr().Is6() && p.Bits() >= 96 {
		p = netip.PrefixFrom(v4, p.Bits()-96)
	}
	switch {
	case isLimited(r):
		return errors.New("traffic to an address is not inspected, so methods and paths cannot be enforced; use a name")
	case r.Internal || r.PassThrough:
		return errors.New("internal and passthrough are for names; an address needs neither")
	case p.Addr().Is6() && !deny:
		return errors.New("a sandbox has no IPv6 of its own; allow the host by name, which may resolve to IPv6")
	}
	r.Host = prefixText(p)
	return nil
}

func cleanName(r *Rule, deny bool) (err error) {
	if r.Host, err = cleanHost(r.Host); err != nil {
		return err
	}
	switch {
	case r.Host == Public && deny:
		return errors.New("public cannot be denied; leave it out, or deny 0.0.0.0/0 and [::/0]")
	case r.Host == Public && r.Internal:
		return errors.New("public cannot be internal; name the internal hosts")
	case r.Protocol == "udp":
		return errors.New("UDP is allowed and denied by address only; use an address or a range")
	case r.Protocol == "tcp" && r.Host == Public:
		return errors.New("public takes no protocol; for TCP by address, use tcp://0.0.0.0/0")
	case r.Protocol == "tcp" && !deny && !r.PassThrough:
		return errors.New("a name carries HTTP and HTTPS only; drop tcp://, or add passthrough for other protocols")
	case r.PassThrough && isLimited(r):
		return errors.New("passthrough traffic is not inspected, so methods and paths cannot be enforced; drop one or the other")
	}
	r.Protocol = ""
	return nil
}

func cleanHost(host string) (string, error) {
	name, wild := strings.CutPrefix(host, "*.")
	switch {
	case host == "":
		return "", errors.New("no host; give a name, an address or a range")
	case host == "*":
		return "", errors.New(`for the whole public internet, write "public"`)
	case strings.Contains(name, "*"):
		return "", errors.New("* stands only for whole leading labels, as in *.example.com")
	case strings.HasPrefix(host, "."):
		return "", errors.New("a leading dot could mean the name or those below it; write example.com, *.example.com or both")
	case !utf8.ValidString(name):
		return "", errors.New("the name is not UTF-8; save it as UTF-8 or use its xn-- form")
	}
	if !isASCII(name) {
		var err error
		profile := idna.New(idna.MapForLookup(), idna.BidiRule(), idna.StrictDomainName(false))
		if name, err = profile.ToASCII(name); err != nil {
			return "", fmt.Errorf("not a valid international name: %w", err)
		}
	}
	clean, ok := Name(name)
	switch {
	case !ok && endsInNumber(strings.ToLower(strings.TrimSuffix(name, "."))):
		return "", errors.New("not a valid address or range; write four decimal numbers without leading zeros, as in 192.0.2.1 or 192.0.2.0/24")
	case !ok:
		return "", errors.New("not a host name, an address or a range; give one for each rule")
	case wild:
		return "*." + clean, nil
	case clean == "localhost":
		return "", errors.New("localhost is the sandbox itself; to reach the host, allow one of its other addresses")
	case clean == Public && !strings.EqualFold(host, Public):
		return "", errors.New(`could mean a host or the public internet; for the latter, write "public"`)
	}
	return clean, nil
}

func cleanPorts(ports []PortRange) ([]PortRange, error) {
	ports = slices.Clone(ports)
	for i, p := range ports {
		if p.Last == 0 {
			ports[i].Last = p.First
		}
		if p.First == 0 || ports[i].Last < p.First {
			return nil, fmt.Errorf("bad ports %s; ports run from 1 to 65535, lowest first", p)
		}
	}
	return mergePorts(ports), nil
}

// mergePorts sorts ports in place and joins those that touch.
func mergePorts(ports []PortRange) []PortRange {
	slices.SortFunc(ports, func(a, b PortRange) int { return cmp.Compare(a.First, b.First) })
	var out []PortRange
	for _, p := range ports {
		if n := len(out) - 1; n >= 0 && int(p.First) <= int(out[n].Last)+1 {
			out[n].Last = max(out[n].Last, p.Last)
		} else {
			out = append(out, p)
		}
	}
	return out
}

func cleanList(items []string, clean func(string) (string, error)) ([]string, error) {
	var out []string
	for _, item := range items {
		item, err := clean(item)
		if err != nil {
			return nil, err
		}
		out = append(out, item)
	}
	slices.Sort(out)
	return slices.Compact(out), nil
}

func cleanMethod(m string) (string, error) {
	upper := strings.ToUpper(m)
	if m == "" || len(m) > maxMethod || !isASCII(m) || strings.Trim(upper, methodBytes) != "" {
		return "", fmt.Errorf("%q is not an HTTP method; write them as in methods=GET,HEAD", m)
	}
	return upper, nil
}
