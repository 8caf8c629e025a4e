package gateway

import (
	"encoding/json"
	"net/netip"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/egress/names"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

// CallsFD is the descriptor on which the gateway's process talks to its engine.
const CallsFD = 3

// What the engine asks of the gateway. A network is known by the engine's handle for it.
const (
	// Configure comes first.
	Configure calls.Method[Settings, calls.None] = "configure"
	// Attach comes with a network's sockets, which wait for Start.
	Attach calls.Method[calls.Handle, calls.None] = "attach"
	Start  calls.Method[Change, calls.None]       = "start"
	// Update returns once every connection that the new rules revoke has been cut.
	Update  calls.Method[Change, calls.None]   = "update"
	Dropped calls.Method[Drops, calls.None]    = "dropped"
	Count   calls.Method[calls.Handle, Totals] = "count"
	Detach  calls.Method[calls.Handle, Totals] = "detach"
)

// What the gateway asks of the engine.
const (
	Report calls.Method[Audit, calls.None] = "report"
	// Bind comes before the guest hears of a new address.
	Bind      calls.Method[Binding, calls.None]      = "bind"
	Connected calls.Method[calls.Handle, calls.None] = "connected"
	// GetAuthority returns the authority that a network's guest trusts, with its key.
	GetAuthority calls.Method[calls.Handle, []byte] = "authority"
	// GetRoots returns the certificates that the host trusts, as PEM.
	GetRoots     calls.Method[calls.None, []byte]    = "roots"
	GetHostFiles calls.Method[calls.None, HostFiles] = "host-files"
	// IsCluster is for an engine that is one of a cluster's.
	IsCluster calls.Method[netip.Addr, bool] = "cluster"
	// Lookup and LookupRecords are for an engine that has a resolver of its own.
	Lookup        calls.Method[string, []netip.Addr] = "lookup"
	LookupRecords calls.Method[RecordQuery, Records] = "records"
)

// Settings is how allowed traffic leaves the host.
type Settings struct {
	// Upstream has no Resolver. With AskEngine, that is the engine's.
	Upstream  setup.Upstream
	AskEngine bool
	// InCluster has IsCluster asked of each public address.
	InCluster bool
}

// Change puts rules in force on a network.
type Change struct {
	Network calls.Handle
	Rules   json.RawMessage
	// The rest is for Start. Without Audited, the engine hears of no event.
	Names   names.Saved `json:",omitzero"`
	Audited bool        `json:",omitempty"`
}

// Drops is what nftables has dropped on a network.
type Drops struct {
	Network calls.Handle
	Drops   netfilter.Drops
}

// Audit is one of a network's events.
type Audit struct {
	Network calls.Handle
	Event   api.Event
}

// Binding is a change to a network's names.
type Binding struct {
	Network calls.Handle
	Change  names.Change
}

// HostFiles holds the host's /etc/hosts and /etc/resolv.conf.
type HostFiles struct{ Hosts, Resolvers string }
