package gateway

import (
	"context"
	"net"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/egress/authority"
	"github.com/bulkhead-vm/bulkhead/internal/egress/names"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

// PacketConn is a *netfilter.PacketConn, or a fake.
type PacketConn interface {
	Receive() (netfilter.Datagram, error)
	Send(netfilter.Datagram) error
	Close() error
}

// Options is one sandbox's part of the set-up.
type Options struct {
	Rules *Rules
	Names *names.Table
	// Authority returns the one that the guest trusts.
	Authority func() (*authority.Authority, error)
	// Connected is called before the guest's first TCP connection is served.
	Connected func()
	// Events, if set, gets the audit events, one call at a time, until Close returns.
	// Traffic waits for it.
	Events func(api.Event)
}

// Network is one sandbox's network. Its methods are safe for concurrent use.
type Network struct {
	gateway  *Gateway
	listener net.Listener
	packets  PacketConn
	ctx      context.Context // ends at Close
	cancel   context.CancelFunc
	workers  sync.WaitGroup

	names     *names.Table
	authority func() (*authority.Authority, error)
	connected func()
	leaves    leaves
	audit     audit
	udp       udpFlows

	limits                                               setup.TrafficLimits
	connections, upstreams, requests, datagrams, lookups quota
	recordLookups                                        quota
	heldBytes                                            *semaphore.Weighted
	helloTimeout                                         time.Duration

	mu     sync.Mutex
	rules  *Rules
	grants map[*grant]struct{}
}

// serve takes over a guest's sockets.
func (g *Gateway) serve(listener net.Listener, packets PacketConn, o Options) *Network {
	l := g.limits
	n := &Network{
		gateway: g, listener: listener, packets: packets, limits: l, helloTimeout: g.helloTimeout,
		names: o.Names, authority: o.Authority, connected: sync.OnceFunc(o.Connected),
		rules: o.Rules, grants: map[*grant]struct{}{},

		connections: newQuota("connections", l.Connections, l.ConnectionsPerSecond),
		upstreams:   newQuota("upstream connections", l.Connections, 0),
		requests:    newQuota("requests", l.Requests, l.RequestsPerSecond),
		datagrams:   newQuota("new UDP flows", 0, l.ConnectionsPerSecond),
		lookups:     newQuota("DNS queries", 0, l.LookupsPerSecond),

		recordLookups: newQuota("SRV and TXT lookups", maxRecordLookups, 0),
		heldBytes:     semaphore.NewWeighted(maxHeldBytes),
	}
	n.ctx, n.cancel = context.WithCancel(context.Background())
	n.audit.start(o.Events)
	n.workers.Go(n.acceptTCP)
	n.workers.Go(n.receiveUDP)
	return n
}

// Update replaces the rules, and cuts every connection that they revoke.
func (n *Network) Update(r *Rules) {
	var revoked []event
	n.mu.Lock()
	n.rules = r
	for g := range n.grants {
		if d := g.check(r); !d.Allowed {
			g.cut()
			delete(n.grants, g)
			g.event.Kind = api.EventRevoke
			revoked = append(revoked, g.event.decided(d))
		}
	}
	n.mu.Unlock()
	for _, e := range revoked {
		n.audit.record(e)
	}
}

// A grant is something in progress that the rules allowed: a connection, a
// request or a UDP flow. Update asks again, and cuts what is no longer allowed.
// Both functions are called with Network.mu held, and neither may block.
type grant struct {
	event event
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

// Totals works after Close too.
func (n *Network) Totals() Totals { return n.audit.totals() }

// pause waits for d, and reports whether the network is still open.
func (n *Network) pause(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-n.ctx.Done():
		return false
	}
}

// Close cuts every connection, and closes the sockets. It may be called twice.
func (n *Network) Close() {
	n.cancel()
	_, _ = n.listener.Close(), n.packets.Close() // nothing is written through either
	n.workers.Wait()
	n.audit.stop()
}
