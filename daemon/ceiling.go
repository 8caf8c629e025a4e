package daemon

import (
	"cmp"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/hostroute"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// DefaultRegistry stands, among [Config.Registries], for the registry of names that have no host.
const DefaultRegistry = "default"

// ceiling is the most that a key may ask for. Its rules are in canonical form.
type ceiling struct {
	allow      []policy.Rule
	text       wire.Policy
	deniesName bool
	registries []string
	isHost     func(netip.Addr) bool
}

func newCeiling(p api.Policy, registries []string) (*ceiling, error) {
	c := &ceiling{text: wire.Rules(&p), isHost: hostroute.IsHost}
	var deny []policy.Rule
	var err error
	if c.allow, err = wire.ParseEach(c.text.Allow, policy.ParseAllow); err != nil {
		return nil, err
	}
	if deny, err = wire.ParseEach(c.text.Deny, policy.ParseDeny); err != nil {
		return nil, err
	}
	if _, err := policy.Compile(policy.Policy{Allow: c.allow, Deny: deny}); err != nil {
		return nil, err
	}
	c.deniesName = slices.ContainsFunc(deny, policy.IsName)
	for _, host := range registries {
		if host == DefaultRegistry {
			host = name.DefaultRegistry
		}
		registry, err := name.NewRegistry(host, name.StrictValidation)
		if err != nil {
			return nil, fmt.Errorf("registry %q: use a host, with or without a port", host)
		}
		c.registries = append(c.registries, registry.RegistryStr())
	}
	return c, nil
}

// policy reads a caller's policy. A key's must lie within the ceiling, and gets its
// deny rules.
func (c *ceiling) policy(who caller, text wire.Policy) (*api.Policy, error) {
	if !who.operator {
		rules, err := wire.ParseEach(text.Allow, policy.ParseAllow)
		if err != nil {
			return nil, err
		}
		for i, rule := range rules {
			if !slices.Contains(c.text.Allow, text.Allow[i]) && !slices.ContainsFunc(c.allow, func(top policy.Rule) bool { return c.covers(top, rule) }) {
				return nil, refuse(http.StatusForbidden, "the rule %q goes beyond what the operator allows", rule)
			}
		}
		text.Deny = c.withDenials(text.Deny)
	}
	parsed, err := text.Parse()
	return &parsed, err
}

func (c *ceiling) withDenials(deny []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(deny, c.text.Deny))))
}

func prefixOf(host string) (netip.Prefix, bool) {
	if address, err := netip.ParseAddr(host); err == nil {
		return netip.PrefixFrom(address, address.BitLen()), true
	}
	prefix, err := netip.ParsePrefix(host)
	return prefix, err == nil
}

func portsOf(r policy.Rule) []policy.PortRange {
	switch {
	case len(r.Ports) > 0:
		return r.Ports
	case policy.IsName(r):
		return []policy.PortRange{{First: 80}, {First: 443}}
	}
	return []policy.PortRange{{First: 1, Last: 65535}}
}

// within reports whether each of some lies in one of most. For both, none means all.
func within[T any](some, most []T, in func(item, bound T) bool) bool {
	return len(most) == 0 || len(some) > 0 && !slices.ContainsFunc(some, func(item T) bool {
		return !slices.ContainsFunc(most, func(bound T) bool { return in(item, bound) })
	})
}

// covers reports whether top allows all that r does. In doubt, it says no.
func (c *ceiling) covers(top, r policy.Rule) bool {
	if !within(portsOf(r), portsOf(top), func(p, bound policy.PortRange) bool {
		return bound.First <= p.First && cmp.Or(p.Last, p.First) <= cmp.Or(bound.Last, bound.First)
	}) ||
		!within(r.Methods, top.Methods, func(method, bound string) bool { return method == bound }) ||
		!within(r.Paths, top.Paths, func(path, bound string) bool { return path == bound || strings.HasPrefix(path, bound+"/") }) ||
		top.Protocol != "" && top.Protocol != r.Protocol || r.Internal && !top.Internal {
		return false
	}
	// Only then does "public" let a guest dial addresses, and so send what it likes.
	open := top.Host == policy.Public && !c.deniesName && len(top.Methods)+len(top.Paths) == 0
	if prefix, ok := prefixOf(r.Host); ok {
		if open {
			top = policy.Rule{Host: "0.0.0.0/0"}
		}
		return c.coversAddresses(top.Host, prefix)
	}
	if r.PassThrough && !open && (!top.PassThrough || top.Host == policy.Public) {
		return false
	}
	parent, wild := strings.CutPrefix(top.Host, "*")
	return top.Host == r.Host || wild && strings.HasSuffix(r.Host, parent) || top.Host == policy.Public && strings.Contains(r.Host, ".")
}

// coversAddresses takes more than containment: a rule opens a private block, or one of
// the host's addresses, only by lying inside it, so a narrower rule can open more.
func (c *ceiling) coversAddresses(top string, prefix netip.Prefix) bool {
	bound, ok := prefixOf(top)
	if !ok || bound.Bits() > prefix.Bits() || !bound.Contains(prefix.Addr()) {
		return false
	}
	if bound == prefix {
		return true
	}
	matcher, err := policy.Compile(policy.Policy{Allow: []policy.Rule{{Host: top}}})
	return err == nil && matcher.Address("tcp", policy.Classify(netip.AddrPortFrom(prefix.Addr(), 1), c.isHost)).Allowed
}

// allowsImage goes by Docker's rule for where a name's host ends.
func (c *ceiling) allowsImage(who caller, image string) bool {
	host, _, more := strings.Cut(image, "/")
	if !more || !strings.ContainsAny(host, ".:") && host != "localhost" && host == strings.ToLower(host) {
		host = name.DefaultRegistry
	}
	registry, err := name.NewRegistry(host)
	return who.operator || err == nil && slices.Contains(c.registries, registry.RegistryStr())
}

func (c *ceiling) checkImage(who caller, image string) error {
	if !c.allowsImage(who, image) {
		return refuse(http.StatusForbidden, "the image %.200q is not in a registry that the operator allows", image)
	}
	return nil
}
