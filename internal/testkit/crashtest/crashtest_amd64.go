// Package crashtest traces a copy of the test's program, and kills it or fails a system call
// at one step. So the code under test needs no switch for it, and no step is missed.
package crashtest

import (
	"errors"
	"os"
	"runtime"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// Watch is for the child, on its first thread. The steps are the calls that work makes there.
func Watch(work func()) {
	unix.Getppid()
	work()
	unix.Getppid()
}

// Trace starts the child with one variable, and returns the steps that it reached, of the
// system calls listed. At the one numbered target, it is killed, or else finds the disk full.
func Trace(t *testing.T, variable string, steps []uint64, target int, kill bool) (calls []uint64) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	pid, err := syscall.ForkExec("/proc/self/exe", os.Args[:1], &syscall.ProcAttr{
		Env: []string{variable}, Files: []uintptr{0, 1, 2}, Sys: &syscall.SysProcAttr{Ptrace: true},
	})
	require.NoError(t, err)
	var status unix.WaitStatus
	wait := func() {
		for err = unix.EINTR; errors.Is(err, unix.EINTR); {
			_, err = unix.Wait4(pid, &status, 0, nil)
		}
		require.NoError(t, err)
	}
	wait()
	require.NoError(t, unix.PtraceSetOptions(pid, unix.PTRACE_O_TRACESYSGOOD|unix.PTRACE_O_EXITKILL))
	for signal, entering, watched, failing := 0, false, false, false; ; {
		require.NoError(t, unix.PtraceSyscall(pid, signal))
		wait()
		if !status.Stopped() {
			require.Zero(t, status, "the child's status")
			return calls
		}
		signal = int(status.StopSignal())
		if signal != int(unix.SIGTRAP|0x80) {
			continue
		}
		var regs unix.PtraceRegs
		require.NoError(t, unix.PtraceGetRegs(pid, &regs))
		switch signal, entering = 0, !entering; {
		case failing:
			regs.Rax, failing = ^uint64(unix.ENOSPC)+1, false
		case entering && regs.Orig_rax == unix.SYS_GETPPID:
			watched = !watched
		case entering && watched && slices.Contains(steps, regs.Orig_rax):
			calls = append(calls, regs.Orig_rax)
			if len(calls)-1 != target {
				break
			}
			if kill {
				require.NoError(t, unix.Kill(pid, unix.SIGKILL))
				wait()
				return calls
			}
			regs.Orig_rax, failing = ^uint64(0), true
		}
		require.NoError(t, unix.PtraceSetRegs(pid, &regs))
	}
}
