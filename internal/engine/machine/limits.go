package machine

import (
	"cmp"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/cgroups"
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

// Limits bounds a machine beyond its shape. A zero rate is no limit.
type Limits struct {
	// CPU defaults to one more than the vCPUs, for the devices.
	CPU                          float64
	DiskBytes, DiskOps           int64
	NetworkBytes, NetworkPackets int64
	// HostDiskBytes and HostDiskOps bound each direction of what reaches the
	// disk under the state folder.
	HostDiskBytes, HostDiskOps int64
}

// groupLimits makes room for all that a guest can rightly make the VMM hold.
// saved is how much it has written to layers.
func (h *Host) groupLimits(shape *store.Shape, l Limits, volumes, saved int64) cgroups.Limits {
	pageTables, bitmaps := shape.Memory/128, shape.Disk/layer.BlockSize
	memory := shape.Memory + pageTables + bitmaps + int64(shape.CPUs)<<20 + vmmMemory + vsock.MaxStreams*streamMemory
	if h.Store.InMemory {
		// These files cannot be written out. One more layer of memory must fit too.
		memory += shape.Disk + volumes + saved + shape.Memory
	}
	limits := cgroups.Limits{
		CPU:    cmp.Or(l.CPU, float64(shape.CPUs+1)),
		Memory: memory, MemoryHigh: memory - vmmMemory/4,
		Pids: int64(2*shape.CPUs + vmmThreads),
	}
	if l.HostDiskBytes != 0 || l.HostDiskOps != 0 {
		limits.IO = cgroups.IOLimits{
			Path: h.Store.Path(), ReadBytes: l.HostDiskBytes, WriteBytes: l.HostDiskBytes, ReadOps: l.HostDiskOps, WriteOps: l.HostDiskOps,
		}
	}
	return limits
}

// limitFiles keeps even a hostile VMM from growing a file past what it needs.
func (j *jail) limitFiles(shape *store.Shape, largestVolume int64) error {
	size := uint64(max(layer.MaxFileSize(max(shape.Memory, shape.Disk)), largestVolume))
	err := unix.Prlimit(j.process.Pid(), unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: size, Max: size}, nil)
	if err != nil {
		return fmt.Errorf("limit the size of the VMM's files: %w", err)
	}
	return nil
}
