package gateway

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
	"github.com/bulkhead-vm/bulkhead/internal/egress/sigv4"
)

// An exchange is an allowed request and its response.
type exchange struct {
	*session
	event    event
	message  // with the secrets in it
	swap     *swap
	scrubber *scrubber // nil if there is nothing to scrub
	limited  bool      // a rule or a secret may depend on the path
}

func (x *exchange) forward(w http.ResponseWriter, r *http.Request) {
	body := &watchedBody{ReadCloser: r.Body}
	// net/http cannot safely reuse an HTTP/1 connection whose request was still
	// arriving when the response ended.
	closeIfEarly := func(h http.Header) {
		if r.ProtoMajor == 1 && r.ContentLength != 0 && !body.ended.Load() {
			h.Set("Connection", "close")
		}
	}
	_ = http.NewResponseController(w).EnableFullDuplex()
	w.Header()["Content-Type"] = nil // or net/http guesses one

	x.sanitise(x.header)
	x.scrubber.request(x.header)
	in := r.WithContext(r.Context())
	in.Header, in.Body, in.Trailer = x.header, body, nil
	if x.held {
		body.ended.Store(true)
		in.Body, in.ContentLength, in.TransferEncoding = io.NopCloser(bytes.NewReader(x.body)), int64(len(x.body)), nil
		in.Header.Del("Expect") // The gateway has answered it.
	}
	proxy := httputil.ReverseProxy{
		Transport: x.session, BufferPool: buffers, ErrorLog: quiet,
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL = &url.URL{Scheme: "http", Host: x.hostPort(), Path: r.URL.Path, RawPath: r.URL.RawPath, RawQuery: x.query, ForceQuery: r.URL.ForceQuery}
			if x.secure {
				p.Out.URL.Scheme = "https"
			}
			// A server may send another spelling of the name to its default site.
			p.Out.Host = x.name
			if strings.Contains(r.Host, ":") {
				p.Out.Host = x.hostPort()
			}
			// A server that expects no body may read one as a further request.
			p.Out.Close = r.ContentLength != 0 && r.Method != http.MethodPost && r.Method != http.MethodPut && r.Method != http.MethodPatch
			x.swap.signing.sign(p.Out, x.scrubber)
		},
		ModifyResponse: func(response *http.Response) error {
			response.Header.Del("Alt-Svc") // It offers HTTP/3, which is not carried.
			closeIfEarly(response.Header)
			return x.scrubber.response(response, func(err error) { x.network.audit.record(x.event.failed(err.Error())) })
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			closeIfEarly(w.Header())
			x.fail(w, r, err)
		},
	}
	proxy.ServeHTTP(responseWriter{w, x.scrubber}, in)
	x.scrubber.header(w.Header()) // the trailers
}

// sanitise removes what could take a request somewhere that was not checked.
func (x *exchange) sanitise(h http.Header) {
	if x.event.Method == policy.WebSocket {
		h.Set("Upgrade", "websocket")
	} else {
		// After any other upgrade, such as h2c, requests would pass unread.
		h.Del("Upgrade")
	}
	for name := range h {
		switch cgiName(name) {
		case "x-forwarded-host", "x-forwarded-server", "x-host", "x-original-host", "x-http-host-override":
			delete(h, name)
		case "x-original-url", "x-rewrite-url":
			if x.limited {
				delete(h, name)
			}
		}
	}
}

func (x *exchange) fail(w http.ResponseWriter, r *http.Request, err error) {
	if dial, ok := errors.AsType[*dialError](err); ok {
		e, status := dial.event, http.StatusForbidden
		e.Method, e.Path, e.Reason = x.event.Method, x.event.Path, dial.text
		if e.Kind == api.EventError {
			status = http.StatusBadGateway
		} else if e.Rule == api.RuleLimit {
			status = http.StatusTooManyRequests
		}
		if r.ProtoMajor == 1 {
			w.Header().Set("Connection", "close") // useForwardProxy would repeat this answer.
		}
		explain(w, status, e)
		return
	}
	// Other errors can quote the server, which can quote a secret.
	e := x.event.failed("the server sent no valid response")
	if untrusted, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		e.Reason = "the server's certificate is not trusted: " + untrusted.Err.Error()
	} else if refused, ok := errors.AsType[unscrubbable](err); ok {
		e.Reason = refused.Error()
	} else if errors.Is(err, sigv4.ErrChunk) {
		e.Reason = sigv4.ErrChunk.Error()
	}
	if r.Context().Err() == nil {
		x.network.audit.record(e)
	}
	explain(w, http.StatusBadGateway, e)
}

