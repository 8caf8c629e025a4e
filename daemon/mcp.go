package daemon

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/openapi"
	"github.com/bulkhead-vm/bulkhead/daemon/tools"
	"github.com/bulkhead-vm/bulkhead/internal/sys/size"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

const (
	// maxSessions is for each caller.
	maxSessions = 256
	// A session ends when it has had no request open for sessionSilence, or for sessionHangUp if its
	// client is one that keeps a stream open.
	sessionSilence, sessionHangUp = 30 * time.Minute, 30 * time.Second
)

func mcpRoutes() (all []*route) {
	message := openapi.Body{Media: "text/event-stream"}
	for _, r := range []*route{
		raw("POST /mcp", "Send a message of the Model Context Protocol", http.StatusOK, message, (*Server).serveMCP),
		raw("GET /mcp", "Keep a session alive", http.StatusOK, message, (*Server).serveMCP),
		raw("DELETE /mcp", "End a session, and remove what it made", http.StatusNoContent, openapi.Body{}, (*Server).serveMCP),
	} {
		r.streams, r.bearer = true, true
		all = append(all, r.query("image", "from", "cpus", "memory", "allow", "deny").headers(wire.HeaderSession))
	}
	return all
}

// sessions are those of the Model Context Protocol.
type sessions struct {
	// hangUp replaces sessionHangUp, if it is set.
	hangUp time.Duration
	ending sync.WaitGroup

	mu  sync.Mutex
	all map[string]*session
}

type session struct {
	id      string
	who     caller
	tools   *tools.Session
	handler http.Handler
	// latest is the context of its client's last message, whose values the tools' own requests take.
	latest atomic.Pointer[context.Context]
	life   context.Context
	end    context.CancelFunc

	// These are under sessions.mu.
	open    int
	listens bool
	silence *time.Timer
}

func (s *Server) serveMCP(c *call) (err error) {
	id := c.r.Header.Get(wire.HeaderSession)
	if id == "" && c.r.Method == http.MethodPost {
		if id, err = s.startSession(c); err != nil {
			return err
		}
	}
	one := s.sessions.enter(id, c)
	if one == nil {
		return refuse(http.StatusNotFound, "the session has ended, or is another's; start a new one")
	}
	defer s.sessions.leave(one)
	if c.r.Method == http.MethodPost {
		one.latest.Store(&c.ctx)
	}
	if c.r.Method == http.MethodDelete {
		one.end() // or the library would wait for its commands
		c.w.WriteHeader(http.StatusNoContent)
		return nil
	}
	ctx, cancel := context.WithCancel(c.r.Context())
	defer cancel()
	defer context.AfterFunc(one.life, cancel)()
	one.handler.ServeHTTP(c.w, c.r.WithContext(ctx))
	for connected := range one.tools.Server.Sessions() {
		if connected.InitializeParams() != nil {
			return nil
		}
	}
	one.end() // its first message did not start one
	return nil
}

func (all *sessions) enter(id string, c *call) *session {
	all.mu.Lock()
	defer all.mu.Unlock()
	one := all.all[id]
	if one == nil || one.life.Err() != nil || one.who.operator != c.operator || one.who.ID != c.ID || one.who.Name != c.Name {
		return nil
	}
	one.open++
	one.listens = one.listens || c.r.Method == http.MethodGet
	one.silence.Stop()
	return one
}

func (all *sessions) leave(one *session) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if one.open--; one.open > 0 {
		return
	}
	if one.listens {
		one.silence.Reset(cmp.Or(all.hangUp, sessionHangUp))
	} else {
		one.silence.Reset(sessionSilence)
	}
}

// wait is for a daemon that is stopping.
func (all *sessions) wait() {
	all.mu.Lock()
	all.mu.Unlock() //nolint:staticcheck // one that is starting has now been counted
	all.ending.Wait()
}

