package bulkhead

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"sync"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
)

// Upstream says how allowed traffic leaves the host. The zero value dials directly.
type Upstream struct {
	// Resolver defaults to the host's. It is asked only about allowed names.
	Resolver Resolver
	// RootCAs holds PEM certificates to trust, besides the host's.
	RootCAs []byte
	// Proxy is the http:// or https:// URL of a proxy for TCP to public addresses.
	// It may hold a user name and password. The environment is not consulted.
	Proxy string
	// ProxyByName gives the proxy names where it would get checked addresses. The
	// proxy must then keep those names out of private ranges itself.
	ProxyByName bool
	// Limits caps each sandbox's traffic. For bytes and packets, see [Limits].
	Limits TrafficLimits
}

// Resolver finds a name's addresses. A *net.Resolver is one.
type Resolver interface {
	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
}

// TrafficLimits caps what one sandbox can ask of the engine's gateway. A zero field
// takes its default, and the most is 2^24. A rate admits a burst of one second's worth.
type TrafficLimits struct {
	// Connections may be open at once, for each of the guest's TCP, upstream TCP
	// and UDP. The default is 512.
	Connections int
	// Requests may be in progress at once. The default is 512.
	Requests int
	// HeaderBytes bounds the headers of a request or a response. The default is 64 KiB.
	HeaderBytes int
	// The defaults are 2,000 connections, 5,000 requests and 5,000 DNS queries.
	ConnectionsPerSecond, RequestsPerSecond, LookupsPerSecond int
}

func (u *Upstream) internal() gateway.Config {
	return gateway.Config{Resolver: u.Resolver, RootCAs: u.RootCAs, Proxy: u.Proxy, ProxyByName: u.ProxyByName}
}

func (u *Upstream) check() error {
	if err := errors.Join(u.internal().Check(), gateway.Limits(u.Limits).Check()); err != nil {
		return fmt.Errorf("%w upstream settings: %w", ErrInvalid, err)
	}
	return nil
}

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
	if err := u.check(); err != nil {
		return err
	}
	config := u.internal()
	config.Dir = e.store.Path("gateway")
	n.gateway, err = gateway.Open(config)
	if err == nil {
		n.spares = machine.NewSpares(e.config.Spares, n.gateway.Prepare, e.config.Logger.With("kind", "network"))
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
func (s *Sandbox) startNetwork(ctx context.Context, saved []byte, options *machine.Options) (*gateway.Network, error) {
	network, err := s.serveNetwork(ctx, saved, func(n *networks) (*gateway.Network, error) {
		if spare, ok := n.spares.Take(); ok {
			return spare, nil
		}
		return n.gateway.Prepare()
	})
	if err != nil {
		return nil, err
	}
	guest := s.engine.networks.gateway.Guest()
	options.Tap, options.MAC, options.CA = network.Tap(), guest.MAC, string(network.CA())
	options.Setup.Network = &protocol.Network{
		Address: guest.Address.Addr().As4(), PrefixBits: guest.Address.Bits(), Gateway: guest.Router.As4(), Resolver: guest.Router.As4(),
	}
	return network, nil
}

// adoptNetwork puts the policy in force again for a VMM that has outlived its engine
// and handed back tap, which this closes. The namespace remembers which name has
// which address, so saved may be nil.
func (s *Sandbox) adoptNetwork(tap *os.File, saved []byte) (*gateway.Network, error) {
	defer tap.Close()
	return s.serveNetwork(s.engine.closing, saved, func(n *networks) (*gateway.Network, error) { return n.gateway.Adopt(tap) })
}

func (s *Sandbox) serveNetwork(ctx context.Context, saved []byte, obtain func(*networks) (*gateway.Network, error)) (*gateway.Network, error) {
	policy, err := s.compiled()
	if err != nil {
		return nil, err
	}
	if err := s.engine.openNetworks(); err != nil {
		return nil, err
	}
	authority, err := s.settleAuthority(ctx)
	if err != nil {
		return nil, err
	}
	network, err := obtain(&s.engine.networks)
	if err != nil {
		return nil, err
	}
	options := gateway.Options{Rules: policy.rules, Limits: gateway.Limits(s.engine.config.Upstream.Limits), Saved: saved, Authority: authority}
	if s.events != nil {
		options.Events = func(e gateway.Event) { s.events(newEvent(s.id, &e)) }
	}
	if err := network.Start(options); err != nil {
		return nil, errors.Join(err, network.Close())
	}
	return network, nil
}

// compiled returns the policy, which after a restore is only stored so far.
func (s *Sandbox) compiled() (_ *compiledPolicy, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.policy == nil {
		s.policy, err = compileStored(&s.settings)
	}
	return s.policy, err
}

func (s *Sandbox) setPolicy(p *compiledPolicy) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.policy = p; p != nil {
		s.settings.Policy, s.settings.Secrets = p.stored, p.secretNames()
	}
}

// reload takes on the settings of a suspended sandbox, which another process may
// have changed. Secrets go only with the policy that they were given with.
func (s *Sandbox) reload(saved settings) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !samePolicy(saved, s.settings) {
		s.policy = nil
	}
	s.settings = saved
}

// withNetworkEnv adds to a sandbox's environment. Its image or its Spec may name
// another trust bundle, but nothing there replaces a secret's placeholder.
func (s *Sandbox) withNetworkEnv(env []string) []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.policy == nil {
		return env
	}
	return slices.Concat(gateway.TrustEnv(protocol.TrustBundle), env, s.policy.rules.Env())
}

// Policy returns the sandbox's rules, without its secrets, or nil if it has no network.
func (s *Sandbox) Policy() *Policy {
	stored := s.current().Policy
	if stored == nil {
		return nil
	}
	return new(policyOf(stored))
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
		previous, err := s.compiled()
		if err != nil {
			return err
		}
		// Storing comes first because it can be undone, and a cut connection cannot.
		old := s.current()
		changed := old
		changed.Policy, changed.Secrets = next.stored, next.secretNames()
		if err := s.amendWith(changed, next); err != nil || r == nil {
			return err
		}
		if err := r.network.Update(next.rules); err != nil {
			return errors.Join(err, s.amendWith(old, previous))
		}
		return nil
	})
}
