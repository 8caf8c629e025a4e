package gateway

import (
	"fmt"
	"time"

	"golang.org/x/time/rate"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

const maxLimit = 1 << 24

const (
	dialTimeout   = 30 * time.Second // to resolve and connect, and again for TLS
	headerTimeout = time.Minute      // for a TLS handshake or a request's header
	idleTimeout   = 5 * time.Minute  // between requests
	udpTimeout    = 2 * time.Minute  // without a datagram either way
	// A client that says nothing for this long on a port other than 80 or 443 is
	// taken to be waiting for the server to speak.
	helloTimeout = 10 * time.Second
)

func withDefaults(l setup.TrafficLimits) (setup.TrafficLimits, error) {
	for field, fallback := range map[*int]int{
		&l.Connections: 512, &l.Requests: 512, &l.HeaderBytes: 64 << 10,
		&l.ConnectionsPerSecond: 2000, &l.RequestsPerSecond: 5000, &l.LookupsPerSecond: 5000,
	} {
		if *field < 0 || *field > maxLimit {
			return l, fmt.Errorf("a limit of %d is out of range; give 1 to %d, or 0 for the default", *field, maxLimit)
		}
		if *field == 0 {
			*field = fallback
		}
	}
	return l, nil
}

func overLimit(limit int, what string) policy.Decision {
	return policy.Decision{Rule: api.RuleLimit, Reason: fmt.Sprintf("the sandbox is at its limit of %d %s", limit, what)}
}

// A quota bounds how many of something are in use, how fast they begin, or both.
type quota struct {
	what  string
	slots chan struct{} // nil for no bound
	rate  *rate.Limiter // nil for no bound
}

func newQuota(what string, atOnce, perSecond int) quota {
	q := quota{what: what}
	if atOnce > 0 {
		q.slots = make(chan struct{}, atOnce)
	}
	if perSecond > 0 {
		q.rate = rate.NewLimiter(rate.Limit(perSecond), perSecond)
	}
	return q
}

// take never waits. If it allows, give must follow.
func (q quota) take() policy.Decision {
	if q.rate != nil && !q.rate.Allow() {
		return overLimit(q.rate.Burst(), q.what+" a second")
	}
	if q.slots != nil {
		select {
		case q.slots <- struct{}{}:
		default:
			return overLimit(cap(q.slots), q.what+" at once")
		}
	}
	return policy.Decision{Allowed: true}
}

func (q quota) give() {
	if q.slots != nil {
		<-q.slots
	}
}
