package jailer

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// A spawner is a thread of the caller from which jails are cloned.
//
// Capability sets, no_new_privs and the mount namespace belong to a thread and
// are inherited by its children. Setting them once here means that a jail has
// them from birth on every thread it will ever make, and that its mount
// namespace is a copy of one mount instead of all the host's.
//
// The kernel sends the parent-death signal when the parent thread ends, so a
// spawner never does. It runs no other goroutine, and the runtime makes no
// threads from a locked one, so its state does not spread.
type spawner chan *job

// job is one start.
type job struct {
	exe       location
	argv      []string
	attr      *syscall.ProcAttr
	netNS     int // to join, or -1
	homeNetNS int // to return to

	pid  int
	done chan error
}

// A spawner is held until its child has executed, so there are several.
const maxSpawners = 8

var spawners = struct {
	slots chan struct{}

	mu   sync.Mutex
	idle []spawner
}{slots: make(chan struct{}, maxSpawners)}

func spawn(j *job, off layers) (pid int, err error) {
	spawners.slots <- struct{}{}
	defer func() { <-spawners.slots }()

	var s spawner
	spawners.mu.Lock()
	if n := len(spawners.idle); n > 0 && off == 0 {
		s, spawners.idle = spawners.idle[n-1], spawners.idle[:n-1]
	}
	spawners.mu.Unlock()
	if s == nil {
		s = make(spawner)
		ready := make(chan error)
		go s.serve(off, ready)
		if err := <-ready; err != nil {
			return 0, err
		}
	}
	j.done = make(chan error, 1)
	s <- j
	err = <-j.done
	if off == 0 {
		spawners.mu.Lock()
		spawners.idle = append(spawners.idle, s)
		spawners.mu.Unlock()
	}
	return j.pid, err
}

func (s spawner) serve(off layers, ready chan<- error) {
	runtime.LockOSThread()
	if unix.Gettid() == unix.Getpid() {
		// /proc/self describes the main thread, so that one must stay as it
		// is. Holding it meanwhile sends the next goroutine elsewhere.
		elsewhere := make(chan error)
		go s.serve(off, elsewhere)
		err := <-elsewhere
		runtime.UnlockOSThread()
		ready <- err
		return
	}
	err := prepareThread(off)
	ready <- err
	if err != nil {
		return // still locked, so the runtime ends the thread
	}
	for j := range s {
		j.done <- j.run(off)
	}
}

func (j *job) run(off layers) (err error) {
	if err := runSteps([]step{{"take a new session keyring", layerKeyring, newKeyring}}, off); err != nil {
		return err
	}
	// The way back only lets go of what the caller lent. No later job depends on it.
	if j.netNS >= 0 {
		if err := unix.Setns(j.netNS, unix.CLONE_NEWNET); err != nil {
			return &StepError{"join the network namespace", err}
		}
		defer func() { _ = unix.Setns(j.homeNetNS, unix.CLONE_NEWNET) }()
	}
	if err := unix.Fchdir(j.exe.dir); err != nil {
		return &StepError{"enter the folder of " + j.exe.label, err}
	}
	defer func() { _ = unix.Chdir("/") }()

	j.pid, err = syscall.ForkExec(j.exe.name, j.argv, j.attr)
	if errors.Is(err, unix.ENOENT) && unix.Access(j.exe.name, unix.F_OK) == nil {
		err = ErrNotStatic // what is missing is its interpreter
	}
	if err != nil {
		return &StepError{"start " + j.exe.label, err}
	}
	return nil
}

// Security bits, from linux/securebits.h.
const (
	secbitNoRoot              = 1 << 0
	secbitNoRootLocked        = 1 << 1
	secbitNoSetuidFixup       = 1 << 2
	secbitNoSetuidFixupLocked = 1 << 3

	// Capabilities outlast the change of user, so that the program need not be
	// executable by everyone, and end at exec whoever the user is.
	jailSecurebits = secbitNoRoot | secbitNoRootLocked | secbitNoSetuidFixup | secbitNoSetuidFixupLocked
)

// step is one part of building a jail.
type step struct {
	name  string
	layer layers
	run   func() error
}

