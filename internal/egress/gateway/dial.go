package gateway

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

const (
	maxAddresses = 8                      // tried for one name
	attemptDelay = 250 * time.Millisecond // before the next is tried too, as in RFC 8305
)

// A dialError is a failure that has been audited. Its text is fit for the guest.
type dialError struct {
	event event
	text  string
}

func (e *dialError) Error() string { return e.text }

func (f *flow) denyDial(e event) error {
	f.network.audit.record(e)
	return &dialError{e, e.Reason}
}

// failDial keeps the cause for the audit, since it may describe the host's network.
func (f *flow) failDial(text string, cause error) error {
	e := f.event(api.EventError).failed(text + ": " + cause.Error())
	if f.ctx.Err() == nil {
		f.network.audit.record(e)
	}
	return &dialError{e, text}
}

// A route is one checked way to the flow's destination.
type route struct {
	address string
	proxied bool
	check   func(*Rules) policy.Decision
}

func (f *flow) hostPort() string { return net.JoinHostPort(f.name, strconv.Itoa(int(f.addr.Port()))) }

// routes resolves the flow's name, and keeps the addresses that the rules allow.
// What is dialled is the very address that was checked.
func (f *flow) routes(ctx context.Context) ([]route, error) {
	g := f.network.gateway
	proxied := func(dst policy.Destination) bool { return g.proxy != nil && dst.Class() == policy.ClassPublic }
	if f.name == "" {
		return []route{{f.addr.String(), proxied(f.dst), f.decide}}, nil
	}
	query := f.name
	if strings.Contains(query, ".") {
		query += "." // or the host's search domains would make other names of it
	}
	addrs, err := g.resolver.LookupNetIP(ctx, "ip", query)
	rules := f.network.currentRules()
	if len(addrs) == 0 {
		// Behind a proxy, the host may be unable to resolve outside names at all.
		if g.proxyByName && !f.decide(rules).Internal {
			return []route{{f.hostPort(), true, f.decide}}, nil
		}
		if err == nil {
			err = errors.New("no address")
		}
		return nil, f.failDial("the name does not resolve", err)
	}
	var routes []route
	var denied *event
	for _, addr := range interleave(addrs) {
		addrPort := netip.AddrPortFrom(addr.Unmap().WithZone(""), f.addr.Port())
		dst := policy.Classify(addrPort, g.isHost)
		r := route{addrPort.String(), proxied(dst), func(r *Rules) policy.Decision { return r.Resolved(f.name, dst) }}
		if d := r.check(rules); d.Allowed {
			routes = append(routes, r)
		} else if denied == nil {
			denied = new(f.event(api.EventDial).decided(d))
			denied.Address = r.address
		}
	}
	// A proxy that is given the name could choose the address that was denied.
	byName := g.proxyByName && slices.ContainsFunc(routes, func(r route) bool { return r.proxied })
	switch {
	case len(routes) == 0 || byName && denied != nil:
		return nil, f.denyDial(*denied)
	case byName:
		return []route{{f.hostPort(), true, routes[0].check}}, nil
	}
	return routes, nil
}

// interleave alternates between the address families, so that a broken one
// costs a single delay, and keeps the first maxAddresses.
func interleave(addrs []netip.Addr) []netip.Addr {
	var same, other, out []netip.Addr
	for _, a := range addrs {
		if a.Unmap().Is4() == addrs[0].Unmap().Is4() {
			same = append(same, a)
		} else {
			other = append(other, a)
		}
	}
	for len(same)+len(other) > 0 && len(out) < maxAddresses {
		if len(same) > 0 {
			out, same = append(out, same[0]), same[1:]
		}
		same, other = other, same
	}
	return out
}

// dial connects to the flow's destination. Its errors are *dialError.
func (f *flow) dial() (net.Conn, error) {
	ctx, cancel := context.WithTimeout(f.ctx, dialTimeout)
	defer cancel()
	return f.open(ctx, f.routes, true)
}

