package daemon

import (
	"cmp"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// allTraffic is how E2B spells every destination.
const allTraffic = "0.0.0.0/0"

// maxE2BRules keeps the comparison of each allow rule with each deny rule quick.
const maxE2BRules = 2000

type e2bEgress struct {
	Allow []string `json:"allowOut,omitempty"`
	Deny  []string `json:"denyOut,omitempty"`
}

type e2bNetwork struct {
	e2bEgress
	PublicTraffic  *bool  `json:"allowPublicTraffic,omitempty"`
	LocalhostPorts *bool  `json:"exposeLocalhostPorts,omitempty"`
	HostMask       string `json:"maskRequestHost,omitempty"`
}

const maxHostMask = 300

// maskedHost fills in a mask for a request to port.
func maskedHost(mask, port string) string { return strings.ReplaceAll(mask, "${PORT}", port) }

func checkHostMask(mask string) error {
	host := maskedHost(mask, "1")
	parsed, err := url.Parse("//" + host)
	if len(mask) > maxHostMask || err != nil || parsed.Host != host || strings.ContainsFunc(host, func(c rune) bool { return c > '~' }) {
		return invalid("maskRequestHost is a host name of up to %d ASCII bytes, with or without a port or :${PORT}", maxHostMask)
	}
	return nil
}

type e2bNetworkUpdate struct {
	e2bEgress
	Internet *bool `json:"allow_internet_access,omitempty"`
}

// translate turns E2B's rules, in which all is allowed by default and an allow rule
// wins, into Bulkhead's, in which nothing is and a deny rule wins. "All" is the ceiling, even if
// that is nothing, since many SDKs ask for the internet on every create.
func (s *Server) translate(in *e2bEgress, internet *bool) (p wire.Policy, err error) {
	if len(in.Allow)+len(in.Deny) > maxE2BRules {
		return p, invalid("allowOut and denyOut have at most %d entries together", maxE2BRules)
	}
	allow, badAllow := wire.ParseEach(in.Allow, policy.ParseAllow)
	deny, badDeny := wire.ParseEach(in.Deny, policy.ParseDeny)
	if err := cmp.Or(badAllow, badDeny); err != nil {
		return p, err
	}
	all := slices.Contains(in.Allow, allTraffic)
	p.Allow = slices.DeleteFunc(slices.Clone(in.Allow), func(text string) bool { return text == allTraffic })
	if closed := isFalse(internet) || slices.Contains(in.Deny, allTraffic); closed && !all {
		return p, nil
	}
	if len(s.ceiling.allow) == 0 && all {
		return p, refuse(http.StatusForbidden, "allowOut has %s, but the operator allows none of it", allTraffic)
	}
	p.Allow = slices.Concat(s.ceiling.text.Allow, p.Allow)
	if all {
		p.Deny = s.ceiling.text.Deny
		return p, nil
	}
	denied := convert(deny, func(r policy.Rule) netip.Prefix {
		prefix, _ := prefixOf(r.Host) // a name overlaps nothing
		return prefix
	})
	for _, rule := range allow {
		if prefix, ok := prefixOf(rule.Host); ok && slices.ContainsFunc(denied, prefix.Overlaps) {
			return p, invalid("allowOut %q overlaps denyOut, which is supported only if denyOut is %s", rule, allTraffic)
		}
	}
	p.Deny = s.ceiling.withDenials(in.Deny)
	return p, nil
}

func (s *Server) e2bSetNetwork(c *call, in *e2bNetworkUpdate) (none, error) {
	rules, err := s.translate(&in.e2bEgress, in.Internet)
	if err := cmp.Or(err, c.box.exists()); err != nil {
		return none{}, err
	}
	if len(rules.Allow) == 0 && c.box.Policy() == nil {
		return none{}, nil // it reaches nothing already
	}
	return s.setPolicy(c, &rules)
}
