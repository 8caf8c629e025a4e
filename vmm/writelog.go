package vmm

import (
	"errors"
	"math/bits"
	"sync/atomic"

	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

// pageSet has a bit for each page of memory, as KVM's dirty log has.
type pageSet []uint64

func newPageSet(size int64) pageSet { return make(pageSet, (size/pageSize+63)/64) }

func (s pageSet) has(at int64) bool { return s[at/pageSize/64]>>(at/pageSize%64)&1 != 0 }

func (s pageSet) add(at int64) { s[at/pageSize/64] |= 1 << (at / pageSize % 64) }

func (s pageSet) extents() (list []layer.Extent) {
	for i, word := range s {
		for word != 0 {
			first := bits.TrailingZeros64(word)
			count := bits.TrailingZeros64(^(word >> first))
			start := int64(i*64+first) * pageSize
			list = layer.Append(list, layer.Extent{Start: start, End: start + int64(count)*pageSize})
			word &= ^uint64(0) << (first + count)
		}
	}
	return list
}

// writeLog says which pages have been written since it was last read. KVM knows of the
// guest's writes and its own, and the devices report theirs.
type writeLog struct {
	devices []atomic.Uint64 // as in a pageSet
	taken   pageSet
}

func (m *Machine) startLog() error {
	taken := newPageSet(m.memory.size())
	m.memory.log.Store(&writeLog{devices: make([]atomic.Uint64, len(taken)), taken: taken})
	if err := m.setSlots(kvm.LogDirtyPages); err != nil {
		return errors.Join(err, m.stopLog())
	}
	return nil
}

func (m *Machine) stopLog() error {
	m.memory.log.Store(nil)
	return m.setSlots(0)
}

// takeLog empties the log. A page that is written after it has been taken is in the next.
func (m *Machine) takeLog() ([]layer.Extent, error) {
	log := m.memory.log.Load()
	rest := log.taken
	for slot, r := range m.slots {
		words := len(r.Data) / pageSize / 64
		if err := m.vm.DirtyLog(uint32(slot), rest[:words]); err != nil {
			return nil, err
		}
		rest = rest[words:]
	}
	clear(rest)
	for i := range log.devices {
		if log.devices[i].Load() != 0 {
			log.taken[i] |= log.devices[i].Swap(0)
		}
	}
	return log.taken.extents(), nil
}

// noteWrite follows a device's write to a part of memory, which is not empty.
func (m *memory) noteWrite(part []byte) {
	log := m.log.Load()
	if log == nil {
		return
	}
	start := addressOf(part) - addressOf(m.data)
	end := (start + uint64(len(part)) + pageSize - 1) / pageSize
	for page := start / pageSize; page < end; {
		count := min(64-page%64, end-page)
		log.devices[page/64].Or(^uint64(0) >> (64 - count) << (page % 64))
		page += count
	}
}
