package api

import "time"

// EventKind says what an [Event] is about.
type EventKind string

// The kinds of event.
const (
	EventDNS     EventKind = "dns"     // a query
	EventConnect EventKind = "connect" // a TCP connection or a UDP flow
	EventTLS     EventKind = "tls"     // a handshake that was denied or failed
	EventRequest EventKind = "request" // an HTTP request
	EventDial    EventKind = "dial"    // the address that a name resolved to
	EventPacket  EventKind = "packet"  // packets that nftables dropped
	EventRevoke  EventKind = "revoke"  // something that SetPolicy cut
	EventError   EventKind = "error"   // something allowed that then failed; it has no rule
)

// The values of [Event.Rule] for what no rule decided.
const (
	RuleDefault = "default"
	RuleLimit   = "limit"
)

// Event is one record of the network's audit. Text from the guest has been made
// short and printable. No event holds a query, a header or a body.
type Event struct {
	Sandbox string    `json:"sandbox"`
	Time    time.Time `json:"time"`
	Kind    EventKind `json:"kind"`
	Allowed bool      `json:"allowed"`
	// Rule is the rule that decided, "default" if none did, or "limit".
	Rule   string `json:"rule,omitempty"`
	Reason string `json:"reason,omitempty"`
	// Flag is the flag of the bulkhead command that would allow it, if one can.
	Flag string `json:"flag,omitempty"`

	Protocol string `json:"protocol,omitempty"`
	// Host is a name or an address, and Address is what a name resolved to.
	Host    string `json:"host,omitempty"`
	Port    uint16 `json:"port,omitempty"`
	Address string `json:"address,omitempty"`
	Method  string `json:"method,omitempty"`
	Path    string `json:"path,omitempty"`
	Packets uint64 `json:"packets,omitempty"`
	// Record is "SRV" or "TXT" in a query for those, the only ones that reach the host's resolver.
	Record string `json:"record,omitempty"`

	// Secrets names those put in a request, and Withheld those left as placeholders.
	Secrets  []string `json:"secrets,omitempty"`
	Withheld []string `json:"withheld,omitempty"`
}

// Denial is something that was denied, however many times.
type Denial struct {
	// What is as in "example.com", "udp 192.0.2.1:53" or "POST example.com:443/v1".
	What string `json:"what"`
	// Rule, Reason and Flag are as in [Event].
	Rule   string `json:"rule"`
	Reason string `json:"reason"`
	Flag   string `json:"flag,omitempty"`
	Count  uint64 `json:"count"`
}

// String returns one line for a person to read.
func (d Denial) String() string {
	s := d.What + ": " + d.Reason
	if d.Rule != RuleDefault && d.Rule != RuleLimit {
		s += " (" + d.Rule + ")"
	}
	if d.Flag != "" {
		s += "; to allow it, add " + d.Flag
	}
	return s
}

// Traffic is the totals of a sandbox's network.
type Traffic struct {
	// Allowed and Denied count decisions by [Event.Rule]. Each dropped packet is one.
	Allowed map[string]uint64 `json:"allowed"`
	Denied  map[string]uint64 `json:"denied"`
	// Errors counts what was allowed and then failed.
	Errors uint64 `json:"errors"`
	// OmittedEvents counts the denials that came too fast to have an event each.
	OmittedEvents uint64 `json:"omitted_events"`
	// These count bytes to and from servers.
	BytesSent     uint64 `json:"bytes_sent"`
	BytesReceived uint64 `json:"bytes_received"`
}
