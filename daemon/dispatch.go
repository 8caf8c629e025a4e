package daemon

import (
	"bufio"
	"cmp"
	"context"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/openapi"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/tracing"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// access says what opens a route.
type access int

const (
	byKey access = iota
	// byToken routes are about one guest, and take its token in place of a key.
	byToken
	byOperator
	byAnyone
)

type route struct {
	openapi.Operation
	access access
	// streams is set if it lasts as long as its client likes, so that a stop does not wait for it.
	streams bool
	// bearer takes the key as a bearer token too.
	bearer bool
	// pattern, if set, is what the mux matches in place of the path, which would clash with another.
	pattern string
	serve   func(*Server, *call) error
}

// call is a request that has been let in.
type call struct {
	caller
	ctx context.Context
	w   *response
	r   *http.Request
	// box is the sandbox that the request names, which is the caller's.
	box *sandbox
	// creates is set for a request that makes a sandbox from no other.
	creates bool
	duplex  bool
}

// readWhileAnswering lets the answer begin before the request has been read.
func (c *call) readWhileAnswering() {
	c.duplex = http.NewResponseController(c.w).EnableFullDuplex() == nil && c.r.ProtoMajor == 1 && c.r.ContentLength != 0
}

// finishReading meets the end of such a request. The server panics if it is left to do that on a connection that it reuses.
func (c *call) finishReading() {
	if c.duplex && c.w.status != http.StatusSwitchingProtocols && c.w.Header().Get("Connection") != "close" {
		c.w.Flush()
		_ = c.r.Body.Close() // if this fails, the connection is not reused
	}
}

// seenThrough is for a change that a client which gives up must not leave half made.
func (c *call) seenThrough() context.Context { return context.WithoutCancel(c.ctx) }

// none is the body of a request or a response that has none.
type none struct{}

func raw(pattern, summary string, status int, body openapi.Body, serve func(*Server, *call) error) *route {
	method, path, _ := strings.Cut(pattern, " ")
	return &route{Operation: openapi.Operation{Method: method, Path: path, Summary: summary, Status: status, Response: body}, serve: serve}
}

func jsonBody[T any]() openapi.Body {
	if t := reflect.TypeFor[T](); t != reflect.TypeFor[none]() {
		return openapi.Body{Media: openapi.JSON, Type: t}
	}
	return openapi.Body{}
}

// handle makes a route that takes and gives JSON.
func handle[In, Out any](pattern, summary string, status int, f func(*Server, *call, *In) (Out, error)) *route {
	r := raw(pattern, summary, status, jsonBody[Out](), func(s *Server, c *call) error {
		var in In
		if c.r.ContentLength != 0 {
			if err := envd.ReadRequest(c.w, c.r, &in); err != nil {
				return err
			}
		}
		out, err := f(s, c, &in)
		if routingOf(c.ctx).routed && c.r.Method != http.MethodGet && c.Name != "" {
			c.w.Header().Set(fleet.HeaderReport, s.worker.report(c.Name))
		}
		if err == nil && status == http.StatusNoContent {
			c.w.WriteHeader(status)
		} else if err == nil {
			envd.WriteJSON(c.w, status, out)
		}
		return err
	})
	r.Request = jsonBody[In]()
	return r
}

// takes gives a raw route the stream that it reads. Its answer may come before that has ended.
func (r *route) takes(body openapi.Body) *route {
	r.Request, r.streams = body, true
	return r
}

func (r *route) query(names ...string) *route {
	r.Query = names
	return r
}

func (r *route) headers(names ...string) *route {
	r.Headers = names
	return r
}

// convert never returns nil, which JSON would spell as null.
func convert[From, To any](list []From, f func(From) To) []To {
	out := make([]To, len(list))
	for i, item := range list {
		out[i] = f(item)
	}
	return out
}

func (s *Server) newMux() *http.ServeMux {
	mux := http.NewServeMux()
	for _, r := range routes() {
		pattern := r.Method + " " + r.Path
		mux.HandleFunc(cmp.Or(r.pattern, pattern), func(w http.ResponseWriter, request *http.Request) {
			s.respond(w, request, pattern, func(c *call) error { return s.dispatch(c, r) })
		})
	}
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		s.respond(w, r, "unknown", unsupported)
	})
	return mux
}

// unsupported avoids 404, which the SDKs would take to mean that the sandbox has gone.
func unsupported(c *call) error {
	return refuse(http.StatusNotImplemented, "the call %.20s %.200q is not supported", c.r.Method, c.r.URL.Path)
}

// ServeHTTP serves the API, and the guests' ports.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if s.worker != nil && fleet.IsFromPeer(r) {
		if r = s.worker.serveRouted(w, r); r == nil {
			return
		}
	}
	if id, port := s.addressee(r); port != "" && port != guestPort {
		s.respond(w, r, "ingress", func(c *call) error { return s.ingress(c, id, port) })
	} else {
		s.mux.ServeHTTP(w, r)
	}
}

