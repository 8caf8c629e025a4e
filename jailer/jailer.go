// Package jailer runs a program where it can find nothing: in new mount, PID,
// network, IPC, UTS and cgroup namespaces, under an empty read-only root, with
// its own user and group, no capabilities, none of the caller's environment,
// resource limits and a seccomp filter. All that it can reach is the descriptors it was given.
//
// A Go program is started with [Start] and calls [Enter] first thing in main,
// which saves a second exec. Any other program is started with
// [StartUnmodified]. Either must be statically linked, since the root is empty
// from its first instruction.
//
// The package trusts its caller, which must be root, and the program up to its
// call of Enter. It trusts nothing that the program does afterwards.
package jailer

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path"
	"runtime"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
)

// Config describes one jail. The caller keeps its files, and may close them
// once Start has returned. As with os/exec, a file that package os made
// non-blocking, such as an end of [os.Pipe], is left in blocking mode.
type Config struct {
	// Program is the path of a statically linked executable.
	Program string
	// Args are the arguments that follow the program's name.
	Args []string
	// Env is the whole environment. Give a Go program GOMAXPROCS, or before main
	// its runtime takes memory and threads for every CPU of the host.
	Env []string
	// Files become descriptors 3, 4 and so on.
	Files []*os.File
	// Stdin is the standard input, from Enter on. Nil means an empty one.
	Stdin *os.File
	// Stdout and Stderr are the standard outputs. Nil discards one.
	Stdout, Stderr *os.File
	// UID and GID are the jail's user and group. Neither may be 0. See [AcquireID].
	UID, GID uint32
	// Cgroup is the cgroup v2 directory that the process is born in. Nil
	// leaves it in the caller's.
	Cgroup *os.File
	// NetNS is the network namespace to join, which may not be the caller's.
	// Nil makes a new, empty one.
	NetNS *os.File
	// SharedNetwork leaves it in the caller's network namespace, in place of NetNS. It can
	// then reach whatever the caller can, as far as its filter lets it make sockets.
	SharedNetwork bool
	// Limits are the resource limits.
	Limits Limits
	// Outlive lets the process go on after the caller has ended.
	Outlive bool
	// OwnCores keeps every other process off the sibling threads of a core while
	// this one runs there. See [CheckCoreScheduling].
	OwnCores bool

	off layers
}

// Limits are a jail's resource limits, soft and hard alike. Where the caller's
// own hard limit is lower, that one holds. Core files, locked memory, message
// queues and raised priorities are always limited to zero.
type Limits struct {
	// OpenFiles bounds descriptor numbers. Zero means 512.
	OpenFiles uint64
	// Threads bounds the threads and processes of the jail's user. Zero means 1024.
	Threads uint64
	// FileSize is the offset in bytes past which no file can be written. Zero
	// leaves the caller's limit.
	FileSize uint64
}

const (
	defaultOpenFiles = 512
	defaultThreads   = 1024
)

// StepError reports the step of building a jail that failed.
type StepError struct {
	// Step says what was being done, such as "install the seccomp filter".
	Step string
	Err  error
}

func (e *StepError) Error() string { return "jailer: " + e.Step + ": " + e.Err.Error() }

// Unwrap returns the cause.
func (e *StepError) Unwrap() error { return e.Err }

// Start runs a Go program that calls [Enter], and returns as soon as it has been
// executed. Until that call the program lacks its resource limits and filter,
// and its working directory is the host's folder that holds it.
//
// The process is killed when the calling process ends, however it ends, unless
// Config.Outlive is set. The caller must call Wait to release it.
//
// Start keeps up to eight threads for the life of the caller. As with any change
// of user through os/exec, the kernel marks the caller as not dumpable.
func Start(c Config) (*Process, error) {
	if err := c.check(); err != nil {
		return nil, err
	}
	exe, err := locate(c.Program)
	if err != nil {
		return nil, &StepError{"find " + c.Program, err}
	}
	defer unix.Close(exe.dir)
	return c.start(exe, append([]string{c.Program}, c.Args...), nil, nil)
}

func (c *Config) check() error {
	if c.Limits.OpenFiles == 0 {
		c.Limits.OpenFiles = defaultOpenFiles
	}
	if c.Limits.Threads == 0 {
		c.Limits.Threads = defaultThreads
	}
	var err error
	switch {
	case c.Program == "":
		err = errors.New("no program is named")
	case c.UID == 0 || c.GID == 0 || c.UID > math.MaxInt32 || c.GID > math.MaxInt32:
		err = fmt.Errorf("user %d and group %d must be from 1 to %d; take them from AcquireID", c.UID, c.GID, math.MaxInt32)
	case c.SharedNetwork && c.NetNS != nil:
		err = errors.New("both NetNS and SharedNetwork are set")
	case uint64(3+len(c.Files)) > c.Limits.OpenFiles:
		err = fmt.Errorf("%d descriptors exceed the limit of %d; raise Limits.OpenFiles", 3+len(c.Files), c.Limits.OpenFiles)
	}
	for i, f := range c.Files {
		if f == nil {
			err = fmt.Errorf("file %d is nil", i)
		}
	}
	if err != nil {
		return &StepError{"check the configuration", err}
	}
	return nil
}

