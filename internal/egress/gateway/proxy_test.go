package gateway

import (
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
)

// serveProxy runs a proxy that wants user:pass, and returns what it is asked.
// Every tunnel goes to the same port of sharedAddr.
func (w *world) serveProxy(scheme string) chan string {
	asked := make(chan string, 100)
	l := w.listen("proxy.example.com:3128")
	if scheme == "https" {
		l = tlsListener(w.t, w, "proxy.example.com:3128", "proxy.example.com")
	}
	serveOn(w.t, l, nil, http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		asked <- r.Method + " " + r.RequestURI
		if r.Header.Get("Proxy-Authorization") != basic("pass") {
			rw.WriteHeader(http.StatusProxyAuthRequired)
			return
		}
		if r.Method != http.MethodConnect {
			greet(rw, r)
			return
		}
		server, err := w.dial(r.Context(), "tcp", sharedAddr+":"+r.URL.Port())
		if err != nil {
			rw.WriteHeader(http.StatusBadGateway)
			return
		}
		defer server.Close()
		client, _, _ := http.NewResponseController(rw).Hijack()
		defer client.Close()
		reply := "HTTP/1.1 200 OK\r\n\r\n"
		if r.URL.Port() == "25" {
			reply += "220 ready\n" // in the same segment as the proxy's own reply
		}
		go func() { _, _ = io.Copy(client, io.MultiReader(strings.NewReader(reply), server)) }()
		_, _ = io.Copy(server, client)
	}))
	return asked
}

func TestAnUpstreamProxyCarriesPublicTraffic(t *testing.T) {
	const file = "allow *.example.com\nallow mail.example.com:25 passthrough\nallow intranet.example.com internal"
	for _, scheme := range []string{"http", "https"} {
		for byName, want := range map[bool][]string{
			false: {"CONNECT " + sharedAddr + ":443", "CONNECT " + sharedAddr + ":80", "CONNECT " + sharedAddr + ":25"},
			true:  {"CONNECT www.example.com:443", "GET http://www.example.com/", "CONNECT mail.example.com:25"},
		} {
			w := newWorld(t)
			w.serve(greet)
			echoOn(w.listen(sharedAddr+":25"), "")
			serveOn(t, w.listen("10.0.0.5:80"), nil, http.HandlerFunc(greet))
			w.resolve("intranet.example.com", "10.0.0.5")
			w.resolve("private.example.com", "10.0.0.5")
			w.resolve("mixed.example.com", sharedAddr, "10.0.0.5")
			w.resolve("unknown.example.com")
			asked := w.serveProxy(scheme)
			b := w.boxWith(setup.Upstream{Proxy: scheme + "://user:pass@proxy.example.com:3128", ProxyByName: byName}, file)

			assert.Equal(t, "hello from www.example.com", b.get("https://www.example.com").body)
			assert.Equal(t, "hello from www.example.com", b.get("http://www.example.com").body)
			c := b.dial("mail.example.com:25")
			expect(t, c, "220 ready\n")
			echoed(t, c)
			assert.Equal(t, want, []string{<-asked, <-asked, <-asked})

			assert.Equal(t, 200, b.get("http://intranet.example.com").status)
			assert.Equal(t, 403, b.get("http://private.example.com").status)
			assert.Empty(t, asked)
			assert.Equal(t, byName, b.get("https://unknown.example.com").status == 200)
			assert.Equal(t, byName, b.get("https://mixed.example.com").status == 403)
		}
	}
}

func TestAProxysRefusalIsAuditedWithoutItsPassword(t *testing.T) {
	w := newWorld(t)
	w.serveProxy("http")
	b := w.boxWith(setup.Upstream{Proxy: "user:s3cret@proxy.example.com:3128"}, "allow example.com")
	assert.Equal(t, http.StatusBadGateway, b.get("https://example.com").status)
	assert.Equal(t, "the upstream proxy did not connect: it answered 407 Proxy Authentication Required", b.await(api.EventError, false).Reason)
	_, dials := w.seen()
	assert.Equal(t, []string{"proxy.example.com:3128"}, dials)
}

func TestBadConfigIsRefused(t *testing.T) {
	for _, c := range []setup.Upstream{
		{Proxy: "socks5://user:s3cret@proxy.example.com"},
		{Proxy: "http://user:s3cret%zz@proxy.example.com"},
		{Proxy: "http://user:12/s3cret@proxy.example.com"},
		{ProxyByName: true},
		{RootCAs: []byte("not PEM")},
	} {
		err := Check(&c)
		require.Error(t, err)
		assert.NotContains(t, err.Error(), "s3cret")
	}
}

func TestAProxyThatGoesByNameGetsPlainHTTPAsRequestsUnderPublicToo(t *testing.T) {
	w := newWorld(t)
	asked := w.serveProxy("http")
	b := w.boxWith(setup.Upstream{Proxy: "user:pass@proxy.example.com:3128", ProxyByName: true}, "allow public")
	assert.Equal(t, 200, sendTarget(t, b.client(1), "http", "/a%2Fb/x|y"))
	assert.Equal(t, "GET http://example.com/a%2Fb/x|y", <-asked)
}
