//go:build host

package jailer_test

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/monitor/vmmfilter"
	"github.com/bulkhead-vm/bulkhead/jailer"
)

const anonymous = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS

func (j jail) isKilledByItsFilter() {
	j.t.Helper()
	exit, out := j.finish()
	assert.True(j.t, exit.FilterKill(), "%v: %s", exit, out)
	assert.Contains(j.t, exit.String(), "seccomp filter")
}

func TestHostFilterKillsWhatOtherwiseSucceeds(t *testing.T) {
	for name, action := range map[string][]string{
		"open":                  words("open", "/"),
		"socket":                words("syscall", unix.SYS_SOCKET, unix.AF_UNIX, unix.SOCK_STREAM),
		"exec":                  words("execute", self, "plain", "exit", 0),
		"fork":                  words("syscall", unix.SYS_FORK),
		"clone a process":       words("syscall", unix.SYS_CLONE, int(unix.SIGCHLD)),
		"unshare":               words("syscall", unix.SYS_UNSHARE, unix.CLONE_FS),
		"another ioctl":         words("syscall", unix.SYS_IOCTL, 0, 0x5451), // FIOCLEX
		"executable mapping":    words("syscall", unix.SYS_MMAP, 0, 4096, unix.PROT_READ|unix.PROT_EXEC, anonymous, -1),
		"executable afterwards": words("protect"),
		"another fcntl":         words("syscall", unix.SYS_FCNTL, 0, unix.F_DUPFD),
		"page merging":          words("syscall", unix.SYS_MADVISE, 0, 0, unix.MADV_MERGEABLE),
		"dumpable again":        words("syscall", unix.SYS_PRCTL, unix.PR_SET_DUMPABLE, 1),
		"outlive the parent":    words("syscall", unix.SYS_PRCTL, unix.PR_SET_PDEATHSIG, 0),
		"on an earlier thread":  words("syscall-on-early-thread", unix.SYS_GETUID),
		"on a later thread":     words("syscall-on-late-thread", unix.SYS_GETUID),
	} {
		t.Run(name, func(t *testing.T) {
			c := probe(t, action...).Without(jailer.MountNS) // so that there is a file to execute
			start(t, c).isKilledByItsFilter()
			start(t, c.Without(jailer.MountNS|jailer.Filter)).succeeds()
		})
	}
}

func TestHostFilterKillsAConnectOnAPassedSocket(t *testing.T) {
	address := &unix.SockaddrUnix{Name: "@jailer-test"}
	listener, client := must(unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)), must(unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0))
	defer unix.Close(listener)
	require.NoError(t, unix.Bind(listener, address))
	c := probe(t, "connect-passed", address.Name)
	c.Files = []*os.File{os.NewFile(uintptr(client), "socket")}
	defer c.Files[0].Close()
	start(t, c).isKilledByItsFilter()
	start(t, c.Without(jailer.Filter)).succeeds()
}

func TestHostFilterAllowsPinnedArguments(t *testing.T) {
	const kvmGetAPIVersion = 0xae00
	c := probe(t, words("syscall", unix.SYS_IOCTL, passed, kvmGetAPIVersion)...)
	c.Files = []*os.File{open(t, "/dev/kvm")}
	start(t, c).succeeds()
	start(t, probe(t, words("syscall", unix.SYS_MMAP, 0, 4096, unix.PROT_READ|unix.PROT_WRITE, anonymous, -1)...)).succeeds()
}

func TestHostFilterKillsOtherABIs(t *testing.T) {
	t.Run("x32", func(t *testing.T) {
		c := probe(t, words("syscall", 0x40000000|unix.SYS_GETPID)...)
		start(t, c).isKilledByItsFilter()
		// Most kernels have that ABI off, and answer with an error.
		if exit, out := start(t, c.Without(jailer.Filter)).finish(); exit.Code != 0 {
			assert.Equal(t, unix.ENOSYS.Error()+"\n", out)
		}
	})
	t.Run("i386", func(t *testing.T) {
		// Call 1 is exit there and write here, which the table allows.
		c := probe(t)
		c.Program = executable(t, []byte{
			0xb8, 1, 0, 0, 0, // mov eax, 1
			0xbb, 7, 0, 0, 0, // mov ebx, 7
			0xcd, 0x80, // int 0x80
		})
		assert.EqualError(t, exec.Command(c.Program).Run(), "exit status 7")
		startWith(t, c, startUnmodified(vmmfilter.Rules())).isKilledByItsFilter()
	})
}

