// Package cgroups gives each sandbox a cgroup v2 that limits and counts its CPU,
// memory, processes and disk I/O.
//
// It trusts its caller, which must be root, and the cgroup file system. It does
// not trust a recorded path: see [Reopen].
package cgroups

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/containerd/cgroups/v3/cgroup2"
	"golang.org/x/sys/unix"
)

const (
	mountpoint = "/sys/fs/cgroup"

	// jailsName is the cgroup that holds every group, and nothing else.
	jailsName = "bulkhead-jails"
	// leafName is where processes go from a cgroup that has to become a parent.
	leafName = "bulkhead-host"
)

// The io controller is needed only by a group that has I/O limits.
var required = []string{"cpu", "memory", "pids"}

// HostError says that the host cannot enforce limits, and why.
type HostError struct {
	// Path is the cgroup or mount point that was looked at.
	Path string
	// Layout is "v1", "hybrid" or "absent" when Path is not cgroups v2.
	Layout string
	// Missing lists the controllers that Path lacks, when it is.
	Missing []string
}

func (e *HostError) Error() string {
	switch e.Layout {
	case "":
		return fmt.Sprintf("cgroups: %s lacks the controllers: %s; delegate them to it (Delegate=yes in a systemd unit), or enable them in the kernel",
			e.Path, strings.Join(e.Missing, ", "))
	case "absent":
		return fmt.Sprintf("cgroups: no cgroups are mounted on %s; mount cgroup2 there", e.Path)
	}
	return fmt.Sprintf("cgroups: %s has the %s layout, and limits need cgroups v2 alone; boot with systemd.unified_cgroup_hierarchy=1",
		e.Path, e.Layout)
}

// Parent is where groups are made. Any number of processes may share one. It
// holds no resource and is safe for concurrent use.
type Parent struct {
	dir   string
	hasIO bool
}

// Open prepares a cgroup named bulkhead-jails below the cgroup that name gives,
// as /proc/self/cgroup would spell it. It creates both if need be, and leaves
// them in place.
//
// An empty name means the systemd unit that the caller runs in, if that has
// Delegate=yes. Otherwise it means the top of the hierarchy, which in a container
// is the container's own cgroup.
//
// The kernel allows no cgroup but the true root to have both processes and
// limited children. If the default cgroup has processes, or the named one has the
// caller, Open moves them all to a child named bulkhead-host. Limits on the
// cgroup that they leave still bind them.
//
// A host that cannot enforce limits gives a [*HostError].
func Open(name string) (*Parent, error) {
	if err := checkLayout(mountpoint); err != nil {
		return nil, err
	}
	own, err := cgroup2.NestedGroupPath("")
	if err != nil {
		return nil, fmt.Errorf("cgroups: find this process's cgroup: %w", err)
	}
	base := name
	if name == "" {
		base = delegated(own)
	} else if cgroup2.VerifyGroupPath(name) != nil {
		return nil, fmt.Errorf("cgroups: parent %q must be a clean path from the top of the hierarchy, such as /system.slice/example.service", name)
	}
	jails := path.Join(base, jailsName)
	controllers, err := prepare(jails, func(group string) bool { return group == own || name == "" && group == base })
	if err != nil {
		return nil, err
	}
	return &Parent{dir: mountpoint + jails, hasIO: slices.Contains(controllers, "io")}, nil
}

func checkLayout(mount string) error {
	is := func(dir string, magic int64) bool {
		var st unix.Statfs_t
		return unix.Statfs(dir, &st) == nil && st.Type == magic
	}
	switch {
	case is(mount, unix.CGROUP2_SUPER_MAGIC):
		return nil
	case is(mount+"/unified", unix.CGROUP2_SUPER_MAGIC):
		return &HostError{Path: mount, Layout: "hybrid"}
	case is(mount, unix.TMPFS_MAGIC), is(mount, unix.CGROUP_SUPER_MAGIC):
		return &HostError{Path: mount, Layout: "v1"}
	}
	return &HostError{Path: mount, Layout: "absent"}
}

