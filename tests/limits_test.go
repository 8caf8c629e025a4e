//go:build host

package tests

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

func vmmOf(box *bulkhead.Sandbox) string { return fmt.Sprint("/proc/", box.Info().PID) }

// cgroupFileOf reads a file of the sandbox's cgroup.
func cgroupFileOf(t *testing.T, box *bulkhead.Sandbox, name string) string {
	t.Helper()
	return hostFile(t, filepath.Join("/sys/fs/cgroup", strings.TrimPrefix(hostFile(t, vmmOf(box)+"/cgroup"), "0::"), name))
}

func usageOf(t *testing.T, box *bulkhead.Sandbox) bulkhead.Usage {
	t.Helper()
	usage, err := box.Usage()
	require.NoError(t, err)
	return usage
}

func TestLiveVMMIsWhollyJailed(t *testing.T) {
	const id = 1_950_000_000
	engine := open(t, bulkhead.Config{FirstID: id, IDs: 1})
	box := create(t, engine, debian())
	output(t, box, "true")
	vmm := vmmOf(box)

	threads, err := filepath.Glob(vmm + "/task/*")
	require.NoError(t, err)
	jailed := 0
	for _, thread := range threads {
		status := hostFile(t, thread+"/status")
		if strings.HasPrefix(status, "Name:\tkvm-") {
			continue // the kernel's own worker
		}
		jailed++
		for _, line := range []string{
			fmt.Sprintf(`Uid:(\t%d){4}`, id), fmt.Sprintf(`Gid:(\t%d){4}`, id), `Groups:\s*`, `NStgid:\t\d+\t1`, `NoNewPrivs:\t1`, `Seccomp:\t2`,
			`CapInh:\t0+`, `CapPrm:\t0+`, `CapEff:\t0+`, `CapBnd:\t0+`, `CapAmb:\t0+`,
		} {
			require.Regexp(t, "(?m)^"+line+"$", status)
		}
		for _, name := range []string{"mnt", "pid", "net", "ipc", "uts", "cgroup"} {
			ours, _ := os.Readlink("/proc/self/ns/" + name)
			theirs, err := os.Readlink(thread + "/ns/" + name)
			require.NoError(t, err)
			require.NotEqual(t, ours, theirs)
		}
	}
	require.Greater(t, jailed, 1)

	root, err := os.ReadDir(vmm + "/root")
	require.NoError(t, err)
	assert.Empty(t, root)
	assert.Regexp(t, `^\S+ / tmpfs ro,.*$`, hostFile(t, vmm+"/mounts"))
	assert.Regexp(t, `^.*\n.*\n +lo:.*$`, hostFile(t, vmm+"/net/dev"))
	assert.Equal(t, "GOMAXPROCS=6\x00", hostFile(t, vmm+"/environ"))
	assert.Regexp(t, `Max core file size +0 +0 (?s).*`, hostFile(t, vmm+"/limits"))
	assert.Regexp(t, `Max file size +\d+ +\d+ `, hostFile(t, vmm+"/limits"))
	var stat syscall.Stat_t
	require.NoError(t, syscall.Stat(vmm+"/mem", &stat))
	assert.Zero(t, stat.Uid, "only a dumpable process owns its files in /proc")
	for _, name := range []string{"cpu.max", "memory.max", "pids.max"} {
		assert.Regexp(t, `^\d+`, cgroupFileOf(t, box, name))
	}

	// It holds no folder, and can write to no file but its own disk.
	links, err := filepath.Glob(vmm + "/fd/*")
	require.NoError(t, err)
	var writable []string
	for _, link := range links {
		target, _ := os.Readlink(link)
		info, err := os.Stat(link)
		access, _ := os.Lstat(link)
		switch {
		case err != nil || access == nil: // a stream that has just closed
		case !filepath.IsAbs(target):
			assert.Regexp(t, `^(socket|pipe|anon_inode):`, target)
		case !info.Mode().IsRegular():
			assert.Contains(t, []string{"/dev/null", "/dev/kvm"}, target)
		case access.Mode()&0o200 != 0:
			writable = append(writable, target)
		}
	}
	require.Len(t, writable, 1)
	assert.Regexp(t, `/scratch/[^/]+ \(deleted\)$`, writable[0])

	_, err = engine.Create(t.Context(), debian())
	require.Error(t, err, "the only user id is taken")
}

