package jailer

import (
	"fmt"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// install puts every thread under filter.
func install(filter []unix.SockFilter) error {
	prog := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	thread, _, errno := unix.RawSyscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER,
		unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&prog)))
	if errno != 0 {
		return errno
	}
	// This failure is reported as a thread's id, with no error number.
	if thread != 0 {
		return fmt.Errorf("thread %d has a filter of its own", thread)
	}
	return nil
}

// execFiltered puts the calling thread, which must be locked, under filter and
// executes the file open at fd, with no environment. It returns only on failure.
func execFiltered(filter []unix.SockFilter, fd uintptr, args []string) error {
	argv, err := syscall.SlicePtrFromStrings(args)
	if err != nil {
		return &StepError{"pass the arguments", err}
	}
	// The filter is the next program's and may not allow rt_sigreturn, so the
	// runtime's preemption signal goes back to its default, which ignores it.
	var defaultAction [4]uint64
	const sigsetSize = 8
	if _, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(unix.SIGURG),
		uintptr(unsafe.Pointer(&defaultAction)), 0, sigsetSize, 0, 0); errno != 0 {
		return &StepError{"stop preemption", errno}
	}
	prog := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	installed, errno := installAndExec(&prog, fd, new(byte), &argv[0], &argv[len(argv)-1])
	if !installed {
		return &StepError{"install the seccomp filter", errno}
	}
	return &StepError{"execute " + args[0], errno}
}

// installAndExec has no stack check, so the scheduler cannot run between its two calls.
//
//go:nosplit
//go:norace
func installAndExec(prog *unix.SockFprog, fd uintptr, empty *byte, argv, envv **byte) (installed bool, errno syscall.Errno) {
	_, _, errno = syscall.RawSyscall6(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(prog)), 0, 0, 0)
	if errno != 0 {
		return false, errno
	}
	_, _, errno = syscall.RawSyscall6(unix.SYS_EXECVEAT, fd, uintptr(unsafe.Pointer(empty)),
		uintptr(unsafe.Pointer(argv)), uintptr(unsafe.Pointer(envv)), unix.AT_EMPTY_PATH, 0)
	return true, errno
}