// open makes an upstream connection by one of the routes that find returns.
// Without tunnel, a proxied route ends at the proxy.
func (f *flow) open(ctx context.Context, find func(context.Context) ([]route, error), tunnel bool) (net.Conn, error) {
	n := f.network
	if d := n.upstreams.take(); !d.Allowed {
		return nil, f.denyDial(f.event(api.EventDial).decided(d))
	}
	routes, err := find(ctx)
	if err != nil {
		n.upstreams.give()
		return nil, err
	}
	socket, r, err := n.gateway.race(ctx, routes)
	if err != nil {
		n.upstreams.give()
		text := "the server cannot be reached"
		if r.proxied {
			text = "the upstream proxy cannot be reached"
		} else if errors.Is(err, syscall.ECONNREFUSED) {
			text = "the server refused the connection"
		}
		return nil, f.failDial(text, err)
	}
	e := f.event(api.EventDial)
	e.Address = r.address
	u := &upstream{Conn: socket, socket: socket, flow: f}
	if !f.adopt(u) {
		reset(socket)
		n.upstreams.give()
		return nil, f.failDial("the connection was cut", net.ErrClosed)
	}
	g := &grant{event: e, check: r.check, cut: f.cut}
	d := n.admit(g)
	var lifetime context.Context
	lifetime, u.cancel = context.WithCancel(f.ctx)
	context.AfterFunc(lifetime, func() { n.release(g) })
	if !d.Allowed {
		_ = u.Close()
		return nil, f.denyDial(e.decided(d))
	}
	if r.proxied && tunnel {
		if u.Conn, err = n.gateway.tunnel(ctx, socket, r.address); err != nil {
			_ = u.Close()
			return nil, f.failDial("the upstream proxy did not connect", err)
		}
	}
	if f.name != "" {
		n.audit.record(e.decided(d))
	}
	return u, nil
}

// race returns the first route to connect, or else the first route's error.
func (g *Gateway) race(ctx context.Context, routes []route) (conn net.Conn, winner route, err error) {
	ctx, cancel := context.WithCancel(ctx)
	var attempts sync.WaitGroup
	var mu sync.Mutex
	for i, r := range routes {
		failed := make(chan struct{})
		attempts.Go(func() {
			address := r.address
			if r.proxied {
				address = g.proxy.Host
			}
			c, dialErr := g.dial(ctx, "tcp", address)
			mu.Lock()
			defer mu.Unlock()
			switch {
			case dialErr != nil:
				close(failed)
				if i == 0 && conn == nil {
					winner, err = r, dialErr
				}
			case conn == nil:
				conn, winner, err = c, r, nil
				cancel()
			default:
				_ = c.Close()
			}
		})
		select {
		case <-failed:
		case <-time.After(attemptDelay):
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			break
		}
	}
	attempts.Wait()
	cancel()
	return conn, winner, err
}

// An upstream is a connection to a server. It holds one of Network.upstreams
// for as long as its flow lists it.
type upstream struct {
	net.Conn // the socket, or a tunnel over it
	socket   net.Conn
	flow     *flow
	cancel   context.CancelFunc // releases its grant
}

func (f *flow) adopt(u *upstream) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.upstreams != nil {
		f.upstreams[u] = struct{}{}
	}
	return f.upstreams != nil
}

func (u *upstream) Read(p []byte) (int, error) {
	n, err := u.Conn.Read(p)
	u.flow.network.audit.received.Add(uint64(n))
	return n, err
}

func (u *upstream) Write(p []byte) (int, error) {
	n, err := u.Conn.Write(p)
	u.flow.network.audit.sent.Add(uint64(n))
	return n, err
}

func (u *upstream) CloseWrite() error { return closeWrite(u.Conn) }

func (u *upstream) Close() error {
	f := u.flow
	f.mu.Lock()
	defer f.mu.Unlock()
	if _, listed := f.upstreams[u]; listed {
		delete(f.upstreams, u)
		f.network.upstreams.give()
	}
	u.cancel()
	return u.socket.Close()
}
