package gateway

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

const (
	bufferSize    = 64 << 10 // holds any datagram
	maxHelloBytes = 64 << 10

	tlsHandshake    = 22 // the content type of a TLS connection's first record
	tlsMajorVersion = 3
)

type bufferPool struct{ pool sync.Pool }

var buffers = &bufferPool{sync.Pool{New: func() any { return new([bufferSize]byte) }}}

func (p *bufferPool) Get() []byte  { return p.pool.Get().(*[bufferSize]byte)[:] }
func (p *bufferPool) Put(b []byte) { p.pool.Put((*[bufferSize]byte)(b)) }

// relay copies bytes both ways. It dials at once, since the server may be the
// first to speak.
func (f *flow) relay() {
	server, err := f.dial()
	if err != nil {
		f.cut()
		return
	}
	var down sync.WaitGroup
	down.Go(func() { f.pump(f.guest, server) })
	defer down.Wait()
	var source io.Reader = f.guest
	if f.name != "" {
		start, d := f.checkHello()
		if !d.Allowed {
			f.deny(api.EventTLS, d)
			return
		}
		source = io.MultiReader(bytes.NewReader(start), f.guest)
	}
	f.pump(server, source)
}

// pump passes on the end of the stream as it came: a half-close, or a reset.
func (f *flow) pump(to net.Conn, from io.Reader) {
	buffer := buffers.Get()
	defer buffers.Put(buffer)
	// The wrappers keep io.Copy from splicing, which holds a pipe while idle.
	_, err := io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, buffer)
	if err != nil || closeWrite(to) != nil {
		f.cut()
	}
}

// checkHello reads the start of a pass-through stream, and returns it. If it is
// TLS, the server name must be one that passes through. That stops the plain
// way of reaching another site on a shared address, though not every way.
func (f *flow) checkHello() (start []byte, d policy.Decision) {
	var seen bytes.Buffer
	stream := io.TeeReader(io.LimitReader(f.guest, maxHelloBytes), &seen)
	var first [2]byte
	for i, want := range []byte{tlsHandshake, tlsMajorVersion} {
		if _, err := io.ReadFull(stream, first[i:i+1]); err != nil || first[i] != want {
			return seen.Bytes(), policy.Decision{Allowed: true}
		}
	}
	d = refusal("the TLS hello is malformed")
	parser := readOnlyConn{f.guest, io.MultiReader(bytes.NewReader(first[:]), stream)}
	_ = tls.Server(parser, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		d = f.checkName("TLS server name", hello.ServerName)
		if other, ok := policy.Name(hello.ServerName); ok && !d.Allowed {
			if also := f.network.currentRules().Connect(other, f.addr.Port()); also.Allowed && also.PassThrough {
				d = also
			}
		}
		return nil, errors.ErrUnsupported // The hello was all that was wanted.
	}}).Handshake()
	return seen.Bytes(), d
}

// checkName decides on a name that the guest claims within the flow. Without a
// claim, the flow's own name stands.
func (f *flow) checkName(what, claimed string) policy.Decision {
	if name, _ := policy.Name(claimed); claimed != "" && name != f.name {
		return refusal("the " + what + " is " + claimed + ", but the connection is to " + f.name)
	}
	return policy.Decision{Allowed: true}
}

type readOnlyConn struct {
	net.Conn
	reader io.Reader
}

func (c readOnlyConn) Read(p []byte) (int, error) { return c.reader.Read(p) }
func (c readOnlyConn) Write([]byte) (int, error)  { return 0, errors.ErrUnsupported }
