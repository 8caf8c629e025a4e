// Package daemon is the HTTP API over an engine: its own routes under /bulkhead/v1, and
// beside them an adapter for E2B's.
//
// It trusts the operator, who is whoever can open its Unix socket. It does not trust
// the holder of an API key, or any guest. It adds tenants and routes to the engine, and has
// no state machine and no store of its own.
//
// The order of the locks is tenant.shelf, Server.counting, the engine's Sandbox.turn and
// Engine.notifying, Server.mu, and last the engine's Sandbox.mu.
package daemon

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/trace"
	"golang.org/x/time/rate"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/templates"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
)

const (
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
	Engine setup.Config
	// Templates holds the roots that anyone may name. Only a root and a size are used.
	Templates map[string]api.Spec
	// Ceiling is the most that a key's sandboxes may reach, and what E2B's calls mean
	// by the internet.
	Ceiling api.Policy
	// Registries lists the hosts whose images a key may name.
	Registries []string
	// User, if set, is an account's name or a number. Open then starts the root helper, and
	// makes the whole process that user for good.
	User string
	// Domain makes PORT-ID.Domain the name of a guest's port.
	Domain string
	// Keys is the folder of API keys. The default is the state folder's own.
	Keys string
	// Worker, if set, makes it one of a fleet's.
	Worker *Worker
	// Tracer, if set, gets a span for each request.
	Tracer trace.Tracer
}

// Server is a daemon.
type Server struct {
	config   Config
	engine   *engine.Engine
	log      *slog.Logger
	keys     keys.Dir
	ceiling  *ceiling
	catalog  *templates.Catalog
	builds   templateBuilds
	uploads  uploads
	endings  endings
	worker   *worker // nil outside a fleet
	mux      *http.ServeMux
	events   events
	sessions sessions
	meters   *meters
	searches *rate.Limiter
	document func() ([]byte, error)
	// stopping ends the streams, and the work that no request asked for.
	stopping context.Context
	stop     context.CancelFunc

	// changes counts the open calls that change something.
	changes atomic.Int64

	// counting keeps an older count of what is stored from replacing a newer.
	counting sync.Mutex

	transfers transfers

	mu        sync.Mutex
	sandboxes map[string]*sandbox
	claims    map[*claim]bool
	tenants   map[string]*tenant
	leases    map[string]*lease
}

// Open opens the engine, and adopts the sandboxes that an earlier daemon left.
func Open(config Config) (*Server, error) {
	o := engine.Options{}
	if config.User != "" {
		user, err := account.Lookup(config.User)
		if err != nil {
			return nil, fmt.Errorf("%w user: %w", api.ErrInvalid, err)
		}
		o.Front = &user
	}
	for _, template := range config.Templates {
		if template.RootFS != "" {
			o.Roots = append(o.Roots, template.RootFS)
		}
	}
	s, err := open(config, o)
	if err == nil {
		go s.warmTemplates()
	}
	return s, err
}

// open completes o from config.
func open(config Config, o engine.Options) (_ *Server, err error) {
	s := &Server{
		config: config, log: cmp.Or(config.Engine.Logger, slog.Default()),
		searches:  rate.NewLimiter(searchRate, searchRate),
		sessions:  sessions{all: map[string]*session{}},
		document:  sync.OnceValues(OpenAPI),
		sandboxes: map[string]*sandbox{}, claims: map[*claim]bool{}, tenants: map[string]*tenant{}, leases: map[string]*lease{},
	}
	if s.ceiling, err = newCeiling(config.Ceiling, config.Registries); err != nil {
		return nil, err
	}
	s.meters, s.mux = newMeters(s), s.newMux()

	o.Config, o.Watch, o.RelievePressure = config.Engine, s.heed, true
	o.Durable = true
	o.Events = func(e api.Event) {
		s.publishNetwork(e)
		if audit := config.Engine.Events; audit != nil {
			audit(e)
		}
	}
	s.stopping, s.stop = context.WithCancel(context.Background())
	if config.Worker != nil {
		s.worker = newWorker(s, *config.Worker, s.log)
		o.Fleet, s.ceiling.isHost = s.worker.forEngine(), policy.OrCluster(s.ceiling.isHost, s.worker.isCluster)
	}
	if s.engine, err = engine.Open(o); err != nil {
		s.worker.close()
		return nil, err
	}
	s.keys = keys.In(s.engine.Store().Path(), s.engine.Store().User())
	s.keys.Path = cmp.Or(config.Keys, s.keys.Path)
	s.catalog = &templates.Catalog{Engine: s.engine, Admit: s.admitTemplate, Lifetime: s.stopping}
	s.uploads = uploads{dir: s.engine.Store().Path(uploadsDir), secret: rand.Text()}
	s.uploads.prune(true)
	s.endings = endings{s.engine.Store().Path(endingsDir)}
	s.endings.prune()
	go s.watchKeys()
	go s.pruneHourly()
	if w := s.worker; w != nil {
		s.catalog.Fleet = &templates.Fleet{Worker: w.Name, Exists: w.exists}
		w.start()
		return s, nil
	}
	s.countStored()
	s.list(s.stopping) // so that suspended sandboxes count against quotas, and have their deadlines
	go s.resumeDrained()
	return s, nil
}

func (s *Server) pruneHourly() {
	for {
		select {
		case <-s.stopping.Done():
			return
		case <-time.After(pruneEvery):
		}
		s.uploads.prune(false)
		s.endings.prune()
		s.countStored()
		if s.config.Engine.Remote == "" || s.worker != nil {
			continue
		}
		if _, err := s.engine.PruneRemote(s.stopping); err != nil && s.stopping.Err() == nil {
			s.log.Warn("could not prune the remote store", "error", err)
		}
	}
}

// Close leaves the sandboxes running, for the next daemon.
func (s *Server) Close() error {
	s.stop()
	s.sessions.wait()
	s.transfers.wait()
	s.builds.end(func(templates.Name) bool { return true })
	defer s.worker.close()
	return s.engine.Close()
}

type operatorKey struct{}

// Serve serves until ctx ends or a listener fails. Whoever connects to a Unix socket
// is the operator.
func (s *Server) Serve(ctx context.Context, listeners ...net.Listener) (err error) {
	server := envd.NewServer(s, s.log)
	server.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		return context.WithValue(ctx, operatorKey{}, conn.LocalAddr().Network() == "unix")
	}
	failed := make(chan error, len(listeners))
	for _, l := range listeners {
		go func() { failed <- server.Serve(l) }()
	}
	select {
	case err = <-failed:
	case <-s.engine.Helper().Gone():
		err = errors.New("the root helper has ended; start the daemon again")
	case <-ctx.Done():
	}
	s.stop()
	stop, cancel := context.WithTimeout(context.WithoutCancel(ctx), changeTime)
	defer cancel()
	go func() {
		for quiet := 0; quiet < 10 && stop.Err() == nil; time.Sleep(lastWords / 10) {
			quiet++
			if s.changes.Load() > 0 {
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
		return none{}, errStopping
	}
	if s.engine.Draining() {
		return none{}, api.ErrDraining
	}
	if why := s.worker.whyUnready(); why != nil {
		return none{}, causedBy(api.ErrHost, http.StatusServiceUnavailable, "the worker is not ready: "+why.Error())
	}
	return none{}, nil
}
