package gateway

import (
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

const (
	// MaxDenials is how many distinct ones are listed.
	MaxDenials   = 256
	maxEventText = 512
	// Denials cost the guest nothing, so their events are rationed. Those for
	// allowed traffic never are, or a flood could hide them.
	denialEventsPerSecond = 100
	denialEventBurst      = 1000
)

// event has the methods by which the gateway builds one. Text from the guest is printable
// ASCII by the time that it is recorded.
type event api.Event

func (e event) decided(d policy.Decision) event {
	e.Allowed, e.Rule, e.Reason, e.Flag = d.Allowed, d.Rule, d.Reason, d.Flag
	return e
}

func (e event) failed(reason string) event {
	e.Kind = api.EventError
	return e.decided(policy.Decision{Reason: reason})
}

// subject returns "example.com", "udp 192.0.2.1:53" or "POST example.com:443/v1".
func (e event) subject() string {
	if e.Kind == api.EventDNS {
		return e.Host
	}
	address := net.JoinHostPort(e.Host, strconv.Itoa(int(e.Port)))
	if e.Method != "" {
		return e.Method + " " + address + e.Path
	}
	return e.Protocol + " " + address
}

// Printable makes text from the guest or a server short, and safe for a terminal.
func Printable(s string) string {
	if len(s) > maxEventText {
		s = s[:maxEventText] + "..."
	}
	if strings.ContainsFunc(s, func(r rune) bool { return r < ' ' || r > '~' }) {
		s = strconv.QuoteToASCII(s)
		s = s[1 : len(s)-1]
	}
	return s
}

func (e event) denial() api.Denial {
	return api.Denial{What: Printable(e.subject()), Rule: e.Rule, Reason: Printable(e.Reason), Flag: e.Flag}
}

type audit struct {
	sent, received atomic.Uint64

	mu       sync.Mutex
	sink     func(api.Event)
	ration   *rate.Limiter
	counters api.Traffic
	denials  []api.Denial
	index    map[api.Denial]int // by a denial with no Count
}

func (a *audit) start(sink func(api.Event)) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.sink, a.ration = sink, rate.NewLimiter(denialEventsPerSecond, denialEventBurst)
	a.counters = api.Traffic{Allowed: map[string]uint64{}, Denied: map[string]uint64{}}
	a.index = map[api.Denial]int{}
}

func (a *audit) stop() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.sink = nil
}

func (a *audit) record(e event) {
	e.Time = time.Now().UTC()
	e.Host, e.Method, e.Path, e.Reason = Printable(e.Host), Printable(e.Method), Printable(e.Path), Printable(e.Reason)
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case e.Kind == api.EventError:
		a.counters.Errors++
	case e.Allowed:
		a.counters.Allowed[e.Rule]++
	default:
		a.counters.Denied[e.Rule] += max(e.Packets, 1)
		a.noteDenial(e)
		if e.Kind != api.EventRevoke && !a.ration.Allow() {
			a.counters.OmittedEvents++
			return
		}
	}
	if a.sink != nil {
		a.sink(api.Event(e))
	}
}

func (a *audit) noteDenial(e event) {
	// A guest sends IPv6 and reverse lookups unasked, and seldom fails for them.
	if e.Host == "" || e.Kind == api.EventDNS && strings.HasSuffix(e.Host, ".arpa") {
		return
	}
	d := e.denial()
	i, known := a.index[d]
	if !known {
		i = len(a.denials)
		if i == MaxDenials {
			return
		}
		a.index[d] = i
		a.denials = append(a.denials, d)
	}
	a.denials[i].Count += max(e.Packets, 1)
}

// Totals is what a network has counted.
type Totals struct {
	Traffic api.Traffic
	// Denials holds the first distinct things that were denied, oldest first.
	Denials []api.Denial
}

func (a *audit) totals() Totals {
	a.mu.Lock()
	defer a.mu.Unlock()
	t := a.counters
	t.Allowed, t.Denied = maps.Clone(t.Allowed), maps.Clone(t.Denied)
	t.BytesSent, t.BytesReceived = a.sent.Load(), a.received.Load()
	return Totals{t, slices.Clone(a.denials)}
}
