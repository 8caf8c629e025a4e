//go:build host

package tests

import (
	"encoding/json"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/bench"
)

func TestExamplesRun(t *testing.T) {
	for name, want := range map[string]string{
		"embed": "Linux\n42\n",
		"fork":  "adding 1 passes: false\nadding 2 passes: true\nadding 3 passes: false\n",
	} {
		cmd := exec.CommandContext(t.Context(), fixture("examples/"+name))
		cmd.Env = append(os.Environ(), "BULKHEAD_STATE="+sharedState())
		assert.Equal(t, result{stdout: want}, finish(t, cmd), name)
	}
}

func TestBenchReportsSamplesAndItsClock(t *testing.T) {
	got := finish(t, command(t, "bench", "--only=^command$", "--samples=3", "--json"))
	require.Zero(t, got.status, got.stderr)
	var report bench.Report
	require.NoError(t, json.Unmarshal([]byte(got.stdout), &report))
	require.Len(t, report.Results, 1)
	assert.Len(t, report.Results[0].Samples, 3)
	assert.Positive(t, report.Results[0].Percentile(50))
	if os.Getenv("BULKHEAD_EMULATED") != "" {
		assert.Contains(t, report.Clock, "not hardware")
	} else {
		assert.Equal(t, "wall clock", report.Clock)
	}
}
