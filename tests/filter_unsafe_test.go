//go:build host

package tests

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// startFiltered starts cmd as on another kernel: seccomp takes action on one system call,
// in it and in all that it starts. It returns the filter's listener.
func startFiltered(t *testing.T, cmd *exec.Cmd, call, action uint32) (listener int) {
	t.Helper()
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: call, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: action},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	started := make(chan error)
	var start func()
	start = func() {
		runtime.LockOSThread() // for good, so the thread ends with its filter
		if unix.Gettid() == unix.Getpid() {
			defer runtime.UnlockOSThread() // but the first thread cannot
			elsewhere := make(chan struct{})
			go func() { defer close(elsewhere); start() }()
			<-elsewhere
			return
		}
		program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
		fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, uintptr(unsafe.Pointer(&program)))
		if errno != 0 {
			started <- errno
			return
		}
		listener = int(fd)
		started <- cmd.Start()
	}
	go start()
	require.NoError(t, <-started)
	return listener
}

// startOnCPUs starts cmd, and tells it and all that it starts that they may run on count
// CPUs. That is all that Go's runtime knows of a host's size.
func startOnCPUs(t *testing.T, cmd *exec.Cmd, count int) {
	t.Helper()
	mask := make([]byte, (count+63)/64*8)
	copy(mask, append(bytes.Repeat([]byte{0xff}, count/8), 1<<(count%8)-1))
	listener := startFiltered(t, cmd, unix.SYS_SCHED_GETAFFINITY, unix.SECCOMP_RET_USER_NOTIF)
	ioctl := func(request uintptr, arg unsafe.Pointer) bool {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(listener), request, uintptr(arg))
		return errno == 0
	}
	go func() {
		defer unix.Close(listener)
		for poll := []unix.PollFd{{Fd: int32(listener), Events: unix.POLLIN}}; poll[0].Revents&unix.POLLHUP == 0; {
			// These are struct seccomp_notif and struct seccomp_notif_resp.
			var call struct {
				id     uint64
				pid, _ uint32
				_      [2]uint64
				args   [6]uint64
			}
			if n, _ := unix.Poll(poll, -1); n < 1 || poll[0].Revents&unix.POLLIN == 0 || !ioctl(unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(&call)) {
				continue
			}
			if memory, err := os.OpenFile(fmt.Sprintf("/proc/%d/mem", call.pid), os.O_WRONLY, 0); err == nil {
				_, _ = memory.WriteAt(mask, int64(call.args[2])) // the test's control shows if this fails
				memory.Close()
			}
			ioctl(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&[3]uint64{call.id, uint64(len(mask))}))
		}
	}()
}

// coreCookie returns what core scheduling knows a thread by.
func coreCookie(thread int) (cookie uint64, err error) {
	_, _, errno := unix.Syscall6(unix.SYS_PRCTL, unix.PR_SCHED_CORE, unix.PR_SCHED_CORE_GET, uintptr(thread), unix.PR_SCHED_CORE_SCOPE_THREAD, uintptr(unsafe.Pointer(&cookie)), 0)
	if errno != 0 {
		return 0, errno
	}
	return cookie, nil
}
