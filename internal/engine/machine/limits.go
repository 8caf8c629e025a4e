package machine

import (
	"cmp"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/helper"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
	"github.com/bulkhead-vm/bulkhead/virtio/vsock"
)

const (
	// vmmMemory is for the VMM itself and for page cache to pass through.
	vmmMemory = 64 << 20
	// streamMemory is the most that each vsock stream can leave with the VMM.
	streamMemory = 128 << 10
	vmmThreads   = 64
)

// groupLimits makes room for all that a guest can rightly make the VMM hold.
// saved is how much it has written to layers.
func (h *Host) groupLimits(shape *store.Shape, l api.Limits, volumes, saved int64) helper.Limits {
	pageTables, bitmaps := shape.Memory/128, shape.Disk/layer.BlockSize
	memory := shape.Memory + pageTables + bitmaps + int64(shape.CPUs)<<20 + vmmMemory + vsock.MaxStreams*streamMemory
	if h.Store.InMemory {
		// These files cannot be written out. One more layer of memory must fit too.
		memory += shape.Disk + volumes + saved + shape.Memory
	}
	return helper.Limits{
		// The one CPU more is for the devices.
		CPU:    cmp.Or(l.CPU, float64(shape.CPUs+1)),
		Memory: memory, MemoryHigh: memory - vmmMemory/4,
		Pids:      int64(2*shape.CPUs + vmmThreads),
		DiskBytes: l.HostDiskBytes, DiskOps: l.HostDiskOps,
	}
}

// maxFileSize keeps even a hostile VMM from growing a file past what it needs.
func maxFileSize(shape *store.Shape, largestVolume int64) uint64 {
	return uint64(max(layer.MaxFileSize(max(shape.Memory, shape.Disk)), largestVolume))
}
