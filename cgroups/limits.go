package cgroups

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Limits bound a group. A zero field means no limit.
type Limits struct {
	// CPU is processor time in CPUs, from 0.01 to 65,536, enforced every 100 ms.
	CPU float64
	// Memory is the most bytes that the group can hold, with its page cache and
	// what the kernel keeps for it. Past that it is killed. With this limit the
	// group gets no swap.
	Memory int64
	// MemoryHigh is the size, below Memory, past which the group is slowed while
	// its page cache is written out and reclaimed. That keeps a burst of writes
	// from running into Memory. Set it above what the group holds apart from page
	// cache, or the group will crawl.
	MemoryHigh int64
	// Pids bounds processes and threads together, up to 4,194,304.
	Pids int64
	// IO bounds the traffic to one disk.
	IO IOLimits
}

// IOLimits are rates per second, each zero or at least 2. They count what reaches
// the disk, not what the page cache serves.
type IOLimits struct {
	// Path is a block device, or any file or folder on one. A partition stands
	// for its whole disk.
	Path                  string
	ReadBytes, WriteBytes int64
	ReadOps, WriteOps     int64
}

// ErrNoDisk is the cause when I/O limits name a path with no block device behind it.
var ErrNoDisk = errors.New("no block device")

const (
	cpuPeriod = 100_000 // microseconds
	minCPU    = 0.01    // the kernel's least quota is 1 ms
	maxCPU    = 1 << 16
	maxPids   = 1 << 22 // PID_MAX_LIMIT in linux/threads.h
)

// settings are limits as the control files take them.
type settings struct {
	cpu, high, memory, swap, pids string
	device, io                    string // both empty without I/O limits
}

var unlimited = settings{cpu: "max", high: "max", memory: "max", swap: "max", pids: "max"}

const unlimitedIO = "rbps=max wbps=max riops=max wiops=max"

func orMax(n int64) string {
	if n == 0 {
		return "max"
	}
	return strconv.FormatInt(n, 10)
}

func (l Limits) settings() (settings, error) {
	switch {
	case l.CPU != 0 && !(l.CPU >= minCPU && l.CPU <= maxCPU):
		return settings{}, fmt.Errorf("a CPU limit of %v is not from %v to %d", l.CPU, minCPU, maxCPU)
	case l.Memory < 0 || l.MemoryHigh < 0:
		return settings{}, errors.New("a memory limit is negative")
	case l.Memory != 0 && l.MemoryHigh > l.Memory:
		return settings{}, fmt.Errorf("MemoryHigh (%d) is above Memory (%d); lower it", l.MemoryHigh, l.Memory)
	case l.Pids < 0 || l.Pids > maxPids:
		return settings{}, fmt.Errorf("a limit of %d processes is not from 1 to %d", l.Pids, maxPids)
	}
	s := settings{cpu: "max", high: orMax(l.MemoryHigh), memory: orMax(l.Memory), swap: "max", pids: orMax(l.Pids)}
	if l.CPU != 0 {
		s.cpu = orMax(int64(math.Round(l.CPU*cpuPeriod))) + " " + orMax(cpuPeriod)
	}
	if l.Memory != 0 {
		s.swap = "0"
	}
	io := l.IO
	if io == (IOLimits{Path: io.Path}) {
		return s, nil
	}
	for _, rate := range [...]int64{io.ReadBytes, io.WriteBytes, io.ReadOps, io.WriteOps} {
		if rate < 0 || rate == 1 {
			return settings{}, fmt.Errorf("an I/O rate of %d is below the least, 2", rate)
		}
	}
	s.io = "rbps=" + orMax(io.ReadBytes) + " wbps=" + orMax(io.WriteBytes) + " riops=" + orMax(io.ReadOps) + " wiops=" + orMax(io.WriteOps)
	var err error
	s.device, err = diskOf(io.Path)
	return s, err
}

// diskOf returns the "major:minor" of the whole disk behind name, which is all
// that io.max accepts.
func diskOf(name string) (string, error) {
	var st unix.Stat_t
	if err := unix.Stat(name, &st); err != nil {
		return "", fmt.Errorf("find the disk to limit: %q: %w", name, err)
	}
	dev := st.Dev
	if st.Mode&unix.S_IFMT == unix.S_IFBLK {
		dev = st.Rdev
	}
	if unix.Major(dev) == 0 {
		return "", fmt.Errorf("%q reports %w, as on tmpfs, overlayfs, btrfs or a network file system; name the disk itself, or set no I/O limits", name, ErrNoDisk)
	}
	device := fmt.Sprintf("%d:%d", unix.Major(dev), unix.Minor(dev))
	sys := "/sys/dev/block/" + device
	if unix.Access(sys+"/partition", unix.F_OK) != nil {
		return device, nil
	}
	disk, err := os.ReadFile(sys + "/../dev")
	if err != nil {
		return "", fmt.Errorf("find the disk of partition %s: %w", device, err)
	}
	return strings.TrimSpace(string(disk)), nil
}

// Set replaces all of the group's limits. Limits that make no sense are refused
// before any is changed. Lowering Memory below what the group holds kills it.
func (g *Group) Set(limits Limits) error {
	want, err := limits.settings()
	if err != nil {
		return fmt.Errorf("cgroups: %w", err)
	}
	if want.io != "" && !g.hasIO {
		return &HostError{Path: g.path, Missing: []string{"io"}}
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if err := g.write(want); err != nil {
		return fmt.Errorf("cgroups: limit %s: %w", g.path, err)
	}
	return nil
}

// write changes only what differs. It goes around the library's Update, which
// walks the whole path for each file, offers each to the runtime's poller, and
// writes io.max once per rate.
func (g *Group) write(want settings) error {
	if g.closed {
		return fs.ErrClosed
	}
	dir, now := g.fd(), &g.current
	for _, f := range [...]struct {
		name string
		now  *string
		want string
	}{
		{"cpu.max", &now.cpu, want.cpu},
		{"memory.swap.max", &now.swap, want.swap},
		{"memory.high", &now.high, want.high},
		{"memory.max", &now.memory, want.memory},
		{"pids.max", &now.pids, want.pids},
	} {
		if *f.now == f.want {
			continue
		}
		err := writeAt(dir, f.name, f.want)
		// A kernel without swap has no such file, and needs none.
		if err != nil && (f.now != &now.swap || !errors.Is(err, fs.ErrNotExist) || hostHasSwap()) {
			return err
		}
		*f.now = f.want
	}
	if want.device != "" && (want.device != now.device || want.io != now.io) {
		if err := writeAt(dir, "io.max", want.device+" "+want.io); err != nil {
			return err
		}
	}
	old := now.device
	now.device, now.io = want.device, want.io
	if old != "" && old != want.device {
		return writeAt(dir, "io.max", old+" "+unlimitedIO)
	}
	return nil
}

func hostHasSwap() bool {
	var info unix.Sysinfo_t
	return unix.Sysinfo(&info) != nil || info.Totalswap > 0
}
