package daemon

import (
	"crypto/hmac"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"errors"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
)

const (
	headerKey       = "X-API-Key"
	headerToken     = "X-Access-Token"
	headerPortToken = "E2B-Traffic-Access-Token"
	headerSandbox   = fleet.HeaderSandbox
	headerPort      = fleet.HeaderPort

	// maxInFlight bounds a key's open requests, and apart from them those to its guests' ports.
	maxInFlight = 4096
)

var errStranger = refuse(http.StatusUnauthorized, "the API key or the sandbox's token is missing or wrong")

// caller is who sent a request: a key, or the operator. The zero value is a stranger, who
// owns nothing and has no quota.
type caller struct {
	keys.Key
	operator bool
}

var theOperator = caller{operator: true}

func (c caller) owns(owner string) bool { return c.operator || c.Name != "" && c.Name == owner }

// stored returns the engine's name for one of the caller's snapshots or volumes. A
// key's name has no dot, so no two keys share one.
func (c caller) stored(name string) string {
	if c.operator {
		return name
	}
	return c.Name + "." + name
}

// shown is the reverse of stored.
func (c caller) shown(name string) string {
	if c.operator {
		return name
	}
	return strings.TrimPrefix(name, c.Name+".")
}

// identify goes by a key wherever there is one, even on the operator's socket.
func (s *Server) identify(r *http.Request) (caller, error) {
	secret := r.Header.Get(headerKey)
	if operator, _ := r.Context().Value(operatorKey{}).(bool); operator && secret == "" {
		return theOperator, nil
	}
	return s.known(s.keys.Check(secret))
}

func (s *Server) known(key keys.Key, err error) (caller, error) {
	if err == nil {
		return caller{Key: key}, nil
	}
	if !errors.Is(err, keys.ErrUnknown) {
		s.log.Error("a key cannot be read", "error", err)
	}
	return caller{}, errStranger
}

// ownerOf fails once the owner's key has been removed, and so do the sandbox's tokens.
func (s *Server) ownerOf(b *sandbox) (caller, error) {
	if b.owner == "" {
		return theOperator, nil
	}
	return s.known(s.keys.Get(b.owner))
}

// token derives one of a sandbox's tokens. Forks share a seed, but not an ID, and a new key
// of the owner's name has new tokens. A sandbox that no daemon made has no seed, and so no token.
func (b *sandbox) token(purpose string, owner caller) string {
	seed := b.seed()
	if seed == "" || !owner.owns(b.owner) {
		return ""
	}
	mac := hmac.New(sha256.New, []byte(seed+owner.ID))
	mac.Write([]byte(purpose + ":" + b.ID()))
	return base64.RawURLEncoding.EncodeToString(mac.Sum(nil))
}

// The purposes of a token.
const forGuest, forPorts = "guest", "ports"

// currentToken is empty once the owner's key has been removed.
func (b *sandbox) currentToken(purpose string) string {
	owner, _ := b.server.ownerOf(b)
	return b.token(purpose, owner)
}

func matches(given, want string) bool {
	return want != "" && subtle.ConstantTimeCompare([]byte(given), []byte(want)) == 1
}

// errExpired is all that envd says, with no causes.
var errExpired = causedBy(nil, http.StatusUnauthorized, "signature is already expired")

// hasExpired takes a time that is no number for a past one.
func hasExpired(query url.Values) bool {
	expiry := query.Get("signature_expiration")
	seconds, err := strconv.ParseInt(expiry, 10, 64)
	return expiry != "" && (err != nil || seconds < time.Now().Unix())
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
		if hasExpired(query) {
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
	storedBytes int64 // of its volumes, snapshots and images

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

// charge counts a request against its key, and ties it to the key, until end. Those to
// guests' ports, which strangers may send, have an allowance of their own.
func (s *Server) charge(c *call, port bool) (end func(), err error) {
	key := c.Key
	if c.operator {
		if !port {
			return func() {}, nil
		}
		key.Quota = keys.DefaultQuota
	}
	uncount, err := s.count(&key, port)
	if err != nil {
		return nil, err
	}
	untie := s.tie(c)
	return func() { untie(); uncount() }, nil
}

func (s *Server) count(c *keys.Key, port bool) (end func(), err error) {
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
		return nil, because(reasonRate, refuse(http.StatusTooManyRequests, "the limit is %d requests a second, and %d at once", c.Quota.Rate, maxInFlight))
	}
	a.inFlight++
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		a.inFlight--
	}, nil
}
