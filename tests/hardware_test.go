//go:build host

package tests

import (
	"bufio"
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// This is what every kind of host runs, so it changes no setting and does little.
func TestShortLife(t *testing.T) {
	ctx := t.Context()
	engine, err := bulkhead.Open(bulkhead.Config{StateDir: sharedState(), AssetsDir: asset("")})
	require.NoError(t, err)
	defer func() { require.NoError(t, engine.Close()) }()
	parent, err := engine.Create(ctx, bulkhead.Spec{})
	require.NoError(t, err)
	assert.Equal(t, "Linux", sh(t, parent, "uname; echo first >/file"))

	box := snapFork(t, parent, 1)[0]
	saved := snapTake(t, engine, box)
	snapWrite(t, box, "file", "second")
	require.NoError(t, box.Suspend(ctx))
	require.NoError(t, box.Resume(ctx))
	assert.Equal(t, "second", snapRead(t, box, "file"))
	require.NoError(t, box.Rollback(ctx, saved))
	assert.Equal(t, "first", output(t, box, "cat", "/file"))
	assert.Equal(t, "first", snapRead(t, parent, "file"))
}

func cpuFlags(cpuinfo string) []string {
	return strings.Fields(regexp.MustCompile(`(?m)^flags\s*:(.*)`).FindStringSubmatch(cpuinfo)[1])
}

func TestGuestGetsItsCPUModel(t *testing.T) {
	host := cpuFlags(hostFile(t, "/proc/cpuinfo"))
	engine := open(t, bulkhead.Config{CPUModel: "V2"})
	box := create(t, engine, bulkhead.Spec{CPUModel: "host", CPUs: 2, Cold: true})
	flags := cpuFlags(snapRead(t, box, "proc/cpuinfo"))
	assert.Equal(t, slices.Contains(host, "avx2"), slices.Contains(flags, "avx2"))
	for _, name := range []string{"rdseed", "mpx", "rtm", "3dnow", "dts", "vmx", "svm"} {
		assert.NotContains(t, flags, name)
	}
	assert.Contains(t, output(t, box, "dmesg"), "PV spinlocks enabled")

	_, err := engine.Create(t.Context(), bulkhead.Spec{Snapshot: snapTake(t, engine, box), CPUModel: "v3"})
	assert.ErrorIs(t, err, bulkhead.ErrInvalid)
	assert.ErrorContains(t, err, "has host, which cannot change")
	_, err = engine.Create(t.Context(), bulkhead.Spec{CPUModel: "pentium"})
	assert.ErrorIs(t, err, bulkhead.ErrInvalid)

	// The engine's model is for the rest. QEMU's host has no cx16, and so not even that level.
	box, err = engine.Create(t.Context(), bulkhead.Spec{Memory: 128 * mib})
	if !slices.Contains(host, "cx16") {
		assert.ErrorIs(t, err, bulkhead.ErrCPU)
		assert.ErrorContains(t, err, "cx16, of x86-64-v2")
		return
	}
	require.NoError(t, err)
	fork := snapFork(t, box, 1)[0]
	assert.Equal(t, "x86-64-v2", fork.Info().CPUModel)
	flags = cpuFlags(snapRead(t, fork, "proc/cpuinfo"))
	assert.Contains(t, flags, "sse4_2")
	assert.NotContains(t, flags, "avx")
}

func TestSnapshotOfAnotherPlatformIsRefusedAndKept(t *testing.T) {
	engine := open(t, bulkhead.Config{})
	name := snapTake(t, engine, create(t, engine, bulkhead.Spec{}))
	path := filepath.Join(sharedState(), "snapshots", name, "manifest.json")
	assert.Contains(t, hostFile(t, path), `"arch":"amd64","page_size":4096`)
	for want, platform := range map[string]store.Platform{`"arm64"`: {Arch: "arm64"}, "65536": {PageSize: 65536}, "": {}} {
		var manifest store.Manifest
		require.NoError(t, store.ReadRecord(path, &manifest))
		manifest.Shape.Platform = platform
		data, err := store.EncodeRecord(manifest)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(path, data, 0o600))

		_, err = engine.Snapshot(name)
		require.NoError(t, err)
		if _, err = engine.Create(t.Context(), bulkhead.Spec{Snapshot: name}); want == "" {
			assert.NoError(t, err, "a record that names no platform is of this one")
		} else {
			assert.ErrorIs(t, err, bulkhead.ErrCPU)
			assert.ErrorContains(t, err, want)
		}
	}
}

