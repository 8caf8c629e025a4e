package gateway

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/egress/names"
)

func TestAllowedRequestsArriveUnchanged(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		w := newWorld(t)
		requests := w.serve(func(w http.ResponseWriter, r *http.Request) {
			w.Header()["Content-Type"] = nil
			w.Header().Set("Alt-Svc", `h3=":443"`)
			greet(w, r)
		})
		b := w.box("allow *.example.com")
		for _, scheme := range []string{"http", "https"} {
			got := do(t, b.client(version), "PUT", scheme+"://a.example.com/x%2Fy//z?a=1;b=%zz", "Cookie", "a=b")
			assert.Equal(t, "hello from a.example.com", got.body)
			assert.NotContains(t, got.header, "Content-Type")
			assert.NotContains(t, got.header, "Alt-Svc")
			r := <-requests
			assert.Equal(t, "PUT /x%2Fy//z?a=1;b=%zz", r.Method+" "+r.RequestURI)
			assert.Equal(t, scheme == "https", r.TLS != nil)
			assert.Equal(t, "a=b", r.Header.Get("Cookie"))
			assert.NotContains(t, r.Header, "X-Forwarded-For")
			e := b.await(api.EventRequest, true)
			assert.Equal(t, "allow *.example.com /x%2Fy//z", e.Rule+" "+e.Path)
		}
		assert.NotZero(t, b.Totals().Traffic.BytesReceived)
		assert.Empty(t, b.Totals().Denials)
	})
}

// sendTarget sends a request whose target no client has tidied.
func sendTarget(t *testing.T, c *http.Client, scheme, target string) int {
	r, err := http.NewRequestWithContext(t.Context(), http.MethodGet, scheme+"://example.com", nil)
	require.NoError(t, err)
	r.URL.Opaque = target
	if strings.HasPrefix(target, "//") {
		r.URL.Opaque = "//example.com" + target
	}
	response, err := c.Do(r)
	require.NoError(t, err)
	require.NoError(t, response.Body.Close())
	return response.StatusCode
}

func TestATargetIsForwardedByteForByte(t *testing.T) {
	targets := []string{"/a%2Fb/x|y", "/@acme%2flib", "/%41%2f%7e/é\xff?q=|%2f%zz", "/a%2Fb|?", "//a%2Fb"}
	for _, odd := range "\"<>[\\]^`{|}!$&'()*+,;=:@~" {
		targets = append(targets, "/a%2fb/"+string(odd))
	}
	eachVersion(t, func(t *testing.T, version int) {
		w := newWorld(t)
		requests := w.serve(greet)
		b := w.box("allow example.com")
		c := b.client(version)
		for _, scheme := range []string{"http", "https"} {
			for _, target := range targets {
				require.Equal(t, 200, sendTarget(t, c, scheme, target), target)
				assert.Equal(t, target, (<-requests).RequestURI)
				path, _, _ := strings.Cut(target, "?")
				assert.Equal(t, Printable(path), b.await(api.EventRequest, true).Path)
			}
			require.Equal(t, 200, sendTarget(t, c, scheme, "//a%2Fb|"))
			r := <-requests
			assert.Equal(t, map[int]string{1: "http://example.com//a%2Fb|", 2: "//a%2Fb|"}[r.ProtoMajor], r.RequestURI)
			b.await(api.EventRequest, true)
		}
	})
}

func TestATargetThatAServerWouldCutShortIsRefused(t *testing.T) {
	w := newWorld(t)
	requests := w.serve(greet)
	c := w.box("allow example.com").client(2)
	for _, target := range []string{"/a HTTP/1.0", "/a#b"} {
		assert.Equal(t, 403, sendTarget(t, c, "https", target), target)
	}
	assert.Empty(t, requests)
}

