package verify

import (
	"bufio"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/netns"
)

// The lab is the whole network: the engine's namespace, and one server's.
const (
	hostAddress   = "10.99.0.1"
	serverAddress = "10.99.0.2"

	// Every name resolves to the server but these two.
	hostName     = "host.example.com"
	loopbackName = "loopback.example.com"

	echoPort      = "7" // TCP and UDP, on the server and on the host
	otherPort     = "8080"
	untrustedPort = "8443"
	downloadPort  = "19"
	downloadSize  = 5 * mib / 4
)

// lab records all that reaches its mocks.
type lab struct {
	certificate []byte // the server's, as PEM

	mu      sync.Mutex
	lookups []string
	heard   []string
}

func (t *trial) lab() *lab { return shared(t, "lab", newLab) }

func newLab(t *trial) *lab {
	l := &lab{}
	trusted, untrusted := newCertificate(), newCertificate()
	l.certificate = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: trusted.Certificates[0].Certificate[0]})
	web := &http.Server{Handler: l, ErrorLog: log.New(io.Discard, "", 0), MaxHeaderBytes: mib, ReadHeaderTimeout: t.patience()}
	t.cleanup.Push(func() error { return ignoring(net.ErrClosed, web.Close()) })
	listen := func(port string) net.Listener {
		listener := must(net.Listen("tcp4", ":"+port))
		t.cleanup.Push(func() error { return ignoring(net.ErrClosed, listener.Close()) })
		return listener
	}
	go serveEach(listen(echoPort), l.echo)

	onServer(t, func() {
		for _, listener := range []net.Listener{listen("80"), listen(otherPort), tls.NewListener(listen("443"), trusted), tls.NewListener(listen(untrustedPort), untrusted)} {
			go func() { _ = web.Serve(listener) }() // until it is closed
		}
		go serveEach(listen(echoPort), l.echo)
		go serveEach(listen(downloadPort), func(conn net.Conn) { _, _ = conn.Write(make([]byte, downloadSize)) })
		for _, port := range []string{echoPort, "53"} {
			packets := must(net.ListenPacket("udp4", ":"+port))
			t.close(packets)
			go l.receive(packets)
		}
	})
	return l
}

// onServer makes the server's namespace, and runs f there. Its sockets keep it alive.
func onServer(t *trial, f func()) {
	const near, far = "lab", "eth0"
	configure := func(name, address string) {
		link := must(netlink.LinkByName(name))
		ensure(errors.Join(netlink.AddrAdd(link, must(netlink.ParseAddr(address+"/24"))), netlink.LinkSetUp(link)))
	}
	veth := &netlink.Veth{LinkAttrs: netlink.NewLinkAttrs(), PeerName: far}
	veth.Name = near
	home := must(unix.Open("/proc/thread-self/ns/net", unix.O_RDONLY|unix.O_CLOEXEC, 0))
	defer unix.Close(home)
	veth.Namespace = netlink.NsFd(home)

	ensure(netns.Do(netns.EnterNew, func() error {
		return catch(func() {
			ensure(netlink.LinkAdd(veth))
			configure(far, serverAddress)
			f()
		})
	}))
	link := must(netlink.LinkByName(near))
	t.cleanup.Push(func() error { return netlink.LinkDel(link) })
	configure(near, hostAddress)
}

func newCertificate() *tls.Config {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{
		DNSNames:  []string{"example.com", "*.example.com", "*.a.example.com"},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
	}
	der := must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))
	return &tls.Config{NextProtos: []string{"h2", "http/1.1"}, Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}}
}

func serveEach(listener net.Listener, serve func(net.Conn)) {
	for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
		go func() {
			defer conn.Close()
			serve(conn)
		}()
	}
}

// LookupNetIP makes the lab the engine's resolver.
func (l *lab) LookupNetIP(_ context.Context, _, name string) ([]netip.Addr, error) {
	l.record(&l.lookups, name)
	address := serverAddress
	switch strings.TrimSuffix(name, ".") {
	case hostName:
		address = hostAddress
	case loopbackName:
		address = "127.0.0.1"
	}
	return []netip.Addr{netip.MustParseAddr(address)}, nil
}

// LookupSRV and LookupTXT have the engine ask the lab for those records too.
func (l *lab) LookupSRV(_ context.Context, _, _, name string) (string, []*net.SRV, error) {
	l.record(&l.lookups, name)
	return name, []*net.SRV{{Target: good + ".", Port: 443}}, nil
}

func (l *lab) LookupTXT(_ context.Context, name string) ([]string, error) {
	l.record(&l.lookups, name)
	return nil, nil
}

// ServeHTTP records a request whole. Some paths answer as careless servers do.
func (l *lab) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	dump, _ := httputil.DumpRequest(r, true) // it has the head even if the body fails
	l.record(&l.heard, string(dump))
	switch {
	case strings.HasPrefix(r.URL.Path, "/reflect"):
		w.Header().Set("Reflected", r.Header.Get("Authorization"))
	case r.URL.Path == "/complain":
		_, _ = fmt.Fprintf(w, `{"error": "bad key: %s"}`, r.Header.Get("Authorization"))
	case r.Method == http.MethodTrace:
		_, _ = w.Write(dump)
	}
}

// echo answers each line, and hangs up after one that ends with a full stop.
func (l *lab) echo(conn net.Conn) {
	for lines := bufio.NewScanner(conn); lines.Scan(); {
		l.record(&l.heard, lines.Text())
		if _, err := fmt.Fprintln(conn, lines.Text()); err != nil || strings.HasSuffix(lines.Text(), ".") {
			return
		}
	}
}

func (l *lab) receive(packets net.PacketConn) {
	for buffer := make([]byte, 2048); ; {
		n, _, err := packets.ReadFrom(buffer)
		if err != nil {
			return
		}
		l.record(&l.heard, string(buffer[:n]))
	}
}

func (l *lab) record(into *[]string, text string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	*into = append(*into, text)
}

func (l *lab) has(in *[]string, text string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Contains(strings.Join(*in, "\n"), text)
}

// reached reports whether the mark has come to any mock.
func (t *trial) reached() bool { return t.lab().has(&t.lab().heard, t.mark) }
