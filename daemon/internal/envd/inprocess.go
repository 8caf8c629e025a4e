package envd

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"strings"
)

// InProcess returns a transport whose requests go to handler, through no socket.
func InProcess(handler http.Handler, log *slog.Logger) (_ http.RoundTripper, stop func()) {
	l := &pipes{conns: make(chan net.Conn)}
	l.life, l.end = context.WithCancel(context.Background())
	server, transport := NewServer(handler, log), &http.Transport{DialContext: l.dial}
	go func() { _ = server.Serve(l) }() // only stop ends it
	return transport, func() {
		l.end()
		_ = server.Close() // a pipe cannot fail to
		transport.CloseIdleConnections()
	}
}

type pipes struct {
	conns chan net.Conn
	life  context.Context
	end   context.CancelFunc
}

func (l *pipes) dial(context.Context, string, string) (net.Conn, error) {
	ours, theirs := net.Pipe()
	select {
	case l.conns <- theirs:
		return ours, nil
	case <-l.life.Done():
		return nil, net.ErrClosed
	}
}

func (l *pipes) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.life.Done():
		return nil, net.ErrClosed
	}
}

func (l *pipes) Close() error   { l.end(); return nil }
func (l *pipes) Addr() net.Addr { return &net.IPAddr{} }

// AcceptBearer takes a bearer token for the API key, which is how clients of the Model Context Protocol send one.
func AcceptBearer(h http.Header) {
	if scheme, token, _ := strings.Cut(h.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") && h.Get("X-API-Key") == "" {
		h.Set("X-API-Key", strings.TrimSpace(token))
	}
}