// start executes exe. For the helper stage, next is the program that it goes on
// to execute, under filter.
func (c *Config) start(exe location, argv []string, next *os.File, filter []unix.SockFilter) (*Process, error) {
	var temporary undo.Stack
	defer func() { _ = temporary.Run() }()
	defer runtime.KeepAlive(c)
	closeLater := func(fd int) { temporary.Push(func() error { return unix.Close(fd) }) }

	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		return nil, &StepError{"make a pipe", err}
	}
	closeLater(pipe[0])
	closeLater(pipe[1])

	fds := []uintptr{uintptr(pipe[0])}
	for _, f := range []*os.File{c.Stdout, c.Stderr} {
		if f != nil {
			fds = append(fds, f.Fd())
			continue
		}
		null, err := unix.Open(os.DevNull, unix.O_WRONLY|unix.O_CLOEXEC, 0)
		if err != nil {
			return nil, &StepError{"open " + os.DevNull, err}
		}
		closeLater(null)
		fds = append(fds, uintptr(null))
	}
	for _, f := range c.Files {
		fds = append(fds, f.Fd())
	}
	o := orders{off: c.off, outlive: c.Outlive, limits: c.Limits, files: uint32(len(fds)), filter: filter}
	if c.Stdin != nil {
		o.stdin, fds = uint32(len(fds)), append(fds, c.Stdin.Fd())
	}
	if next != nil {
		o.program, fds = uint32(len(fds)), append(fds, next.Fd())
	}
	for i, fd := range fds {
		if int(fd) < 0 {
			return nil, &StepError{fmt.Sprintf("pass descriptor %d", i), os.ErrClosed}
		}
	}

	if c.Cgroup != nil && int(c.Cgroup.Fd()) < 0 {
		return nil, &StepError{"pass the cgroup", os.ErrClosed}
	}

	j := job{exe: exe, argv: argv, attr: c.attributes(fds), netNS: -1}
	if c.NetNS != nil {
		home, err := openOwnNetNS(c.NetNS)
		if err != nil {
			return nil, &StepError{"check the network namespace", err}
		}
		closeLater(home)
		j.netNS, j.homeNetNS = int(c.NetNS.Fd()), home
	}
	pidfd := -1
	j.attr.Sys.PidFD = &pidfd
	pid, err := spawn(&j, c.off)
	if err != nil {
		return nil, err
	}
	p := newProcess(pid, pidfd)
	// The program waits in Enter for its orders, so they go last.
	steps := []step{{"send the jail its limits", 0, func() error { return o.send(pipe[1]) }}}
	if c.OwnCores {
		steps = slices.Insert(steps, 0, step{"turn on core scheduling", 0, func() error { return giveOwnCores(pid) }})
	}
	if err := runSteps(steps, c.off); err != nil {
		_ = p.Kill()
		_, _ = p.Wait()
		return nil, err
	}
	return p, nil
}

// attributes lists what happens between clone and exec.
func (c *Config) attributes(fds []uintptr) *syscall.ProcAttr {
	sys := &syscall.SysProcAttr{
		Setsid:     !c.off.has(layerSession),
		Credential: &syscall.Credential{Uid: c.UID, Gid: c.GID, NoSetGroups: c.off.has(layerGroups)},
	}
	if c.off.has(layerIDs) {
		sys.Credential.Uid, sys.Credential.Gid = 0, 0
	}
	if !c.Outlive && !c.off.has(layerParentDeath) {
		// The syscall package sets this after the change of user, which would
		// clear it. Its own check for a dead parent cannot work across a PID
		// namespace; the orders close that race.
		sys.Pdeathsig = syscall.SIGKILL
	}
	for _, ns := range [...]struct {
		layer layers
		flag  uintptr
	}{
		{layerMountNS, unix.CLONE_NEWNS},
		{layerPIDNS, unix.CLONE_NEWPID},
		{layerNetNS, unix.CLONE_NEWNET},
		{layerIPCNS, unix.CLONE_NEWIPC},
		{layerUTSNS, unix.CLONE_NEWUTS},
		{layerCgroupNS, unix.CLONE_NEWCGROUP},
	} {
		if !c.off.has(ns.layer) {
			sys.Cloneflags |= ns.flag
		}
	}
	if c.NetNS != nil || c.SharedNetwork {
		sys.Cloneflags &^= unix.CLONE_NEWNET
	}
	if c.Cgroup != nil {
		sys.UseCgroupFD, sys.CgroupFD = true, int(c.Cgroup.Fd())
	}
	attr := &syscall.ProcAttr{Env: c.Env, Files: fds, Sys: sys}
	if c.off.has(layerEnvironment) {
		attr.Env = os.Environ()
	}
	return attr
}

// openOwnNetNS opens the caller's network namespace, and fails if other is that one.
func openOwnNetNS(other *os.File) (int, error) {
	fd, err := unix.Open("/proc/self/ns/net", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	var ours, theirs unix.Stat_t
	err = errors.Join(unix.Fstat(fd, &ours), unix.Fstat(int(other.Fd()), &theirs))
	if err == nil && ours.Dev == theirs.Dev && ours.Ino == theirs.Ino {
		err = errors.New("it is the caller's own; pass another, or nil for a new one")
	}
	if err != nil {
		_ = unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

// location names an executable relative to an open folder, which is how a
// process under an empty root can still reach it.
type location struct {
	dir   int
	name  string
	label string // for errors
}

// locate follows symbolic links itself, since the kernel would resolve them
// against the empty root.
func locate(program string) (location, error) {
	const maxLinks = 40 // MAXSYMLINKS in linux/namei.h
	var target [unix.PathMax]byte
	from, next := unix.AT_FDCWD, program
	for range maxLinks {
		folder, name := path.Split(next)
		dir, err := unix.Openat(from, folder+".", unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		if from != unix.AT_FDCWD {
			_ = unix.Close(from)
		}
		if err != nil {
			return location{}, err
		}
		n, err := unix.Readlinkat(dir, name, target[:])
		if errors.Is(err, unix.EINVAL) { // not a link
			return location{dir, name, program}, nil
		}
		if err != nil {
			_ = unix.Close(dir)
			return location{}, err
		}
		from, next = dir, string(target[:n])
	}
	_ = unix.Close(from)
	return location{}, unix.ELOOP
}
