package virtio

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// epollWait uses epoll_pwait, which the Go runtime needs anyway, so that a
// seccomp filter need not allow epoll_wait too.
func epollWait(epoll int, events []unix.EpollEvent, milliseconds int) ([]unix.EpollEvent, error) {
	for {
		n, _, errno := unix.Syscall6(unix.SYS_EPOLL_PWAIT, uintptr(epoll),
			uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), uintptr(milliseconds), 0, 0)
		if errno == 0 {
			return events[:n], nil
		}
		if errno != unix.EINTR {
			return nil, fmt.Errorf("wait for device events: %w", errno)
		}
	}
}
