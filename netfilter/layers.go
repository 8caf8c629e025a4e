package netfilter

import (
	"bytes"
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// Limits on one call of [Namespace.Apply].
const (
	MaxLayers = 16
	MaxRanges = 200_000 // in all layers together
)

// A netlink attribute holds under 64 KiB, and the library does not check. An
// element takes up to 36 bytes. The number is even, to keep intervals whole.
const elementsPerMessage = 1024

// Protocol is an IP protocol number.
type Protocol uint8

// The protocols that can be allowed.
const (
	TCP Protocol = unix.IPPROTO_TCP
	UDP Protocol = unix.IPPROTO_UDP
)

// Range is a block of IPv4 destinations.
type Range struct {
	Prefix              netip.Prefix
	Protocol            Protocol
	FirstPort, LastPort uint16 // inclusive
}

// Layer is a set of ranges with one verdict. The ranges may overlap.
type Layer struct {
	Allow  bool
	Ranges []Range
}

// All layers share one interval set. Its key is four registers:
//
//	layer, prefix length | address masked to that length | protocol | port
//
// With the port last, every Range is one interval of keys, however ranges nest
// or cross, so the set grows only as fast as the input. The price is a lookup
// for each prefix length that a layer uses.
type interval struct {
	stem        [12]byte // the key up to the port
	first, last uint16
}

func (i interval) probe() probe { return probe{i.stem[0], i.stem[1]} }

// A probe is one lookup in the set.
type probe struct{ layer, bits uint8 }

// intervalsOf returns the layers as sorted intervals that do not overlap.
func intervalsOf(layers []Layer) ([]interval, error) {
	total := 0
	for _, layer := range layers {
		total += len(layer.Ranges)
	}
	if len(layers) > MaxLayers || total > MaxRanges {
		return nil, fmt.Errorf("%d layers with %d ranges is past the limit of %d with %d", len(layers), total, MaxLayers, MaxRanges)
	}
	all := make([]interval, 0, total)
	for i, layer := range layers {
		for _, r := range layer.Ranges {
			if !r.Prefix.IsValid() || !r.Prefix.Addr().Is4() || r.Protocol != TCP && r.Protocol != UDP || r.FirstPort > r.LastPort {
				return nil, fmt.Errorf("range %+v needs an IPv4 prefix, TCP or UDP, and its ports in order", r)
			}
			a := r.Prefix.Masked().Addr().As4()
			stem := [12]byte{0: byte(i), 1: byte(r.Prefix.Bits()), 4: a[0], a[1], a[2], a[3], byte(r.Protocol)}
			all = append(all, interval{stem, r.FirstPort, r.LastPort})
		}
	}
	slices.SortFunc(all, func(a, b interval) int {
		return cmp.Or(bytes.Compare(a.stem[:], b.stem[:]), cmp.Compare(a.first, b.first))
	})
	merged := all[:0]
	for _, next := range all {
		if n := len(merged) - 1; n >= 0 && merged[n].stem == next.stem && next.first <= merged[n].last {
			merged[n].last = max(merged[n].last, next.last)
		} else {
			merged = append(merged, next)
		}
	}
	return merged, nil
}

// elements returns the interval's start and its exclusive end. A port fills
// half of its register, so the end fits in the padding even after port 65535.
func (i interval) elements() []nftables.SetElement {
	return []nftables.SetElement{
		{Key: append(i.stem[:], byte(i.first>>8), byte(i.first), 0, 0)},
		{Key: append(i.stem[:], byte(i.last>>8), byte(i.last), 0, 1), IntervalEnd: true},
	}
}

// apply swaps in a new set, and the rules that probe it, in one batch.
func (t *table) apply(layers []Layer) error {
	intervals, err := intervalsOf(layers)
	if err != nil {
		return err
	}
	t.generation++
	set := &nftables.Set{
		Table: t.table, Name: "policy" + strconv.Itoa(int(t.generation)), ID: t.generation, Interval: true, KeyType: opaqueKey(16),
	}
	// These two calls fail only for anonymous sets and oversized keys.
	if err := t.conn.AddSet(set, nil); err != nil {
		return err
	}
	var probes []probe
	for chunk := range slices.Chunk(intervals, elementsPerMessage/2) {
		elements := make([]nftables.SetElement, 0, 2*len(chunk))
		for _, i := range chunk {
			elements = append(elements, i.elements()...)
			if len(probes) == 0 || probes[len(probes)-1] != i.probe() {
				probes = append(probes, i.probe())
			}
		}
		if err := t.conn.SetAddElements(set, elements); err != nil {
			return err
		}
	}
	if t.current != nil {
		t.conn.FlushChain(t.policy)
		t.conn.DelSet(t.current)
	}
	for _, p := range probes {
		target := "refuse"
		if layers[p.layer].Allow {
			target = "deliver"
		}
		t.rule(t.policy, []expr.Any{
			&expr.Immediate{Register: reg, Data: []byte{p.layer, p.bits, 0, 0}},
			destinationAddr(reg + 1),
			&expr.Bitwise{SourceRegister: reg + 1, DestRegister: reg + 1, Len: 4, Mask: net.CIDRMask(int(p.bits), 32), Xor: make([]byte, 4)},
			meta(expr.MetaKeyL4PROTO, reg+2),
			destinationPort(reg + 3),
			&expr.Lookup{SourceRegister: reg, SetName: set.Name, SetID: set.ID},
		}, verdict(expr.VerdictGoto, target))
	}
	if err := t.exchange(t.conn.Flush); err != nil && !t.holds(set) {
		return err
	}
	t.current = set
	return nil
}

// holds asks the kernel whether a batch took effect. An error such as ENOBUFS
// says only that its acknowledgements were lost.
func (t *table) holds(set *nftables.Set) bool {
	return t.exchange(func() error {
		_, err := t.conn.GetSetByName(t.table, set.Name)
		return err
	}) == nil
}
