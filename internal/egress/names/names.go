// Package names gives each name that a guest looks up an address of its own.
//
// The gateway has a table for each guest, and the engine keeps a copy that outlives the
// gateway. The engine does not trust the changes that it is told of.
package names

import (
	"container/list"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

var (
	// Range holds the addresses that are given out.
	Range = netip.MustParsePrefix(policy.SyntheticRange)
	// FirstRange holds those that the first release gave out, which stored guests remember. An
	// address in it stands for the same name as the one in Range that has its slot.
	FirstRange = netip.MustParsePrefix("198.18.0.0/16")
)

// IsSynthetic reports whether an address can stand for a name.
func IsSynthetic(addr netip.Addr) bool { return Range.Contains(addr) || FirstRange.Contains(addr) }

// Max is how many names a table holds.
const Max = 16384

// ErrDamaged means that a table or a change makes no sense.
var ErrDamaged = errors.New("the saved network state is damaged")

// Table holds the names. An address never expires. When the table is full the name unused
// for longest goes, and its address is not given out again until the rest of the range has
// been. It is safe for concurrent use.
type Table struct {
	// record hears of each change before it is made, and can refuse it.
	record func(Change) error

	mu     sync.Mutex
	byName map[string]*list.Element
	bySlot map[uint16]*list.Element
	order  list.List // of Binding, the least recently used first
	last   uint16
}

// A Binding ties a name to a slot, the low half of an address.
type Binding struct {
	Name string `json:"name"`
	Slot uint16 `json:"slot"`
}

// Change adds a name, and if the table is full takes one out.
type Change struct {
	Add   Binding
	Evict *Binding `json:",omitempty"`
}

// Saved is a table's content. It is stored.
type Saved struct {
	Last  uint16    `json:"last"`
	Names []Binding `json:"names"`
}

// Address returns the address that stands for the name.
func (b Binding) Address() netip.Addr { return b.in(Range) }

// LabelKey returns the key under which a namespace keeps the name, in every release.
func (b Binding) LabelKey() netip.Addr { return b.in(FirstRange) }

func (b Binding) in(block netip.Prefix) netip.Addr {
	a := block.Addr().As4()
	a[2], a[3] = byte(b.Slot>>8), byte(b.Slot)
	return netip.AddrFrom4(a)
}

func slotOf(addr netip.Addr) uint16 {
	a := addr.As4()
	return uint16(a[2])<<8 | uint16(a[3])
}

// FromLabels reads what a namespace has kept. The order of use is lost.
func FromLabels(labels map[netip.Addr]string) (saved Saved, err error) {
	for _, addr := range slices.SortedFunc(maps.Keys(labels), netip.Addr.Compare) {
		if !FirstRange.Contains(addr) {
			return saved, ErrDamaged
		}
		saved.Last = slotOf(addr)
		saved.Names = append(saved.Names, Binding{labels[addr], saved.Last})
	}
	return saved, nil
}

// Labels is the reverse of FromLabels.
func (s Saved) Labels() map[netip.Addr]string {
	labels := make(map[netip.Addr]string, len(s.Names))
	for _, b := range s.Names {
		labels[b.LabelKey()] = b.Name
	}
	return labels
}

// NewTable checks saved. record hears of each later change before it is made, and can refuse it.
func NewTable(saved Saved, record func(Change) error) (*Table, error) {
	t := &Table{record: record, byName: map[string]*list.Element{}, bySlot: map[uint16]*list.Element{}}
	for _, b := range saved.Names {
		if !t.fitsLocked(Change{Add: b}) {
			return nil, ErrDamaged
		}
		t.addLocked(b)
	}
	t.last = saved.Last
	return t, nil
}

// Address takes a name from policy.Name.
func (t *Table) Address(name string) (netip.Addr, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e := t.byName[name]; e != nil {
		t.order.MoveToBack(e)
		return e.Value.(Binding).Address(), nil
	}
	// Some programs take .0 and .255 for a network and its broadcast address.
	slot := t.last + 1
	for t.bySlot[slot] != nil || byte(slot) == 0 || byte(slot) == 255 {
		slot++
	}
	change := Change{Add: Binding{name, slot}}
	if t.order.Len() == Max {
		change.Evict = new(t.order.Front().Value.(Binding))
	}
	return change.Add.Address(), t.applyLocked(change)
}

// Apply makes the change that another table has made.
func (t *Table) Apply(change Change) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.fitsLocked(change) {
		return ErrDamaged
	}
	return t.applyLocked(change)
}

func (t *Table) fitsLocked(c Change) bool {
	clean, ok := policy.Name(c.Add.Name)
	if !ok || clean != c.Add.Name || t.byName[clean] != nil || t.bySlot[c.Add.Slot] != nil {
		return false
	}
	if c.Evict == nil {
		return t.order.Len() < Max
	}
	evicted := t.bySlot[c.Evict.Slot]
	return evicted != nil && evicted.Value == *c.Evict
}

func (t *Table) applyLocked(c Change) error {
	if err := t.record(c); err != nil {
		return err
	}
	if c.Evict != nil {
		t.order.Remove(t.bySlot[c.Evict.Slot])
		delete(t.byName, c.Evict.Name)
		delete(t.bySlot, c.Evict.Slot)
	}
	t.addLocked(c.Add)
	return nil
}

func (t *Table) addLocked(b Binding) {
	e := t.order.PushBack(b)
	t.byName[b.Name], t.bySlot[b.Slot], t.last = e, e, b.Slot
}

// Name returns the name behind a synthetic address, or "".
func (t *Table) Name(addr netip.Addr) string {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.bySlot[slotOf(addr)]
	if e == nil {
		return ""
	}
	t.order.MoveToBack(e)
	return e.Value.(Binding).Name
}

// Save returns the table's content.
func (t *Table) Save() Saved {
	t.mu.Lock()
	defer t.mu.Unlock()
	saved := Saved{Last: t.last}
	for e := t.order.Front(); e != nil; e = e.Next() {
		saved.Names = append(saved.Names, e.Value.(Binding))
	}
	return saved
}
