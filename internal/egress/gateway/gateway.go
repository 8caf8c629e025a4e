// Package gateway is a sandbox's only way out. It answers the guest's DNS
// queries itself, terminates its TLS, checks each connection and request against
// the policy, swaps placeholders for secrets, and dials from the host.
//
// An engine opens one [Gateway], and for each sandbox:
//
//	network, err := gw.Prepare()            // slow; do it ahead of need
//	... give network.Tap() to the VMM, and gw.Guest() to the guest ...
//	rules, err := gateway.Compile(policy, secrets)
//	err = network.Start(gateway.Options{Rules: rules})
//	defer network.Close()
//
// The guest is hostile, and so are DNS answers and the servers that it reaches.
// A name rule never becomes trust in an address: the guest sees only a synthetic
// address for each name, and what the name resolves to is checked at each dial.
package gateway

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"sync"

	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

// Resolver finds a name's addresses. *net.Resolver is one.
type Resolver interface {
	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
}

// Config is what all of an engine's sandboxes share. Only Dir is required.
type Config struct {
	// Dir keeps the certificate authority, and is made if need be. A snapshot's
	// guest trusts the authority that it was first given.
	Dir string
	// Resolver defaults to the host's.
	Resolver Resolver
	// RootCAs holds PEM certificates to trust upstream, besides the host's.
	RootCAs []byte
	// Proxy is the http:// or https:// URL of a proxy for TCP to public
	// addresses. It may hold a user name and password. The default is none.
	Proxy string
	// ProxyByName gives the proxy names where it would get checked addresses.
	// The proxy must then keep those names out of private ranges itself.
	ProxyByName bool
}

// Gateway makes sandboxes' networks. It is safe for concurrent use, and holds
// nothing that needs closing.
type Gateway struct {
	dir         string
	authority   *authority
	resolver    Resolver
	roots       func() *x509.CertPool
	proxy       *url.URL
	proxyByName bool

	// Tests replace these, so as to send nothing.
	dial   func(ctx context.Context, network, address string) (net.Conn, error)
	isHost func(netip.Addr) bool
}

// Check returns what is wrong with c, apart from its Dir.
func (c Config) Check() error {
	proxy, err := parseProxy(c.Proxy)
	switch {
	case err != nil:
		return err
	case c.ProxyByName && proxy == nil:
		return errors.New("names are to go to a proxy, but no proxy is set")
	case len(c.RootCAs) > 0 && !x509.NewCertPool().AppendCertsFromPEM(c.RootCAs):
		return errors.New("the extra root CAs hold no certificate; give them as PEM")
	}
	return nil
}

// Open checks c, and loads or makes the certificate authority.
func Open(c Config) (_ *Gateway, err error) {
	if err := c.Check(); err != nil {
		return nil, fmt.Errorf("gateway: %w", err)
	}
	g := &Gateway{dir: c.Dir, resolver: c.Resolver, proxyByName: c.ProxyByName, dial: new(net.Dialer).DialContext, isHost: policy.IsHost}
	if g.resolver == nil {
		g.resolver = net.DefaultResolver
	}
	g.proxy, _ = parseProxy(c.Proxy) // checked above
	extra := slices.Clone(c.RootCAs)
	// Reading the host's roots takes milliseconds, and many engines never need them.
	g.roots = sync.OnceValue(func() *x509.CertPool {
		pool, err := x509.SystemCertPool()
		if err != nil {
			pool = x509.NewCertPool()
		}
		pool.AppendCertsFromPEM(extra)
		return pool
	})
	if g.authority, err = openAuthority(c.Dir); err != nil {
		return nil, fmt.Errorf("gateway: %w", err)
	}
	return g, nil
}

// Guest is how a guest must be set up. It is the same for every sandbox of a
// Gateway, so it can be done once, in a template.
type Guest struct {
	MAC     net.HardwareAddr
	MTU     int
	Address netip.Prefix
	Router  netip.Addr // the default route, and the only name server
	CA      []byte     // the certificate to trust, as PEM
}

var routerAddr = netip.MustParseAddr(netfilter.GatewayAddr)

// Guest returns the guests' settings.
func (g *Gateway) Guest() Guest {
	mac, _ := net.ParseMAC(netfilter.GuestMAC)
	return Guest{
		MAC: mac, MTU: netfilter.MTU, Router: routerAddr, CA: g.authority.pem(),
		Address: netip.PrefixFrom(netip.MustParseAddr(netfilter.GuestAddr), netfilter.PrefixBits),
	}
}

// TrustEnv returns the environment that makes common programs trust the file
// bundle in the guest. It should hold [Guest.CA], and for pass-through hosts the
// image's own roots.
func TrustEnv(bundle string) []string {
	env := []string{
		"SSL_CERT_FILE", // OpenSSL, Go, Python, Ruby, uv
		"CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS",
		"AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "DENO_CERT", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
	}
	for i := range env {
		env[i] += "=" + bundle
	}
	return env
}

// Prepare makes a network that refuses everything until it is started.
func (g *Gateway) Prepare() (*Network, error) {
	ns, err := netfilter.New()
	if err != nil {
		return nil, err
	}
	return newNetwork(g, ns, ns.UDP()), nil
}

// Adopt makes a network for a guest that has outlived its own, as
// [netfilter.Adopt] describes. It refuses everything until it is started. Every
// address that the guest was given still stands for the same name.
func (g *Gateway) Adopt(tap *os.File) (*Network, error) {
	ns, err := netfilter.Adopt(tap)
	if err != nil {
		return nil, err
	}
	n := newNetwork(g, ns, ns.UDP())
	n.connected.Store(true)
	labels, err := ns.Labels()
	if err == nil {
		n.inherited, err = len(labels) > 0, n.names.inherit(labels)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("gateway: adopt the network's names: %w", err), n.Close())
	}
	return n, nil
}
