//go:build host

package tests

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"flag"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/testkit/nettest"
)

const (
	labServer = "10.99.0.2" // every name under example.com, but for labOutside
	labHost   = "10.99.0.1"
	// labOutside does not resolve, as is usual behind a company's proxy.
	labOutside = "outside.example.com"
	// Names under labPublicZone resolve to labPublic, which is the server too after servePublic.
	labPublicZone, labPublic = ".example.org", "11.0.0.2"
)

// A lab is the whole of the network that an engine sees: one server, and a name
// server that is the host's own resolver.
type lab struct {
	*http.ServeMux
	t      *testing.T
	server *nettest.Machine
	ca     []byte // the server's certificate, as PEM
	secure *tls.Config

	mu       sync.Mutex
	lookups  []string
	requests []*http.Request
	events   []bulkhead.Event
}

// inLab runs the test again in namespaces of its own, from which nothing leads
// out, whatever network this machine has.
func inLab(t *testing.T, test func(*lab)) {
	const inside = "BULKHEAD_TEST_IN_LAB"
	if os.Getenv(inside) != "" {
		test(newLab(t))
		return
	}
	pattern := "^" + t.Name() + "$"
	if _, subtests, ok := strings.Cut(flag.Lookup("test.run").Value.String(), "/"); ok {
		pattern += "/" + subtests
	}
	cmd := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.v", "-test.run", pattern, "-test.timeout", flag.Lookup("test.timeout").Value.String())
	// The lab needs none of this machine's root certificates, which are slow to read.
	cmd.Env = append(os.Environ(), inside+"=1", "SSL_CERT_FILE=/dev/null", "SSL_CERT_DIR="+t.TempDir())
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS}
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	require.NoError(t, cmd.Run())
}

func newLab(t *testing.T) *lab {
	links, err := netlink.LinkList()
	require.NoError(t, err)
	require.False(t, slices.ContainsFunc(links, func(l netlink.Link) bool { return l.Attrs().Flags&net.FlagUp != 0 }), "this is not a new namespace")
	require.NoError(t, netlink.LinkSetUp(links[0]))
	l := &lab{ServeMux: http.NewServeMux(), t: t, server: nettest.NewServer(t, labServer+"/24", labHost+"/24")}

	// Where there is no such file, this is the default.
	conf := filepath.Join(t.TempDir(), "resolv.conf")
	require.NoError(t, os.WriteFile(conf, []byte("nameserver 127.0.0.1\n"), 0o644))
	if err := unix.Mount(conf, "/etc/resolv.conf", "", unix.MS_BIND, ""); !errors.Is(err, fs.ErrNotExist) {
		require.NoError(t, err)
	}
	local, err := net.ListenPacket("udp4", "127.0.0.1:53")
	require.NoError(t, err)
	go l.serveDNS(local)
	go l.serveDNS(l.listenUDP("53"))

	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{DNSNames: []string{"example.com", "*.example.com", "*" + labPublicZone}, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour)}
	template.Subject.CommonName = "lab" // curl wants an issuer's name
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	l.ca = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	l.secure = &tls.Config{NextProtos: []string{"h2", "http/1.1"}, Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}}

	l.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, "hello from "+r.Host+"\n") })
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		l.mu.Lock()
		l.requests = append(l.requests, r.Clone(t.Context()))
		l.mu.Unlock()
		l.ServeHTTP(w, r)
	})}
	for _, listener := range []net.Listener{l.listen("80"), tls.NewListener(l.listen("443"), l.secure)} {
		go func() { _ = server.Serve(listener) }()
	}
	return l
}

// The lab's sockets end with its process.
func (l *lab) listen(port string) (listener net.Listener) {
	require.NoError(l.t, l.server.Do(func() (err error) {
		listener, err = net.Listen("tcp4", labServer+":"+port)
		return err
	}))
	return listener
}

func (l *lab) listenUDP(port string) (c net.PacketConn) {
	require.NoError(l.t, l.server.Do(func() (err error) {
		c, err = net.ListenPacket("udp4", labServer+":"+port)
		return err
	}))
	return c
}