// weigh returns a process's threads, and in KiB the memory that it has written apart from a guest's.
func weigh(t *testing.T, pid int) (threads, memory int) {
	t.Helper()
	mappings := regexp.MustCompile(`(?s)Private_Dirty: +(\d+) kB.*?VmFlags:([^\n]*)`).FindAllStringSubmatch(hostFile(t, fmt.Sprintf("/proc/%d/smaps", pid)), -1)
	for _, m := range mappings {
		if size, _ := strconv.Atoi(m[1]); !strings.Contains(m[2], " nr") { // only a guest's memory is not reserved
			memory += size
		}
	}
	return len(snapList(t, fmt.Sprintf("/proc/%d/task", pid))), memory
}

func TestVMMIsTheSameOnOneCPUAndOn768(t *testing.T) {
	var told bytes.Buffer
	control := exec.CommandContext(t.Context(), "nproc")
	control.Stdout = &told
	startOnCPUs(t, control, 768)
	require.NoError(t, control.Wait())
	require.Equal(t, "768\n", told.String())

	p := newPlot(t)
	snapOwnState(t, p.state)
	var threads, memory [2]int
	for i, cpus := range []int{1, 768} {
		cmd := p.run("sh", "-c", "echo ready; read line; exit 0")
		cmd.Stderr = os.Stderr
		in, err := cmd.StdinPipe()
		require.NoError(t, err)
		out, err := cmd.StdoutPipe()
		require.NoError(t, err)
		startOnCPUs(t, cmd, cpus)
		require.True(t, bufio.NewScanner(out).Scan(), "the sandbox did not start")
		threads[i], memory[i] = weigh(t, p.processes()[0])
		engineThreads, engineMemory := weigh(t, cmd.Process.Pid)
		t.Logf("on %d CPUs the VMM has %d threads and %d KiB, and the command %d and %d", cpus, threads[i], memory[i], engineThreads, engineMemory)
		assert.Less(t, engineThreads, 32)
		require.NoError(t, in.Close())
		require.NoError(t, cmd.Wait())
	}
	// The runtime makes a thread whenever all others are busy, so runs differ a little.
	assert.InDelta(t, threads[0], threads[1], 3)
	assert.InDelta(t, memory[0], memory[1], 512)
}

func TestSandboxesGetWholeCoresWhereThereIsSMT(t *testing.T) {
	engine := open(t, bulkhead.Config{})
	first := create(t, engine, bulkhead.Spec{})
	boxes := []*bulkhead.Sandbox{first, snapFork(t, first, 1)[0]}
	own, err := coreCookie(0)
	if err != nil {
		if strings.Contains(os.Getenv("BULKHEAD_TEST_HOST"), "--smt") {
			// Debian's kernels are built without it. With no assets, doctor stops before its trial.
			t.Setenv("BULKHEAD_ASSETS", t.TempDir())
			assert.Contains(t, reported(t, finish(t, command(t, "doctor", "--json")))["SMT"].Warning, "without CONFIG_SCHED_CORE")
		}
		assert.Equal(t, "ran", output(t, boxes[1], "echo", "ran"), "a host without it runs sandboxes all the same")
		return
	}
	owners := map[uint64]string{own: "the engine"}
	for _, box := range boxes {
		cookie, err := coreCookie(box.Info().PID)
		require.NoError(t, err)
		require.NotContains(t, owners, cookie)
		owners[cookie] = box.ID()
		for _, task := range snapList(t, vmmOf(box), "task") {
			thread, _ := strconv.Atoi(filepath.Base(task))
			theirs, err := coreCookie(thread)
			require.NoError(t, err)
			assert.Equal(t, cookie, theirs, hostFile(t, task+"/comm"))
		}
	}
	shared, err := coreCookie(create(t, open(t, bulkhead.Config{NoCoreScheduling: true}), bulkhead.Spec{}).Info().PID)
	require.NoError(t, err)
	assert.Equal(t, own, shared)
}
