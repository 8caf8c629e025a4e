package gateway

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"sync"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

const (
	maxMethodBytes = 32
	maxStreams     = 100

	// These bound what HTTP/2 buffers for a guest that sends too fast or reads
	// too slowly. The guest is near, so its window can be the smaller.
	guestWindow    = 256 << 10
	upstreamWindow = 1 << 20
	maxFrameBytes  = 64 << 10
)

// quiet takes net/http's complaints, which a guest could cause at will.
var quiet = log.New(io.Discard, "", 0)

// inspect serves the flow as HTTP, inside TLS or not, as the guest chooses.
func (f *flow) inspect(allowed policy.Decision) {
	web, timeout := policy.IsWebPort(f.addr.Port()), f.network.helloTimeout
	if web {
		timeout = headerTimeout
	}
	_ = f.guest.SetDeadline(time.Now().Add(timeout))
	start, understood, err := sniff(f.guest)
	if err != nil && (web || !errors.Is(err, os.ErrDeadlineExceeded)) {
		return
	}
	if !understood {
		f.deny(api.EventConnect, f.needsPassThrough(allowed, "the guest spoke neither HTTP nor TLS"))
		return
	}
	var c net.Conn = &replayConn{f.guest, start}
	secure := start[0] == tlsHandshake
	if secure {
		_ = f.guest.SetDeadline(time.Now().Add(headerTimeout))
		c = f.handshake(c, allowed)
		if c == nil {
			return
		}
	}
	_ = f.guest.SetDeadline(time.Time{})
	f.serveHTTP(c, secure)
}

func (f *flow) needsPassThrough(allowed policy.Decision, reason string) policy.Decision {
	rule := policy.Rule{Host: f.name, Ports: []policy.PortRange{{First: f.addr.Port()}}, Internal: allowed.Internal, PassThrough: true}
	d := policy.Decision{Rule: allowed.Rule, Reason: reason}
	// Passing through would lift the limits, so a guest must not prompt for it.
	if !allowed.Limited && f.name != policy.Public {
		d.Flag = policy.Flag(rule)
	}
	return d
}

// sniff reads until it can tell whether r starts as TLS or HTTP does.
func sniff(r io.Reader) (start []byte, understood bool, err error) {
	start = make([]byte, 0, maxMethodBytes+1)
	for len(start) < cap(start) {
		n, err := r.Read(start[len(start):cap(start)])
		if err != nil {
			return nil, false, err
		}
		start = start[:len(start)+n]
		if len(start) == 0 {
			continue
		}
		if start[0] == tlsHandshake {
			return start, true, nil
		}
		method, _, whole := bytes.Cut(start, []byte(" "))
		// A method is a token, as a field name is. The dot is there for SSH-2.0.
		if !httpguts.ValidHeaderFieldName(string(method)) || bytes.ContainsRune(method, '.') {
			break
		}
		if whole {
			return start, true, nil
		}
	}
	return start, false, nil
}

// handshake returns the guest's side of TLS, or nil if it failed.
func (f *flow) handshake(c net.Conn, allowed policy.Decision) net.Conn {
	n := f.network
	var denied bool
	config := &tls.Config{
		MinVersion: tls.VersionTLS12, NextProtos: []string{"h2", "http/1.1"},
		SessionTicketsDisabled: true, // A resumed session would skip the check below.
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			if d := f.checkName("TLS server name", hello.ServerName); !d.Allowed {
				denied = true
				n.audit.record(f.event(api.EventTLS).decided(d))
				return nil, nil // With no certificate, the alert is unrecognized_name.
			}
			signer, err := n.authority()
			if err != nil {
				return nil, err
			}
			return n.leaves.get(signer, f.name)
		},
	}
	server := tls.Server(c, config)
	err := server.Handshake()
	if err == nil {
		return server
	}
	if !denied && f.ctx.Err() == nil {
		reason := "the guest's TLS handshake failed, as it does if the client pins certificates or has roots of its own: " + err.Error()
		n.audit.record(f.event(api.EventTLS).decided(f.needsPassThrough(allowed, reason)))
	}
	return nil
}

// serveHTTP serves c until it is closed and its last request is over.
func (f *flow) serveHTTP(c net.Conn, secure bool) {
	s := &session{flow: f, secure: secure}
	l := &oneListener{conn: c, closed: make(chan struct{})}
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	protocols.SetHTTP2(secure)
	protocols.SetUnencryptedHTTP2(!secure)
	server := &http.Server{
		Handler: s, Protocols: &protocols, ErrorLog: quiet, DisableGeneralOptionsHandler: true,
		ReadHeaderTimeout: headerTimeout, IdleTimeout: idleTimeout,
		// The handler enforces the limit itself, and says why. This one is for
		// headers too large even to read.
		MaxHeaderBytes: 2 * f.network.limits.HeaderBytes,
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams: maxStreams, MaxReadFrameSize: maxFrameBytes,
			MaxReceiveBufferPerConnection: guestWindow, MaxReceiveBufferPerStream: guestWindow,
		},
		BaseContext: func(net.Listener) context.Context { return f.ctx },
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateClosed || state == http.StateHijacked {
				_ = l.Close()
			} else {
				s.unseen.Store(state == http.StateActive)
			}
		},
	}
	_ = server.Serve(l)
	s.finish()
	if s.unseen.Load() && f.ctx.Err() == nil {
		f.network.audit.record(f.event(api.EventRequest).decided(refusal("the request is malformed, incomplete or too large to read")))
	}
}

// A oneListener accepts one connection that already exists.
type oneListener struct {
	conn     net.Conn
	accepted bool
	once     sync.Once
	closed   chan struct{}
}

func (l *oneListener) Accept() (net.Conn, error) {
	if !l.accepted {
		l.accepted = true
		return l.conn, nil
	}
	<-l.closed
	return nil, net.ErrClosed
}

func (l *oneListener) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

func (l *oneListener) Addr() net.Addr { return l.conn.LocalAddr() }