func TestAnotherNameOnTheSameAddressIsRefusedEveryWay(t *testing.T) {
	w := newWorld(t)
	requests := w.serve(greet)
	b := w.box("allow good.example.com")

	assert.False(t, b.lookup("other.example.com").IsValid(), "by name")
	expectCut(t, b.dial(sharedAddr+":443"))
	config := trusting(b.ca, "other.example.com")
	config.InsecureSkipVerify = true
	require.ErrorContains(t, tls.Client(b.dial("good.example.com:443"), config).Handshake(), "unrecognized name")
	eachVersion(t, func(t *testing.T, version int) {
		for _, url := range []string{"http://good.example.com/", "https://good.example.com/"} {
			client := b.client(version)
			// The check is on each request, not only a connection's first.
			assert.Equal(t, "hello from good.example.com", do(t, client, "GET", url, "Host", "GOOD.example.com.", "X-Host", "other.example.com").body)
			assert.NotContains(t, (<-requests).Header, "X-Host")
			for _, host := range []string{"other.example.com", "good.example.com:8443", sharedAddr} {
				got := do(t, client, "GET", url, "Host", host)
				assert.Equal(t, http.StatusForbidden, got.status)
				assert.Contains(t, got.body, "the request's host is "+host)
			}
		}
	})
	assert.Empty(t, requests)
	lookups, _ := w.seen()
	assert.Subset(t, []string{"good.example.com."}, lookups)
}

func status(t *testing.T, c net.Conn, request string) int {
	say(t, c, request)
	response, err := http.ReadResponse(bufio.NewReader(c), nil)
	require.NoError(t, err)
	defer func() { _ = c.Close(); _ = response.Body.Close() }()
	return response.StatusCode
}

func TestOddRequestsStayOnTheirName(t *testing.T) {
	w := newWorld(t)
	requests := w.serve(greet)
	b := w.box("allow example.com")
	const host = "Host: example.com\r\n"
	for request, want := range map[string]int{
		"GET http://other.example.com/ HTTP/1.1\r\n" + host:                     403,
		"CONNECT example.com:80 HTTP/1.1\r\n" + host:                            403,
		"GET http:opaque HTTP/1.1\r\n" + host:                                   403,
		"WEBSOCKET / HTTP/1.1\r\n" + host:                                       403,
		"GET / HTTP/1.1\r\n" + host + "Host: other.example.com\r\n":             400,
		"GET / HTTP/1.1\r\n" + host + "Transfer-Encoding: unknown\r\n":          501,
		"GET / HTTP/1.0\r\n":                                                    200,
		"OPTIONS * HTTP/1.1\r\n" + host:                                         200,
		"GET http://example.com HTTP/1.1\r\nHost: other.example.com\r\n":        200,
		"GET / HTTP/1.1\r\n" + host + "Connection: Upgrade\r\nUpgrade: h2c\r\n": 200,
	} {
		assert.Equal(t, want, status(t, b.dial("example.com:80"), request+"\r\n"), request)
	}
	require.Len(t, requests, 3) // The mock answers OPTIONS * without its handler.
	for range 3 {
		r := <-requests
		assert.Equal(t, "example.com", r.Host)
		assert.NotContains(t, r.Header, "Upgrade")
	}
}

func TestAMalformedRequestIsAudited(t *testing.T) {
	b := newWorld(t).box("allow example.com")
	assert.Equal(t, 400, status(t, b.dial("example.com:80"), "GET / HTTP/1.1\r\nno colon\r\n\r\n"))
	assert.Contains(t, b.await(api.EventRequest, false).Reason, "malformed")
}

func TestAGetWithABodyIsTheLastOnItsUpstreamConnection(t *testing.T) {
	w := newWorld(t)
	requests := w.serve(greet)
	b := w.box("allow example.com")
	for method, last := range map[string]bool{"GET": true, "POST": false} {
		assert.Equal(t, 200, status(t, b.dial("example.com:80"), method+" / HTTP/1.1\r\nHost: example.com\r\nContent-Length: 1\r\n\r\nx"))
		assert.Equal(t, last, (<-requests).Close, method)
	}
}

