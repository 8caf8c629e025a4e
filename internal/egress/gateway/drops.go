package gateway

import (
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

// dropInterval bounds how often a guest can make the gateway read the counters.
const dropInterval = 250 * time.Millisecond

func (n *Network) watchDrops() {
	for n.link.WaitForDrops() == nil {
		n.catchUp()
		if !n.pause(dropInterval) {
			return
		}
	}
}

func (n *Network) catchUp() {
	n.control.Lock()
	defer n.control.Unlock()
	n.collectDrops()
}

// collectDrops turns nftables' counters into events. The caller holds n.control.
func (n *Network) collectDrops() {
	if !n.started || n.closed {
		return
	}
	drops, err := n.link.Drops()
	if err != nil {
		n.audit.record(Event{Kind: KindError, Reason: err.Error()})
	}
	unlisted := drops.Refused
	for _, dst := range drops.Destinations {
		unlisted -= min(unlisted, dst.Packets)
		t := n.target(protocolName(dst.Protocol), dst.Addr)
		d := t.decide(n.currentRules())
		if d.Allowed {
			d = refusal("the rules did not allow it at the time")
		}
		e := t.event(KindPacket).decided(d)
		e.Packets = dst.Packets
		n.audit.record(e)
	}
	for _, e := range []Event{
		{Packets: unlisted, Reason: "no rule allows the destinations, which were too many to list"},
		{Packets: drops.IPv6, Reason: "a sandbox has no IPv6"},
		{Packets: drops.Forged, Reason: "the source is not the sandbox's address"},
		{Packets: drops.Protocol, Reason: "only TCP and UDP are carried"},
	} {
		if e.Packets > 0 {
			e.Kind, e.Rule = KindPacket, policy.Default
			n.audit.record(e)
		}
	}
}
