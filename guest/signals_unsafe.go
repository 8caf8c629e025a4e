package guest

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"
)

// sigaction is the kernel's struct. The zero value is the default action.
type sigaction struct{ handler, flags, restorer, mask uintptr }

func swapAction(signal unix.Signal, action, old *sigaction) error {
	_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(signal), uintptr(unsafe.Pointer(action)), uintptr(unsafe.Pointer(old)), 8, 0, 0)
	if errno != 0 {
		return errno
	}
	return nil
}

// emptyHandler returns the address of a function that only returns.
func emptyHandler() uintptr

// surviveSignals takes over those that the Go runtime would die of, or does not handle.
// Ignoring them would do, but children would inherit that.
func surviveSignals() error {
	var empty sigaction
	err := swapAction(unix.SIGCHLD, nil, &empty)
	empty.handler = emptyHandler()
	// The kernel spares PID 1 a signal's default action, unless that is a plain
	// termination and the signal comes while the first thread has it blocked, as it
	// has during any handler. The runtime leaves 32 and 34 to the C libraries.
	for _, s := range []unix.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGTERM, unix.SIGSTKFLT, 32, 34} {
		err = errors.Join(err, swapAction(s, &empty, nil))
	}
	// These are always spared, and a true fault must still end the agent.
	for _, s := range []unix.Signal{unix.SIGQUIT, unix.SIGILL, unix.SIGTRAP, unix.SIGABRT, unix.SIGSYS, unix.SIGBUS, unix.SIGFPE} {
		err = errors.Join(err, swapAction(s, &sigaction{}, nil))
	}
	return err
}
