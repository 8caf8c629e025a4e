package hostcheck

import (
	"errors"
	"math"
	"os"

	"golang.org/x/sys/unix"
)

// MissingCalls names the system calls that a jail needs and this kernel lacks, or a
// filter refuses. A version number would not tell: distributions add new features to
// old kernels. Each probe has no effect.
func MissingCalls() (missing []string) {
	// A kernel that has these looks at their arguments, and finds them wanting.
	for _, call := range []struct {
		name      string
		number    uintptr
		arguments [2]uintptr
		answer    unix.Errno
	}{
		{"clone3", unix.SYS_CLONE3, [2]uintptr{}, unix.EINVAL},
		{"close_range", unix.SYS_CLOSE_RANGE, [2]uintptr{1, 0}, unix.EINVAL},
		{"fsopen", unix.SYS_FSOPEN, [2]uintptr{0, math.MaxUint32}, unix.EINVAL},
	} {
		_, _, errno := unix.RawSyscall(call.number, call.arguments[0], call.arguments[1], 0)
		// Without root, fsopen gets no further than that.
		if errno != call.answer && (errno != unix.EPERM || os.Geteuid() == 0) {
			missing = append(missing, call.name)
		}
	}
	// This is the newest of all, so it stands for the flags of the others too.
	fd, err := unix.PidfdOpen(os.Getpid(), unix.PIDFD_NONBLOCK)
	if err == nil {
		_ = unix.Close(fd)
	} else if !errors.Is(err, unix.EMFILE) && !errors.Is(err, unix.ENFILE) {
		missing = append(missing, "pidfd_open with PIDFD_NONBLOCK")
	}
	return missing
}

// MissingShortcuts has a warning for each feature of the kernel that only saves time.
// preFault says whether KVM has KVM_PRE_FAULT_MEMORY.
func MissingShortcuts(preFault bool) (found []Finding) {
	lacks := func(name, cost, since string) {
		found = append(found, Finding{Name: name, Warning: "this kernel lacks it, so " + cost, Remedy: "use a kernel that has it, as Linux has since " + since})
	}
	// With no pages this only checks the advice.
	if _, _, errno := unix.RawSyscall(unix.SYS_MADVISE, 0, 0, unix.MADV_POPULATE_WRITE); errno != 0 {
		lacks("MADV_POPULATE_WRITE", "a new guest takes two faults for each page that it writes", "5.14")
	}
	if pagemap, err := os.Open("/proc/self/pagemap"); err == nil {
		defer pagemap.Close()
		const pagemapScan = 0xc0606610 // from linux/fs.h
		if errors.Is(unix.IoctlSetInt(int(pagemap.Fd()), pagemapScan, 0), unix.ENOTTY) {
			lacks("PAGEMAP_SCAN", "a fork's pause grows with the size of the guest's memory", "6.7")
		}
	}
	if !preFault {
		lacks("KVM_PRE_FAULT_MEMORY", "a sandbox made from a spare takes an exit for each page that it touches", "6.11")
	}
	return found
}