func TestGreedyGuestsStayInTheirLimits(t *testing.T) {
	engine := open(t, bulkhead.Config{})
	neighbour := create(t, engine, debian())
	// abuse runs script in a new sandbox, and questions the neighbour until it ends or enough says so.
	abuse := func(t *testing.T, spec bulkhead.Spec, script string, enough func(*bulkhead.Sandbox) bool) (*bulkhead.Sandbox, string, error) {
		box := create(t, engine, spec)
		t.Cleanup(func() { require.NoError(t, box.Close()) })
		ctx, cancel := context.WithTimeout(t.Context(), 3*patience)
		defer cancel()
		var out []byte
		ended := make(chan error, 1)
		go func() {
			var err error
			out, err = box.Command(ctx, "sh", "-c", script).CombinedOutput()
			ended <- err
		}()
		for {
			require.Equal(t, "here", output(t, neighbour, "echo", "here"))
			if enough != nil && enough(box) {
				cancel()
			}
			select {
			case err := <-ended:
				require.Equal(t, "alive", output(t, box, "echo", "alive"))
				require.Contains(t, cgroupFileOf(t, box, "memory.events"), "oom_kill 0")
				return box, string(out), err
			case <-time.After(time.Second):
			}
		}
	}
	small := debian()
	small.Memory, small.Disk = 64*mib, 32*mib

	t.Run("memory hog", func(t *testing.T) {
		_, _, err := abuse(t, small, "exec tail /dev/zero", nil)
		require.Equal(t, &bulkhead.ExitError{Code: 137, Signal: syscall.SIGKILL, OutOfMemory: true}, exitOf(t, err))
	})

	t.Run("fork bomb", func(t *testing.T) {
		// The short form divides the agent's limit, and still has more processes than a VMM may
		// have threads. Under soak the guest runs out of memory first.
		const hostThreads = 64
		script := fmt.Sprintf(`cd /sys/fs/cgroup; read limit <pids.max; echo $((limit / %d)) >pids.max
			exec 2>/dev/null; b() { while :; do b & done; }; b & exec sleep 1000`, rounds(300, 1))
		// The agent answers these while the workload is at its limit.
		count := func(box *bulkhead.Sandbox, name string) int {
			n, err := strconv.Atoi(strings.TrimSpace(strings.TrimPrefix(snapRead(t, box, "sys/fs/cgroup/"+name), "max ")))
			require.NoError(t, err, name)
			return n
		}
		box, out, err := abuse(t, small, script, func(box *bulkhead.Sandbox) bool {
			assert.Less(t, usageOf(t, box).Threads, uint64(hostThreads))
			return count(box, "pids.events") > 0 || !strings.Contains(snapRead(t, box, "sys/fs/cgroup/memory.events"), "\noom 0\n")
		})
		require.Greater(t, count(box, "pids.peak"), hostThreads, out)
		require.LessOrEqual(t, count(box, "pids.peak"), count(box, "pids.max"))
		if exit, ok := err.(*bulkhead.ExitError); !ok || !exit.OutOfMemory { //nolint:errorlint // it is never wrapped
			require.Equal(t, context.Canceled, err)
			awaitScript(t, box, "[ $(cat /sys/fs/cgroup/pids.current) -lt 4 ]")
		}
	})

	t.Run("CPU spinner", func(t *testing.T) {
		spec := small
		spec.Limits.CPU = 0.25
		began := time.Now()
		box, _, err := abuse(t, spec, "while :; do :; done", func(box *bulkhead.Sandbox) bool {
			usage := usageOf(t, box)
			return usage.Throttled > time.Second && usage.CPU > time.Second
		})
		require.Equal(t, context.Canceled, err)
		// The allowance is for the time before the limit was set, and for the last period.
		require.Less(t, usageOf(t, box).CPU, time.Since(began)/4+500*time.Millisecond)
	})

	t.Run("disk filler", func(t *testing.T) {
		box, out, err := abuse(t, small, "dd if=/dev/zero of=/fill bs=1M; s=$?; sync; exit $s", nil)
		require.Equal(t, 1, exitOf(t, err).Code)
		require.Contains(t, out, "No space left on device")
		guest, err := box.GuestUsage(t.Context())
		require.NoError(t, err)
		require.InEpsilon(t, small.Disk, guest.DiskUsed, 0.25)
		var taken int64
		links, _ := filepath.Glob(vmmOf(box) + "/fd/*")
		for _, link := range links {
			var access, file syscall.Stat_t
			if syscall.Lstat(link, &access) == nil && syscall.Stat(link, &file) == nil && access.Mode&0o200 != 0 {
				taken += file.Blocks * 512
			}
		}
		require.Greater(t, taken, small.Disk/2)
		require.LessOrEqual(t, taken, small.Disk+mib)
		require.Equal(t, "room", sh(t, box, "rm /fill; echo room >/again; cat /again"))
	})

	t.Run("console filler", func(t *testing.T) {
		box := create(t, engine, small)
		err := box.Command(t.Context(), "sh", "-c", fmt.Sprintf("seq %d >/dev/console; echo b >/proc/sysrq-trigger", rounds(1200, 20000))).Run()
		require.ErrorIs(t, err, bulkhead.ErrGuestReset)
		require.Less(t, len(err.Error()), 4096)
	})
}

