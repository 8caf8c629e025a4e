package gateway

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

// link is a *netfilter.Namespace, or a fake.
type link interface {
	Tap() *os.File
	TCP() net.Listener
	Apply(...netfilter.Layer) error
	Label(add map[netip.Addr]string, remove ...netip.Addr) error
	Drops() (netfilter.Drops, error)
	WaitForDrops() error
	Flows() ([]netfilter.Flow, error)
	Reset([]netfilter.Flow) error
	Close() error
}

// packetConn is a *netfilter.PacketConn, or a fake.
type packetConn interface {
	Receive() (netfilter.Datagram, error)
	Send(netfilter.Datagram) error
}

// Options is one sandbox's part of the set-up. The zero value allows nothing.
type Options struct {
	Rules  *Rules
	Limits Limits
	// Saved is what [Network.Save] returned for the snapshot being restored.
	// An adopted network that has names of its own ignores it.
	Saved []byte
	// Authority is the ID of the one that the guest trusts. The default is the gateway's own.
	Authority string
	// Events gets the audit events, one call at a time, until Close returns.
	// Traffic waits for it, and it must not call the Network.
	Events func(Event)
}

// Network is one sandbox's network. Its methods are safe for concurrent use.
type Network struct {
	gateway *Gateway
	link    link
	packets packetConn
	ctx     context.Context // ends at Close
	cancel  context.CancelFunc
	workers sync.WaitGroup

	inherited bool        // names came with the namespace
	connected atomic.Bool // the guest has had a TCP connection

	names  names
	leaves leaves
	audit  audit
	udp    udpFlows

	// Start sets these.
	authority                                            *authority
	limits                                               Limits
	connections, upstreams, requests, datagrams, lookups quota
	helloTimeout                                         time.Duration

	control sync.Mutex // orders Start, Update, Close and the reading of drops
	started bool
	closed  bool

	mu     sync.Mutex
	rules  *Rules
	grants map[*grant]struct{}
}

func newNetwork(g *Gateway, l link, packets packetConn) *Network {
	n := &Network{gateway: g, link: l, packets: packets, helloTimeout: helloTimeout, grants: map[*grant]struct{}{}}
	n.names.label = l.Label
	n.ctx, n.cancel = context.WithCancel(context.Background())
	return n
}

// Tap returns the guest's end of the link, as [netfilter.Namespace.Tap] describes.
func (n *Network) Tap() *os.File { return n.link.Tap() }

// Start puts the rules in force and begins to serve. It can succeed only once.
func (n *Network) Start(o Options) (err error) {
	n.control.Lock()
	defer n.control.Unlock()
	if n.closed {
		return fmt.Errorf("gateway: start: %w", net.ErrClosed)
	}
	if n.started {
		return errors.New("gateway: the network is already started")
	}
	if n.limits, err = o.Limits.withDefaults(); err != nil {
		return err
	}
	if n.authority, err = n.gateway.findAuthority(o.Authority); err != nil {
		return fmt.Errorf("gateway: %w", err)
	}
	if !n.inherited {
		if err := n.restore(o.Saved); err != nil {
			return fmt.Errorf("gateway: %w", err)
		}
	}
	if err := n.apply(o.Rules); err != nil {
		return err
	}
	n.connections = newQuota("connections", n.limits.Connections, n.limits.ConnectionsPerSecond)
	n.upstreams = newQuota("upstream connections", n.limits.Connections, 0)
	n.requests = newQuota("requests", n.limits.Requests, n.limits.RequestsPerSecond)
	n.datagrams = newQuota("new UDP flows", 0, n.limits.ConnectionsPerSecond)
	n.lookups = newQuota("DNS queries", 0, n.limits.LookupsPerSecond)
	n.audit.start(o.Events)
	n.started = true
	n.workers.Go(n.acceptTCP)
	n.workers.Go(n.receiveUDP)
	n.workers.Go(n.watchDrops)
	return nil
}

// Update replaces the rules; nil allows nothing. If it returns nil they are in
// force, and every connection that they revoke has been cut. Otherwise the old
// rules still are.
func (n *Network) Update(r *Rules) error {
	n.control.Lock()
	defer n.control.Unlock()
	if n.closed {
		return fmt.Errorf("gateway: update: %w", net.ErrClosed)
	}
	if !n.started {
		return errors.New("gateway: the network is not started")
	}
	n.collectDrops() // while the rules that caused them can still be named
	return n.apply(r)
}

func (n *Network) apply(r *Rules) (err error) {
	if r == nil {
		if r, err = Compile(policy.Policy{}, nil); err != nil {
			return err
		}
	}
	if err := n.link.Apply(r.layers...); err != nil {
		return err
	}
	var revoked []Event
	n.mu.Lock()
	n.rules = r
	for g := range n.grants {
		if d := g.check(r); !d.Allowed {
			g.cut()
			delete(n.grants, g)
			g.event.Kind = KindRevoke
			revoked = append(revoked, g.event.decided(d))
		}
	}
	n.mu.Unlock()
	for _, e := range revoked {
		n.audit.record(e)
	}
	return nil
}

// A grant is something in progress that the rules allowed: a connection, a
// request or a UDP flow. Update asks again, and cuts what is no longer allowed.
// Both functions are called with Network.mu held, and neither may block.
type grant struct {
	event Event
	check func(*Rules) policy.Decision
	cut   func()
}

// admit decides on g. Deciding and recording are one step, so that no update
// falls between them. If it allows, release must follow.
func (n *Network) admit(g *grant) policy.Decision {
	n.mu.Lock()
	defer n.mu.Unlock()
	d := g.check(n.rules)
	if d.Allowed {
		n.grants[g] = struct{}{}
	}
	return d
}

func (n *Network) release(g *grant) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.grants, g)
}

func (n *Network) currentRules() *Rules {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.rules
}

// Denials returns the first 256 distinct things that were denied, oldest first.
// It also works after Close.
func (n *Network) Denials() []Denial {
	n.catchUp()
	return n.audit.listDenials()
}

// Counters returns the totals since Start. It also works after Close.
func (n *Network) Counters() Counters {
	n.catchUp()
	return n.audit.totals()
}

// pause waits for d, and reports whether the network is still open.
func (n *Network) pause(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-n.ctx.Done():
		return false
	}
}

// Close cuts every connection and releases the namespace. It can wait some
// milliseconds for the kernel, and may be called twice.
func (n *Network) Close() error {
	n.control.Lock()
	n.collectDrops()
	n.closed = true
	n.cancel()
	err := n.link.Close()
	n.control.Unlock()
	n.workers.Wait()
	n.audit.stop()
	return err
}
