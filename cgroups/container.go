package cgroups

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/containerd/cgroups/v3/cgroup2"
	"golang.org/x/sys/unix"
)

// TakeContainer is for a container's first process. It prepares the container's own cgroup as a parent,
// which a privileged one cannot find from the top of the hierarchy. It returns that cgroup's name, and the
// memory that it may take.
func TakeContainer() (name string, memory int64, err error) {
	if err := checkLayout(mountpoint); err != nil {
		return "", 0, err
	}
	if name, err = cgroup2.NestedGroupPath(""); err != nil {
		return "", 0, fmt.Errorf("cgroups: find this process's cgroup: %w", err)
	}
	parent, err := Open(name)
	if err != nil {
		return "", 0, err
	}
	// With this, as the kubelet sets it, one kill for want of memory would take every process. The true root has none.
	if err := writeAt(unix.AT_FDCWD, mountpoint+name+"/memory.oom.group", "0"); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", 0, fmt.Errorf("cgroups: %w", explain(err))
	}
	memory, err = parent.memoryAbove()
	return name, memory, err
}
