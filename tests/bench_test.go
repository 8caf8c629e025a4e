//go:build host

package tests

import (
	"bytes"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/bench"
)

// benchmark takes one sample of some groups. Without peers, nothing else is in PATH.
func benchmark(t *testing.T, peers bool, args ...string) (map[string]bench.Result, string) {
	state := t.TempDir()
	cmd := command(t, append([]string{"--state", state, "bench", "--samples=1", "--json"}, args...)...)
	if !peers {
		cmd.Env = append(cmd.Env, "PATH=")
	}
	got := finish(t, cmd)
	require.Zero(t, got.status, got.stderr)
	left, err := os.ReadDir(state)
	require.NoError(t, err)
	assert.Empty(t, left)

	var report bench.Report
	require.NoError(t, report.Pool(strings.NewReader(got.stdout)))
	if os.Getenv("BULKHEAD_EMULATED") != "" {
		assert.Contains(t, report.Machine.Clock, "not hardware")
	} else {
		assert.Equal(t, "wall clock", report.Machine.Clock)
	}
	results := map[string]bench.Result{}
	for _, r := range report.Results {
		results[r.Name] = r
		if !strings.Contains(r.Name, "/host/") {
			assert.Positive(t, r.Percentile(50), r.Name)
		}
	}
	return results, got.stdout
}

func names(all []bench.Series) (list []string) {
	for _, s := range all {
		list = append(list, s.Name)
	}
	return list
}

func TestBenchMeasuresAPeerOnTheSameGuest(t *testing.T) {
	require.NoError(t, exec.Command("modprobe", "-a", "vhost_vsock", "vhost_net").Run())
	results, saved := benchmark(t, true, sized("--only=^boot$", "--only=^(boot|network)$"))
	ours, theirs := results["boot/vmm=bulkhead"], results["boot/vmm=qemu"]
	assert.Equal(t, []string{"engine", "jail", "load", "kernel", "agent", "command"}, names(ours.Phases))
	assert.Equal(t, []string{"kernel", "agent", "command"}, names(theirs.Phases))
	require.Equal(t, []string{"exits", "guest-faults", "host-faults"}, names(ours.Counts))
	for _, count := range ours.Counts {
		assert.Greater(t, count.Samples[0], 100.0, count.Name)
	}
	if long() {
		assert.Contains(t, results, "network/in/vmm=bulkhead")
		assert.Contains(t, results, "network/out/vmm=qemu")
	}

	file := filepath.Join(t.TempDir(), "report.json")
	require.NoError(t, os.WriteFile(file, []byte(saved), 0o600))
	page, err := command(t, "bench", "--from", file, "--html").Output()
	require.NoError(t, err)
	assert.Equal(t, sized(1, 2), bytes.Count(page, []byte("<svg")))
}

// Most groups take minutes on an emulated host, and are left to "make soak".
func TestBenchMeasuresBulkheadAlone(t *testing.T) {
	only, want := "--only=^(command|stall)$", map[string]int{"command": 1, "stall": 9}
	if long() {
		only = "--only=^(command|stall|snapshot|throughput|cpu)$"
		maps.Copy(want, map[string]int{"snapshot": 3, "throughput": 4, "cpu": 4})
	}
	if rounds(0, 1) == 1 {
		only = "--only="
		maps.Copy(want, map[string]int{
			"boot": 2, "create": 5, "templates": 1, "disk": 4, "process": 3, "python": 4, "node": 4, "fork": 9, "rate": 2, "memory": 3, "density": 7, "network": 2, "gateway": 4,
		})
	}
	results, _ := benchmark(t, false, only, "--crowd=10", "--heap=2", "--python", debian().RootFS, "--node", debian().RootFS)
	figures := map[string]int{}
	for name := range results {
		group, _, _ := strings.Cut(name, "/")
		figures[group]++
	}
	assert.Equal(t, want, figures)
}
