package netfilter

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/google/nftables"
)

// MaxLabelBytes is the longest label: NFT_USERDATA_MAXLEN, less a header and a NUL.
const MaxLabelBytes = 253

const (
	// labelSet holds the labels, as comments on its elements. No rule uses it. Its
	// name marks a namespace as this package's, and gives the labels' version.
	labelSet         = "labels1"
	labelsPerMessage = 128 // within an attribute's 64 KiB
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
	elements := make([]nftables.SetElement, len(all))
	for i, addr := range all {
		if !addr.Is4() || len(add[addr]) > MaxLabelBytes {
			return fmt.Errorf("a label needs an IPv4 address and at most %d bytes", MaxLabelBytes)
		}
		elements[i].Key = addr.AsSlice()
		if i >= len(remove) {
			elements[i].Comment = add[addr]
		}
	}
	for chunk := range slices.Chunk(elements[:len(remove)], labelsPerMessage) {
		if err := t.conn.SetDeleteElements(t.labels, chunk); err != nil {
			return err
		}
	}
	for chunk := range slices.Chunk(elements[len(remove):], labelsPerMessage) {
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
		for _, e := range elements {
			if addr, ok := netip.AddrFromSlice(e.Key); ok {
				labels[addr] = e.Comment
			}
		}
		return err
	})
}
