//go:build host

package jailer_test

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/jailer"
)

// adoptOrphans makes the test the parent of what its children leave.
func adoptOrphans(t *testing.T) {
	require.NoError(t, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
	t.Cleanup(func() { require.NoError(t, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)) })
}

// reap waits for an orphan to end. One that stays is killed, and fails the test.
func reap(t *testing.T, pid int) syscall.WaitStatus {
	p := must(os.FindProcess(pid))
	overdue := time.AfterFunc(time.Minute, func() { _ = p.Kill() })
	state, err := p.Wait()
	require.NoError(t, err)
	require.True(t, overdue.Stop(), "the jail outlived its parent")
	return state.Sys().(syscall.WaitStatus)
}

func TestHostJailDiesWithItsParent(t *testing.T) {
	adoptOrphans(t)
	for _, kind := range []string{"entered", "unmodified"} {
		t.Run(kind, func(t *testing.T) {
			parent, p := startPlain(t, nil, "parent", kind, "0")
			pid := number(p.line())
			p.answers()
			require.NoError(t, parent.Process.Kill())
			require.Error(t, parent.Wait())
			assert.Equal(t, unix.SIGKILL, reap(t, pid).Signal())
		})
		t.Run(kind+" and starting", func(t *testing.T) {
			parent, p := startPlain(t, nil, "parent", kind, "0")
			pid := number(p.line())
			require.NoError(t, parent.Process.Kill())
			require.Error(t, parent.Wait())
			assert.Equal(t, unix.SIGKILL, reap(t, pid).Signal())
		})
	}
	t.Run("but not with that layer off", func(t *testing.T) {
		parent, p := startPlain(t, nil, words("parent", "entered", jailer.ParentDeath)...)
		pid := number(p.line())
		p.answers()
		require.NoError(t, parent.Process.Kill())
		require.Error(t, parent.Wait())
		p.answers()
		require.NoError(t, p.in.Close())
		assert.Zero(t, reap(t, pid))
	})
}

func TestHostJailOutlivesTheThreadThatStartedIt(t *testing.T) {
	var j jail
	thread := make(chan int)
	var onThreadThatEnds func()
	onThreadThatEnds = func() {
		runtime.LockOSThread()
		if unix.Gettid() == os.Getpid() { // the runtime never ends the main thread
			done := make(chan struct{})
			go func() { defer close(done); onThreadThatEnds() }()
			<-done
			runtime.UnlockOSThread()
			return
		}
		defer func() { thread <- unix.Gettid() }()
		j = start(t, probe(t, "echo"))
		j.answers()
	}
	go onThreadThatEnds()
	task := fmt.Sprintf("/proc/self/task/%d", <-thread)
	require.Eventually(t, func() bool { return unix.Access(task, unix.F_OK) != nil }, time.Minute, time.Millisecond)
	j.answers()
	j.succeeds()
}

func TestHostManyStartsLeaveTheCallerAsItWas(t *testing.T) {
	state := func() []any {
		return []any{
			len(must(os.ReadDir("/proc/self/fd"))), read(t, "/proc/self/mountinfo"),
			must(os.Getwd()), must(os.Hostname()), must(os.Readlink("/proc/self/ns/mnt")),
		}
	}
	c := probe(t, "echo")
	bad := c
	bad.Cgroup = open(t, "/proc")
	before := state()
	rounds := 2
	if soak {
		rounds = 100
	}
	var all sync.WaitGroup
	for range 2 * jailer.MaxSpawners {
		all.Go(func() {
			for round := range rounds {
				_, err := jailer.Start(bad)
				assert.ErrorIs(t, err, unix.EBADF)

				p, err := jailer.Start(c)
				if !assert.NoError(t, err) {
					return
				}
				if round%2 == 1 {
					assert.NoError(t, p.Kill())
				}
				exit, err := p.Wait()
				assert.NoError(t, errors.Join(err, p.Kill()))
				if round%2 == 0 {
					assert.Zero(t, exit, "with no input it ends at once")
				}
			}
		})
	}
	all.Wait()
	assert.Equal(t, before, state())
	_, err := unix.Getpriority(unix.PRIO_USER, int(c.UID))
	assert.ErrorIs(t, err, unix.ESRCH, "a process is left")
}

func TestHostStartWithoutRootNamesTheCause(t *testing.T) {
	_, p := startPlain(t, &syscall.Credential{Uid: 4243, Gid: 4243}, "start")
	assert.Contains(t, p.line(), "run as root")
}

func TestHostProcessesNeverShareAnID(t *testing.T) {
	const first, count, processes = 2_000_000_000, 120, 4
	var holders []*os.Process
	var peers []peer
	for range processes {
		cmd, p := startPlain(t, nil, words("reserve", first, count)...)
		require.Equal(t, "ready", p.line())
		holders, peers = append(holders, cmd.Process), append(peers, p)
	}
	for _, p := range peers {
		must(io.WriteString(p.in, "\n"))
	}
	var got, want []string
	for _, p := range peers {
		got = append(got, strings.Fields(p.line())...)
	}
	for n := range count {
		want = append(want, fmt.Sprint(first+n))
	}
	assert.ElementsMatch(t, want, got)

	one := jailer.IDRange{First: first, Count: 1}
	_, err := jailer.AcquireID(one)
	require.ErrorIs(t, err, jailer.ErrNoFreeID)
	for _, holder := range holders {
		require.NoError(t, holder.Kill())
		must(holder.Wait())
	}
	id, err := jailer.AcquireID(one)
	require.NoError(t, err, "a crash gives ids back")
	assert.NoError(t, id.Close())
}

func TestHostIDIsNotReusedWhileItsUserHasAProcess(t *testing.T) {
	c := probe(t, "echo")
	c.UID = 2_000_001_000
	one := jailer.IDRange{First: c.UID, Count: 1}
	j := start(t, c)
	_, err := jailer.AcquireID(one)
	require.ErrorIs(t, err, jailer.ErrNoFreeID)
	j.succeeds()
	id, err := jailer.AcquireID(one)
	require.NoError(t, err)
	assert.NoError(t, id.Close())
}
