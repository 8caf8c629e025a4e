package daemon

import (
	"context"
	"crypto/tls"
	"flag"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/rpc"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
)

const document = "../docs/openapi.json"

var update = flag.Bool("update", false, "rewrite "+document)

func TestTheOpenAPIDocumentIsCurrent(t *testing.T) {
	want, err := OpenAPI()
	require.NoError(t, err)
	if *update {
		require.NoError(t, os.WriteFile(document, want, 0o644))
	}
	got, err := os.ReadFile(document)
	require.NoError(t, err)
	require.True(t, string(want) == string(got), "run go test ./daemon -run OpenAPI -update")
}

func TestOnlyTheSocketNeedsNoKey(t *testing.T) {
	f := newFixture(t)
	key := f.key("team", keys.DefaultQuota)
	for _, r := range routes() {
		if r.access == byAnyone || r.Path == "/health" {
			continue
		}
		for _, wrong := range []string{"", key[:10] + "00000000" + key[18:]} {
			status, reply := f.call(wrong, r.Method+" "+strings.NewReplacer("{", "", "}", "").Replace(r.Path), "")
			require.Equal(t, http.StatusUnauthorized, status, "%s: %s", r.Path, reply)
		}
	}
	_, err := f.client(f.url, "").Sandboxes(t.Context())
	require.Equal(t, http.StatusUnauthorized, statusOf(t, err))
	_, err = f.client(f.socket, "").Sandboxes(t.Context())
	require.NoError(t, err)
	require.Equal(t, http.StatusForbidden, statusOf(t, f.client(f.socket, key).RemoveImage(t.Context(), "any")), "a key is a key on the socket too")

	info, err := os.Stat(f.socket)
	require.NoError(t, err)
	require.EqualValues(t, 0o600, info.Mode().Perm())
	_, err = ListenUnix(f.socket)
	require.ErrorContains(t, err, "another daemon")
}

func TestTCPBeyondLoopbackNeedsTLS(t *testing.T) {
	for _, address := range []string{":0", "0.0.0.0:0", "[::]:0", "192.0.2.1:0"} {
		_, err := ListenTCP(address, nil, false)
		require.ErrorContains(t, err, "--no-tls", address)
	}

	donor := httptest.NewTLSServer(nil)
	donor.Close()
	f := newFixture(t)
	l, err := ListenTCP("127.0.0.1:0", &donor.TLS.Certificates[0], false)
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	served := make(chan error)
	go func() { served <- f.Serve(ctx, l) }()
	roots := donor.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs
	c, err := client.New(client.Config{Address: "https://" + l.Addr().String(), Key: f.key("team", keys.DefaultQuota), TLS: &tls.Config{RootCAs: roots}})
	require.NoError(t, err)
	_, err = c.Volumes(ctx)
	require.NoError(t, err)
	cancel()
	require.NoError(t, <-served)
}

func alwaysFull(c *Config) { c.Engine.MaxMemory = 1 }

func TestRefusals(t *testing.T) {
	f := newFixture(t, alwaysFull)
	key := f.key("team", keys.DefaultQuota)
	const e2b, native = "POST /v2/sandboxes", "POST " + own + "/sandboxes"
	for _, c := range []struct {
		line, body string
		status     int
		words      string
	}{
		{e2b, `{"templateID":"base"}`, 503, reasonFull},
		{e2b, `{"iam":{}}`, 400, `\"iam\" is not supported`},
		{e2b, `{"network":{"dnsServers":[]}}`, 400, `\"dnsServers\" is not supported`},
		{e2b, `{"network":{"exposeLocalhostPorts":false}}`, 400, "exposeLocalhostPorts"},
		{e2b, `{"timeout":-1}`, 400, "timeout"},
		{e2b, `{"timeout":9223372036854775807}`, 400, "timeout"},
		{e2b, `{"timeout":"1"}`, 400, "timeout"},
		{e2b, `{"memoryMB":131072}`, 429, reasonQuota},
		{e2b, `{"cpuCount":-1}`, 400, "vCPUs"},
		{e2b, `{"envVars":{"A=B":"c"}}`, 400, "environment variable"},
		{e2b, `{"metadata":{"bulkhead.daemon":"{}"}}`, 400, "reserved"},
		{e2b, `{"metadata":{"a":"` + strings.Repeat("x", maxMetadata) + `"}}`, 400, "metadata"},
		{e2b, `{"templateID":"registry.example.com/app"}`, 404, "registry"},
		{e2b, `{"network":{"allowOut":["example.org"]}}`, 403, "beyond"},
		{e2b, `{} {}`, 400, "goes on"},
		{e2b, strings.Repeat(" ", rpc.MaxMessage+1), 413, "bytes"},
		{native, `{"rootfs":"/root.img"}`, 403, "path on the host"},
		{native, `{"image":"registry.example.com/app"}`, 403, "registry"},
		{native, `{"policy":{"allow":["public"]}}`, 403, "beyond"},
		{native, `{"policy":{"allow":["a b c"]}}`, 400, ""},
		{native, `{"snapshot":"../x"}`, 404, "snapshot"},
		{"GET /v2/sandboxes?limit=0", "", 400, "limit"},
		{"GET /v2/sandboxes?colour=red", "", 400, `\"colour\" is not supported`},
		{"GET /v2/sandboxes?nextToken=x", "", 400, "nextToken"},
		{"GET /sandboxes/..%2F..%2Fx", "", 404, "not found"},
		{"GET /metrics", "", 403, "operator"},
		{"POST " + own + "/drain", "", 403, "operator"},
		{"PUT " + own + "/images/app", "", 403, "operator"},
		{"POST /secrets", "", 501, "not supported"},
	} {
		status, reply := f.call(key, c.line, c.body)
		require.Equal(t, c.status, status, "%s %.60s: %s", c.line, c.body, reply)
		require.Contains(t, reply, c.words)
	}
	require.Empty(t, f.claims)
}

