package gateway

import (
	"cmp"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/net/http/httpguts"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

// A session is a flow that carries HTTP.
type session struct {
	*flow
	secure bool
	unseen atomic.Bool // a request has begun, and net/http has not passed it on

	once      sync.Once
	transport *http.Transport

	// Each request holds this for reading, so that finish can wait for them all.
	active sync.RWMutex
	over   bool
}

func (s *session) finish() {
	s.active.Lock()
	defer s.active.Unlock()
	s.over = true
	if s.transport != nil {
		s.transport.CloseIdleConnections()
	}
}

// A request is what rules look at in an HTTP request.
type request struct {
	name    string
	port    uint16
	secure  bool
	methods []string // its own, then any that a server may take in its place
	path    string
}

func (r request) decide(m *policy.Matcher) (d policy.Decision) {
	for _, method := range slices.Backward(r.methods) {
		d = m.Request(r.name, r.port, method, r.path)
		if !d.Allowed {
			break
		}
	}
	return d
}

// ServeHTTP decides on one request, and forwards it if it is allowed.
func (s *session) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.active.RLock()
	defer s.active.RUnlock()
	if s.over {
		return
	}
	s.unseen.Store(false)
	n := s.network
	e := s.event(api.EventRequest)
	e.Method, e.Path = r.Method, rawPath(r.URL)
	if isWebSocket(r) {
		e.Method = policy.WebSocket
	}
	refuse := func(status int, d policy.Decision) {
		n.audit.record(e.decided(d))
		explain(w, status, e.decided(d))
	}
	if d := n.requests.take(); !d.Allowed {
		refuse(http.StatusTooManyRequests, d)
		return
	}
	defer n.requests.give()
	if headerSize(r) > n.limits.HeaderBytes {
		refuse(http.StatusRequestHeaderFieldsTooLarge, overLimit(n.limits.HeaderBytes, "bytes of headers in a request"))
		return
	}
	if d := s.checkForm(r); !d.Allowed {
		refuse(http.StatusForbidden, d)
		return
	}

	asked := request{s.name, s.addr.Port(), s.secure, append([]string{e.Method}, overrides(r.Header)...), e.Path}
	x := &exchange{session: s, event: e, message: message{header: r.Header.Clone(), query: r.URL.RawQuery}}
	if n.currentRules().needsBody(r.Header, asked) {
		held := &heldBody{source: r.Body, room: n.heldBytes}
		defer held.release()
		if status, d := held.readInto(&x.message, r.ContentLength); !d.Allowed {
			refuse(status, d)
			return
		}
	}

	// Secrets are chosen before the grant exists, and the grant checks them
	// again, so an update in between cannot let a withdrawn one out.
	rules := n.currentRules()
	x.swap = rules.swapSecrets(r, &x.message, asked)
	x.scrubber = rules.scrubberFor(asked, x.swap.undo)
	g := &grant{event: e, cut: s.cut, check: func(rules *Rules) policy.Decision {
		d := asked.decide(rules.matcher)
		if reason := x.swap.revoked(rules); d.Allowed && reason != "" {
			return refusal(reason)
		}
		return d
	}}
	if x.swap.refusal != "" {
		refuse(http.StatusForbidden, refusal(x.swap.refusal))
		return
	}
	d := n.admit(g)
	if !d.Allowed {
		refuse(http.StatusForbidden, d)
		return
	}
	defer n.release(g)
	e.Secrets, e.Withheld = x.swap.names()
	n.audit.record(e.decided(d))
	x.limited = d.Limited || len(e.Secrets) > 0
	x.forward(w, r)
}

// rawPath returns a request's path as the guest wrote it. EscapedPath would not, if that has
// a byte such as | which it wants escaped: it would then decode each %2F too.
func rawPath(u *url.URL) string { return cmp.Or(u.RawPath, u.EscapedPath(), "/") }

// checkForm refuses a request that is not plainly for the flow's own name.
func (s *session) checkForm(r *http.Request) policy.Decision {
	switch {
	case r.Method == http.MethodConnect:
		return refusal("CONNECT would open a tunnel that the gateway cannot inspect")
	case !httpguts.ValidHeaderFieldName(r.Method) || strings.EqualFold(r.Method, policy.WebSocket):
		return refusal("not an HTTP method")
	case len(overrides(r.Header)) > 1 || slices.ContainsFunc(overrides(r.Header), func(m string) bool { return !httpguts.ValidHeaderFieldName(m) }):
		return refusal("the request's method override is not one method")
	case r.URL.Opaque != "" || strings.ContainsAny(rawPath(r.URL), " #") || strings.Contains(r.URL.RawQuery, " "):
		return refusal("the request's target is malformed")
	}
	// HTTP/2 can carry a Host beside its :authority.
	for _, authority := range append([]string{r.Host}, r.Header["Host"]...) {
		host, port, err := net.SplitHostPort(authority)
		if err != nil || port != strconv.Itoa(int(s.addr.Port())) {
			host = authority
		}
		if d := s.checkName("request's host", host); !d.Allowed {
			return d
		}
	}
	return policy.Decision{Allowed: true}
}

func isWebSocket(r *http.Request) bool {
	return r.ProtoMajor == 1 && r.Method == http.MethodGet && strings.EqualFold(r.Header.Get("Upgrade"), "websocket") &&
		httpguts.HeaderValuesContainsToken(r.Header["Connection"], "upgrade")
}

// cgiName returns a header's name as CGI and its descendants compare it.
func cgiName(name string) string { return strings.ReplaceAll(strings.ToLower(name), "_", "-") }

// overrides returns the methods that a server may take in place of the real one.
func overrides(h http.Header) (methods []string) {
	for name, values := range h {
		switch cgiName(name) {
		case "x-http-method-override", "x-http-method", "x-method-override":
			for _, v := range values {
				methods = append(methods, strings.ToUpper(v))
			}
		}
	}
	return methods
}

func headerSize(r *http.Request) int {
	size := len(r.Method) + len(r.RequestURI) + len(r.Host)
	for name, values := range r.Header {
		for _, v := range values {
			size += len(name) + len(": \r\n") + len(v)
		}
	}
	return size
}

// explain answers in the gateway's own name, in words that an agent can act on.
func explain(w http.ResponseWriter, status int, e event) {
	kind, text := "denied", "Bulkhead denied "+e.denial().String()
	if e.Kind == api.EventError {
		kind, text = "error", "Bulkhead could not complete "+Printable(e.subject()+": "+e.Reason)
	}
	w.Header().Set("Bulkhead-Gateway", kind)
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("Cache-Control", "no-store")
	if status == http.StatusTooManyRequests {
		w.Header().Set("Retry-After", "1")
	}
	w.WriteHeader(status)
	_, _ = fmt.Fprintln(w, text)
}
