package netfilter

import (
	"encoding/binary"
	"net/netip"

	"github.com/google/nftables"
)

const maxDestinations = 256

// The names of the table's counters.
const (
	countIPv6     = "ipv6"
	countForged   = "forged"
	countProtocol = "protocol"
	countRefused  = "refused"
)

// Drops counts packets that did not reach the sockets, by cause.
type Drops struct {
	IPv6     uint64 // not IPv4
	Forged   uint64 // not from the guest's addresses
	Protocol uint64 // neither TCP nor UDP
	Refused  uint64 // to a destination that is not allowed

	// Destinations breaks Refused down, for the first 256 destinations. A
	// packet that arrives while they are being read may be left out.
	Destinations []Destination
}

// Destination is somewhere that the guest was refused.
type Destination struct {
	Protocol Protocol
	Addr     netip.AddrPort
	Packets  uint64
}

func (t *table) takeDrops(d *Drops) error {
	return t.exchange(func() error {
		elements, err := t.conn.GetSetElements(t.refused)
		if err != nil {
			return err
		}
		for _, e := range elements {
			if len(e.Key) == int(t.refused.KeyType.Bytes) && e.Counter != nil {
				addr := netip.AddrPortFrom(netip.AddrFrom4([4]byte(e.Key)), binary.BigEndian.Uint16(e.Key[8:]))
				d.Destinations = append(d.Destinations, Destination{Protocol(e.Key[4]), addr, e.Counter.Packets})
			}
		}
		if len(elements) > 0 {
			t.conn.FlushSet(t.refused)
			if err := t.conn.Flush(); err != nil {
				return err
			}
		}
		counters, err := t.conn.GetObjReset(&nftables.CounterObj{Table: t.table})
		fields := map[string]*uint64{countIPv6: &d.IPv6, countForged: &d.Forged, countProtocol: &d.Protocol, countRefused: &d.Refused}
		for _, object := range counters {
			if c, ok := object.(*nftables.CounterObj); ok && fields[c.Name] != nil {
				*fields[c.Name] = c.Packets
			}
		}
		return err
	})
}
