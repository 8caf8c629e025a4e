package cgroups

import (
	"fmt"
	"io/fs"
	"time"

	"github.com/containerd/cgroups/v3/cgroup2"
)

// Usage is what a group uses now, and has used since it was made.
type Usage struct {
	// CPU is the processor time used, a guest's included.
	CPU time.Duration
	// Throttled is how long the CPU limit held the group back, and
	// ThrottledPeriods in how many periods of 100 ms.
	Throttled        time.Duration
	ThrottledPeriods uint64
	// Memory is the bytes held now, page cache included, and MemoryPeak the most
	// ever held. Linux before 5.19 reports no peak.
	Memory, MemoryPeak uint64
	// OOMKills counts the processes killed for want of memory.
	OOMKills uint64
	// Pids is the number of processes and threads now.
	Pids uint64
	// These count what reached any block device. On stacked devices, such as
	// LVM, each level counts.
	ReadBytes, WriteBytes uint64
	ReadOps, WriteOps     uint64
}

// Usage reads the group's counters, which outlast its processes. A group that is
// gone gives an error that wraps [fs.ErrNotExist].
func (g *Group) Usage() (Usage, error) {
	u, err := g.usage()
	if err != nil {
		return Usage{}, fmt.Errorf("cgroups: read the usage of %s: %w", g.path, err)
	}
	return u, nil
}

func (g *Group) usage() (Usage, error) {
	manager, err := g.manager()
	if err != nil {
		return Usage{}, err
	}
	m, err := manager.StatFiltered(cgroup2.StatCPU | cgroup2.StatMemory | cgroup2.StatMemoryEvents | cgroup2.StatPids | cgroup2.StatIO)
	// The library goes by path, and reads a missing file as zeros.
	if gone := g.exists(); gone != nil {
		return Usage{}, gone
	}
	if err != nil {
		return Usage{}, err
	}
	if m.MemoryEvents == nil {
		return Usage{}, fs.ErrNotExist
	}
	u := Usage{
		CPU:              time.Duration(m.CPU.UsageUsec) * time.Microsecond,
		Throttled:        time.Duration(m.CPU.ThrottledUsec) * time.Microsecond,
		ThrottledPeriods: m.CPU.NrThrottled,
		Memory:           m.Memory.Usage,
		MemoryPeak:       m.Memory.MaxUsage,
		OOMKills:         m.MemoryEvents.OomKill,
		Pids:             m.Pids.Current,
	}
	for _, device := range m.Io.Usage {
		u.ReadBytes += device.Rbytes
		u.WriteBytes += device.Wbytes
		u.ReadOps += device.Rios
		u.WriteOps += device.Wios
	}
	return u, nil
}
