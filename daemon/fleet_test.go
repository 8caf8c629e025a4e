package daemon

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/netip"
	"net/textproto"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	otel "go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/daemon/router"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

func (f *fleetFixture) request(line, body string, header ...string) (http.Response, string) {
	f.t.Helper()
	method, path, _ := strings.Cut(line, " ")
	r, err := http.NewRequestWithContext(f.t.Context(), method, f.url+path, strings.NewReader(body))
	require.NoError(f.t, err)
	r.Header.Set(headerKey, f.key)
	for pair := range slices.Chunk(header, 2) {
		r.Header.Set(pair[0], pair[1])
	}
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(r)
	require.NoError(f.t, err)
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	require.NoError(f.t, err)
	return *response, string(reply)
}

func TestAFleetServesTheAPIAsOneDaemonDoes(t *testing.T) {
	t.Parallel()
	f, ctx := newFleet(t, 3, longLease), t.Context()
	next := f.workers[0].follow(f.c)
	var ids []string
	for i := range 12 {
		ids = append(ids, f.create(client.Spec{Name: fmt.Sprint("box-", i)}))
		require.Equal(t, "created", next())
	}
	used := map[*pod]bool{}
	for i, id := range ids {
		used[f.runner(id)] = true
		f.set(fmt.Sprint("box-", i), id)
		require.Equal(t, id, f.get(id[:12]))
	}
	assert.Greater(t, len(used), 1)
	_, err := f.c.Create(ctx, client.Spec{Name: "box-3"})
	require.ErrorIs(t, err, api.ErrExists)
	assert.Equal(t, f.create(client.Spec{IdempotencyKey: "once"}), f.create(client.Spec{IdempotencyKey: "once"}))

	listed, err := f.c.Sandboxes(ctx)
	require.NoError(t, err)
	require.Equal(t, ids, convert(listed[:12], func(b client.Sandbox) string { return b.ID }))
	var paged []string
	for token, more := "", true; more; more = token != "" {
		response, reply := f.request("GET /v2/sandboxes?limit=5&order=asc&nextToken="+token, "")
		var page []struct{ SandboxID string }
		require.NoError(t, json.Unmarshal([]byte(reply), &page), reply)
		for _, row := range page {
			paged = append(paged, row.SandboxID)
		}
		token = response.Header.Get("X-Next-Token")
	}
	assert.Equal(t, append(ids, listed[12].ID), paged)

	var echoed strings.Builder
	input := strings.Repeat("streamed ", 100_000)
	strict := httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{Got1xxResponse: func(int, textproto.MIMEHeader) error { return errors.New("as Node does") }})
	require.NoError(t, f.c.Run(strict, ids[0], client.Command{Args: []string{"cat"}, Stdin: strings.NewReader(input), Stdout: &echoed}))
	assert.Equal(t, len(input), echoed.Len())
	conn, err := f.c.Dial(ctx, ids[1], 80)
	require.NoError(t, err)
	defer conn.Close()
	fmt.Fprint(conn, "GET / HTTP/1.0\r\n\r\n")
	page, _ := io.ReadAll(conn)
	assert.Contains(t, string(page), ids[1])
	_, reply := f.request("GET /page", "", headerSandbox, ids[2], headerPort, "80")
	assert.Contains(t, reply, ids[2])
	assert.NotContains(t, reply, "Fleet")
	assert.NotContains(t, reply, f.key)

	require.NoError(t, f.c.Suspend(ctx, ids[3]))
	require.NoError(t, f.c.Resume(ctx, "box-3"))
	assert.Equal(t, ids[3], f.get(ids[3]))
	require.NoError(t, f.c.Remove(ctx, "box-4"))
	for _, name := range []string{ids[4], "box-4"} {
		_, err = f.c.Sandbox(ctx, name)
		assert.ErrorContains(t, err, `by the key "team"`)
	}
}

func TestACreateWritesNothingThatIsShared(t *testing.T) {
	t.Parallel()
	f := newFleet(t, 2, longLease)
	before := f.bucket()
	for range 10 {
		require.NoError(t, f.c.Remove(t.Context(), f.create(client.Spec{Policy: &client.Policy{}})))
	}
	assert.Equal(t, before, f.bucket())
	for _, p := range f.workers {
		assert.Zero(t, p.cluster.Writes.Load())
	}
}

