package cgroups

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"
	"sync"
	"time"

	"github.com/containerd/cgroups/v3/cgroup2"
	"golang.org/x/sys/unix"
)

const (
	maxNameLength = 128

	// A killed process ends at once unless it is stuck in the kernel, as on a
	// disk that does not answer.
	removeTimeout = 30 * time.Second
)

// ErrNotOurs is the cause when [Reopen] is given a path that Create cannot have made.
var ErrNotOurs = errors.New("not a sandbox's cgroup")

// Group is one sandbox's cgroup. Its methods are safe for concurrent use.
type Group struct {
	path  string
	dir   *os.File
	inode uint64 // the kernel never gives it to another cgroup
	hasIO bool

	mu      sync.Mutex
	current settings // as far as is known
	closed  bool
}

// Path returns the path that the group called name has or will have. Record it
// before Create, so that a crash at any point leaves enough for [Reopen].
func (p *Parent) Path(name string) string { return p.dir + "/" + name }

// Dir returns the cgroup that holds the groups.
func (p *Parent) Dir() string { return p.dir }

// Create makes a group. Its name is up to 128 letters, digits, dashes and
// underscores. A name in use gives an error that wraps [fs.ErrExist].
func (p *Parent) Create(name string, limits Limits) (*Group, error) {
	if !validName(name) {
		return nil, fmt.Errorf("cgroups: name %q must be 1 to %d letters, digits, dashes and underscores", name, maxNameLength)
	}
	dir := p.Path(name)
	if err := os.Mkdir(dir, 0o755); err != nil {
		return nil, fmt.Errorf("cgroups: %w", explain(err))
	}
	g, err := openGroup(dir)
	if err != nil {
		_ = unix.Rmdir(dir)
		return nil, err
	}
	g.hasIO, g.current = p.hasIO, unlimited
	if err := g.Set(limits); err != nil {
		_ = g.Remove()
		return nil, err
	}
	return g, nil
}

// validName has no dots, so a name is never a control file or a way up.
func validName(name string) bool {
	return name != "" && len(name) <= maxNameLength && !strings.ContainsFunc(name, func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && r != '-' && r != '_'
	})
}

// Reopen opens a group by its path, so that it can be removed after its maker
// has crashed. Since Remove kills, any path that Create cannot have made gives
// [ErrNotOurs]. A group that is gone gives an error that wraps [fs.ErrNotExist].
func Reopen(dir string) (*Group, error) {
	if !strings.HasPrefix(dir, mountpoint+"/") || path.Clean(dir) != dir ||
		path.Base(path.Dir(dir)) != jailsName || !validName(path.Base(dir)) {
		return nil, fmt.Errorf("cgroups: %q is %w", dir, ErrNotOurs)
	}
	g, err := openGroup(dir)
	if err != nil {
		return nil, err
	}
	var st unix.Statfs_t
	if err := unix.Fstatfs(g.fd(), &st); err != nil || st.Type != unix.CGROUP2_SUPER_MAGIC {
		_ = g.Close()
		return nil, fmt.Errorf("cgroups: %q is %w", dir, ErrNotOurs)
	}
	g.hasIO = unix.Faccessat(g.fd(), "io.max", unix.F_OK, 0) == nil
	if limits, _ := os.ReadFile(dir + "/io.max"); len(limits) > 0 {
		g.current.device, _, _ = strings.Cut(string(limits), " ")
	}
	return g, nil
}

func openGroup(dir string) (*Group, error) {
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("cgroups: open %s: %w", dir, err)
	}
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("cgroups: stat %s: %w", dir, err)
	}
	return &Group{path: dir, dir: os.NewFile(uintptr(fd), dir), inode: st.Ino}, nil
}

// exists gives [fs.ErrNotExist] if the group is gone, even if another has its name.
func (g *Group) exists() error {
	var st unix.Stat_t
	if err := unix.Lstat(g.path, &st); err != nil {
		return err
	}
	if st.Ino != g.inode {
		return fs.ErrNotExist
	}
	return nil
}

func (g *Group) rmdir() error {
	if err := g.exists(); err != nil {
		return err
	}
	return unix.Rmdir(g.path)
}

func (g *Group) fd() int { return int(g.dir.Fd()) }

// Path returns the group's directory.
func (g *Group) Path() string { return g.path }

// File returns the open directory, for CLONE_INTO_CGROUP. The group closes it.
func (g *Group) File() *os.File { return g.dir }

func (g *Group) manager() (*cgroup2.Manager, error) {
	return cgroup2.Load(strings.TrimPrefix(g.path, mountpoint))
}

// Close lets go of the group and leaves it in place.
func (g *Group) Close() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.close()
}

func (g *Group) close() error {
	if g.closed {
		return nil
	}
	g.closed = true
	return g.dir.Close()
}

// Remove kills whatever is in the group, waits up to 30 seconds for it to end,
// removes the group and closes it. A group that is gone already is no error.
// After Close or Remove it does nothing, since the name may be another's by then.
func (g *Group) Remove() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return nil
	}
	defer func() { _ = g.close() }()
	err := g.rmdir()
	if errors.Is(err, unix.EBUSY) {
		if err = g.killAndWait(); err == nil {
			err = g.rmdir()
		}
	}
	// ENODEV is what an open control file gives once another has removed the group.
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("cgroups: remove %s: %w", g.path, err)
	}
	return nil
}

func (g *Group) killAndWait() error {
	events, err := unix.Openat(g.fd(), "cgroup.events", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(events)
	if err := writeAt(g.fd(), "cgroup.kill", "1"); err != nil {
		if errors.Is(err, fs.ErrNotExist) && unix.Faccessat(g.fd(), "cgroup.events", unix.F_OK, 0) == nil {
			return errors.New("it has processes, and killing them needs Linux 5.14 or later")
		}
		return err
	}
	deadline := time.Now().Add(removeTimeout)
	for {
		// A read arms the poll: any change after it ends the wait.
		var state [128]byte
		n, err := unix.Pread(events, state[:], 0)
		if err != nil {
			return err
		}
		if bytes.Contains(state[:n], []byte("populated 0")) {
			return nil
		}
		left := time.Until(deadline)
		if left <= 0 {
			return fmt.Errorf("its processes were killed but have not ended after %v: %w", removeTimeout, os.ErrDeadlineExceeded)
		}
		_, err = unix.Poll([]unix.PollFd{{Fd: int32(events), Events: unix.POLLPRI}}, int(left.Milliseconds())+1)
		if err != nil && !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
