package gateway

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/dns/dnsmessage"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/egress/authority"
	"github.com/bulkhead-vm/bulkhead/internal/egress/names"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

// These tests send nothing past loopback: world.dial takes an address only as
// the label of a mock. A name's default label has to be of the public class.
const sharedAddr = "11.0.0.1"

// A world is the mock internet behind a gateway.
type world struct {
	t  testing.TB
	ca *authority.Authority
	// guests is the one that the guests trust.
	guests *authority.Authority

	mu       sync.Mutex
	fallback string // the address of a name with no record
	records  map[string][]string
	servers  map[string]string // from "tcp LABEL:PORT" to a loopback address
	lookups  []string
	dials    []string
}

func newWorld(t testing.TB) *world {
	ca, err := authority.New()
	require.NoError(t, err)
	guests, err := authority.New()
	require.NoError(t, err)
	return &world{t: t, ca: ca, guests: guests, fallback: sharedAddr, records: map[string][]string{}, servers: map[string]string{}}
}

func (w *world) LookupNetIP(_ context.Context, _, name string) (addrs []netip.Addr, _ error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.lookups = append(w.lookups, name)
	records, listed := w.records[strings.TrimSuffix(name, ".")]
	if !listed {
		records = []string{w.fallback}
	}
	for _, r := range records {
		addrs = append(addrs, netip.MustParseAddr(r))
	}
	return addrs, nil
}

func (w *world) resolve(name string, addrs ...string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.records[name] = addrs
}

func (w *world) dial(ctx context.Context, network, address string) (net.Conn, error) {
	w.mu.Lock()
	w.dials = append(w.dials, address)
	mock := w.servers[network+" "+address]
	w.mu.Unlock()
	if mock == "" {
		return nil, errors.New("no mock there")
	}
	return new(net.Dialer).DialContext(ctx, network, mock)
}

func (w *world) seen() (lookups, dials []string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.lookups), slices.Clone(w.dials)
}

func (w *world) label(address string, mock net.Addr) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.servers[mock.Network()+" "+address] = mock.String()
}

func listen(t testing.TB) net.Listener {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func (w *world) listen(address string) net.Listener {
	l := listen(w.t)
	w.label(address, l.Addr())
	return l
}

// serveOn serves every version of HTTP, behind ca's certificates if it is set.
func serveOn(t testing.TB, l net.Listener, ca *authority.Authority, h http.Handler) {
	server := &http.Server{Handler: h, ErrorLog: quiet, Protocols: new(http.Protocols)}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	if ca != nil {
		var cache leaves
		l = tls.NewListener(l, &tls.Config{
			NextProtos:     []string{"h2", "http/1.1"},
			GetCertificate: func(h *tls.ClientHelloInfo) (*tls.Certificate, error) { return cache.get(ca, h.ServerName) },
		})
	}
	go func() { _ = server.Serve(l) }()
	t.Cleanup(func() { _ = server.Close() })
}

// serve puts h on ports 80 and 443 of sharedAddr, and returns the requests that
// it gets.
func (w *world) serve(h http.HandlerFunc) chan *http.Request {
	requests := make(chan *http.Request, 1000)
	handler := http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		requests <- r.Clone(context.Background())
		h(rw, r)
	})
	serveOn(w.t, w.listen(sharedAddr+":80"), nil, handler)
	serveOn(w.t, w.listen(sharedAddr+":443"), w.ca, handler)
	return requests
}

func greet(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, "hello from "+r.Host) }

// echoOn sends banner on each connection, and then whatever it is sent.
func echoOn(l net.Listener, banner string) {
	go func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			go func() {
				defer c.Close()
				_, _ = io.Copy(c, io.MultiReader(strings.NewReader(banner), c))
			}()
		}
	}()
}

func (w *world) realGateway(u setup.Upstream) *Gateway {
	u.Resolver, u.RootCAs = w, w.ca.PEM()
	g, err := open(u, func() []byte { return nil })
	require.NoError(w.t, err)
	return g
}

func (w *world) gateway(u setup.Upstream) *Gateway {
	g := w.realGateway(u)
	g.dial, g.isHost = w.dial, func(a netip.Addr) bool { return a.String() == "11.0.0.99" }
	return g
}