// dispatch is where every request to the API is authorised.
func (s *Server) dispatch(c *call, r *route) (err error) {
	if r.streams {
		c.readWhileAnswering()
	}
	if r.bearer {
		envd.AcceptBearer(c.r.Header)
	}
	switch r.access {
	case byKey, byOperator:
		c.caller, err = s.identify(c.r)
	case byToken:
		id, _ := s.addressee(c.r)
		if id == "" && r.Path == "/health" {
			c.w.WriteHeader(http.StatusNoContent)
			return nil
		}
		var leave func()
		if leave, err = s.enter(c, id); err == nil {
			defer leave()
			err = s.identifyForGuest(c)
		}
		if err == nil && routingOf(c.ctx).role == fleet.RoleFind {
			err = c.found(c.box.ID())
		}
	}
	if err != nil {
		return err
	}
	if r.access != byAnyone {
		end, err := s.charge(c, false)
		if err != nil {
			return err
		}
		defer end()
	}
	if r.access == byOperator && !c.operator {
		return errOperatorOnly
	}
	if (r.access == byKey || r.access == byOperator) && r.Method != http.MethodGet && !r.streams {
		s.changes.Add(1)
		defer s.changes.Add(-1)
	}
	query, err := url.ParseQuery(c.r.URL.RawQuery)
	if err != nil {
		return invalid("the query is malformed: %.200v", err)
	}
	for name := range query {
		if !slices.Contains(r.Query, name) {
			return invalid("the option %.100q is not supported", name)
		}
	}
	if id := c.r.PathValue("sandboxID"); id != "" {
		if strings.HasPrefix(r.Path, own) {
			if id, err = s.resolve(c, id); err != nil {
				return err
			}
		}
		// A router that asks all workers for a name waits for none.
		if role := routingOf(c.ctx).role; role == fleet.RolePart {
			c.box = s.lookup(id)
		}
		if c.box == nil || !c.owns(c.box.owner) {
			leave, err := s.enter(c, id)
			if err != nil {
				return err
			}
			defer leave()
			if c.box, err = s.find(c, id); err != nil {
				return err
			}
		}
	}
	c.proceed()
	return r.serve(s, c)
}

// respond runs serve, reports its failure unless it has begun a response, and logs it.
func (s *Server) respond(w http.ResponseWriter, r *http.Request, name string, serve func(*call) error) {
	r, endSpan := tracing.Serve(s.config.Tracer, r, name)
	c := &call{ctx: r.Context(), r: r}
	c.w = &response{ResponseWriter: w, call: c}
	defer func() { endSpan(c.w.status, c.sandboxID()) }()
	start := time.Now()
	err := serve(c)
	defer c.finishReading()
	level := slog.LevelDebug
	if err != nil && c.w.status == 0 {
		if s.worker != nil {
			err = s.worker.redirect(c, err)
		}
		failure := s.tell(c, err)
		// A router's searches and a kubelet's probes fail as a matter of course.
		if failure.Status != http.StatusMisdirectedRequest && routingOf(c.ctx).role != fleet.RolePart && name != "GET /readyz" {
			level = slog.LevelInfo
		}
		if failure.Status == http.StatusInternalServerError {
			level = slog.LevelError
		}
		if failure.Reason == reasonRate {
			level = slog.LevelDebug
			w.Header().Set("Retry-After", "1")
		}
		if c.duplex {
			w.Header().Set("Connection", "close") // rather than wait for the rest of it
		}
		envd.WriteJSON(c.w, failure.Status, failure)
	}
	took, status := time.Since(start), cmp.Or(c.w.status, http.StatusOK)
	s.meters.countRequest(name, status, took)
	if s.log.Enabled(c.ctx, level) {
		// No path or query is logged, since they may hold tokens and names of files.
		fields := []any{"route", name, "status", status, "took", took, "key", c.Name}
		if c.box != nil {
			fields = append(fields, "sandbox", c.box.ID())
		}
		if err != nil {
			fields = append(fields, "error", err)
		}
		s.log.Log(c.ctx, level, "request", fields...)
	}
}

func (c *call) sandboxID() string {
	if c.box == nil {
		return ""
	}
	return c.box.ID()
}

// response remembers its status, and says if its sandbox has gone back.
type response struct {
	http.ResponseWriter
	call   *call
	status int
}

func (w *response) WriteHeader(status int) {
	if status >= http.StatusOK {
		w.status = status
		if b := w.call.box; b != nil && !b.WentBack().IsZero() {
			w.Header().Set(wire.HeaderWentBack, b.WentBack().Format(time.RFC3339Nano))
		}
	}
	w.ResponseWriter.WriteHeader(status)
}

// Hijack is for [http.ResponseController].
func (w *response) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := http.NewResponseController(w.ResponseWriter).Hijack()
	if err == nil {
		w.status = http.StatusSwitchingProtocols
	}
	return conn, buffered, err
}

func (w *response) Write(data []byte) (int, error) {
	if w.status == 0 {
		w.WriteHeader(http.StatusOK)
	}
	return w.ResponseWriter.Write(data)
}

// Flush is for libraries that ask for an [http.Flusher].
func (w *response) Flush() { _ = http.NewResponseController(w.ResponseWriter).Flush() } // the next write fails too

// FlushError is for [http.ResponseController].
func (w *response) FlushError() error { return http.NewResponseController(w.ResponseWriter).Flush() }

// Unwrap is for [http.ResponseController].
func (w *response) Unwrap() http.ResponseWriter { return w.ResponseWriter }
