// Package router is the one endpoint of a fleet. It passes each request to the worker that can serve it,
// and merges the answers of all where it must.
//
// It keeps nothing that it cannot learn again, and has neither the remote store's key nor a way to the
// store. It trusts the workers, and no client. Workers authorise every request themselves: a router
// checks a key only so that a stranger cannot have it ask them all.
package router

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/trace"
	"golang.org/x/time/rate"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/tracing"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

const (
	// DefaultHold is how long a request waits for a worker that can serve it.
	DefaultHold = 2 * time.Minute

	// searchRate bounds, per second, the signed URLs for which every worker is asked.
	searchRate = 100
	// lastRequests is how long those that are open have to finish at a stop.
	lastRequests = 30 * time.Second
)

// Config sets up a [Router].
type Config struct {
	Cluster fleet.Cluster
	// TLS is what [fleet.TLS] returns.
	TLS *tls.Config
	// Keys is the folder of API keys.
	Keys string
	// Domain is as the workers have it.
	Domain string
	// Lease is the workers', by default [fleet.DefaultLease]. Hold is by default [DefaultHold].
	Lease, Hold time.Duration
	Logger      *slog.Logger
	// Tracer may be nil.
	Tracer trace.Tracer
}

// Router is an [http.Handler].
type Router struct {
	config   Config
	peers    *fleet.Peers
	keys     keys.Dir
	mux      *http.ServeMux
	meters   *meters
	places   places
	searches *rate.Limiter
	stopping atomic.Bool

	mu sync.Mutex
	// creating counts each key's creates that have yet to be answered, by worker.
	creating map[string]map[*fleet.Peer]int64
}

// New returns a router that knows no worker until it serves.
func New(config Config) *Router {
	config.Lease, config.Hold = cmp.Or(config.Lease, fleet.DefaultLease), cmp.Or(config.Hold, DefaultHold)
	config.Logger = cmp.Or(config.Logger, slog.Default())
	rt := &Router{
		config: config, peers: fleet.NewPeers(config.TLS, config.Lease), keys: keys.Dir{Path: config.Keys}, mux: http.NewServeMux(),
		searches: rate.NewLimiter(searchRate, searchRate), creating: map[string]map[*fleet.Peer]int64{},
	}
	rt.meters = newMeters(rt.peers)
	const own = wire.Prefix
	for _, r := range []struct {
		kind     string
		serve    func(*call) error
		patterns []string
	}{
		{"create", rt.create, []string{"POST /sandboxes", "POST /v2/sandboxes", "POST " + own + "/sandboxes"}},
		{"sandbox", rt.toSandbox, []string{"/sandboxes/{id}", "/sandboxes/{id}/", "/v2/sandboxes/{id}", "/v2/sandboxes/{id}/"}},
		{"sandbox", rt.toNamedSandbox, []string{own + "/sandboxes/{id}", own + "/sandboxes/{id}/"}},
		{"list", rt.listSandboxes, []string{"GET " + own + "/sandboxes"}},
		{"list", rt.listPage, []string{"GET /v2/sandboxes"}},
		{"events", rt.followEvents, []string{"GET " + own + "/events"}},
		{"build", rt.toBuilder, []string{"/templates/{name}/files/", "/templates/{name}/builds/{build}/", "/v2/templates/{name}/builds/{build}", "POST " + own + "/builds"}},
		{"build", rt.toUpload, []string{"PUT /uploads/"}},
		{"store", rt.pruneBuilds, []string{"DELETE " + own + "/builds/cache"}},
		{"store", rt.storeUsage, []string{"GET " + own + "/store"}},
		{"store", rt.storeWaste, []string{own + "/store/waste"}},
		{"mcp", rt.toSession, []string{"/mcp"}},
		{"health", func(c *call) error { return c.noContent(nil) }, []string{"GET /healthz"}},
		{"health", rt.ready, []string{"GET /readyz"}},
		{"other", rt.toAny, []string{"/"}},
	} {
		for _, pattern := range r.patterns {
			rt.mux.HandleFunc(pattern, func(w http.ResponseWriter, request *http.Request) { rt.respond(w, request, r.kind, r.serve) })
		}
	}
	return rt
}