func (l *lab) serveDNS(c net.PacketConn) {
	for buffer := make([]byte, 2048); ; {
		n, from, err := c.ReadFrom(buffer)
		if err != nil {
			return
		}
		var m dnsmessage.Message
		if m.Unpack(buffer[:n]) != nil || len(m.Questions) != 1 {
			continue
		}
		q := m.Questions[0]
		name := strings.TrimSuffix(q.Name.String(), ".")
		l.mu.Lock()
		l.lookups = append(l.lookups, name)
		l.mu.Unlock()
		m.Response, m.RecursionAvailable, m.Additionals = true, true, nil
		if body, exists := labRecord(name, q.Type); !exists {
			m.RCode = dnsmessage.RCodeNameError
		} else if body != nil {
			m.Answers = []dnsmessage.Resource{{Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class}, Body: body}}
		}
		if reply, err := m.Pack(); err == nil {
			_, _ = c.WriteTo(reply, from)
		}
	}
}

// labRecord returns nil if the name has no record of that type.
func labRecord(name string, kind dnsmessage.Type) (_ dnsmessage.ResourceBody, exists bool) {
	address := labServer
	if strings.HasSuffix(name, labPublicZone) {
		address = labPublic
	} else if name == labOutside || !strings.HasSuffix(name, ".example.com") {
		return nil, false
	}
	return map[dnsmessage.Type]dnsmessage.ResourceBody{
		dnsmessage.TypeA:   &dnsmessage.AResource{A: netip.MustParseAddr(address).As4()},
		dnsmessage.TypeSRV: &dnsmessage.SRVResource{Port: 27017, Target: dnsmessage.MustNewName("shard.example.com.")},
		dnsmessage.TypeTXT: &dnsmessage.TXTResource{TXT: []string{"replicaSet=lab"}},
	}[kind], true
}

// servePublic serves HTTPS at an address of the public class, which like the rest is only in the lab.
func (l *lab) servePublic() {
	l.server.AddAddress(l.t, labPublic+"/32")
	route := &netlink.Route{Dst: netlink.NewIPNet(net.ParseIP(labPublic)), Gw: net.ParseIP(labServer)}
	require.NoError(l.t, netlink.RouteAdd(route))
	var listener net.Listener
	require.NoError(l.t, l.server.Do(func() (err error) {
		listener, err = net.Listen("tcp4", labPublic+":443")
		return err
	}))
	go func() { _ = http.Serve(tls.NewListener(listener, l.secure), l) }()
}

// labServe hands each of a listener's connections to handle.
func labServe(listener net.Listener, handle func(net.Conn)) {
	go func() {
		for {
			c, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer c.Close()
				handle(c)
			}()
		}
	}()
}

// seen returns the distinct names that the resolver and the server were asked for.
func (l *lab) seen() (lookups, hosts []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range l.requests {
		hosts = append(hosts, r.Host)
	}
	slices.Sort(hosts)
	return slices.Compact(slices.Sorted(slices.Values(l.lookups))), slices.Compact(hosts)
}

func (l *lab) lastRequest() *http.Request {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.requests[len(l.requests)-1]
}

func (l *lab) config() bulkhead.Config {
	return bulkhead.Config{Upstream: bulkhead.Upstream{RootCAs: l.ca}}
}

// create makes a sandbox whose events the lab keeps.
func (l *lab) create(engine *bulkhead.Engine, spec bulkhead.Spec, policy bulkhead.Policy) *bulkhead.Sandbox {
	spec.Policy, spec.Events = &policy, func(e bulkhead.Event) {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.events = append(l.events, e)
	}
	return create(l.t, engine, spec)
}

// takeEvents returns the events since the last call, dropped packets included.
func (l *lab) takeEvents(box *bulkhead.Sandbox) (events []bulkhead.Event) {
	box.Traffic()
	l.mu.Lock()
	defer l.mu.Unlock()
	events, l.events = l.events, nil
	return events
}

func labPolicy(t *testing.T, file string, secrets ...bulkhead.Secret) bulkhead.Policy {
	t.Helper()
	policy, err := bulkhead.ParsePolicy("test", strings.NewReader(file))
	require.NoError(t, err)
	policy.Secrets = secrets
	return policy
}

// labFailure runs a script that must fail, and returns all that it printed.
func labFailure(t *testing.T, box *bulkhead.Sandbox, script string) string {
	t.Helper()
	var out bytes.Buffer
	cmd := box.Command(t.Context(), "sh", "-c", "exec 2>&1; "+script)
	cmd.Stdout = &out
	require.ErrorAs(t, cmd.Run(), new(*bulkhead.ExitError), "%s\n%s", script, &out)
	return out.String()
}

// labGet is a light way to fetch a page without TLS, in the Debian root.
const labGet = "busybox wget -qO- "

// labAddress returns the address that a guest is given for a name.
func labAddress(t *testing.T, box *bulkhead.Sandbox, name string) string {
	t.Helper()
	return strings.Fields(output(t, box, "getent", "hosts", name))[0]
}