func TestHostOtherEndsAreNotReportedAsFilterKills(t *testing.T) {
	exit, _ := start(t, probe(t, "exit", "31")).finish()
	assert.Equal(t, "exited with status 31", exit.String())

	exit, out := start(t, probe(t, "panic")).finish()
	assert.Equal(t, jailer.Exit{Code: 2}, exit)
	assert.Contains(t, out, "nil pointer dereference")

	for signal, want := range map[unix.Signal]jailer.Exit{
		unix.SIGKILL: {Code: -1, Signal: unix.SIGKILL},
		unix.SIGSYS:  {Code: 2},
		unix.SIGQUIT: {Code: 2},
	} {
		j := start(t, probe(t, "echo"))
		j.answers()
		require.NoError(t, unix.Kill(j.Pid(), signal))
		exit, err := j.Wait()
		require.NoError(t, err)
		assert.Equal(t, want, exit, signal)
	}
}

func TestHostFilterHoldsThroughSignalsAndStops(t *testing.T) {
	j := start(t, probe(t, "echo"))
	j.answers()
	for _, signal := range []unix.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGTERM, unix.SIGPIPE, unix.SIGUSR1, unix.SIGURG, unix.SIGSTOP} {
		require.NoError(t, unix.Kill(j.Pid(), signal))
	}
	var info unix.Siginfo
	for errors.Is(unix.Waitid(unix.P_PID, j.Pid(), &info, unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
	}
	require.NoError(t, unix.Kill(j.Pid(), unix.SIGCONT))
	j.answers()
	j.succeeds()
}

func TestHostFilterHoldsThroughLoadAndIdleness(t *testing.T) {
	rounds, busy, idle := 2, 2*time.Second, 2*time.Second
	if soak {
		// An idle runtime forces a collection every two minutes.
		rounds, busy, idle = 3, 2*time.Minute, 5*time.Minute
	}
	t.Log(start(t, probe(t, words("load", rounds, int(busy), int(idle))...)).succeeds())
}

func metric(name string) float64 {
	sample := []metrics.Sample{{Name: name}}
	metrics.Read(sample)
	if sample[0].Value.Kind() == metrics.KindUint64 {
		return float64(sample[0].Value.Uint64())
	}
	return sample[0].Value.Float64()
}

// load alternates spells of work and of rest. Each lasts at least its time, and
// until the runtime has done what the spell is there to provoke.
func load(args []string) error {
	const (
		collections = "/gc/cycles/automatic:gc-cycles"
		scavenging  = "/cpu/classes/scavenge/background:cpu-seconds"
	)
	busy, idle := time.Duration(number(args[1])), time.Duration(number(args[2]))
	for range number(args[0]) {
		end, cycles, scavenged := time.Now().Add(busy), metric(collections), metric(scavenging)
		for time.Now().Before(end) || metric(collections) < cycles+3 {
			work()
		}
		// The scavenger sets its goal, and reports its time, after a collection.
		for pause := idle; pause == idle || metric(scavenging) == scavenged; pause = 100 * time.Millisecond {
			runtime.GC()
			time.Sleep(pause)
			runtime.GC()
		}
		debug.FreeOSMemory()
	}
	fmt.Printf("%v collections, %.3f s of background scavenging", metric(collections), metric(scavenging))
	return nil
}

// work grows the heap and stacks, takes threads, polls, and needs preempting.
func work() {
	var all sync.WaitGroup
	heap := make([][]byte, 96)
	for worker := range 8 {
		all.Go(func() {
			// The table has no exit for one thread, so a goroutine may not end locked.
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			for i := worker; i < len(heap); i += 8 {
				heap[i] = make([]byte, 1<<20)
				must(rand.Read(heap[i][:64]))
			}
			descend(2000)
		})
	}
	event := os.NewFile(uintptr(must(unix.Eventfd(0, unix.EFD_NONBLOCK))), "event")
	defer event.Close()
	all.Go(func() { must(io.ReadFull(event, make([]byte, 8))) })
	all.Go(func() {
		for end := time.Now().Add(30 * time.Millisecond); time.Now().Before(end); {
		}
		must(event.Write([]byte{7: 1}))
	})
	all.Wait()
}

func descend(depth int) byte {
	var frame [256]byte
	if depth > 0 {
		frame[depth%len(frame)] = descend(depth - 1)
	}
	return frame[0]
}
