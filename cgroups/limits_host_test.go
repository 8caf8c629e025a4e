//go:build host

package cgroups

import (
	"encoding/binary"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const mib = 1 << 20

// limited makes a group, and checks at the end that its neighbour still answers.
func limited(t *testing.T, limits Limits) *Group {
	p := newParent(t)
	neighbour := start(t, create(t, p, "neighbour", Limits{Memory: 64 * mib, Pids: 32}).File(), role("echo"))
	neighbour.answers()
	g := create(t, p, "limited", limits)
	t.Cleanup(neighbour.answers)
	return g
}

func spin([]string) error {
	for n := uint64(1); n != 0; n++ {
	}
	return nil
}

func TestHostCPULimitHolds(t *testing.T) {
	for cpus, want := range map[float64]string{0.1: "10000 100000", 0.35: "35000 100000"} {
		t.Run(fmt.Sprint(cpus), func(t *testing.T) {
			g := limited(t, Limits{CPU: cpus})
			assert.Equal(t, want, read(t, g.Path()+"/cpu.max"))
			began := time.Now()
			start(t, g.File(), role("spin"))
			// A late tick can overdraw a period, and the next ones pay it back.
			// So one look can find too much used, but not every look.
			var u Usage
			require.Eventually(t, func() bool {
				u = must(g.Usage())
				return u.ThrottledPeriods >= 15 && u.CPU.Seconds() <= cpus*(time.Since(began).Seconds()+0.2)
			}, patience, 50*time.Millisecond)
			t.Logf("%v of CPU in %v", u.CPU, time.Since(began))
			assert.GreaterOrEqual(t, u.CPU.Seconds(), 10*0.1*cpus, "a throttled period has used its quota")
			assert.Positive(t, u.Throttled)
		})
	}
}

func hog(args []string) error {
	memory := must(unix.Mmap(-1, 0, number(args[0]), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	for i := 0; i < len(memory); i += 4096 {
		memory[i] = 1
	}
	return echo()
}

func TestHostMemoryLimitHolds(t *testing.T) {
	const limit = 32 * mib
	g := limited(t, Limits{Memory: limit})
	assert.Equal(t, "0", read(t, g.Path()+"/memory.swap.max"))
	assert.EqualError(t, inside(g.File(), role("hog", 2*limit)).Run(), "signal: killed")
	u := must(g.Usage())
	assert.Positive(t, u.OOMKills)
	// The kernel lets a dying process go a little over.
	assert.InDelta(t, limit, u.MemoryPeak, mib)

	require.NoError(t, g.Set(Limits{Memory: 4 * limit}))
	start(t, g.File(), role("hog", 2*limit)).answers()
	after := must(g.Usage())
	assert.Greater(t, after.Memory, uint64(2*limit))
	assert.Equal(t, u.OOMKills, after.OOMKills)
}

func fill(args []string) error {
	f, block := must(os.Create(args[0])), make([]byte, mib)
	for range number(args[1]) / mib {
		must(f.Write(block))
	}
	return f.Sync()
}

func TestHostPageCacheIsReclaimedInsteadOfKilling(t *testing.T) {
	const limit = 32 * mib
	g := limited(t, Limits{Memory: limit, MemoryHigh: limit * 3 / 4})
	out, err := inside(g.File(), role("fill", onDisk(t), 2*limit)).CombinedOutput()
	require.NoError(t, err, "%s", out)
	u := must(g.Usage())
	assert.Less(t, u.MemoryPeak, uint64(limit))
	assert.GreaterOrEqual(t, u.WriteBytes, uint64(2*limit))
}

func TestHostPidsLimitHolds(t *testing.T) {
	const limit = 8
	forks := func() *exec.Cmd {
		return exec.Command("dash", "-c", `n=0; while [ $n -lt 16 ]; do sleep 3600 & n=$((n + 1)); done`)
	}
	g := limited(t, Limits{Pids: limit})
	require.Error(t, inside(g.File(), forks()).Run())
	assert.EqualValues(t, limit-1, must(g.Usage()).Pids, "all but the shell")

	require.NoError(t, g.Set(Limits{}))
	require.NoError(t, inside(g.File(), forks()).Run())
	assert.EqualValues(t, limit-1+16, must(g.Usage()).Pids)
}

// onDisk names a new file on the emulated host's disk.
func onDisk(t *testing.T) string {
	f := must(os.CreateTemp("/scratch", "cgroups"))
	t.Cleanup(func() { require.NoError(t, os.Remove(f.Name())) })
	require.NoError(t, f.Close())
	return f.Name()
}

// direct reads or writes past the page cache, and prints how long that took.
func direct(args []string) error {
	f := must(os.OpenFile(args[0], os.O_RDWR|unix.O_DIRECT, 0))
	transfer := map[string]func([]byte) (int, error){"read": f.Read, "write": f.Write}[args[1]]
	block := must(unix.Mmap(-1, 0, number(args[3]), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	began := time.Now()
	for range number(args[2]) {
		must(transfer(block))
	}
	fmt.Print(int(time.Since(began)))
	return nil
}

func TestHostIOLimitsHold(t *testing.T) {
	// Each rate allows half of this work in a second.
	const ops, size = 40, 32 << 10
	file := onDisk(t)
	require.NoError(t, fill([]string{file, fmt.Sprint(2 * mib)}))
	for name, limits := range map[string]IOLimits{
		"read bytes":  {ReadBytes: ops * size / 2},
		"write bytes": {WriteBytes: ops * size / 2},
		"read ops":    {ReadOps: ops / 2},
		"write ops":   {WriteOps: ops / 2},
	} {
		t.Run(name, func(t *testing.T) {
			limits.Path = file
			g := limited(t, Limits{IO: limits})
			way, _, _ := strings.Cut(name, " ")
			out, err := inside(g.File(), role("direct", file, way, ops, size)).CombinedOutput()
			require.NoError(t, err, "%s", out)
			took := time.Duration(number(string(out)))
			t.Log(took)
			// The kernel grants a slice of 100 ms in advance.
			assert.Greater(t, took, 1700*time.Millisecond)

			u := must(g.Usage())
			bytes, count := u.ReadBytes, u.ReadOps
			if way == "write" {
				bytes, count = u.WriteBytes, u.WriteOps
			}
			assert.GreaterOrEqual(t, bytes, uint64(ops*size))
			assert.GreaterOrEqual(t, count, uint64(ops))
		})
	}
}

// partitionedDisk returns a loop device that has one partition.
func partitionedDisk(t *testing.T) string {
	image := make([]byte, 2*mib)
	const entry = 446 // the first of a master boot record
	image[entry+4], image[510], image[511] = 0x83, 0x55, 0xaa
	binary.LittleEndian.PutUint32(image[entry+8:], 2048)
	binary.LittleEndian.PutUint32(image[entry+12:], 2048)
	file := onDisk(t)
	require.NoError(t, os.WriteFile(file, image, 0o600))
	require.NoError(t, exec.Command("modprobe", "loop").Run())
	disk := strings.TrimSpace(string(must(exec.Command("losetup", "--find", "--show", "--partscan", file).Output())))
	t.Cleanup(func() { require.NoError(t, exec.Command("losetup", "--detach", disk).Run()) })
	return disk
}

func TestHostSetReplacesEveryLimit(t *testing.T) {
	disk := partitionedDisk(t)
	want := read(t, "/sys/block"+strings.TrimPrefix(disk, "/dev")+"/dev") + " rbps=2 wbps=3 riops=4 wiops=5"
	g := create(t, newParent(t), "box", Limits{CPU: 2.5, Memory: 8 * mib, MemoryHigh: 4 * mib, Pids: 9, IO: IOLimits{Path: "/scratch", ReadOps: 7}})
	files := func() (all []string) {
		for _, name := range []string{"cpu.max", "memory.max", "memory.high", "memory.swap.max", "pids.max", "io.max"} {
			all = append(all, read(t, g.Path()+"/"+name))
		}
		return all
	}
	before := files()
	assert.Equal(t, []string{"250000 100000", "8388608", "4194304", "0", "9"}, before[:5])
	require.ErrorIs(t, g.Set(Limits{Pids: 1, IO: IOLimits{Path: "/dev/shm", ReadOps: 2}}), ErrNoDisk)
	assert.Equal(t, before, files(), "a refusal changes nothing")

	require.NoError(t, g.Set(Limits{CPU: maxCPU, Pids: maxPids, IO: IOLimits{disk + "p1", 2, 3, 4, 5}}))
	assert.Equal(t, []string{"6553600000 100000", "max", "max", "max", "4194304", want}, files())

	again := must(Reopen(g.Path()))
	require.NoError(t, again.Set(Limits{}))
	assert.Equal(t, []string{"max 100000", "max", "max", "max", "max", ""}, files())
	require.NoError(t, again.Close())
	assert.ErrorIs(t, again.Set(Limits{}), fs.ErrClosed)
}
