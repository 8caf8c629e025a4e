package daemon

import (
	"crypto/hmac"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"errors"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/bulkhead-vm/bulkhead/internal/keys"
)

const (
	headerKey       = "X-API-Key"
	headerToken     = "X-Access-Token"
	headerPortToken = "E2B-Traffic-Access-Token"
	headerSandbox   = "E2B-Sandbox-Id"
	headerPort      = "E2B-Sandbox-Port"

	// maxInFlight bounds a key's open requests, and apart from them those to its guests' ports.
	maxInFlight = 4096
)

var errStranger = refuse(http.StatusUnauthorized, "the API key or the sandbox's token is missing or wrong")

// caller is who sent a request: a key, or with no name the operator.
type caller keys.Key

func (c caller) isOperator() bool { return c.Name == "" }

func (c caller) owns(owner string) bool { return c.isOperator() || c.Name == owner }

// stored returns the engine's name for one of the caller's snapshots or volumes. A
// key's name has no dot, so no two keys share one.
func (c caller) stored(name string) string {
	if c.isOperator() {
		return name
	}
	return c.Name + "." + name
}

// shown is the reverse of stored.
func (c caller) shown(name string) string {
	if c.isOperator() {
		return name
	}
	return strings.TrimPrefix(name, c.Name+".")
}

// identify goes by a key wherever there is one, even on the operator's socket.
func (s *Server) identify(r *http.Request) (caller, error) {
	secret := r.Header.Get(headerKey)
	if operator, _ := r.Context().Value(operatorKey{}).(bool); operator && secret == "" {
		return caller{}, nil
	}
	return s.known(s.keys.Check(secret))
}

func (s *Server) known(key keys.Key, err error) (caller, error) {
	if err == nil {
		return caller(key), nil
	}
	if !errors.Is(err, keys.ErrUnknown) {
		s.log.Error("a key cannot be read", "error", err)
	}
	return caller{}, errStranger
}

// ownerOf fails once the owner's key has been removed, and so do the sandbox's tokens.
func (s *Server) ownerOf(b *sandbox) (caller, error) {
	if b.owner == "" {
		return caller{}, nil
	}
	return s.known(s.keys.Get(b.owner))
}

// token derives one of a sandbox's tokens. Forks share a seed, but not an ID. A sandbox
// that no daemon made has no seed, and so no token.
func (b *sandbox) token(purpose string) string {
	seed := b.record().Seed
	if seed == "" {
		return ""
	}
	mac := hmac.New(sha256.New, []byte(seed))
	mac.Write([]byte(purpose + ":" + b.ID()))
	return base64.RawURLEncoding.EncodeToString(mac.Sum(nil))
}

func (b *sandbox) guestToken() string { return b.token("guest") }
func (b *sandbox) portToken() string  { return b.token("ports") }

func matches(given, want string) bool {
	return want != "" && subtle.ConstantTimeCompare([]byte(given), []byte(want)) == 1
}

// signed reports whether r is for a file URL that an SDK signed with token.
func signed(r *http.Request, token string) bool {
	query := r.URL.Query()
	if r.URL.Path != "/files" || token == "" || query.Get("path") == "" && r.Method != http.MethodPost || query.Has("link") || query.Has("mode") {
		return false
	}
	operation := "read"
	if r.Method == http.MethodPost {
		operation = "write"
	}
	// A colon in the user would let one signature stand for another path.
	user := query.Get("username")
	text := strings.Join([]string{query.Get("path"), operation, user, token}, ":")
	if expiry := query.Get("signature_expiration"); expiry != "" {
		if seconds, err := strconv.ParseInt(expiry, 10, 64); err != nil || seconds < time.Now().Unix() {
			return false
		}
		text += ":" + expiry
	}
	sum := sha256.Sum256([]byte(text))
	return !strings.Contains(user, ":") && matches(query.Get("signature"), "v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))
}

// tenant is what the daemon counts for a key.
type tenant struct {
	// These are under Server.mu.
	api, ports  allowance
	volumeBytes int64

	// shelf is held while the key's snapshots or volumes are counted. It guards
	// pending, the number of snapshots that are being taken.
	shelf   sync.Mutex
	pending int64
}

type allowance struct {
	limiter  *rate.Limiter
	inFlight int
}

// tenant needs s.mu.
func (s *Server) tenant(name string) *tenant {
	if s.tenants[name] == nil {
		s.tenants[name] = &tenant{}
	}
	return s.tenants[name]
}

// charge counts a request against its key. Those to guests' ports, which strangers may
// send, have an allowance of their own.
func (s *Server) charge(c caller, port bool) (end func(), err error) {
	if c.isOperator() {
		return func() {}, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	a := &s.tenant(c.Name).api
	if port {
		a = &s.tenant(c.Name).ports
	}
	if limit := rate.Limit(c.Quota.Rate); a.limiter == nil || a.limiter.Limit() != limit {
		a.limiter = rate.NewLimiter(limit, 2*int(limit))
	}
	if a.inFlight >= maxInFlight || !a.limiter.Allow() {
		return nil, because(reasonRate, refuse(http.StatusTooManyRequests, "the key is limited to %d requests a second, and %d at once", c.Quota.Rate, maxInFlight))
	}
	a.inFlight++
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		a.inFlight--
	}, nil
}
