package gateway

import (
	"container/list"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/bulkhead-vm/bulkhead/internal/policy"
)

// nameRange holds the synthetic addresses. Like the link, it is in the range
// that RFC 2544 sets aside.
var nameRange = netip.MustParsePrefix("198.18.0.0/16")

const (
	maxNames     = 16384
	savedVersion = 1

	// MaxSavedBytes bounds what [Network.Save] returns.
	MaxSavedBytes = 5 << 20
)

// names gives each name an address of its own. An address never expires. When
// the table is full the name unused for longest goes, and its address is not
// given out again until the rest of the range has been.
type names struct {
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
	Version int       `json:"version"`
	Last    uint16    `json:"last"`
	Names   []binding `json:"names"`
}

// address takes a name from policy.Name.
func (t *names) address(name string) netip.Addr {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.byName[name]
	if e == nil {
		if t.order.Len() == maxNames {
			oldest := t.order.Remove(t.order.Front()).(binding)
			delete(t.byName, oldest.Name)
			delete(t.bySlot, oldest.Slot)
		}
		// Some programs take .0 and .255 for a network and its broadcast address.
		for t.last++; t.bySlot[t.last] != nil || byte(t.last) == 0 || byte(t.last) == 255; {
			t.last++
		}
		e = t.add(binding{name, t.last})
	}
	t.order.MoveToBack(e)
	a, slot := nameRange.Addr().As4(), e.Value.(binding).Slot
	a[2], a[3] = byte(slot>>8), byte(slot)
	return netip.AddrFrom4(a)
}

func (t *names) add(b binding) *list.Element {
	e := t.order.PushBack(b)
	t.byName[b.Name], t.bySlot[b.Slot] = e, e
	return e
}

// name returns the name behind an address in nameRange, or "".
func (t *names) name(addr netip.Addr) string {
	t.mu.Lock()
	defer t.mu.Unlock()
	a := addr.As4()
	e := t.bySlot[uint16(a[2])<<8|uint16(a[3])]
	if e == nil {
		return ""
	}
	t.order.MoveToBack(e)
	return e.Value.(binding).Name
}

func (t *names) save() []byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	saved := savedNames{Version: savedVersion, Last: t.last}
	for e := t.order.Front(); e != nil; e = e.Next() {
		saved.Names = append(saved.Names, e.Value.(binding))
	}
	data, _ := json.Marshal(saved) // Strings and numbers cannot fail.
	return data
}

// restore replaces the table. With no data it is empty.
func (t *names) restore(data []byte) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.byName, t.bySlot, t.last = map[string]*list.Element{}, map[uint16]*list.Element{}, 0
	t.order.Init()
	if len(data) == 0 {
		return nil
	}
	damaged := errors.New("the saved network state is damaged")
	if len(data) > MaxSavedBytes {
		return damaged
	}
	var saved savedNames
	err := json.Unmarshal(data, &saved)
	if saved.Version > savedVersion {
		return fmt.Errorf("the saved network state is version %d, and this Bulkhead reads version %d; upgrade Bulkhead", saved.Version, savedVersion)
	}
	if err != nil || saved.Version != savedVersion || len(saved.Names) > maxNames {
		return damaged
	}
	for _, b := range saved.Names {
		if clean, ok := policy.Name(b.Name); !ok || clean != b.Name || t.byName[b.Name] != nil || t.bySlot[b.Slot] != nil {
			return damaged
		}
		t.add(b)
	}
	t.last = saved.Last
	return nil
}
