package cgroups

import (
	"fmt"
	"os"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// BoundMemory bounds the memory of all the parent's groups together. Past that the kernel
// kills one of their processes, and none of the host's.
//
// With 0, a bound that is there stays. Otherwise it is what the host and the cgroups above
// allow, less a tenth, and less at least 512 MiB or a quarter.
func (p *Parent) BoundMemory(limit int64) error {
	if limit == 0 {
		if _, bounded := readNumber(p.dir + "/memory.max"); bounded {
			return nil
		}
		var err error
		if limit, err = p.memoryAbove(); err != nil {
			return err
		}
		limit -= max(limit/10, min(512<<20, limit/4))
	}
	if err := writeAt(unix.AT_FDCWD, p.dir+"/memory.max", strconv.FormatInt(limit, 10)); err != nil {
		return fmt.Errorf("cgroups: bound the sandboxes' memory: %w", err)
	}
	return nil
}

// memoryAbove returns what the host and the cgroups above allow.
func (p *Parent) memoryAbove() (int64, error) {
	var host unix.Sysinfo_t
	if err := unix.Sysinfo(&host); err != nil {
		return 0, os.NewSyscallError("sysinfo", err)
	}
	limit := int64(host.Totalram) * int64(host.Unit)
	for dir := path.Dir(p.dir); strings.HasPrefix(dir, mountpoint); dir = path.Dir(dir) {
		if above, bounded := readNumber(dir + "/memory.max"); bounded {
			limit = min(limit, above)
		}
	}
	return limit, nil
}

// MemoryShare returns how much of their bound the parent's groups hold, from 0 to 1. Page
// cache, which the kernel can take back, counts only while the share is under a half.
func (p *Parent) MemoryShare() float64 {
	limit, bounded := readNumber(p.dir + "/memory.max")
	held, _ := readNumber(p.dir + "/memory.current")
	if !bounded || limit == 0 {
		return 0
	}
	if held > limit/2 {
		// This file costs far more to read.
		stat, _ := os.ReadFile(p.dir + "/memory.stat")
		for line := range strings.Lines(string(stat)) {
			if name, value, _ := strings.Cut(strings.TrimSpace(line), " "); name == "active_file" || name == "inactive_file" {
				cache, _ := strconv.ParseInt(value, 10, 64)
				held -= cache
			}
		}
	}
	return float64(held) / float64(limit)
}

// readNumber reports false for "max", and for a file that is not there.
func readNumber(name string) (n int64, ok bool) {
	text, _ := os.ReadFile(name)
	n, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	return n, err == nil
}
