package gateway

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/names"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

const dnsPort, httpPort = 53, 80

// Rules is a policy and its secrets, compiled. It is immutable, so forks may
// share one.
type Rules struct {
	*matcher
	secrets []*secret
	layers  []netfilter.Layer
	source  json.RawMessage
}

// matcher keeps the embedded field unexported.
type matcher = policy.Matcher

// source is what Rules are compiled from, on its way to the gateway's process.
type source struct {
	Policy api.Policy
	// Values goes with Secrets, which leave them out.
	Secrets []api.Secret `json:",omitempty"`
	Values  [][]byte     `json:",omitempty"`
	Lost    bool         `json:",omitempty"`
}

// Compile checks a policy and its secrets. Its errors wrap [policy.ErrInvalid] or
// [ErrInvalidSecret].
func Compile(p api.Policy) (*Rules, error) { return compileFor(p, false) }

// CompileLost is Compile for secrets whose values and headers are gone. A request
// that needs one is refused, with the reason.
func CompileLost(p api.Policy) (*Rules, error) {
	lost := p.Secrets
	p.Secrets = nil
	for _, s := range lost {
		s.Value, s.Unscrubbed = Placeholder(s.Name), true
		if awsPart(s) == "" {
			s.Headers = []string{anyName}
		}
		p.Secrets = append(p.Secrets, s)
	}
	return compileFor(p, true)
}

// compileFor adds what only the engine needs.
func compileFor(p api.Policy, lost bool) (*Rules, error) {
	s := &source{Policy: p, Secrets: p.Secrets, Lost: lost}
	for _, secret := range p.Secrets {
		s.Values = append(s.Values, []byte(secret.Value))
	}
	r, err := s.compile()
	if err != nil {
		return nil, err
	}
	r.layers = layersOf(r.matcher)
	if r.source, err = json.Marshal(s); err != nil {
		return nil, fmt.Errorf("%w: its time of expiry is out of range", ErrInvalidSecret)
	}
	return r, nil
}

func (s *source) compile() (*Rules, error) {
	m, err := policy.Compile(s.Policy)
	if err != nil {
		return nil, err
	}
	secrets := slices.Clone(s.Secrets)
	for i := range min(len(secrets), len(s.Values)) {
		secrets[i].Value = string(s.Values[i])
	}
	r := &Rules{matcher: m}
	if r.secrets, err = compileSecrets(secrets); err != nil {
		return nil, err
	}
	for _, secret := range r.secrets {
		secret.lost = s.Lost
	}
	return r, nil
}

// Connect is the matcher's, but the rule for the public internet passes no secret's host through.
func (r *Rules) Connect(name string, port uint16) policy.Decision {
	d := r.matcher.Connect(name, port)
	if d.AsPublic && slices.ContainsFunc(r.secrets, func(s *secret) bool { return s.needsInspection(name, port) }) {
		d.PassThrough, d.AsPublic = false, false
	}
	return d
}

// Layers returns what nftables must let through to the gateway.
func (r *Rules) Layers() []netfilter.Layer { return r.layers }

// Source returns the rules for a [Change]. It holds the secrets' values.
func (r *Rules) Source() json.RawMessage { return r.source }

// Env returns NAME=PLACEHOLDER for each secret, for the guest's environment.
func (r *Rules) Env() []string {
	var env []string
	for _, s := range r.secrets {
		env = append(env, s.name+"="+s.placeholder)
	}
	return env
}

// linkRange holds the guest's and the gateway's own addresses.
var linkRange = netip.PrefixFrom(routerAddr, netfilter.PrefixBits).Masked()

// layersOf puts the gateway's own addresses first, so that no address rule
// opens or closes them.
func layersOf(m *policy.Matcher) []netfilter.Layer {
	all, namePorts := []policy.PortRange{{First: 0, Last: 65535}}, m.NamePorts()
	tiers := append([]policy.Tier{
		{Allow: true, Spans: []policy.Span{
			{Prefix: netip.PrefixFrom(routerAddr, 32), Ports: []policy.PortRange{{First: dnsPort, Last: dnsPort}}},
			{Prefix: names.Range, Protocol: "tcp", Ports: namePorts},
			{Prefix: names.FirstRange, Protocol: "tcp", Ports: namePorts},
		}},
		{Spans: []policy.Span{{Prefix: linkRange, Ports: all}, {Prefix: names.Range, Ports: all}, {Prefix: names.FirstRange, Ports: all}}},
	}, m.Tiers()...)

	layers := make([]netfilter.Layer, len(tiers))
	for i, tier := range tiers {
		layers[i].Allow = tier.Allow
		for _, span := range tier.Spans {
			for _, protocol := range []netfilter.Protocol{netfilter.TCP, netfilter.UDP} {
				if span.Protocol != "" && span.Protocol != protocolName(protocol) {
					continue
				}
				for _, ports := range span.Ports {
					layers[i].Ranges = append(layers[i].Ranges, netfilter.Range{
						Prefix: span.Prefix, Protocol: protocol, FirstPort: ports.First, LastPort: ports.Last,
					})
				}
			}
		}
	}
	return layers
}

func protocolName(p netfilter.Protocol) string {
	if p == netfilter.UDP {
		return "udp"
	}
	return "tcp"
}

// refusal is a denial that no rule made.
func refusal(reason string) policy.Decision {
	return policy.Decision{Rule: policy.Default, Reason: reason}
}

// A target is somewhere that the guest sends to.
type target struct {
	protocol string
	addr     netip.AddrPort // as the guest sees it
	name     string         // what addr stands for, if it is synthetic
	dst      policy.Destination
}

func (n *Network) target(protocol string, addr netip.AddrPort) target {
	t := target{protocol: protocol, addr: addr}
	if names.IsSynthetic(addr.Addr()) {
		t.name = n.names.Name(addr.Addr())
	} else if !linkRange.Contains(addr.Addr()) {
		t.dst = policy.Classify(addr, n.gateway.isHost)
	}
	return t
}

func (t target) decide(r *Rules) policy.Decision {
	switch {
	case t.name != "" && t.protocol == "tcp":
		return r.Connect(t.name, t.addr.Port())
	case t.name != "":
		return refusal("names are reached over TCP only")
	case names.IsSynthetic(t.addr.Addr()):
		return refusal("the gateway gave this address to no name")
	case linkRange.Contains(t.addr.Addr()):
		return refusal("the gateway serves only DNS")
	}
	return r.Address(t.protocol, t.dst)
}

func (t target) event(kind api.EventKind) event {
	e := event{Kind: kind, Protocol: t.protocol, Host: t.name, Port: t.addr.Port()}
	if t.name == "" {
		e.Host = t.addr.Addr().String()
	}
	return e
}
