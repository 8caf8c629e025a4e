// Package gateway is a sandbox's only way out. It answers the guest's DNS
// queries itself, terminates its TLS, checks each connection and request against
// the policy, swaps placeholders for secrets, and dials from the host.
//
// It runs in a jail, as bulkhead-gateway, and trusts only the engine that started it. The
// guest is hostile, and so are DNS answers and the servers that it reaches.
// A name rule never becomes trust in an address: the guest sees only a synthetic
// address for each name, and what the name resolves to is checked at each dial.
package gateway

import (
	"context"
	"crypto/x509"
	"errors"
	"net"
	"net/netip"
	"net/url"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/egress/hostroute"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

var routerAddr = netip.MustParseAddr(netfilter.GatewayAddr)

// Gateway holds what all of an engine's sandboxes share.
type Gateway struct {
	resolver    setup.Resolver
	records     func(context.Context, RecordQuery) (Records, error)
	roots       func() *x509.CertPool
	proxy       *url.URL
	proxyByName bool
	limits      setup.TrafficLimits

	// Tests replace these, so as to send nothing and wait less.
	dial         func(ctx context.Context, network, address string) (net.Conn, error)
	isHost       func(netip.Addr) bool
	helloTimeout time.Duration
}

// Check returns what is wrong with u.
func Check(u *setup.Upstream) error {
	proxy, err := parseProxy(u.Proxy)
	switch {
	case err != nil:
		return err
	case u.ProxyByName && proxy == nil:
		return errors.New("names are to go to a proxy, but no proxy is set")
	case len(u.RootCAs) > 0 && !x509.NewCertPool().AppendCertsFromPEM(u.RootCAs):
		return errors.New("the extra root CAs hold no certificate; give them as PEM")
	}
	_, err = withDefaults(u.Limits)
	return err
}

// open needs u's Resolver. hostRoots returns the host's own certificates, as PEM.
func open(u setup.Upstream, hostRoots func() []byte) (*Gateway, error) {
	if err := Check(&u); err != nil {
		return nil, err
	}
	g := &Gateway{
		resolver: u.Resolver, proxyByName: u.ProxyByName,
		dial: new(net.Dialer).DialContext, isHost: hostroute.IsHost, helloTimeout: helloTimeout,
	}
	g.records = func(ctx context.Context, q RecordQuery) (Records, error) { return q.Ask(ctx, u.Resolver) }
	// Both have just been checked.
	g.proxy, _ = parseProxy(u.Proxy)
	g.limits, _ = withDefaults(u.Limits)
	// Reading the host's roots takes milliseconds, and many engines never need them.
	g.roots = sync.OnceValue(func() *x509.CertPool {
		pool := x509.NewCertPool()
		pool.AppendCertsFromPEM(hostRoots())
		pool.AppendCertsFromPEM(u.RootCAs)
		return pool
	})
	return g, nil
}