// delegated returns the nearest cgroup at or above own that systemd has marked
// as delegated, or the top.
func delegated(own string) string {
	for group := own; path.IsAbs(group) && group != "/"; group = path.Dir(group) {
		// A desktop's terminals lie below user@UID.service, which is delegated
		// too, but to that user's own systemd.
		if strings.HasPrefix(path.Base(group), "user@") {
			continue
		}
		var mark [1]byte
		if n, _ := unix.Getxattr(mountpoint+group, "trusted.delegate", mark[:]); n == 1 && mark[0] == '1' {
			return group
		}
	}
	return "/"
}

// prepare makes group exist and hand the controllers to its children, and returns
// them. Of what exists already it changes only the nearest cgroup, and the one
// above bulkhead-jails. The library's ToggleControllers would write to every
// cgroup from the top, outside a delegated subtree too.
func prepare(group string, mayEmpty func(group string) bool) ([]string, error) {
	dir := path.Join(mountpoint, group)
	manager, err := cgroup2.Load(group)
	if err != nil {
		return nil, fmt.Errorf("cgroups: %s: %w", dir, err)
	}
	available, err := manager.Controllers()
	if group != "/" && (errors.Is(err, fs.ErrNotExist) || path.Base(group) == jailsName && len(missing(available)) > 0) {
		if _, err := prepare(path.Dir(group), mayEmpty); err != nil {
			return nil, err
		}
		if err := mkdir(dir); err != nil {
			return nil, err
		}
		available, err = manager.Controllers()
	}
	if err != nil {
		return nil, fmt.Errorf("cgroups: %w", explain(err))
	}
	if m := missing(available); len(m) > 0 {
		return nil, &HostError{Path: dir, Missing: m}
	}
	controllers := slices.Clone(required)
	if slices.Contains(available, "io") {
		controllers = append(controllers, "io")
	}

	// One write is all or nothing. Singly, cpu and pids would succeed in spite
	// of processes, and turn the cgroup into the root of a threaded subtree.
	enable := "+" + strings.Join(controllers, " +")
	const rounds = 100 // what forks during a move is left for the next round
	for range rounds {
		err = writeAt(unix.AT_FDCWD, dir+"/cgroup.subtree_control", enable)
		if !errors.Is(err, unix.EBUSY) {
			break
		}
		if !mayEmpty(group) {
			return nil, fmt.Errorf("cgroups: %s holds other processes, so it cannot be a parent; name an empty cgroup: %w", dir, err)
		}
		if err := moveToLeaf(manager, group); err != nil {
			return nil, err
		}
	}
	if err != nil {
		return nil, fmt.Errorf("cgroups: enable controllers: %w", explain(err))
	}
	return controllers, nil
}

func missing(available []string) []string {
	return slices.DeleteFunc(slices.Clone(required), func(c string) bool { return slices.Contains(available, c) })
}

func moveToLeaf(from *cgroup2.Manager, group string) error {
	leaf := path.Join(group, leafName)
	if err := mkdir(mountpoint + leaf); err != nil {
		return err
	}
	to, err := cgroup2.Load(leaf)
	if err != nil {
		return fmt.Errorf("cgroups: %s: %w", leaf, err)
	}
	pids, err := from.Procs(false)
	if err != nil {
		return fmt.Errorf("cgroups: list the processes of %s: %w", group, err)
	}
	for _, pid := range pids {
		if err := to.AddProc(pid); err != nil && !errors.Is(err, unix.ESRCH) {
			return fmt.Errorf("cgroups: move process %d to %s: %w", pid, leaf, explain(err))
		}
	}
	return nil
}

func mkdir(dir string) error {
	if err := os.Mkdir(dir, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("cgroups: %w", explain(err))
	}
	return nil
}

// explain adds the way out to the usual refusals.
func explain(err error) error {
	switch {
	case errors.Is(err, unix.EROFS):
		return fmt.Errorf("%w; give the container a writable %s", err, mountpoint)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%w; run as root", err)
	}
	return err
}

// writeAt writes a control file in three system calls.
func writeAt(dir int, name, value string) error {
	fd, err := unix.Openat(dir, name, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return &fs.PathError{Op: "open", Path: name, Err: err}
	}
	defer unix.Close(fd)
	for {
		if _, err = unix.Write(fd, []byte(value)); !errors.Is(err, unix.EINTR) {
			break
		}
	}
	if err != nil {
		return &fs.PathError{Op: fmt.Sprintf("write %q to", value), Path: name, Err: err}
	}
	return nil
}