// Serve serves until ctx ends or the listener fails. It then goes on for a moment, while the cluster
// takes it out of its Service.
func (rt *Router) Serve(ctx context.Context, listener net.Listener) (err error) {
	following, stop := context.WithCancel(context.WithoutCancel(ctx))
	var work sync.WaitGroup
	defer work.Wait()
	defer stop()
	work.Go(func() { rt.peers.Follow(following, rt.config.Cluster, true) })

	server := envd.NewServer(rt, rt.config.Logger)
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err = <-failed:
	case <-ctx.Done():
		rt.stopping.Store(true)
		time.Sleep(2 * rt.peers.PollEvery())
		last, cancel := context.WithTimeout(following, min(lastRequests, 2*rt.config.Lease))
		defer cancel()
		_ = server.Shutdown(last) // streams that are still open are cut
	}
	return errors.Join(err, server.Close())
}

// ServeHTTP serves the API, and the guests' ports.
func (rt *Router) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	fleet.Strip(r.Header)
	if id, port := fleet.Addressee(r, rt.config.Domain); port != "" && port != strconv.Itoa(envd.Port) {
		rt.respond(w, r, "ingress", func(c *call) error { return rt.forwardTo(c, id) })
	} else if strings.HasPrefix(r.URL.Path, "/bulkhead/fleet") {
		http.NotFound(w, r)
	} else {
		rt.mux.ServeHTTP(w, r)
	}
}

// call is a client's request.
type call struct {
	w    http.ResponseWriter
	r    *http.Request
	kind string
	// key names the request's API key, if it has one that is good.
	key string
	// body is the whole of one that can be sent again, once it has been read.
	body     []byte
	buffered bool

	status  int
	sandbox string
}

func (c *call) noContent(err error) error {
	if err == nil {
		c.status = http.StatusNoContent
		c.w.WriteHeader(c.status)
	}
	return err
}

func (c *call) writeJSON(status int, body any) {
	c.status = status
	envd.WriteJSON(c.w, status, body)
}

func (rt *Router) respond(w http.ResponseWriter, r *http.Request, kind string, serve func(*call) error) {
	began := time.Now()
	r, end := tracing.Serve(rt.config.Tracer, r, "route "+kind)
	if rt.config.Tracer != nil {
		tracing.Pass(r)
	}
	c := &call{w: w, r: r, kind: kind}
	// The proxy panics to cut a response short.
	defer func() {
		end(c.status, c.sandbox)
		rt.meters.count(kind, c.status, time.Since(began))
	}()
	if kind == "mcp" {
		envd.AcceptBearer(r.Header)
	}
	if secret := r.Header.Get("X-API-Key"); secret != "" {
		key, _ := rt.keys.Check(secret) // the worker says what is wrong with it
		c.key = key.Name
	}
	if kind != "health" {
		rt.awaitCluster(r.Context())
	}
	err := serve(c)
	if err == nil || c.status != 0 {
		return
	}
	failure, told := errors.AsType[*client.Error](err)
	if !told {
		// Its words have the workers' addresses.
		failure = refuse(http.StatusBadGateway, nil, "the worker stopped answering, and may or may not have carried out the request")
	}
	if failure.Status >= http.StatusInternalServerError && r.Context().Err() == nil {
		rt.config.Logger.Warn("a request failed", "kind", kind, "key", c.key, "sandbox", c.sandbox, "error", err)
	}
	c.writeJSON(failure.Status, failure)
}

// awaitCluster holds a request that comes before the router is ready, and would find no worker.
func (rt *Router) awaitCluster(ctx context.Context) {
	_, reported := rt.peers.All()
	if rt.peers.Known() {
		return
	}
	select {
	case <-reported:
	case <-ctx.Done():
	case <-time.After(rt.config.Hold):
	}
}

func refuse(status int, cause error, format string, args ...any) *client.Error {
	failure := &client.Error{Status: status}
	if cause != nil {
		failure.Failure = *api.Describe(cause)
	}
	failure.Message = fmt.Sprintf(format, args...)
	return failure
}

func (c *call) needKey() error {
	if c.key == "" {
		return refuse(http.StatusUnauthorized, fs.ErrPermission, "the API key or the sandbox's token is missing or wrong")
	}
	return nil
}

func (rt *Router) ready(c *call) error {
	if rt.stopping.Load() || !rt.peers.Known() {
		c.writeJSON(http.StatusServiceUnavailable, refuse(http.StatusServiceUnavailable, nil, "the router is starting or stopping"))
		return nil
	}
	return c.noContent(nil)
}

// Monitor returns a handler that serves only the metrics and the health checks, to anyone.
func (rt *Router) Monitor() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", rt.meters.handler)
	mux.Handle("GET /healthz", rt.mux)
	mux.Handle("GET /readyz", rt.mux)
	return mux
}
