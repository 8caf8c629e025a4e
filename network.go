package bulkhead

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/gateway"
	"github.com/bulkhead-vm/bulkhead/internal/machine"
)

// Upstream says how allowed traffic leaves the host. The zero value dials directly.
type Upstream struct {
	// Resolver defaults to the host's.
	Resolver gateway.Resolver
	// RootCAs holds PEM certificates to trust, besides the host's.
	RootCAs []byte
	// Proxy is the URL of an HTTP proxy for TCP to public addresses.
	Proxy string
	// ProxyByName gives the proxy names where it would get checked addresses.
	ProxyByName bool
}

// Event is one record of the network's audit.
type Event struct {
	Sandbox string `json:"sandbox"`
	gateway.Event
}

// Denial is something that was denied, however many times.
type Denial = gateway.Denial

// networks is an engine's gateway, from the first sandbox with a policy on.
type networks struct {
	mu      sync.Mutex
	gateway *gateway.Gateway
	spares  *machine.Spares[*gateway.Network]
}

func (e *Engine) openNetworks() (err error) {
	n, u := &e.networks, &e.config.Upstream
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.gateway != nil {
		return nil
	}
	n.gateway, err = gateway.Open(gateway.Config{Dir: e.store.Path("gateway"), Resolver: u.Resolver, RootCAs: u.RootCAs, Proxy: u.Proxy, ProxyByName: u.ProxyByName})
	if err == nil {
		n.spares = machine.NewSpares(e.config.Spares, n.gateway.Prepare)
	}
	return err
}

func (e *Engine) fillNetworks() error {
	if err := e.openNetworks(); err != nil {
		return err
	}
	return e.networks.spares.Fill()
}

func (n *networks) close() error {
	if n.spares == nil {
		return nil
	}
	return n.spares.Close()
}

// startNetwork puts the policy in force on a new network, and describes it in options.
func (s *Sandbox) startNetwork(saved []byte, options *machine.Options) (_ *gateway.Network, err error) {
	policy, err := s.compiled()
	if err != nil {
		return nil, err
	}
	if err := s.engine.openNetworks(); err != nil {
		return nil, err
	}
	network, ok := s.engine.networks.spares.Take()
	if !ok {
		if network, err = s.engine.networks.gateway.Prepare(); err != nil {
			return nil, err
		}
	}
	start := gateway.Options{Rules: policy.rules, Saved: saved}
	if s.events != nil {
		start.Events = func(e gateway.Event) { s.events(Event{s.id, e}) }
	}
	if err := network.Start(start); err != nil {
		return nil, errors.Join(err, network.Close())
	}
	guest := s.engine.networks.gateway.Guest()
	options.Tap, options.MAC, options.CA = network.Tap(), guest.MAC, string(guest.CA)
	options.Setup.Network = &protocol.Network{
		Address: guest.Address.Addr().As4(), PrefixBits: guest.Address.Bits(), Gateway: guest.Router.As4(), Resolver: guest.Router.As4(),
	}
	return network, nil
}

// compiled returns the policy, which after a restore is only stored so far.
func (s *Sandbox) compiled() (_ *compiledPolicy, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.policy == nil {
		var p Policy
		if stored := s.settings.Policy; stored != nil {
			p.Allow, p.Deny = stored.Allow, stored.Deny
		}
		s.policy, err = compilePolicy(&p)
	}
	return s.policy, err
}

func (s *Sandbox) setPolicy(p *compiledPolicy) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.policy = p; p != nil {
		s.settings.Policy = p.stored
	}
}

// reload takes on the settings of a suspended sandbox, which another process may
// have changed. Secrets go only with the policy that they were given with.
func (s *Sandbox) reload(saved settings) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !reflect.DeepEqual(settings{Policy: saved.Policy}.encode(), settings{Policy: s.settings.Policy}.encode()) {
		s.policy = nil
	}
	s.settings = saved
}

func (s *Sandbox) networkEnv() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.policy == nil {
		return nil
	}
	return append(gateway.TrustEnv(protocol.TrustBundle), s.policy.rules.Env()...)
}

// Policy returns the sandbox's rules, without its secrets, or nil if it has no network.
func (s *Sandbox) Policy() *Policy {
	stored := s.current().Policy
	if stored == nil {
		return nil
	}
	return &Policy{Allow: stored.Allow, Deny: stored.Deny}
}

// SetPolicy replaces the policy and the secrets of a sandbox that was created
// with one. If it returns nil they are in force, and the connections that they
// revoke have been cut. Otherwise the old ones still are.
func (s *Sandbox) SetPolicy(ctx context.Context, p Policy) error {
	if !s.shape.Network {
		return fmt.Errorf("%w policy: the sandbox was created with none, so it has no network device", ErrInvalid)
	}
	next, err := compilePolicy(&p)
	if err != nil {
		return err
	}
	return s.transition(ctx, "set the policy of", []State{Running, Paused, Suspended}, func(_ context.Context, _ State, r *run) error {
		if r != nil {
			if err := r.network.Update(next.rules); err != nil {
				return err
			}
		}
		changed := s.current()
		changed.Policy = next.stored
		if err := s.amend(changed); err != nil {
			return err
		}
		s.setPolicy(next)
		return nil
	})
}

// Denials returns the first 256 distinct things that the policy denied since the
// sandbox was created, resumed from suspension or rolled back. It works after Close.
func (s *Sandbox) Denials() []Denial {
	s.mu.Lock()
	network := s.network
	s.mu.Unlock()
	if network == nil {
		return nil
	}
	return network.Denials()
}
