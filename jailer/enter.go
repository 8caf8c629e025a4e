package jailer

import (
	"errors"
	"math"
	"time"

	"golang.org/x/sys/unix"
)

// ErrNotStarted is the cause when [Enter] is called by a program that [Start] did
// not start.
var ErrNotStarted = errors.New("this program runs only inside a jail, and is not meant to be run by hand")

// Enter finishes the jail of a program started by [Start], on all its threads.
// Call it first thing in main. If it fails the jail is incomplete, and the
// program must exit.
//
// The runtime's poller exists before the filter does, so rules need not allow
// epoll_create1. They must allow all else that the Go runtime calls.
func Enter(rules []Rule) error {
	filter, err := compile(rules)
	if err != nil {
		return &StepError{"compile the seccomp filter", err}
	}
	o, err := confine()
	if err != nil {
		return err
	}
	// The first timer makes the runtime create its poller.
	time.AfterFunc(math.MaxInt64, func() {}).Stop()
	return runSteps([]step{
		{"set the resource limits", layerLimits, o.limits.apply},
		{"install the seccomp filter", layerFilter, func() error { return install(filter) }},
	}, o.off)
}

// confine takes the steps that Enter and the helper stage share. Each acts on
// the whole process; what belongs to a thread was inherited from the spawner.
func confine() (*orders, error) {
	// This comes first so that a program run by hand does not wait on its terminal.
	bits, err := unix.PrctlRetInt(unix.PR_GET_SECUREBITS, 0, 0, 0, 0)
	if err != nil || bits&jailSecurebits != jailSecurebits {
		return nil, &StepError{"check who started this program", ErrNotStarted}
	}
	o := new(orders)
	if err := o.receive(0); err != nil {
		return nil, &StepError{"hear from the parent", err}
	}
	return o, runSteps([]step{
		// The signal belongs to a thread. It is armed on the main one, but a
		// security module's change of domain at exec clears that, and an exec
		// from this thread would leave it behind.
		{"arm the parent-death signal", layerParentDeath, func() error {
			if o.outlive {
				return nil
			}
			return unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL), 0, 0, 0)
		}},
		{"leave the program's folder", 0, func() error { return unix.Chdir("/") }},
		{"check that no capability is left", layerCapabilities, checkNoCapabilities},
		{"forbid core dumps and tracing", layerDumpable, func() error { return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) }},
		{"set the standard input", 0, o.moveStdin},
		{"close stray descriptors", layerDescriptors, o.closeStrays},
	}, o.off)
}

func checkNoCapabilities() error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return err
	}
	if sets != [2]unix.CapUserData{} {
		return errors.New("some survived exec")
	}
	return nil
}

func (o *orders) moveStdin() error {
	if o.stdin == 0 {
		return nil
	}
	return errors.Join(unix.Dup3(int(o.stdin), 0, 0), unix.Close(int(o.stdin)))
}

// closeStrays closes what the parent held without close-on-exec.
//
// The runtime may already have descriptors of its own among those, and they must
// stay. They are told apart by close-on-exec, which nothing inherited can have.
// Each took the lowest free number, so after a few free numbers there are no more.
func (o *orders) closeStrays() error {
	const gap = 8
	fd := int(o.files)
	for free := 0; free < gap; fd++ {
		flags, _, errno := unix.RawSyscall(unix.SYS_FCNTL, uintptr(fd), unix.F_GETFD, 0)
		switch {
		case errno == unix.EBADF:
			free++
		case errno != 0:
			return errno
		case flags&unix.FD_CLOEXEC == 0 && fd != int(o.program):
			_ = unix.Close(fd) // the descriptor is released whatever this returns
		}
	}
	return unix.CloseRange(uint(fd), math.MaxUint32, 0)
}

func (l Limits) apply() error {
	if l.FileSize == 0 {
		l.FileSize = unix.RLIM_INFINITY
	}
	for _, limit := range [...]struct {
		resource int
		value    uint64
	}{
		{unix.RLIMIT_NOFILE, l.OpenFiles},
		{unix.RLIMIT_NPROC, l.Threads},
		{unix.RLIMIT_FSIZE, l.FileSize},
		{unix.RLIMIT_CORE, 0},
		{unix.RLIMIT_MEMLOCK, 0},
		{unix.RLIMIT_MSGQUEUE, 0},
		{unix.RLIMIT_NICE, 0},
		{unix.RLIMIT_RTPRIO, 0},
	} {
		if limit.value == unix.RLIM_INFINITY {
			continue
		}
		err := unix.Setrlimit(limit.resource, &unix.Rlimit{Cur: limit.value, Max: limit.value})
		// EPERM means that the inherited hard limit is the stricter one.
		if err != nil && !errors.Is(err, unix.EPERM) {
			return err
		}
	}
	return nil
}