// The host's page cache counts against the VMM's memory limit.
func TestWritesPastTheMemoryLimitDoNotKillTheVMM(t *testing.T) {
	// The smallest guest has the lowest limit.
	spec := debian()
	spec.Memory = 64 * mib
	box := create(t, open(t, bulkhead.Config{}), spec)
	limit, err := strconv.Atoi(cgroupFileOf(t, box, "memory.max"))
	require.NoError(t, err)
	size := limit + rounds(16*mib, 256*mib)
	before := usageOf(t, box)
	sh(t, box, fmt.Sprintf("dd if=/dev/zero of=/fill bs=1M count=%d oflag=direct conv=fsync", size/mib))
	after := usageOf(t, box)
	require.Greater(t, after.CPU, before.CPU)
	require.Greater(t, after.Memory, before.Memory)
	require.LessOrEqual(t, after.MemoryPeak, uint64(limit))
	require.Positive(t, after.Threads)
	require.Regexp(t, `(?m)^high [1-9]`, cgroupFileOf(t, box, "memory.events"), "the VMM was never slowed")
	require.Contains(t, cgroupFileOf(t, box, "memory.events"), "oom_kill 0")
}

func TestDiskRatesHold(t *testing.T) {
	engine := open(t, bulkhead.Config{})
	for name, c := range map[string]struct {
		limits bulkhead.Limits
		dd     string
	}{
		"bytes":      {bulkhead.Limits{DiskBytes: mib}, "bs=256k count=17"},
		"operations": {bulkhead.Limits{DiskOps: 50}, "bs=4k count=201"},
	} {
		t.Run(name, func(t *testing.T) {
			spec := debian()
			spec.Limits = c.limits
			box := create(t, engine, spec)
			// dd's own figure leaves out its start. A limit can only make it longer.
			report := sh(t, box, "dd if=/dev/zero of=/file oflag=direct 2>&1 "+c.dd)
			_, tail, _ := strings.Cut(report, "copied, ")
			var seconds float64
			_, err := fmt.Sscan(tail, &seconds)
			require.NoError(t, err, report)
			require.Greater(t, seconds, 3.8)
		})
	}
}
