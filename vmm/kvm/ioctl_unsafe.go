package kvm

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

type request struct {
	name   string
	number uintptr
}

func ioctl(fd int, req request, arg uintptr) (int, error) {
	r, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), req.number, arg)
	return result(req, r, errno)
}

// ioctlWith passes a pointer. T must have the layout that req expects.
func ioctlWith[T any](fd int, req request, arg *T) (int, error) {
	r, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), req.number, uintptr(unsafe.Pointer(arg)))
	return result(req, r, errno)
}

func ioctlOn[T any](fd int, req request, arg *T) error {
	_, err := ioctlWith(fd, req, arg)
	return err
}

func result(req request, r uintptr, errno unix.Errno) (int, error) {
	if errno != 0 {
		return 0, fmt.Errorf("%s: %w", req.name, errno)
	}
	return int(r), nil
}

func addressOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

// SetImmediateExit makes Run return ExitIntr without entering the guest. Set it
// before signalling the vCPU's thread, so that a signal which lands just before
// Run is not lost.
func (c *VCPU) SetImmediateExit(on bool) {
	// immediate_exit is the second byte; the rest of the word is unused here.
	var word uint32
	if on {
		word = 1 << 8
	}
	atomic.StoreUint32((*uint32)(unsafe.Pointer(&c.run[0])), word)
}
