package vmm

import (
	"fmt"
	"unsafe"

	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
	"github.com/bulkhead-vm/bulkhead/virtio"
	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

var (
	// ErrCorrupt means that a saved state or a layer is not whole.
	ErrCorrupt = layer.ErrCorrupt
	// ErrVersion means that a later release wrote a saved state or a layer.
	ErrVersion = layer.ErrVersion
)

const (
	stateMagic   = 0x0045_5441_5453_4842 // "BHSTATE\0"
	stateVersion = 1
)

// walk lists the fields of format 1, for encoding and decoding alike. KVM's
// structures are stored as the kernel lays them out, which cannot change.
func (s *state) walk(c *codec) {
	plain(c, &s.memory)
	list(c, &s.cpuid, kvm.MaxCPUIDEntries, plain)
	plain(c, &s.tscKHz)
	plain(c, &s.clock)
	plain(c, &s.chips)
	plain(c, &s.serial)
	list(c, &s.vcpus, MaxCPUs, func(c *codec, v *vcpuState) {
		plain(c, &v.mpState)
		plain(c, &v.regs)
		plain(c, &v.sregs)
		length(c, &v.xsave, 64<<10)
		c.bytes(v.xsave)
		plain(c, &v.xcrs)
		plain(c, &v.debug)
		plain(c, &v.lapic)
		list(c, &v.msrs, 2048, plain)
		plain(c, &v.events)
	})
	list(c, &s.transports, MaxDevices, func(c *codec, t *virtio.State) {
		plain(c, &t.Status)
		plain(c, &t.DriverFeatures)
		plain(c, &t.DeviceFeatureSel)
		plain(c, &t.DriverFeatureSel)
		plain(c, &t.QueueSel)
		plain(c, &t.Interrupts)
		list(c, &t.Queues, 64, func(c *codec, q *virtio.QueueState) {
			c.flag(&q.Ready)
			plain(c, &q.Size)
			plain(c, &q.Desc)
			plain(c, &q.Avail)
			plain(c, &q.Used)
			plain(c, &q.NextAvail)
			plain(c, &q.NextUsed)
		})
	})
}

func (s *state) encode() []byte {
	c := &codec{}
	plain(c, &[2]uint64{stateMagic, stateVersion})
	s.walk(c)
	return c.data
}

func decodeState(data []byte) (*state, error) {
	c := &codec{data: data, decoding: true}
	var header [2]uint64
	plain(c, &header)
	if header[0] == stateMagic && header[1] > stateVersion {
		return nil, fmt.Errorf("saved state has format %d: %w", header[1], ErrVersion)
	}
	s := &state{}
	s.walk(c)
	if header != [2]uint64{stateMagic, stateVersion} || c.failed || len(c.data) > 0 {
		return nil, fmt.Errorf("saved state is %w", ErrCorrupt)
	}
	return s, nil
}

// codec appends to data, or consumes it.
type codec struct {
	data             []byte
	decoding, failed bool
}

func (c *codec) bytes(p []byte) {
	if !c.decoding {
		c.data = append(c.data, p...)
		return
	}
	n := copy(p, c.data)
	c.data, c.failed = c.data[n:], c.failed || n < len(p)
}

func (c *codec) flag(v *bool) {
	var b byte
	if *v {
		b = 1
	}
	plain(c, &b)
	*v, c.failed = b == 1, c.failed || b > 1
}

// plain takes a value with no pointers, for which any bytes are valid.
func plain[T any](c *codec, v *T) {
	c.bytes(unsafe.Slice((*byte)(unsafe.Pointer(v)), unsafe.Sizeof(*v)))
}

func length[T any](c *codec, items *[]T, limit uint32) {
	n := uint32(len(*items))
	plain(c, &n)
	c.failed = c.failed || n > limit
	if c.decoding && !c.failed {
		*items = make([]T, n)
	}
}

func list[T any](c *codec, items *[]T, limit uint32, each func(*codec, *T)) {
	length(c, items, limit)
	for i := range *items {
		each(c, &(*items)[i])
	}
}