// fakeLink is a namespace that filters nothing, so that the gateway's own checks
// are what the tests see.
type fakeLink struct {
	net.Listener // for Addr
	conns        chan net.Conn
	up, down     chan netfilter.Datagram
	closed       chan struct{}
	close        func()
}

func (l *fakeLink) Close() error { l.close(); return nil }

func (l *fakeLink) Accept() (net.Conn, error) {
	select {
	case c := <-l.conns:
		return c, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *fakeLink) Receive() (netfilter.Datagram, error) {
	select {
	case d := <-l.up:
		return d, nil
	case <-l.closed:
		return netfilter.Datagram{}, net.ErrClosed
	}
}

func (l *fakeLink) Send(d netfilter.Datagram) error {
	d.Payload = slices.Clone(d.Payload)
	l.down <- d
	return nil
}

type redirected struct {
	*net.TCPConn
	to netip.AddrPort
}

func (c redirected) LocalAddr() net.Addr { return net.TCPAddrFromAddrPort(c.to) }

// A box is a started Network with a client in place of its guest.
type box struct {
	*Network
	t      testing.TB
	fake   *fakeLink
	events chan api.Event
	ca     *authority.Authority
	mu     sync.Mutex // pairs each dial with its accept
}

func compile(t testing.TB, file string, secrets ...api.Secret) *Rules {
	p, err := policy.ParseFile("test", strings.NewReader(file))
	require.NoError(t, err)
	p.Secrets = secrets
	rules, err := Compile(p)
	require.NoError(t, err)
	return rules
}

func (w *world) boxOn(g *Gateway, rules *Rules, known names.Saved) *box {
	l := &fakeLink{
		Listener: listen(w.t), conns: make(chan net.Conn), closed: make(chan struct{}),
		up: make(chan netfilter.Datagram), down: make(chan netfilter.Datagram, 100),
	}
	l.close = sync.OnceFunc(func() { close(l.closed) })
	b := w.serveGuest(g, l, l, rules, known)
	b.fake = l
	return b
}

func (w *world) serveGuest(g *Gateway, listener net.Listener, packets PacketConn, rules *Rules, known names.Saved) *box {
	table, err := names.NewTable(known, func(names.Change) error { return nil })
	require.NoError(w.t, err)
	b := &box{t: w.t, events: make(chan api.Event, 10_000), ca: w.guests}
	b.Network = g.serve(listener, packets, Options{
		Rules: rules, Names: table, Connected: func() {},
		Authority: func() (*authority.Authority, error) { return w.guests, nil },
		Events: func(e api.Event) {
			select {
			case b.events <- e:
			default:
			}
		},
	})
	w.t.Cleanup(b.Close)
	return b
}

func (w *world) boxWith(u setup.Upstream, file string) *box {
	return w.boxOn(w.gateway(u), compile(w.t, file), names.Saved{})
}

func (w *world) box(file string, secrets ...api.Secret) *box {
	return w.boxOn(w.gateway(setup.Upstream{}), compile(w.t, file, secrets...), names.Saved{})
}

func (b *box) update(file string, secrets ...api.Secret) {
	b.Update(compile(b.t, file, secrets...))
}

// await returns the next event of a kind and a verdict.
func (b *box) await(kind api.EventKind, allowed bool) api.Event {
	for {
		select {
		case e := <-b.events:
			if e.Kind == kind && e.Allowed == allowed {
				return e
			}
		case <-time.After(time.Minute):
			b.t.Fatalf("no %s event with allowed=%t", kind, allowed)
		}
	}
}

func question(name string, kind dnsmessage.Type) []byte {
	query, _ := (&dnsmessage.Message{
		Header:    dnsmessage.Header{ID: 7},
		Questions: []dnsmessage.Question{{Name: dnsmessage.MustNewName(name + "."), Type: kind, Class: dnsmessage.ClassINET}},
	}).Pack()
	return query
}

// lookup returns the zero address if the name has none.
func (b *box) lookup(name string) netip.Addr {
	var reply dnsmessage.Message
	if reply.Unpack(b.answer(question(name, dnsmessage.TypeA)).pack(maxUDPReply)) != nil || len(reply.Answers) == 0 {
		return netip.Addr{}
	}
	return netip.AddrFrom4(reply.Answers[0].Body.(*dnsmessage.AResource).A)
}

func (b *box) dialContext(_ context.Context, _, address string) (net.Conn, error) {
	host, port, _ := net.SplitHostPort(address)
	addr, err := netip.ParseAddr(host)
	if err != nil {
		addr = b.lookup(host)
		if !addr.IsValid() {
			return nil, errors.New("no such host")
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	guest, err := net.Dial("tcp", b.fake.Addr().String())
	if err != nil {
		return nil, err
	}
	c, err := b.fake.Listener.Accept()
	if err != nil {
		return nil, err
	}
	select {
	case b.fake.conns <- redirected{c.(*net.TCPConn), netip.MustParseAddrPort(addr.String() + ":" + port)}:
	case <-b.fake.closed:
		_ = c.Close()
	}
	return guest, nil
}

func (b *box) dial(address string) net.Conn {
	c, err := b.dialContext(b.t.Context(), "tcp", address)
	require.NoError(b.t, err)
	b.t.Cleanup(func() { _ = c.Close() })
	return c
}

func trusting(ca *authority.Authority, name string) *tls.Config {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca.PEM())
	return &tls.Config{RootCAs: roots, ServerName: name}
}

func (b *box) client(version int) *http.Client {
	transport := &http.Transport{DialContext: b.dialContext, TLSClientConfig: trusting(b.ca, ""), Protocols: new(http.Protocols)}
	transport.Protocols.SetHTTP1(version == 1)
	transport.Protocols.SetHTTP2(version == 2)
	transport.Protocols.SetUnencryptedHTTP2(version == 2)
	b.t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport}
}

func eachVersion(t *testing.T, f func(t *testing.T, version int)) {
	t.Run("HTTP1", func(t *testing.T) { f(t, 1) })
	t.Run("HTTP2", func(t *testing.T) { f(t, 2) })
}

type reply struct {
	status          int
	header, trailer http.Header
	body            string
}

// do takes headers as name and value in turn.
func do(t testing.TB, c *http.Client, method, url string, headers ...string) reply {
	r, err := http.NewRequestWithContext(t.Context(), method, url, nil)
	require.NoError(t, err)
	for pair := range slices.Chunk(headers, 2) {
		if pair[0] == "Host" {
			r.Host = pair[1]
		} else {
			r.Header.Add(pair[0], pair[1])
		}
	}
	return exchangeWith(t, c, r)
}

func exchangeWith(t testing.TB, c *http.Client, r *http.Request) reply {
	response, err := c.Do(r)
	require.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	return reply{response.StatusCode, response.Header, response.Trailer, string(body)}
}

func (b *box) get(url string, headers ...string) reply {
	return do(b.t, b.client(1), "GET", url, headers...)
}

func say(t testing.TB, w io.Writer, text string) {
	_, err := io.WriteString(w, text)
	require.NoError(t, err)
}

func expect(t testing.TB, r io.Reader, text string) {
	got := make([]byte, len(text))
	_, err := io.ReadFull(r, got)
	require.NoError(t, err)
	require.Equal(t, text, string(got))
}

func echoed(t testing.TB, c io.ReadWriter) {
	say(t, c, "ping\n")
	expect(t, c, "ping\n")
}

// expectCut fails if c is open and echoing, or was closed in good order.
func expectCut(t testing.TB, c net.Conn) {
	_, err := io.WriteString(c, "ping\n")
	if err == nil {
		_, err = c.Read(make([]byte, 1))
	}
	require.Error(t, err)
	require.NotErrorIs(t, err, io.EOF)
}

func (b *box) dialTLS(name, port string) net.Conn {
	return tls.Client(b.dial(name+":"+port), trusting(b.ca, name))
}

func tlsListener(t testing.TB, w *world, address, name string) net.Listener {
	certificate, err := w.ca.Issue(name)
	require.NoError(t, err)
	return tls.NewListener(w.listen(address), &tls.Config{Certificates: []tls.Certificate{*certificate}})
}
