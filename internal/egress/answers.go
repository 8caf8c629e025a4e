package egress

import (
	"context"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/egress/gateway"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
)

// Bounds on what a gateway says.
const (
	maxRuleNames = 2*policy.MaxRules + 16
	lookupTime   = 30 * time.Second
)

// answers holds what the gateway may ask of the engine.
func (e *Egress) answers() calls.Table {
	table := calls.Table{}
	gateway.Report.Handle(table, e.report)
	gateway.Bind.Handle(table, func(_ *calls.Request, b gateway.Binding) (none calls.None, err error) {
		g, err := e.guestOf(b.Network)
		if err != nil {
			return none, err
		}
		return none, g.names.Apply(b.Change)
	})
	gateway.Connected.Handle(table, func(_ *calls.Request, id calls.Handle) (none calls.None, err error) {
		n, err := e.networks.Get(id)
		if err == nil {
			n.connected.Store(true)
		}
		return none, err
	})
	gateway.GetAuthority.Handle(table, func(_ *calls.Request, id calls.Handle) ([]byte, error) {
		g, err := e.guestOf(id)
		if err != nil {
			return nil, err
		}
		return g.authority.Stored(), nil
	})
	gateway.GetRoots.Handle(table, func(*calls.Request, calls.None) ([]byte, error) { return hostRoots(), nil })
	gateway.GetHostFiles.Handle(table, func(*calls.Request, calls.None) (gateway.HostFiles, error) {
		// A host may have neither.
		hosts, _ := os.ReadFile("/etc/hosts")
		resolvers, _ := os.ReadFile("/etc/resolv.conf")
		return gateway.HostFiles{Hosts: string(hosts), Resolvers: string(resolvers)}, nil
	})
	gateway.IsCluster.Handle(table, func(_ *calls.Request, a netip.Addr) (bool, error) {
		return e.config.IsCluster != nil && e.config.IsCluster(a), nil
	})
	gateway.Lookup.Handle(table, e.lookup)
	gateway.LookupRecords.Handle(table, e.lookupRecords)
	return table
}

func (e *Egress) guestOf(id calls.Handle) (*guest, error) {
	n, err := e.networks.Get(id)
	if err != nil {
		return nil, err
	}
	if g := n.guest.Load(); g != nil {
		return g, nil
	}
	return nil, api.ErrState
}

// mayResolve checks a name that the gateway asks about.
func (e *Egress) mayResolve(name string) bool {
	clean, ok := policy.Name(name)
	return e.config.Upstream.Resolver != nil && ok && clean == strings.TrimSuffix(name, ".")
}

func (e *Egress) lookup(r *calls.Request, name string) ([]netip.Addr, error) {
	if !e.mayResolve(name) {
		return nil, api.ErrInvalid
	}
	ctx, cancel := context.WithTimeout(r.Context, lookupTime)
	defer cancel()
	return e.config.Upstream.Resolver.LookupNetIP(ctx, "ip", name)
}

func (e *Egress) lookupRecords(r *calls.Request, q gateway.RecordQuery) (gateway.Records, error) {
	if !e.mayResolve(q.Name) {
		return gateway.Records{}, api.ErrInvalid
	}
	ctx, cancel := context.WithTimeout(r.Context, lookupTime)
	defer cancel()
	return q.Ask(ctx, e.config.Upstream.Resolver)
}

func (e *Egress) report(_ *calls.Request, audit gateway.Audit) (none calls.None, err error) {
	n, err := e.networks.Get(audit.Network)
	if err != nil {
		return none, err
	}
	n.delivering.Add(1)
	defer n.delivering.Add(-1)
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.events != nil {
		n.events(safeEvent(audit.Event))
	}
	return none, nil
}

// safe leaves what an honest gateway says as it is.
func safe(texts ...*string) {
	for _, text := range texts {
		*text = protocol.Printable((*text)[:min(len(*text), 2*policy.MaxRuleBytes)])
	}
}

func safeList(list []string) []string {
	list = list[:min(len(list), gateway.MaxSecrets)]
	for i := range list {
		safe(&list[i])
	}
	return list
}

func safeEvent(e api.Event) api.Event {
	safe((*string)(&e.Kind), &e.Rule, &e.Reason, &e.Flag, &e.Protocol, &e.Host, &e.Record, &e.Address, &e.Method, &e.Path)
	e.Sandbox, e.Secrets, e.Withheld = "", safeList(e.Secrets), safeList(e.Withheld)
	return e
}

// sum adds up the totals of a network's gateways, within bounds. It shares nothing with them.
func sum(parts ...gateway.Totals) gateway.Totals {
	total := gateway.Totals{Traffic: api.Traffic{Allowed: map[string]uint64{}, Denied: map[string]uint64{}}}
	t, index := &total.Traffic, map[api.Denial]int{}
	for _, part := range parts {
		addCounts(t.Allowed, part.Traffic.Allowed)
		addCounts(t.Denied, part.Traffic.Denied)
		t.Errors += part.Traffic.Errors
		t.OmittedEvents += part.Traffic.OmittedEvents
		t.BytesSent += part.Traffic.BytesSent
		t.BytesReceived += part.Traffic.BytesReceived

		for _, d := range part.Denials {
			safe(&d.What, &d.Rule, &d.Reason, &d.Flag)
			key := d
			key.Count = 0
			if i, known := index[key]; known {
				total.Denials[i].Count += d.Count
			} else if len(total.Denials) < gateway.MaxDenials {
				index[key] = len(total.Denials)
				total.Denials = append(total.Denials, d)
			}
		}
	}
	return total
}

func addCounts(to, from map[string]uint64) {
	for rule, count := range from {
		safe(&rule)
		if _, known := to[rule]; known || len(to) < maxRuleNames {
			to[rule] += count
		}
	}
}