func TestAFleetKeepsKeysApartAndWithinTheirQuotas(t *testing.T) {
	t.Parallel()
	f, ctx := newFleet(t, 3, longLease), t.Context()
	quota := keys.DefaultQuota
	quota.Sandboxes = 4
	secret, err := f.keys.Create("small", quota)
	require.NoError(t, err)
	small, theirs := f.client(secret), f.create(client.Spec{Name: "theirs"})
	for range quota.Sandboxes {
		f.workers[0].create(small, client.Spec{})
	}
	for range 6 {
		_, err = small.Create(ctx, client.Spec{})
		require.ErrorContains(t, err, "quota")
	}
	for _, name := range []string{theirs, theirs[:8], "theirs"} {
		require.ErrorIs(t, small.Remove(ctx, name), api.ErrNotFound)
	}
	_, err = f.client("").Sandboxes(ctx)
	assert.Equal(t, http.StatusUnauthorized, statusOf(t, err))
	// A client cannot speak for a router, and a router is not the operator.
	response, _ := f.request("POST "+own+"/sandboxes", "{}", headerKey, secret, fleet.HeaderElsewhere, "0 0 0 0")
	assert.Equal(t, http.StatusTooManyRequests, response.StatusCode)
	assert.Equal(t, http.StatusForbidden, statusOf(t, f.c.Drain(ctx)))
	response, _ = f.request("GET "+fleet.StatusPath, "")
	assert.Equal(t, http.StatusNotFound, response.StatusCode)
}

func TestRoutersAndWorkersTakeOnlyEachOther(t *testing.T) {
	t.Parallel()
	f := newFleet(t, 1, longLease)
	stranger, err := fleet.TLS([]byte("another key"))
	require.NoError(t, err)
	trusting, unnamed, wary := stranger.Clone(), f.trust.Clone(), stranger.Clone()
	trusting.VerifyConnection, unnamed.Certificates, wary.Certificates = nil, nil, f.trust.Certificates
	for i, config := range []*tls.Config{f.trust, trusting, unnamed, wary} {
		r, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "https://"+f.workers[0].member.Address+fleet.StatusPath, nil)
		require.NoError(t, err)
		response, err := (&http.Transport{TLSClientConfig: config, DisableKeepAlives: true}).RoundTrip(r)
		if assert.Equal(t, i == 0, err == nil, "%d: %v", i, err); err == nil {
			response.Body.Close()
		}
	}
}

func TestGuestsCannotReachTheCluster(t *testing.T) {
	t.Parallel()
	w := newFleet(t, 1, longLease).workers[0]
	// A cluster's addresses may be public ones. No packet is sent.
	assert.True(t, w.worker.isCluster(netip.MustParseAddr("8.8.4.7")))
	assert.False(t, w.worker.isCluster(netip.MustParseAddr("8.8.5.7")))
	assert.True(t, new(worker).isCluster(netip.MustParseAddr("8.8.5.7")), "one that has yet to hear from the cluster")
}

func TestAWorkerRefusesVolumesWithTheReason(t *testing.T) {
	t.Parallel()
	f := newFleet(t, 1, longLease)
	_, err := f.c.CreateVolume(t.Context(), client.Volume{Name: "data", Size: 16 << 20})
	require.ErrorContains(t, err, "fleet")
	_, err = f.c.Create(t.Context(), client.Spec{Volumes: []client.Mount{{Volume: "data", Path: "/data"}}})
	require.ErrorContains(t, err, "fleet")
}

func TestWhatOneWorkerMakesAllCanUse(t *testing.T) {
	t.Parallel()
	f, ctx := newFleet(t, 2, longLease), t.Context()
	first := f.workers[0]
	maker := first.client(first.url, f.key)
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	require.NoError(t, w.WriteHeader(&tar.Header{Name: "file", Mode: 0o644}))
	require.NoError(t, w.Close())
	_, err := first.client(first.socket, "").ImportImage(ctx, &archive, templateImage)
	require.NoError(t, err)
	require.NoError(t, first.makeTemplate(maker, client.Template{Name: "web", Ready: "set built"}))
	id := first.create(maker, client.Spec{Snapshot: "web"}).ID
	f.set(id, "taken")
	_, err = f.c.Snapshot(ctx, id, "saved")
	require.NoError(t, err)
	f.set(id, "later")
	first.evict()

	assert.Equal(t, "later", f.get(id))
	assert.Equal(t, "taken", f.get(f.create(client.Spec{Snapshot: "saved"})))
	assert.Equal(t, "built", f.get(f.create(client.Spec{Snapshot: "web"})))
	f.create(client.Spec{Image: templateImage, Memory: 64 << 20, Disk: 16 << 20})
	require.NoError(t, f.c.Rollback(ctx, id, "saved"))
	assert.Equal(t, "taken", f.get(id))

	third := f.addWorker("third")
	elsewhere := third.client(third.url, f.key)
	assert.Equal(t, []string{"web"}, third.templateNames(elsewhere))
	assert.Equal(t, "taken", third.valueFrom(elsewhere, "saved"))
	require.NoError(t, elsewhere.RemoveSnapshot(ctx, "saved"))
	second := f.workers[1].client(f.workers[1].url, f.key)
	third.await("the snapshot is gone from all", func() bool {
		_, err := second.Create(ctx, client.Spec{Snapshot: "saved"})
		return errors.Is(err, api.ErrNotFound)
	})
}

