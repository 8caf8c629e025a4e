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

	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

const (
	maxDenials   = 256
	maxEventText = 512
	// Denials cost the guest nothing, so their events are rationed. Those for
	// allowed traffic never are, or a flood could hide them.
	denialEventsPerSecond = 100
	denialEventBurst      = 1000
)

// Kind says what an event is about.
type Kind string

// The kinds of event.
const (
	KindDNS     Kind = "dns"     // a query
	KindConnect Kind = "connect" // a TCP connection or a UDP flow
	KindTLS     Kind = "tls"     // a handshake that was denied
	KindRequest Kind = "request" // an HTTP request
	KindDial    Kind = "dial"    // the address that a name resolved to
	KindPacket  Kind = "packet"  // packets that nftables dropped
	KindRevoke  Kind = "revoke"  // something that an update cut
	KindError   Kind = "error"   // something allowed that then failed; it has no rule
)

// Event is one audit record. Text from the guest is printable ASCII by the time
// it is here. No event holds a query, a header or a body.
type Event struct {
	Time    time.Time `json:"time"`
	Kind    Kind      `json:"kind"`
	Allowed bool      `json:"allowed"`
	// Rule is the rule that decided, "default" if none did, or RuleLimit.
	Rule   string `json:"rule,omitempty"`
	Reason string `json:"reason,omitempty"`
	Flag   string `json:"flag,omitempty"` // what would allow it

	Protocol string `json:"protocol,omitempty"`
	Host     string `json:"host,omitempty"` // a name or an address
	Port     uint16 `json:"port,omitempty"`
	Address  string `json:"address,omitempty"` // what Host resolved to
	Method   string `json:"method,omitempty"`
	Path     string `json:"path,omitempty"`
	Packets  uint64 `json:"packets,omitempty"`

	Secrets  []string `json:"secrets,omitempty"`  // the names of those put in the request
	Withheld []string `json:"withheld,omitempty"` // and of those left as placeholders
}

func (e Event) decided(d policy.Decision) Event {
	e.Allowed, e.Rule, e.Reason, e.Flag = d.Allowed, d.Rule, d.Reason, d.Flag
	return e
}

func (e Event) failed(reason string) Event {
	e.Kind = KindError
	return e.decided(policy.Decision{Reason: reason})
}

// subject returns "example.com", "udp 192.0.2.1:53" or "POST example.com:443/v1".
func (e Event) subject() string {
	if e.Kind == KindDNS {
		return e.Host
	}
	address := net.JoinHostPort(e.Host, strconv.Itoa(int(e.Port)))
	if e.Method != "" {
		return e.Method + " " + address + e.Path
	}
	return e.Protocol + " " + address
}

// printable makes text from the guest or a server short, and safe for a terminal.
func printable(s string) string {
	if len(s) > maxEventText {
		s = s[:maxEventText] + "..."
	}
	if strings.ContainsFunc(s, func(r rune) bool { return r < ' ' || r > '~' }) {
		s = strconv.QuoteToASCII(s)
		s = s[1 : len(s)-1]
	}
	return s
}

// Denial is something that was denied, however many times.
type Denial struct {
	What   string `json:"what"`
	Rule   string `json:"rule"`
	Reason string `json:"reason"`
	Flag   string `json:"flag,omitempty"` // the flag that would allow it, if one can
	Count  uint64 `json:"count"`
}

// String returns one line for a person to read.
func (d Denial) String() string {
	s := d.What + ": " + d.Reason
	if d.Rule != policy.Default && d.Rule != RuleLimit {
		s += " (" + d.Rule + ")"
	}
	if d.Flag != "" {
		s += "; to allow it, add " + d.Flag
	}
	return s
}

func (e Event) denial() Denial {
	return Denial{What: printable(e.subject()), Rule: e.Rule, Reason: printable(e.Reason), Flag: e.Flag}
}

// Counters is a sandbox's totals.
type Counters struct {
	// Allowed and Denied count decisions by rule. Each dropped packet is one.
	Allowed map[string]uint64 `json:"allowed"`
	Denied  map[string]uint64 `json:"denied"`

	Errors        uint64 `json:"errors"`
	OmittedEvents uint64 `json:"omitted_events"` // denials that were only counted
	BytesSent     uint64 `json:"bytes_sent"`     // to servers
	BytesReceived uint64 `json:"bytes_received"`
}

type audit struct {
	sent, received atomic.Uint64

	mu       sync.Mutex
	sink     func(Event)
	ration   *rate.Limiter
	counters Counters
	denials  []Denial
	index    map[Denial]int // by a denial with no Count
}

func (a *audit) start(sink func(Event)) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.sink, a.ration = sink, rate.NewLimiter(denialEventsPerSecond, denialEventBurst)
	a.counters = Counters{Allowed: map[string]uint64{}, Denied: map[string]uint64{}}
	a.index = map[Denial]int{}
}

func (a *audit) stop() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.sink = nil
}

func (a *audit) record(e Event) {
	e.Time = time.Now().UTC()
	e.Host, e.Method, e.Path, e.Reason = printable(e.Host), printable(e.Method), printable(e.Path), printable(e.Reason)
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case e.Kind == KindError:
		a.counters.Errors++
	case e.Allowed:
		a.counters.Allowed[e.Rule]++
	default:
		a.counters.Denied[e.Rule] += max(e.Packets, 1)
		a.noteDenial(e)
		if e.Kind != KindRevoke && !a.ration.Allow() {
			a.counters.OmittedEvents++
			return
		}
	}
	if a.sink != nil {
		a.sink(e)
	}
}

func (a *audit) noteDenial(e Event) {
	// A guest sends IPv6 and reverse lookups unasked, and seldom fails for them.
	if e.Host == "" || e.Kind == KindDNS && strings.HasSuffix(e.Host, ".arpa") {
		return
	}
	d := e.denial()
	i, known := a.index[d]
	if !known {
		if i = len(a.denials); i == maxDenials {
			return
		}
		a.index[d] = i
		a.denials = append(a.denials, d)
	}
	a.denials[i].Count += max(e.Packets, 1)
}

func (a *audit) listDenials() []Denial {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Clone(a.denials)
}

func (a *audit) totals() Counters {
	a.mu.Lock()
	defer a.mu.Unlock()
	c := a.counters
	c.Allowed, c.Denied = maps.Clone(c.Allowed), maps.Clone(c.Denied)
	c.BytesSent, c.BytesReceived = a.sent.Load(), a.received.Load()
	return c
}
