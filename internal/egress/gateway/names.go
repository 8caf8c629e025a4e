package gateway

import (
	"container/list"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/bulkhead-vm/bulkhead/internal/egress/policy"
)

// nameRange holds the synthetic addresses. Like the link, it is in the range
// that RFC 2544 sets aside.
var nameRange = netip.MustParsePrefix("198.18.0.0/16")

const maxNames = 16384

// names gives each name an address of its own. An address never expires. When
// the table is full the name unused for longest goes, and its address is not
// given out again until the rest of the range has been.
type names struct {
	// label copies each change to the namespace before the guest hears of it, so
	// that the table outlives this process.
	label func(add map[netip.Addr]string, remove ...netip.Addr) error

	mu     sync.Mutex
	byName map[string]*list.Element
	bySlot map[uint16]*list.Element
	order  list.List // of binding, the least recently used first
	last   uint16
}

// A binding ties a name to a slot, the low half of an address.
type binding struct {
	Name string `json:"name"`
	Slot uint16 `json:"slot"`
}

type savedNames struct {
	Last  uint16    `json:"last"`
	Names []binding `json:"names"`
}

func (b binding) address() netip.Addr {
	a := nameRange.Addr().As4()
	a[2], a[3] = byte(b.Slot>>8), byte(b.Slot)
	return netip.AddrFrom4(a)
}

func slotOf(addr netip.Addr) uint16 {
	a := addr.As4()
	return uint16(a[2])<<8 | uint16(a[3])
}

// address takes a name from policy.Name.
func (t *names) address(name string) (netip.Addr, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e := t.byName[name]; e != nil {
		t.order.MoveToBack(e)
		return e.Value.(binding).address(), nil
	}
	// Some programs take .0 and .255 for a network and its broadcast address.
	for t.last++; t.bySlot[t.last] != nil || byte(t.last) == 0 || byte(t.last) == 255; {
		t.last++
	}
	b := binding{name, t.last}
	var evicted []netip.Addr
	if t.order.Len() == maxNames {
		evicted = append(evicted, t.order.Front().Value.(binding).address())
	}
	if err := t.label(map[netip.Addr]string{b.address(): name}, evicted...); err != nil {
		return netip.Addr{}, err
	}
	if evicted != nil {
		oldest := t.order.Remove(t.order.Front()).(binding)
		delete(t.byName, oldest.Name)
		delete(t.bySlot, oldest.Slot)
	}
	t.add(b)
	return b.address(), nil
}

func (t *names) add(b binding) {
	e := t.order.PushBack(b)
	t.byName[b.Name], t.bySlot[b.Slot] = e, e
}

// name returns the name behind an address in nameRange, or "".
func (t *names) name(addr netip.Addr) string {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.bySlot[slotOf(addr)]
	if e == nil {
		return ""
	}
	t.order.MoveToBack(e)
	return e.Value.(binding).Name
}

func (t *names) save() savedNames {
	t.mu.Lock()
	defer t.mu.Unlock()
	saved := savedNames{Last: t.last}
	for e := t.order.Front(); e != nil; e = e.Next() {
		saved.Names = append(saved.Names, e.Value.(binding))
	}
	return saved
}

// restore replaces the table of a namespace that has no labels.
func (t *names) restore(saved savedNames) error {
	if err := t.replace(saved); err != nil || len(saved.Names) == 0 {
		return err
	}
	labels := make(map[netip.Addr]string, len(saved.Names))
	for _, b := range saved.Names {
		labels[b.address()] = b.Name
	}
	return t.label(labels)
}

// inherit replaces the table with a namespace's labels. The order of use is lost.
func (t *names) inherit(labels map[netip.Addr]string) error {
	var saved savedNames
	for _, addr := range slices.SortedFunc(maps.Keys(labels), netip.Addr.Compare) {
		if !nameRange.Contains(addr) {
			return errDamaged
		}
		saved.Last = slotOf(addr)
		saved.Names = append(saved.Names, binding{labels[addr], saved.Last})
	}
	return t.replace(saved)
}

func (t *names) replace(saved savedNames) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.byName, t.bySlot, t.last = map[string]*list.Element{}, map[uint16]*list.Element{}, saved.Last
	t.order.Init()
	for _, b := range saved.Names {
		clean, ok := policy.Name(b.Name)
		if !ok || clean != b.Name || t.byName[b.Name] != nil || t.bySlot[b.Slot] != nil || t.order.Len() == maxNames {
			return errDamaged
		}
		t.add(b)
	}
	return nil
}