// specOfQuery reads what the user has put in the URL, where the model cannot change it.
func specOfQuery(query url.Values) (spec api.Spec, err error) {
	spec.Image, spec.Snapshot = query.Get("image"), query.Get("from")
	if query.Has("cpus") {
		if spec.CPUs, err = strconv.Atoi(query.Get("cpus")); err != nil {
			return spec, invalid("cpus is a number")
		}
	}
	if query.Has("memory") {
		if spec.Memory, err = size.ParseLarge(query.Get("memory")); err != nil {
			return spec, invalid("memory: %v", err)
		}
	}
	rules := wire.Policy{Allow: query["allow"], Deny: query["deny"]}
	if len(rules.Allow)+len(rules.Deny) == 0 {
		return spec, nil
	}
	policy, err := rules.Parse()
	spec.Policy = &policy
	return spec, err
}

func (s *Server) startSession(c *call) (id string, err error) {
	spec, err := specOfQuery(c.r.URL.Query())
	if err != nil {
		return "", err
	}
	// A router finds the worker from it, as from a sandbox's ID.
	one := &session{id: strings.ToLower(rand.Text()[:20]), who: c.caller}
	if s.worker != nil {
		one.id += s.worker.Name
	}
	s.sessions.mu.Lock()
	defer s.sessions.mu.Unlock()
	count := 0
	for _, other := range s.sessions.all {
		if other.who.Name == c.Name {
			count++
		}
	}
	if s.stopping.Err() != nil {
		return "", errStopping
	} else if count >= maxSessions {
		return "", refuse(http.StatusTooManyRequests, "there are %d sessions already", maxSessions)
	}

	// The tools are a client like any other, with the caller's key.
	inside, hangUp := envd.InProcess(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx := context.WithValue(withQuotaOf(r.Context(), *one.latest.Load()), operatorKey{}, one.who.operator)
		s.ServeHTTP(w, r.WithContext(ctx))
	}), s.log)
	own, err := client.New(client.Config{Key: c.r.Header.Get(headerKey), Wrap: func(http.RoundTripper) http.RoundTripper { return inside }})
	if err != nil {
		hangUp()
		return "", err
	}
	one.tools = tools.New(tools.Config{Client: own, Spec: spec, ID: one.id, Logger: s.log, Expose: s.exposer(c.r)})
	// A page that has rebound its name to this host has no key, and a proxy on it has any Host.
	one.handler = mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return one.tools.Server }, &mcp.StreamableHTTPOptions{DisableLocalhostProtection: true})
	one.life, one.end = context.WithCancel(s.stopping)
	one.silence = time.AfterFunc(sessionSilence, one.end)
	one.latest.Store(&c.ctx)
	s.sessions.all[one.id] = one
	s.sessions.ending.Go(func() {
		defer hangUp()
		<-one.life.Done()
		s.endSession(one)
	})
	return one.id, nil
}

func (s *Server) endSession(one *session) {
	if err := one.tools.Close(); err != nil {
		s.log.Warn("a session's sandboxes are left to their timeout", "key", one.who.Name, "error", err)
	}
	for connected := range one.tools.Server.Sessions() {
		_ = connected.Close() // its client has gone
	}
	s.sessions.mu.Lock()
	defer s.sessions.mu.Unlock()
	one.silence.Stop()
	delete(s.sessions.all, one.id)
}

// exposer says how to reach a port by the address that r came to.
func (s *Server) exposer(r *http.Request) func(context.Context, *client.Sandbox, uint16) (string, error) {
	endpoint := url.URL{Scheme: "http", Host: r.Host}
	if r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https" {
		endpoint.Scheme = "https"
	}
	return func(_ context.Context, box *client.Sandbox, port uint16) (string, error) {
		at, headers := endpoint, fmt.Sprintf("%s: %s\n%s: %d\n", headerSandbox, box.ID, headerPort, port)
		if s.config.Domain != "" {
			at.Host, headers = strings.TrimSuffix(fmt.Sprintf("%d-%s.%s:%s", port, box.ID, s.config.Domain, at.Port()), ":"), ""
		}
		return fmt.Sprintf("%s with these headers:\n%s%s: %s", &at, headers, headerPortToken, box.PortToken), nil
	}
}