// RoundTrip sends a request upstream. It never follows a redirect: the guest
// does, with a request that is checked afresh.
func (s *session) RoundTrip(r *http.Request) (*http.Response, error) {
	s.once.Do(func() { s.transport = s.newTransport(r.ProtoMajor) })
	if path := r.URL.RawPath; path != "" && path != r.URL.EscapedPath() {
		// Only an opaque URL is written as it is. With two slashes first it is taken to
		// begin with a host, and then HTTP/1 sends it whole, which is what a proxy needs.
		if s.transport.Proxy != nil || strings.HasPrefix(path, "//") {
			path = "//" + r.Host + path
		}
		r = r.Clone(r.Context())
		r.URL.Opaque = path
	}
	return s.transport.RoundTrip(r)
}

func (s *session) newTransport(guestVersion int) *http.Transport {
	g := s.network.gateway
	t := &http.Transport{
		DialContext:        func(context.Context, string, string) (net.Conn, error) { return s.dial() },
		DisableCompression: true, Protocols: new(http.Protocols),
		TLSHandshakeTimeout: dialTimeout, ExpectContinueTimeout: time.Second,
		MaxResponseHeaderBytes: int64(s.network.limits.HeaderBytes), MaxIdleConnsPerHost: 8,
		HTTP2: &http.HTTP2Config{MaxReadFrameSize: maxFrameBytes, MaxReceiveBufferPerStream: upstreamWindow},
	}
	// Without TLS there is no negotiation, so the guest's choice stands.
	t.Protocols.SetHTTP1(s.secure || guestVersion == 1)
	t.Protocols.SetHTTP2(s.secure)
	t.Protocols.SetUnencryptedHTTP2(!s.secure && guestVersion == 2)
	if s.secure || g.proxy != nil && g.proxy.Scheme == "https" {
		t.TLSClientConfig = &tls.Config{RootCAs: g.roots(), MinVersion: tls.VersionTLS12}
	}
	if g.proxyByName && !s.secure && guestVersion == 1 {
		s.useForwardProxy(t)
	}
	return t
}

// useForwardProxy hands plain HTTP to the proxy as requests, since many proxies
// allow CONNECT to port 443 only.
func (s *session) useForwardProxy(t *http.Transport) {
	ctx, cancel := context.WithTimeout(s.ctx, dialTimeout)
	defer cancel()
	routes, err := s.routes(ctx)
	if err != nil {
		t.DialContext = func(context.Context, string, string) (net.Conn, error) { return nil, err }
	} else if routes[0].proxied {
		t.Proxy = http.ProxyURL(s.network.gateway.proxy)
		t.DialContext = func(context.Context, string, string) (net.Conn, error) {
			ctx, cancel := context.WithTimeout(s.ctx, dialTimeout)
			defer cancel()
			return s.open(ctx, func(context.Context) ([]route, error) { return routes, nil }, false)
		}
	}
}

type watchedBody struct {
	io.ReadCloser
	ended atomic.Bool
}

func (b *watchedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err == io.EOF {
		b.ended.Store(true)
	}
	return n, err
}

type responseWriter struct {
	http.ResponseWriter
	scrubber *scrubber
}

func (w responseWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w responseWriter) WriteHeader(status int) {
	if status < http.StatusOK {
		w.scrubber.header(w.Header()) // ModifyResponse does not see these.
	}
	w.ResponseWriter.WriteHeader(status)
}

// Write passes each piece on as it arrives. ReverseProxy's own setting for that
// also flushes the header of an empty response, and gRPC needs that header to
// end its stream.
func (w responseWriter) Write(p []byte) (int, error) {
	n, err := w.ResponseWriter.Write(p)
	if err == nil {
		err = http.NewResponseController(w.ResponseWriter).Flush()
	}
	return n, err
}
