// Package virtio implements split virtqueues and the MMIO transport of virtio
// 1.x. Devices are in its subpackages. It knows nothing of KVM: guest memory is
// plain bytes, and notifications and interrupts are eventfds.
//
// The guest is hostile and may change its memory at any moment. So each value
// is read once and then checked, each walk is bounded, and a driver that breaks
// the protocol fails its own device and nothing else.
package virtio

import (
	"errors"
	"fmt"
)

// ErrOutOfRange means that the guest named memory that it does not have.
var ErrOutOfRange = errors.New("outside guest memory")

// Addr is a guest physical address.
type Addr uint64

// Region is a stretch of guest RAM.
type Region struct {
	Addr Addr
	Data []byte
}

// Memory is a guest's RAM. Slice is the only way in.
type Memory struct {
	regions []Region
	// Written, if set, hears at the end of a device's turn of each part that the device may have
	// written in it. It is called under that device's loop's lock. Set it before the first turn.
	Written func(part []byte)
}

// NewMemory returns the memory made of regions, which must not overlap.
func NewMemory(regions ...Region) *Memory { return &Memory{regions: regions} }

// Slice returns the n bytes at addr, which must lie within one region.
func (m *Memory) Slice(addr Addr, n uint32) ([]byte, error) {
	for _, r := range m.regions {
		offset, size := uint64(addr-r.Addr), uint64(len(r.Data))
		if addr >= r.Addr && offset <= size && uint64(n) <= size-offset {
			end := offset + uint64(n)
			return r.Data[offset:end:end], nil
		}
	}
	return nil, fmt.Errorf("%d bytes at %#x: %w", n, uint64(addr), ErrOutOfRange)
}
