package gateway

import (
	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

// Dropped turns nftables' counters into events.
func (n *Network) Dropped(drops netfilter.Drops) {
	unlisted := drops.Refused
	for _, dst := range drops.Destinations {
		unlisted -= min(unlisted, dst.Packets)
		t := n.target(protocolName(dst.Protocol), dst.Addr)
		d := t.decide(n.currentRules())
		if d.Allowed {
			d = refusal("the rules did not allow it at the time")
		}
		e := t.event(api.EventPacket).decided(d)
		e.Packets = dst.Packets
		n.audit.record(e)
	}
	for _, e := range []event{
		{Packets: unlisted, Reason: "no rule allows the destinations, which were too many to list"},
		{Packets: drops.IPv6, Reason: "a sandbox has no IPv6"},
		{Packets: drops.Forged, Reason: "the source is not the sandbox's address"},
		{Packets: drops.Protocol, Reason: "only TCP and UDP are carried"},
	} {
		if e.Packets > 0 {
			e.Kind, e.Rule = api.EventPacket, policy.Default
			n.audit.record(e)
		}
	}
}