func TestAReadOnlyHostExplainsWhatItRefuses(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		w := newWorld(t)
		requests := w.serve(greet)
		b := w.box("allow example.com methods=GET path=/pub\ndeny example.com path=/pub/keys")
		c := b.client(version)
		assert.Equal(t, 200, do(t, c, "GET", "https://example.com/pub/a", "X-Original-URL", "/private").status)
		assert.NotContains(t, (<-requests).Header, "X-Original-Url")

		got := do(t, c, "POST", "https://example.com/pub/a?token=1")
		assert.Equal(t, "Bulkhead denied POST example.com:443/pub/a: the rule does not cover this method and path "+
			"(allow example.com methods=GET path=/pub); to allow it, add --allow 'example.com methods=POST path=/pub/a'\n", got.body)
		assert.Equal(t, "denied", got.header.Get("Bulkhead-Gateway"))
		for _, path := range []string{"/", "/public", "/pub/../x", "/pub/%2e%2e/x", "/pub/keys/1", "/pub//KEYS"} {
			assert.Equal(t, 403, do(t, c, "GET", "https://example.com"+path).status, path)
		}
		assert.Equal(t, 403, do(t, c, "GET", "https://example.com/pub", "X-HTTP-Method-Override", "delete").status)
		assert.Equal(t, 403, do(t, c, "GET", "https://example.com/pub", "X_Method_Override", "PUT").status)
		assert.Empty(t, requests)
	})
}

func TestUpstreamCertificatesAreVerified(t *testing.T) {
	w := newWorld(t)
	serveOn(t, w.listen(sharedAddr+":443"), newWorld(t).ca, http.HandlerFunc(greet))
	serveOn(t, tlsListener(t, w, sharedAddr+":8443", "other.example.com"), nil, http.HandlerFunc(greet))
	b := w.box("allow example.com:443,8443")
	for _, url := range []string{"https://example.com", "https://example.com:8443"} {
		got := b.get(url)
		assert.Equal(t, http.StatusBadGateway, got.status)
		assert.Contains(t, got.body, "certificate is not trusted")
		assert.Contains(t, b.await(api.EventError, false).Reason, "x509")
	}
}

// duplex echoes a request's body as it arrives, and ends as gRPC does.
func duplex(w http.ResponseWriter, r *http.Request) {
	control := http.NewResponseController(w)
	_ = control.EnableFullDuplex()
	if r.URL.Path == "/missing" {
		w.Header().Set("Grpc-Status", "12")
		return
	}
	_ = control.Flush()
	_, _ = io.Copy(responseWriter{ResponseWriter: w}, r.Body)
	w.Header().Set(http.TrailerPrefix+"Grpc-Status", "0")
}

// stream starts an exchange with duplex.
func stream(t *testing.T, c *http.Client, url string, headers ...string) (*io.PipeWriter, *http.Response) {
	body, send := io.Pipe()
	r, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url, body)
	require.NoError(t, err)
	r.Header.Set("Te", "trailers")
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	go func() { _, _ = io.WriteString(send, "first\n") }()
	response, err := c.Do(r)
	require.NoError(t, err)
	t.Cleanup(func() { _ = send.Close(); _ = response.Body.Close() })
	expect(t, response.Body, "first\n")
	return send, response
}

//nolint:bodyclose // stream closes it
func TestBodiesStreamBothWaysAndKeepTheirTrailers(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		w := newWorld(t)
		requests := w.serve(duplex)
		b := w.box("allow example.com")
		for _, url := range []string{"http://example.com/", "https://example.com/"} {
			send, response := stream(t, b.client(version), url)
			large := make([]byte, 3<<20)
			_, _ = rand.Read(large)
			go func() { _, _ = send.Write(large); _ = send.Close() }()
			got, err := io.ReadAll(response.Body)
			require.NoError(t, err)
			assert.True(t, bytes.Equal(large, got))
			assert.Equal(t, "0", response.Trailer.Get("Grpc-Status"))
			r := <-requests
			assert.Equal(t, "trailers", r.Header.Get("Te"))
			assert.GreaterOrEqual(t, r.ProtoMajor, version)
		}
	})
}

func TestAnEmptyResponseEndsWithItsHeader(t *testing.T) {
	w := newWorld(t)
	w.serve(duplex)
	c := w.box("allow example.com").client(2)
	for range 50 {
		got := do(t, c, "POST", "https://example.com/missing")
		require.Equal(t, "12", got.header.Get("Grpc-Status"))
		require.Equal(t, "0", got.header.Get("Content-Length"))
	}
}

func TestATruncatedResponseIsNotPassedOffAsWhole(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		w := newWorld(t)
		proceed := make(chan struct{})
		w.serve(func(w http.ResponseWriter, _ *http.Request) {
			_, _ = responseWriter{ResponseWriter: w}.Write([]byte("part"))
			<-proceed
			panic(http.ErrAbortHandler)
		})
		response, err := w.box("allow example.com").client(version).Get("https://example.com")
		require.NoError(t, err)
		defer response.Body.Close()
		expect(t, response.Body, "part")
		close(proceed)
		_, err = io.ReadAll(response.Body)
		require.Error(t, err)
	})
}

