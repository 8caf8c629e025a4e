//go:build host

package tests

import (
	"bytes"
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

func TestColdBootsNeverFail(t *testing.T) {
	engine := open(t, bulkhead.Config{})
	for i := range rounds(2, 100) {
		box := create(t, engine, bulkhead.Spec{Cold: true, RootFS: asset("bench.erofs"), Memory: int64(64+i%2*64) * mib, CPUs: 1 + i%3%2})
		require.Equal(t, strconv.Itoa(i), output(t, box, "/echo", strconv.Itoa(i)))
		require.NoError(t, box.Close())
	}
}

func TestRuntimesMonitorsOversleepButCommandsDoNot(t *testing.T) {
	box := create(t, open(t, bulkhead.Config{}), bulkhead.Spec{})
	// This gives every thread of the agent the monitor's slack, as any may have inherited.
	before := sh(t, box, `cd /proc/1/task; for id in *; do read slack </proc/$id/timerslack_ns; echo $slack; echo 1000000 >/proc/$id/timerslack_ns; done`)
	require.Contains(t, before, "1000000")
	require.Equal(t, "50000", output(t, box, "cat", "/proc/self/timerslack_ns"))

	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", box.Info().PID))
	require.NoError(t, err)
	var onHost []string
	for _, thread := range threads {
		slack, err := os.ReadFile("/proc/" + thread.Name() + "/timerslack_ns")
		require.NoError(t, err)
		onHost = append(onHost, string(slack))
	}
	require.Contains(t, onHost, "10000000\n")
}

func TestLargeGuestUsesAllItsCPUsAndMemory(t *testing.T) {
	spec := debian()
	spec.Cold, spec.CPUs, spec.Memory = true, 4, 5*gib
	box := create(t, open(t, bulkhead.Config{}), spec)
	usage, err := box.GuestUsage(t.Context())
	require.NoError(t, err)
	require.InEpsilon(t, spec.Memory, usage.MemoryTotal, 0.03)

	// Each CPU marks pages with their own number, and checks them when all have.
	share := int64(rounds(8*mib, 1200*mib))
	out := output(t, box, "python3", "-Sc", `
import mmap, os, sys
size, (ready, tell), (wait, go) = int(sys.argv[1]), os.pipe(), os.pipe()
for cpu in range(4):
    if os.fork() == 0:
        os.close(go)
        os.sched_setaffinity(0, [cpu])
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        marks, own = memoryview(memory).cast("Q")[::512], range(cpu << 32, (cpu << 32) + size // 4096)
        for i, mark in enumerate(own):
            marks[i] = mark
        os.write(tell, b".")
        os.close(tell)
        os.read(wait, 1)
        on = open("/proc/self/stat").read().split()[38]
        os.write(1, f"{on}:{marks.tolist() == list(own)} ".encode())
        os._exit(0)
os.close(tell)
while os.read(ready, 1):
    pass
os.close(go)
for cpu in range(4):
    os.wait()
`, fmt.Sprint(share))
	require.ElementsMatch(t, []string{"0:True", "1:True", "2:True", "3:True"}, strings.Fields(out))
	host, err := box.Usage()
	require.NoError(t, err)
	require.Greater(t, max(host.MemoryPeak, host.Memory), uint64(4*share))
	// Linux takes pages from above the 32-bit hole first, so even a sample goes there.
	require.Regexp(t, `(?m)^100000000-1[0-9a-f]{8} : System RAM$`, output(t, box, "cat", "/proc/iomem"))
}

func TestRootsOfEachFormatBootAndStayUnchanged(t *testing.T) {
	tree, engine := t.TempDir(), open(t, bulkhead.Config{StateDir: t.TempDir()})
	// It has no /etc, /dev or shell, and a file where /proc belongs.
	require.NoError(t, exec.Command("cp", fixture("debian/bin/busybox"), tree).Run())
	require.NoError(t, os.WriteFile(filepath.Join(tree, "proc"), nil, 0o644))
	require.NoError(t, os.WriteFile(filepath.Join(tree, "file"), []byte("old\n"), 0o644))
	for name, script := range map[string]string{
		"ext4":     `/sbin/mkfs.ext4 -q -d "$0" "$1" 8M`,
		"squashfs": `mksquashfs "$0" "$1" -quiet`,
	} {
		t.Run(name, func(t *testing.T) {
			root := filepath.Join(t.TempDir(), "root")
			out, err := exec.Command("sh", "-c", script, tree, root).CombinedOutput()
			require.NoError(t, err, "%s", out)
			before := hostFile(t, root)
			box := create(t, engine, bulkhead.Spec{RootFS: root, Cold: true, Memory: 64 * mib})
			require.Equal(t, "old\nnew\n1", output(t, box, "/busybox", "sh", "-ec", "echo new >>/file; sync; cat /file /sys/block/vdb/ro"))
			require.NoError(t, box.Close())
			require.True(t, before == hostFile(t, root))
		})
	}
}

func TestBadKernelsRootsAndSizesAreNamed(t *testing.T) {
	p := newPlot(t)
	file := func(content []byte) string {
		path := filepath.Join(t.TempDir(), "file")
		require.NoError(t, os.WriteFile(path, content, 0o644))
		return path
	}
	kernel, err := os.ReadFile(asset("vmlinux"))
	require.NoError(t, err)
	root, err := os.ReadFile(asset("bench.erofs"))
	require.NoError(t, err)
	// Its first instruction is UD2.
	faulting := bytes.Clone(kernel)
	program, err := elf.NewFile(bytes.NewReader(kernel))
	require.NoError(t, err)
	for _, segment := range program.Progs {
		if at := program.Entry - segment.Paddr; segment.Type == elf.PT_LOAD && at < segment.Filesz {
			copy(faulting[segment.Off+at:], "\x0f\x0b")
		}
	}
	// Only its magic number and size are left.
	gutted := make([]byte, len(root))
	copy(gutted[1024:], root[1024:1024+40])

	for _, c := range []struct {
		name, asset, path string
		spec              bulkhead.Spec
		want              error
		text              string
	}{
		{name: "no kernel", asset: "vmlinux", path: "/missing", want: bulkhead.ErrKernel, text: "bulkhead setup"},
		{name: "empty kernel", asset: "vmlinux", path: file(nil), want: bulkhead.ErrKernel},
		{name: "foreign kernel", asset: "vmlinux", path: file(root), want: bulkhead.ErrKernel, text: "not a 64-bit ELF file"},
		{name: "cut kernel", asset: "vmlinux", path: file(kernel[:4*mib]), want: bulkhead.ErrKernel, text: "truncated"},
		{name: "faulting kernel", asset: "vmlinux", path: file(faulting), want: bulkhead.ErrTripleFault, text: "did not boot"},
		{name: "no agent", asset: "agent.erofs", path: file(root), want: bulkhead.ErrGuestPanic, text: `console ends:(?s).*\n  \| .*init /init failed`},
		{name: "no root", spec: bulkhead.Spec{RootFS: "/missing"}, want: os.ErrNotExist, text: "/missing"},
		{name: "folder", spec: bulkhead.Spec{RootFS: t.TempDir()}, want: bulkhead.ErrInvalid, text: "image import"},
		{name: "empty root", spec: bulkhead.Spec{RootFS: file(nil)}, want: bulkhead.ErrCorrupt},
		{name: "foreign root", spec: bulkhead.Spec{RootFS: asset("bulkhead-vmm")}, want: bulkhead.ErrCorrupt, text: "not an EROFS, ext4 or SquashFS"},
		{name: "cut root", spec: bulkhead.Spec{RootFS: file(root[:len(root)/2])}, want: bulkhead.ErrCorrupt, text: "its erofs file system has"},
		{name: "gutted root", spec: bulkhead.Spec{RootFS: file(gutted)}, text: `not a sound erofs file system.*console ends:(?s).*\n  \| .*erofs`},
		{name: "CPUs", spec: bulkhead.Spec{CPUs: 33}, want: bulkhead.ErrInvalid, text: "1 to 32"},
		{name: "little memory", spec: bulkhead.Spec{Memory: mib}, want: bulkhead.ErrInvalid, text: "from 64 MiB to 512 GiB"},
		{name: "much memory", spec: bulkhead.Spec{Memory: 1 << 50}, want: bulkhead.ErrInvalid, text: "from 64 MiB to 512 GiB"},
		{name: "odd disk", spec: bulkhead.Spec{Disk: gib + 1}, want: bulkhead.ErrInvalid, text: "whole number of MiB"},
	} {
		t.Run(c.name, func(t *testing.T) {
			config := p.config()
			config.AssetsDir = t.TempDir()
			for _, name := range []string{"bulkhead-vmm", "bulkhead-gateway", "vmlinux", "agent.erofs", "root.erofs"} {
				target := asset(name)
				if name == c.asset {
					target = c.path
				}
				require.NoError(t, os.Symlink(target, filepath.Join(config.AssetsDir, name)))
			}
			if c.spec.Memory == 0 {
				c.spec.Memory = 64 * mib
			}
			_, err := open(t, config).Create(t.Context(), c.spec)
			require.Error(t, err)
			if c.want != nil {
				require.ErrorIs(t, err, c.want)
			}
			require.Regexp(t, c.text, err.Error())
			require.Empty(t, p.survey().Cgroups)
		})
	}
}
