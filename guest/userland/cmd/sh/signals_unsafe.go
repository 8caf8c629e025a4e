package main

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const lastSignal = 64

// sigaction is the kernel's struct of that name. Its zero value is SIG_DFL.
type sigaction [4]uint64

// goHandlers holds what setDefault displaced. The shell's lock guards it.
var goHandlers [lastSignal + 1]*sigaction

// setDefault gives a signal the kernel's default action, which os/signal cannot.
func setDefault(sig syscall.Signal) {
	old := new(sigaction)
	if swapAction(sig, new(sigaction), old) && *old != (sigaction{}) {
		goHandlers[sig] = old
	}
}

func restoreHandler(sig syscall.Signal) {
	if goHandlers[sig] != nil {
		swapAction(sig, goHandlers[sig], nil)
		goHandlers[sig] = nil
	}
}

func swapAction(sig syscall.Signal, action, old *sigaction) bool {
	_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(sig),
		uintptr(unsafe.Pointer(action)), uintptr(unsafe.Pointer(old)), lastSignal/8, 0, 0)
	return errno == 0
}
