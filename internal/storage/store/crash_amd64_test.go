package store

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// These tests trace a child that commits a snapshot, and kill it or fail a call at
// each step in turn. So the store needs no switch for them, and no step is missed.

const childVariable = "STORE_TEST_CHILD"

func init() {
	if os.Getenv(childVariable) != "" {
		runtime.LockOSThread() // only the first thread is traced
	}
}

type panicker struct{}

func (panicker) Errorf(format string, args ...any) { fmt.Fprintf(os.Stderr, format, args...) }
func (panicker) FailNow()                          { panic("failed") }

func TestMain(m *testing.M) {
	dir := os.Getenv(childVariable)
	if dir == "" {
		os.Exit(m.Run())
	}
	var t panicker
	s := openStore(t, dir)
	n, err := s.Load(Snapshots, "earlier")
	require.NoError(t, err)
	n.Disk = append(n.Disk, newLayer(t, s, 3, "later"))
	n.RootDisk = foreign(t, dir+".other", "other root")
	unix.Getppid() // the steps lie between these two
	err = s.Commit(Snapshots, "later", n)
	unix.Getppid()
	if err != nil {
		require.True(t, errors.Is(err, unix.ENOSPC), "%v", err)
		require.NoError(t, s.Commit(Snapshots, "later", n))
	}
	unix.Exit(0) // the race detector would linger
}

var changingCalls = []uint64{
	unix.SYS_OPENAT, unix.SYS_MKDIRAT, unix.SYS_LINKAT, unix.SYS_WRITE, unix.SYS_PWRITEV,
	unix.SYS_FTRUNCATE, unix.SYS_FSYNC, unix.SYS_RENAMEAT,
}

// traceCommit returns the calls that the child reached. At the one numbered
// target, it is killed, or else finds the disk full.
func traceCommit(t *testing.T, dir string, target int, kill bool) (calls []uint64) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	pid, err := syscall.ForkExec("/proc/self/exe", os.Args[:1], &syscall.ProcAttr{
		Env: []string{childVariable + "=" + dir}, Files: []uintptr{0, 1, 2}, Sys: &syscall.SysProcAttr{Ptrace: true},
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
	for signal, entering, committing, failing := 0, false, false, false; ; {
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
			committing = !committing
		case entering && committing && slices.Contains(changingCalls, regs.Orig_rax):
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

func TestCommitSurvivesEachStep(t *testing.T) {
	for name, kill := range map[string]bool{"killed": true, "disk full": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			target := 0
			for ; ; target++ {
				s := openStore(t, filepath.Join(t.TempDir(), "state"))
				commitSample(t, s, Snapshots, "earlier")
				earlier := stored(t, s, "earlier")
				require.NoError(t, s.Close(true))

				calls := traceCommit(t, s.Path(), target, kill)
				finished := len(calls) <= target
				s = openStore(t, s.Path())
				assertEmpty(t, s, scratchDir)
				assert.Equal(t, earlier, stored(t, s, "earlier"))
				if renamed := slices.Contains(calls[:min(target, len(calls))], unix.SYS_RENAMEAT); renamed || !kill {
					assert.Equal(t, "other root", stored(t, s, "later")["root"])
				} else {
					_, err := s.Load(Snapshots, "later")
					assert.ErrorIs(t, err, ErrNotFound)
					commitSample(t, s, Snapshots, "later")
				}
				require.NoError(t, errors.Join(s.Remove(Snapshots, "earlier"), s.Remove(Snapshots, "later"), s.Close(true)))
				assertEmpty(t, s, scratchDir, copiesDir, ownersDir)
				if finished {
					// Six disks and layers, two blobs, the manifest and the folder; then its shelf.
					rename := slices.Index(calls, unix.SYS_RENAMEAT)
					syncs := slices.DeleteFunc(slices.Clone(calls[:rename]), func(call uint64) bool { return call != unix.SYS_FSYNC })
					assert.GreaterOrEqual(t, len(syncs), 10)
					assert.Contains(t, calls[rename:], uint64(unix.SYS_FSYNC))
					break
				}
			}
			t.Log(target, "steps")
		})
	}
}