func TestAKeyHasItsOwnVolumesAndQuota(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	quota := keys.Quota{Disk: 32 << 20, Rate: 1000}
	one, two, operator := f.client(f.url, f.key("one", quota)), f.client(f.url, f.key("two", quota)), f.client(f.socket, "")
	for _, c := range []*client.Client{one, two} {
		_, err := c.CreateVolume(ctx, client.Volume{Name: "data", Size: 32 << 20})
		require.NoError(t, err)
	}
	_, err := one.CreateVolume(ctx, client.Volume{Name: "more", Size: 16 << 20})
	require.Equal(t, http.StatusTooManyRequests, statusOf(t, err))
	require.NoError(t, one.RemoveVolume(ctx, "data"))
	_, err = one.CreateVolume(ctx, client.Volume{Name: "more", Size: 16 << 20})
	require.NoError(t, err)

	// A name that looks like a key's is still the operator's.
	_, err = operator.CreateVolume(ctx, client.Volume{Name: "two.private", Size: 16 << 20})
	require.NoError(t, err)
	require.Equal(t, http.StatusNotFound, statusOf(t, two.RemoveVolume(ctx, "private")))
	volumes, err := two.Volumes(ctx)
	require.NoError(t, err)
	require.Equal(t, []client.Volume{{Name: "data", Size: 32 << 20, Created: volumes[0].Created}}, volumes)
}

func TestAKeysRateIsItsOwn(t *testing.T) {
	f := newFixture(t)
	slow, other := f.key("slow", keys.Quota{Rate: 1}), f.key("other", keys.Quota{Rate: 1})
	limited := false
	for i := 0; i < 1000 && !limited; i++ {
		status, _ := f.call(slow, "GET /volumes", "")
		limited = status == http.StatusTooManyRequests
	}
	require.True(t, limited)
	status, _ := f.call(other, "GET /volumes", "")
	require.Equal(t, http.StatusOK, status)
}

func TestTheMonitorServesOnlyMetricsAndHealth(t *testing.T) {
	f := newFixture(t)
	f.call("", "GET /sandboxes/secret-name", "")
	get := func(path string) *httptest.ResponseRecorder {
		w := httptest.NewRecorder()
		f.Monitor().ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, nil))
		return w
	}
	metrics, err := io.ReadAll(get("/metrics").Body)
	require.NoError(t, err)
	require.Contains(t, string(metrics), `bulkhead_requests_total{route="GET /sandboxes/{sandboxID}",status="401"} 1`)
	require.Contains(t, string(metrics), `bulkhead_sandboxes{state="running"} 0`)
	require.Equal(t, http.StatusNotFound, get("/volumes").Code)
	require.Equal(t, http.StatusNoContent, get("/readyz").Code)
	f.stop()
	require.Equal(t, []int{http.StatusNoContent, http.StatusServiceUnavailable}, []int{get("/healthz").Code, get("/readyz").Code})
}

func TestASlowReaderOfEventsIsCutOff(t *testing.T) {
	var all events
	r, err := all.subscribe(theOperator, "")
	require.NoError(t, err)
	for range maxUnread + 10 {
		all.publish("", &client.Event{})
	}
	count := 0
	for range r.unread {
		count++
	}
	require.Equal(t, maxUnread, count)
}

func FuzzRequests(f *testing.F) {
	f.Add(`{"templateID":"base","network":{"allowOut":["a.example.com"],"denyOut":["10.0.0.0/8"]}}`, "metadata=a%3Db&limit=2&nextToken=1_a")
	f.Add(`{"policy":{"allow":["a.example.com/x methods=GET"]},"volumes":[{"volume":"v","path":"/v"}]}`, "startedAfter=2020-01-01T00:00:00Z&state=paused")
	s := newFixture(f, alwaysFull)
	key := s.key("team", keys.DefaultQuota)
	f.Fuzz(func(t *testing.T, body, query string) {
		for path, method := range map[string]string{"/sandboxes": "POST", own + "/sandboxes": "POST", "/v2/sandboxes": "GET"} {
			r, w := httptest.NewRequest(method, path, strings.NewReader(body)), httptest.NewRecorder()
			r.Header.Set(headerKey, key)
			if method == "GET" {
				r.URL.RawQuery = query
			}
			s.ServeHTTP(w, r)
			require.NotEqual(t, http.StatusInternalServerError, w.Code)
		}
	})
}
