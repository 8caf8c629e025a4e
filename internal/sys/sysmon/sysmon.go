// Package sysmon calms the Go runtime's monitor thread in the VMM and in the agent.
//
// While a Go program works, that thread wakes every 70 µs. In a guest each time costs
// three exits, and on the host it can take a vCPU's place. The other threads are left
// alone, since they hold work while they sleep. But a thread that the monitor starts
// inherits its slack, so a calmed program starts processes through Punctually.
package sysmon

import (
	"os"
	"runtime"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// Calm lets the monitor of a running Go program oversleep by slack. It needs
// CAP_SYS_NICE, and does nothing if it cannot, which costs only time.
func Calm(pid int, slack time.Duration) {
	if id := monitor(pid); id != "" {
		_ = os.WriteFile("/proc/"+id+"/timerslack_ns", strconv.AppendInt(nil, int64(slack), 10), 0)
	}
}

// Punctually calls f on a thread that has Linux's usual slack.
func Punctually(f func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(50*time.Microsecond), 0, 0, 0) // it cannot fail
	f()
}

// monitor returns that thread's id. The kernel lists threads by age, and the runtime
// starts this one first.
func monitor(pid int) string {
	tasks, err := os.Open("/proc/" + strconv.Itoa(pid) + "/task")
	if err != nil {
		return ""
	}
	defer tasks.Close()
	if ids, _ := tasks.Readdirnames(2); len(ids) == 2 {
		return ids[1]
	}
	return ""
}