func runSteps(steps []step, off layers) error {
	for _, s := range steps {
		if off.has(s.layer) {
			continue
		}
		if err := s.run(); err != nil {
			return &StepError{s.name, err}
		}
	}
	return nil
}

// prepareThread gives the calling thread what every jail inherits.
func prepareThread(off layers) error {
	steps := []step{
		{"take a private working directory", 0, func() error { return unix.Unshare(unix.CLONE_FS) }},
		{"make a mount namespace", layerMountNS, func() error { return needsRoot(unix.Unshare(unix.CLONE_NEWNS)) }},
		{"stop mounts from spreading to the host", layerMountNS, func() error {
			return unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "")
		}},
		{"mount an empty root", layerMountNS, mountEmptyRoot},
		{"leave the host's root", layerMountNS, leaveHostRoot},
		{"hide the host's name", layerUTSNS, hideHostName},
		{"set the security bits", 0, func() error { return unix.Prctl(unix.PR_SET_SECUREBITS, jailSecurebits, 0, 0, 0) }},
		{"empty the inheritable and ambient capabilities", layerCapabilities, dropInheritable},
		{"empty the capability bounding set", layerCapabilities, dropBounding},
		{"set no_new_privs", layerNoNewPrivs, func() error { return unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) }},
	}
	return runSteps(steps, off)
}

func needsRoot(err error) error {
	if errors.Is(err, unix.EPERM) {
		return fmt.Errorf("%w; run as root, with CAP_SYS_ADMIN", err)
	}
	return err
}

// mountEmptyRoot stacks an empty tmpfs on / and enters it. Going by descriptor
// needs no folder on the host to mount on.
func mountEmptyRoot() error {
	fs, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(fs)
	if err := unix.FsconfigCreate(fs); err != nil {
		return err
	}
	root, err := unix.Fsmount(fs, unix.FSMOUNT_CLOEXEC,
		unix.MOUNT_ATTR_RDONLY|unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV|unix.MOUNT_ATTR_NOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(root)
	if err := unix.MoveMount(root, "", unix.AT_FDCWD, "/", unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return err
	}
	return unix.Fchdir(root)
}

// leaveHostRoot makes the working directory the root, and detaches all else.
func leaveHostRoot() error {
	if err := unix.PivotRoot(".", "."); err != nil {
		if errors.Is(err, unix.EINVAL) {
			return fmt.Errorf("pivot_root: %w; run from a mounted root, not from an initramfs or a chroot", err)
		}
		return err
	}
	// The old root now lies on top of the new one, under anything that had been
	// mounted over it. ".." reaches the top of that pile.
	for {
		if err := unix.Unmount(".", unix.MNT_DETACH); err != nil {
			return err
		}
		var root, top unix.Stat_t
		if err := errors.Join(unix.Stat("/", &root), unix.Stat("/..", &top)); err != nil {
			return err
		}
		if root.Dev == top.Dev {
			return nil
		}
	}
}

// hideHostName is needed because a new UTS namespace copies its parent's names.
func hideHostName() error {
	if err := unix.Unshare(unix.CLONE_NEWUTS); err != nil {
		return err
	}
	return errors.Join(unix.Sethostname([]byte("jail")), unix.Setdomainname([]byte("(none)")))
}

// newKeyring is needed because possession of the session keyring, and so of its
// keys, survives a change of user. Each jail needs its own, or it would find what
// the last one left there.
func newKeyring() error {
	_, err := unix.KeyctlInt(unix.KEYCTL_JOIN_SESSION_KEYRING, 0, 0, 0, 0)
	if errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EPERM) {
		return nil // no keyrings, or a container's filter refuses keyctl, to the jail as well
	}
	return err
}

func dropInheritable() error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return err
	}
	// The kernel keeps the ambient set within the inheritable one.
	sets[0].Inheritable, sets[1].Inheritable = 0, 0
	return unix.Capset(&header, &sets[0])
}

func dropBounding() error {
	for c := uintptr(0); ; c++ {
		_, _, errno := unix.RawSyscall(unix.SYS_PRCTL, unix.PR_CAPBSET_DROP, c, 0)
		if errno == unix.EINVAL && c > 0 {
			return nil // past the last that this kernel knows
		}
		if errno != 0 {
			return errno
		}
	}
}
