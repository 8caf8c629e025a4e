//go:build host

package tests

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/sys/assets"
	"github.com/bulkhead-vm/bulkhead/verify"
)

// repeatedChecks are slow, and left to "make test-full". Each has the test that tries
// the same guard in a real guest.
var repeatedChecks = map[string]func(*testing.T){
	"host/root-disk":           TestRootsOfEachFormatBootAndStayUnchanged,
	"host/panic":               TestGuestThatDiesNamesTheCause,
	"host/reboot":              TestGuestThatDiesNamesTheCause,
	"neighbours/volume-writer": TestVolumeHasOneWriterOrManyReaders,
	"forks/memory-to-sibling":  TestForksCarryOnApart,
	"forks/disk-to-parent":     TestForksCarryOnApart,
	"forks/randomness":         TestCopiesAreRenewedBeforeUserCodeRuns,
	"forks/identity":           TestCopiesAreRenewedBeforeUserCodeRuns,
	"forks/clock":              TestCopiesAreRenewedBeforeUserCodeRuns,
	"forks/writable-volume":    TestVolumesAndCopies,
	"leftovers/killed-engine":  TestKillsAtRandomPointsLeaveNothing,
	"leftovers/reclaimed":      TestKillsAtRandomPointsLeaveNothing,
	"limits/cpu":               TestGreedyGuestsStayInTheirLimits,
	"limits/memory":            TestGreedyGuestsStayInTheirLimits,
	"limits/disk-space":        TestGreedyGuestsStayInTheirLimits,
	"limits/disk-bytes":        TestDiskRatesHold,
	"limits/disk-operations":   TestDiskRatesHold,
	"limits/timeout":           TestCommandEndsAsItIsTold,
	"secrets/memory":           TestNetworkSecretsStayOutside,
	"secrets/snapshot":         TestNetworkSecretsStayOutside,
	"secrets/audit":            TestNetworkSecretsStayOutside,
}

// verifyAreas requires the checks of some areas to hold, and to leave nothing behind.
func verifyAreas(t *testing.T, areas []string) {
	listed, err := verify.List(verify.Options{Areas: areas})
	require.NoError(t, err)
	var checks []string
	for _, r := range listed.Results {
		if long() || repeatedChecks[r.Name] == nil {
			checks = append(checks, r.Name)
		}
	}

	p := newPlot(t)
	before := p.survey()
	got := finish(t, command(t, "verify", "--json", "--state", p.state, "--cgroup-parent", p.cgroup,
		"--area", strings.Join(areas, ","), "--only", "^("+strings.Join(checks, "|")+")$"))
	var report verify.Report
	require.NoError(t, json.Unmarshal([]byte(got.stdout), &report), got.stderr)
	require.Len(t, report.Results, len(checks))
	for _, r := range report.Results {
		t.Logf("%5.1fs %s", r.Seconds, r.Name)
		assert.Equal(t, verify.Held, r.Verdict, "%s: %s", r.Name, r.Detail)
	}
	assert.Zero(t, got.status)
	assert.Equal(t, before, p.survey())
}

// The areas are in three parts, so that several hosts can share them.
func verifyPart(n int) []string {
	return slices.Collect(slices.Chunk(verify.Areas(), (len(verify.Areas())+2)/3))[n]
}

func TestVerifyFirstAreas(t *testing.T)  { verifyAreas(t, verifyPart(0)) }
func TestVerifyMiddleAreas(t *testing.T) { verifyAreas(t, verifyPart(1)) }
func TestVerifyLastAreas(t *testing.T)   { verifyAreas(t, verifyPart(2)) }

func TestVerifyFailsAndCleansUp(t *testing.T) {
	p := newPlot(t)
	args := []string{"verify", "--state", p.state, "--cgroup-parent", p.cgroup}
	before := p.survey()

	t.Run("when a layer is off", func(t *testing.T) {
		got := finish(t, command(t, append(args, "--no-cgroups", "--only=limits/vmm-memory|jail/vmm-root")...))
		assert.Equal(t, 1, got.status, got.stderr)
		assert.Regexp(t, `(?s)jail/vmm-root +held.*limits/vmm-memory +BREACHED`, got.stdout)
	})
	t.Run("when a check cannot run", func(t *testing.T) {
		cmd := command(t, append(args, "--junit", "--only=forks/clock")...)
		noKernel := t.TempDir()
		require.NoError(t, os.Symlink(asset(assets.Daemon), filepath.Join(noKernel, assets.Daemon)))
		cmd.Env = append(cmd.Env, "BULKHEAD_ASSETS="+noKernel)
		got := finish(t, cmd)
		assert.Equal(t, 1, got.status, got.stderr)
		assert.Contains(t, got.stdout, `tests="1" failures="0" errors="1"`)
	})
	t.Run("when it is interrupted", func(t *testing.T) {
		cmd := command(t, append(args, "--area=api")...)
		cmd.Stderr = os.Stderr
		require.NoError(t, cmd.Start())
		awaitHost(t, func() bool { return len(p.processes()) > 0 })
		require.NoError(t, cmd.Process.Signal(syscall.SIGINT))
		require.EqualError(t, cmd.Wait(), "exit status 130")
	})
	assert.Equal(t, before, p.survey())
}
