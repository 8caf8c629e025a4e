// Package daemon is the HTTP API over an engine: E2B's routes where E2B has the call,
// and routes under /bulkhead/v1 for the rest.
//
// It trusts the operator, who is whoever can open its Unix socket. It does not trust
// the holder of an API key, or any guest. It has no store of its own: what it must
// remember of a sandbox is a label, which the engine stores with the sandbox.
package daemon

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
)

const (
	maxHeaderBytes = 64 << 10
	// changeTime is how long calls that change something have to finish at a stop. The
	// rest, whose clients may have stopped reading, then have lastWords.
	changeTime = 30 * time.Second
	lastWords  = time.Second
	pruneEvery = time.Hour
	// searchRate bounds, per second, the searches that a stranger can cause.
	searchRate = 100
)

// Config sets up a [Server].
type Config struct {
	// Engine is made durable. Its Logger is the server's too.
	Engine bulkhead.Config
	// Templates holds the roots that anyone may name. Only a root and a size are used.
	Templates map[string]bulkhead.Spec
	// Ceiling is the most that a key's sandboxes may reach, and what E2B's calls mean
	// by the internet.
	Ceiling bulkhead.Policy
	// Registries lists the hosts whose images a key may name.
	Registries []string
	// MaxSandboxes and MaxMemory bound the sandboxes that are not suspended.
	MaxSandboxes, MaxMemory int64
	// Idle is how long a sandbox goes unused before it is suspended. Zero is for ever.
	Idle time.Duration
	// Domain makes PORT-ID.Domain the name of a guest's port.
	Domain string
}

// Server is a daemon.
type Server struct {
	config   Config
	engine   *bulkhead.Engine
	log      *slog.Logger
	keys     keys.Dir
	ceiling  *ceiling
	mux      *http.ServeMux
	events   events
	meters   *meters
	searches *rate.Limiter
	document func() ([]byte, error)
	// stopping ends the streams, and the work that no request asked for.
	stopping context.Context
	stop     context.CancelFunc

	// opened is closed once engine is set.
	opened chan struct{}
	// changes counts the open calls that change something.
	changes atomic.Int64

	// counting keeps an older count of what is stored from replacing a newer.
	counting sync.Mutex

	mu        sync.Mutex
	sandboxes map[string]*sandbox
	claims    map[*claim]bool
	tenants   map[string]*tenant
	leases    map[string]*lease
	draining  bool
}

// Open opens the engine, and adopts the sandboxes that an earlier daemon left.
func Open(config Config) (*Server, error) {
	config.Engine.Durable = true
	return open(config)
}

// open needs no root, unless the engine is durable.
func open(config Config) (_ *Server, err error) {
	s := &Server{
		config: config, log: cmp.Or(config.Engine.Logger, slog.Default()),
		keys:      keys.In(cmp.Or(config.Engine.StateDir, bulkhead.DefaultStateDir)),
		searches:  rate.NewLimiter(searchRate, searchRate),
		document:  sync.OnceValues(OpenAPI),
		sandboxes: map[string]*sandbox{}, claims: map[*claim]bool{}, tenants: map[string]*tenant{},
		leases: map[string]*lease{}, opened: make(chan struct{}),
	}
	if s.ceiling, err = newCeiling(config.Ceiling, config.Registries); err != nil {
		return nil, err
	}
	s.stopping, s.stop = context.WithCancel(context.Background())
	s.meters, s.mux = newMeters(s), s.newMux()
	audit := config.Engine.Events
	config.Engine.Events = func(e bulkhead.Event) {
		if s.publishNetwork(e); audit != nil {
			audit(e)
		}
	}
	config.Engine.Notices = s.heed
	if s.engine, err = bulkhead.Open(config.Engine); err != nil {
		s.stop()
		return nil, err
	}
	close(s.opened)
	s.countStored()
	s.adoptAll(bulkhead.Running, bulkhead.Paused, bulkhead.Suspended, bulkhead.Ended)
	go s.watchKeys()
	go s.relievePressure()
	go func() { _ = s.resumeDrained(s.stopping) }() // it logs its failures
	if config.Engine.Remote != "" {
		go s.pruneRemote()
	}
	return s, nil
}

func (s *Server) pruneRemote() {
	for {
		select {
		case <-s.stopping.Done():
			return
		case <-time.After(pruneEvery):
		}
		if _, err := s.engine.PruneRemote(s.stopping); err != nil && s.stopping.Err() == nil {
			s.log.Warn("could not prune the remote store", "error", err)
		}
	}
}

// Close leaves the sandboxes running, for the next daemon.
func (s *Server) Close() error {
	s.stop()
	for _, b := range s.all() {
		b.timer.Stop()
	}
	return s.engine.Close()
}

type operatorKey struct{}

// Serve serves until ctx ends or a listener fails. Whoever connects to a Unix socket
// is the operator.
func (s *Server) Serve(ctx context.Context, listeners ...net.Listener) (err error) {
	server := &http.Server{
		Handler: s, Protocols: new(http.Protocols), ErrorLog: slog.NewLogLogger(s.log.Handler(), slog.LevelWarn),
		MaxHeaderBytes: maxHeaderBytes, ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 10 * time.Minute,
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, operatorKey{}, conn.LocalAddr().Network() == "unix")
		},
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	failed := make(chan error, len(listeners))
	for _, l := range listeners {
		go func() { failed <- server.Serve(l) }()
	}
	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	s.stop()
	stop, cancel := context.WithTimeout(context.WithoutCancel(ctx), changeTime)
	defer cancel()
	go func() {
		for quiet := 0; quiet < 10 && stop.Err() == nil; time.Sleep(lastWords / 10) {
			if quiet++; s.changes.Load() > 0 {
				quiet = 0
			}
		}
		cancel()
	}()
	if server.Shutdown(stop) != nil {
		s.log.Warn("some requests were cut short")
	}
	return errors.Join(err, server.Close())
}

// untilStop returns r with a context that also ends when the daemon stops.
func (s *Server) untilStop(r *http.Request) (_ *http.Request, end func()) {
	ctx, cancel := context.WithCancel(r.Context())
	stop := context.AfterFunc(s.stopping, cancel)
	return r.WithContext(ctx), func() { stop(); cancel() }
}

func (s *Server) ready(*call, *none) (none, error) {
	if s.stopping.Err() != nil {
		return none{}, refuse(http.StatusServiceUnavailable, "the daemon is stopping")
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.draining {
		return none{}, errDraining
	}
	return none{}, nil
}
