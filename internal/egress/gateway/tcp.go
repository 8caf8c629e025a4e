package gateway

import (
	"context"
	"net"
	"net/netip"
	"sync"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

// A flow is one TCP connection from the guest. It owns the upstream connections
// made for it, which no other flow ever uses.
type flow struct {
	target
	network *Network
	guest   net.Conn
	ctx     context.Context // ends with the flow
	cancel  context.CancelFunc

	mu        sync.Mutex
	upstreams map[*upstream]struct{} // nil once the flow has ended
}

func (n *Network) acceptTCP() {
	for {
		c, err := n.listener.Accept()
		if err != nil {
			if !n.pause(retryDelay) {
				return
			}
			continue
		}
		n.connected()
		addr := c.LocalAddr().(*net.TCPAddr).AddrPort()
		addr = netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())
		if d := n.connections.take(); !d.Allowed {
			n.audit.record(n.target("tcp", addr).event(api.EventConnect).decided(d))
			reset(c)
			continue
		}
		n.workers.Go(func() {
			f := &flow{target: n.target("tcp", addr), network: n, guest: c, upstreams: map[*upstream]struct{}{}}
			f.ctx, f.cancel = context.WithCancel(context.Background())
			stop := context.AfterFunc(n.ctx, f.cut)
			f.serve()
			stop()
			f.end(func(c net.Conn) { _ = c.Close() })
			n.connections.give()
		})
	}
}

func (f *flow) serve() {
	n := f.network
	if f.addr == dnsAddr {
		n.serveDNS(f.guest)
		return
	}
	var admitted, unread bool
	g := &grant{event: f.event(api.EventConnect), cut: f.cut, check: func(r *Rules) policy.Decision {
		d := f.decide(r)
		if d.AsPublic && n.gateway.proxyByName && f.addr.Port() == httpPort {
			d.PassThrough = false // Such a proxy takes plain HTTP as requests, and may refuse a tunnel.
		}
		if !admitted {
			admitted, unread = true, d.PassThrough
		} else if d.Allowed && unread && !d.PassThrough {
			return policy.Decision{Rule: d.Rule, Reason: "the name is no longer passed through"}
		}
		return d
	}}
	d := n.admit(g)
	n.audit.record(f.event(api.EventConnect).decided(d))
	if !d.Allowed {
		f.cut()
		return
	}
	defer n.release(g)
	if f.name == "" || d.PassThrough {
		f.relay()
	} else {
		f.inspect(d)
	}
}

// deny records a denial and cuts the flow.
func (f *flow) deny(kind api.EventKind, d policy.Decision) {
	f.network.audit.record(f.event(kind).decided(d))
	f.cut()
}

// cut resets the flow's connections. Once it returns, nothing more is sent.
func (f *flow) cut() { f.end(reset) }

func (f *flow) end(finish func(net.Conn)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	finish(f.guest)
	for u := range f.upstreams {
		finish(u.socket)
		f.network.upstreams.give()
	}
	f.upstreams = nil
	f.cancel()
}

// reset closes c and discards what is still queued, so that the peer cannot
// take a cut stream for a whole one.
func reset(c net.Conn) {
	if tcp, ok := c.(interface{ SetLinger(int) error }); ok {
		_ = tcp.SetLinger(0)
	}
	_ = c.Close()
}

func closeWrite(c net.Conn) error {
	if half, ok := c.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return c.Close()
}