func TestATraceGoesFromARouterToAGuestsFirstOutput(t *testing.T) {
	t.Parallel()
	f, spans := emptyFleet(t, longLease), tracetest.NewSpanRecorder()
	tracer := trace.NewTracerProvider(trace.WithSpanProcessor(spans)).Tracer("test")
	f.change, f.routing = func(c *Config) { c.Tracer = tracer }, func(c *router.Config) { c.Tracer = tracer }
	f.start(1)
	f.get(f.create(client.Spec{}))
	f.workers[0].await("the spans end", func() bool {
		ended := spans.Ended()
		i := slices.IndexFunc(ended, func(s trace.ReadOnlySpan) bool { return s.Name() == "first output" })
		var path []string
		for ; i >= 0; i = slices.IndexFunc(ended, func(s trace.ReadOnlySpan) bool { return s.SpanContext().SpanID() == ended[i].Parent().SpanID() }) {
			path = append(path, ended[i].Name())
		}
		return slices.Equal(path, []string{"first output", "POST " + own + one + "/commands", "route sandbox"})
	})
}

func TestAWorkerFetchesOnceAndBoundsItsCache(t *testing.T) {
	t.Parallel()
	f, ctx := newFleet(t, 1, longLease), t.Context()
	id := f.create(client.Spec{})
	for _, name := range []string{"first", "second"} {
		f.set(id, name)
		_, err := f.c.Snapshot(ctx, id, name)
		require.NoError(t, err)
	}
	f.change = func(c *Config) { c.Worker.CacheBytes = 1 }
	p := f.addWorker("small")
	c := p.client(p.url, f.key)
	for _, name := range []string{"first", "second", "first"} {
		require.Equal(t, name, p.valueFrom(c, name))
		p.await("it has only the last", func() bool {
			names, err := p.engine.Store().List(store.Cached)
			return err == nil && len(names) == 1
		})
	}
	require.NoError(t, os.RemoveAll(f.dir+"/bucket/layers"))
	assert.Equal(t, "first", p.valueFrom(c, "first"))
}

func TestTheDashboardShowsMetricsThatExist(t *testing.T) {
	t.Parallel()
	f := newFleet(t, 2, longLease)
	id := f.create(client.Spec{Policy: &client.Policy{}})
	first := f.runner(id)
	_, err := first.vmmOf(id).Lookup("example.com")
	require.NoError(t, err)
	require.NoError(t, first.Drain(t.Context()))
	f.get(id)
	served := httptest.NewRecorder()
	for _, monitor := range []http.Handler{first.Monitor(), f.router.Monitor()} {
		monitor.ServeHTTP(served, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	}
	dashboard, err := os.ReadFile("../deploy/grafana/bulkhead.json")
	require.NoError(t, err)
	require.True(t, json.Valid(dashboard))
	names := regexp.MustCompile(`bulkhead_\w+`).FindAllString(string(dashboard), -1)
	require.NotEmpty(t, names)
	for _, name := range names {
		assert.Regexp(t, "\n"+name+"[ {]", served.Body.String())
	}
}

// slowCluster says who the workers are only once it is let.
type slowCluster struct {
	fleet.Cluster
	let <-chan struct{}
}

func (c slowCluster) FollowMembers(ctx context.Context, report func([]fleet.Member)) {
	<-c.let
	c.Cluster.FollowMembers(ctx, report)
}

// announcingTracer tells of each request as it arrives.
type announcingTracer struct {
	noop.Tracer
	announce func()
}

func (a announcingTracer) Start(ctx context.Context, name string, options ...otel.SpanStartOption) (context.Context, otel.Span) {
	a.announce()
	return a.Tracer.Start(ctx, name, options...)
}

func TestARouterHoldsRequestsUntilItKnowsTheWorkers(t *testing.T) {
	t.Parallel()
	f, let := emptyFleet(t, longLease), make(chan struct{})
	f.routing = func(c *router.Config) {
		c.Cluster = slowCluster{c.Cluster, let}
		c.Tracer = announcingTracer{announce: sync.OnceFunc(func() { time.AfterFunc(100*time.Millisecond, func() { close(let) }) })}
	}
	f.start(1)
	assert.Same(t, f.workers[0], f.runner(f.create(client.Spec{Name: "early"})))
}