func upgrade(w http.ResponseWriter, _ *http.Request) {
	c, rw, err := http.NewResponseController(w).Hijack()
	if err == nil {
		defer c.Close()
		_, _ = io.WriteString(c, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nwelcome")
		_, _ = io.Copy(c, rw)
	}
}

func (b *box) webSocket(name string) net.Conn {
	c := b.dialTLS(name, "443")
	say(b.t, c, "GET / HTTP/1.1\r\nHost: "+name+"\r\nConnection: keep-alive, Upgrade\r\nUpgrade: WebSocket\r\n\r\n")
	return c
}

func skipHeader(t *testing.T, c net.Conn, want string) {
	expect(t, c, want)
	for tail := ""; !strings.HasSuffix(tail, "\r\n\r\n"); {
		var one [1]byte
		_, err := c.Read(one[:])
		require.NoError(t, err)
		tail += string(one[:])
	}
}

func TestWebSocketsWorkUnlessTheHostIsReadOnly(t *testing.T) {
	w := newWorld(t)
	w.serve(upgrade)
	b := w.box("allow example.com")
	c := b.webSocket("example.com")
	skipHeader(t, c, "HTTP/1.1 101")
	expect(t, c, "welcome")
	echoed(t, c)

	b.update("allow example.com methods=GET")
	expectCut(t, c)
	expect(t, b.webSocket("example.com"), "HTTP/1.1 403")
}

func TestOtherProtocolsOnAnInspectedPortFailWithTheRemedy(t *testing.T) {
	w := newWorld(t)
	g := w.gateway(setup.Upstream{})
	g.helloTimeout = time.Millisecond
	b := w.boxOn(g, compile(t, "allow example.com:25,80,443"), names.Saved{})
	for address, hello := range map[string]string{"example.com:80": "SSH-2.0-OpenSSH_9.2 Debian\r\n", "example.com:25": ""} {
		c := b.dial(address)
		if hello != "" {
			say(t, c, hello)
		}
		_, err := c.Read(make([]byte, 1))
		require.Error(t, err)
		assert.Equal(t, "--allow '"+address+" passthrough'", b.await(api.EventConnect, false).Flag)
	}
	require.Error(t, tls.Client(b.dial("example.com:443"), trusting(w.ca, "example.com")).Handshake())
	assert.Equal(t, "--allow 'example.com:443 passthrough'", b.await(api.EventTLS, false).Flag)
	_, dials := w.seen()
	assert.Empty(t, dials)
}

// Whatever a guest sends on a connection, the server sees only what is allowed.
func FuzzInspectedConnection(f *testing.F) {
	for _, seed := range []string{
		"GET /pub HTTP/1.1\r\nHost: example.com\r\n\r\nPOST /pub HTTP/1.1\r\nHost: example.com\r\n\r\n",
		"GET /pub HTTP/1.1\r\nHost: example.com\r\nTransfer-Encoding: chunked\r\nContent-Length: 3\r\n\r\n0\r\n\r\nGET / HTTP/1.0\r\n\r\n",
		"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "\x16\x03\x01\x00\x01\x01", "\x00",
	} {
		f.Add(seed)
	}
	w := newWorld(f)
	requests := w.serve(greet)
	b := w.box("allow example.com methods=GET path=/pub")
	f.Fuzz(func(t *testing.T, input string) {
		c, err := b.dialContext(t.Context(), "tcp", "example.com:80")
		require.NoError(t, err)
		defer reset(c)
		go func() {
			_, _ = io.WriteString(c, input)
			// A half-close cancels the requests, so it waits a moment for them.
			time.AfterFunc(2*time.Millisecond, func() { _ = closeWrite(c) })
		}()
		_, _ = io.Copy(io.Discard, c)
		for len(requests) > 0 {
			r := <-requests
			require.Regexp(t, `^GET example\.com(:80)?/pub($|/)`, r.Method+" "+r.Host+r.URL.Path)
		}
	})
}
