package netfilter

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/google/nftables"
)

// MaxLabelBytes is the longest label, which is the longest host name.
const MaxLabelBytes = 253

const (
	// labelSet holds the labels, as comments on its elements. No rule uses it. Its
	// name marks a namespace as this package's, and gives the labels' version.
	labelSet         = "labels1"
	labelsPerMessage = 128 // within an attribute's 64 KiB
	// Each label is two elements, keyed by its address and 0 or 1. One is too
	// small: nft_add_set_elem keeps a comment's length in a byte, and silently
	// drops one of 253 characters.
	labelSplit = 128
)

// Label has the kernel keep a text for each of some IPv4 addresses, such as the
// name that it stands for, so that whoever adopts the namespace finds it. Labels
// have no effect on traffic. An address in remove must have a label, and one in
// add must not. The change is one transaction.
func (n *Namespace) Label(add map[netip.Addr]string, remove ...netip.Addr) error {
	return n.withTable("label addresses", func(t *table) error {
		if err := t.queueLabels(add, remove); err != nil {
			return err
		}
		return t.exchange(t.conn.Flush)
	})
}

// Labels returns what [Namespace.Label] has kept, for this owner or earlier ones.
func (n *Namespace) Labels() (labels map[netip.Addr]string, err error) {
	err = n.withTable("read labels", func(t *table) (err error) {
		labels, err = t.readLabels()
		return err
	})
	return labels, err
}

func (t *table) queueLabels(add map[netip.Addr]string, remove []netip.Addr) error {
	all := slices.AppendSeq(slices.Clone(remove), maps.Keys(add))
	elements := make([]nftables.SetElement, 0, 2*len(all))
	for i, addr := range all {
		var text string
		if i >= len(remove) {
			text = add[addr]
		}
		if !addr.Is4() || len(text) > MaxLabelBytes {
			return fmt.Errorf("a label needs an IPv4 address and at most %d bytes", MaxLabelBytes)
		}
		split := min(len(text), labelSplit)
		elements = append(elements,
			nftables.SetElement{Key: append(addr.AsSlice(), 0, 0, 0, 0), Comment: text[:split]},
			nftables.SetElement{Key: append(addr.AsSlice(), 0, 0, 0, 1), Comment: text[split:]})
	}
	for chunk := range slices.Chunk(elements[:2*len(remove)], 2*labelsPerMessage) {
		if err := t.conn.SetDeleteElements(t.labels, chunk); err != nil {
			return err
		}
	}
	for chunk := range slices.Chunk(elements[2*len(remove):], 2*labelsPerMessage) {
		if err := t.conn.SetAddElements(t.labels, chunk); err != nil {
			return err
		}
	}
	return nil
}

func (t *table) readLabels() (map[netip.Addr]string, error) {
	labels := map[netip.Addr]string{}
	return labels, t.exchange(func() error {
		elements, err := t.conn.GetSetElements(t.labels)
		// A dump may repeat an element while the kernel resizes the set.
		parts := map[netip.Addr][2]string{}
		for _, e := range elements {
			if len(e.Key) == int(t.labels.KeyType.Bytes) {
				addr := netip.AddrFrom4([4]byte(e.Key))
				both := parts[addr]
				both[e.Key[7]&1] = e.Comment
				parts[addr], labels[addr] = both, both[0]+both[1]
			}
		}
		return err
	})
}
