package jailer

import (
	"errors"

	"golang.org/x/sys/unix"
)

// Why [CheckCoreScheduling] can fail.
var (
	ErrNoSMT            = errors.New("no core of this host runs two threads")
	ErrNoCoreScheduling = errors.New("this kernel was built without CONFIG_SCHED_CORE")
)

// CheckCoreScheduling returns nil if Config.OwnCores would work now.
func CheckCoreScheduling() error {
	// The kernel looks at SMT first. This request is valid but names no process, so it changes nothing.
	const noSuchProcess = 1<<31 - 1
	switch err := unix.Prctl(unix.PR_SCHED_CORE, unix.PR_SCHED_CORE_GET, noSuchProcess, unix.PR_SCHED_CORE_SCOPE_THREAD, 0); {
	case errors.Is(err, unix.ESRCH):
		return nil
	case errors.Is(err, unix.ENODEV):
		return ErrNoSMT
	case errors.Is(err, unix.EINVAL):
		return ErrNoCoreScheduling
	default:
		return err
	}
}

// giveOwnCores gives all of a process's threads, and those that it goes on to make, a
// cookie that no other has. See Linux's Documentation/admin-guide/hw-vuln/core-scheduling.rst.
func giveOwnCores(pid int) error {
	return unix.Prctl(unix.PR_SCHED_CORE, unix.PR_SCHED_CORE_CREATE, uintptr(pid), unix.PR_SCHED_CORE_SCOPE_THREAD_GROUP, 0)
}
