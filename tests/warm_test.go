//go:build host

package tests

import (
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

func TestASpareIsReadyForAWarmedSnapshot(t *testing.T) {
	p := newPlot(t)
	config := p.config()
	config.Spares = 1
	engine := open(t, config)
	box := create(t, engine, bulkhead.Spec{Cold: true})
	sh(t, box, "echo in memory >/dev/shm/note")
	_, err := box.Snapshot(t.Context(), bulkhead.SnapshotOptions{Name: "warm"})
	require.NoError(t, err)
	require.NoError(t, box.Close())

	spec := bulkhead.Spec{Snapshot: "warm"}
	mapsIt := func(pid int) bool {
		return strings.Contains(hostFile(t, "/proc/"+strconv.Itoa(pid)+"/maps"), "/snapshots/warm/memory-")
	}
	require.NoError(t, engine.Warm(t.Context(), spec))
	spares := p.processes()
	require.Len(t, spares, 1)
	assert.True(t, mapsIt(spares[0]))

	copied := create(t, engine, spec)
	assert.Equal(t, spares[0], copied.Info().PID)
	assert.Equal(t, "in memory", sh(t, copied, "cat /dev/shm/note"))
	require.NoError(t, copied.Close())
	require.NoError(t, engine.RemoveSnapshot("warm"))
	assert.False(t, slices.ContainsFunc(p.processes(), func(pid int) bool {
		return strings.Contains(hostFile(t, "/proc/"+strconv.Itoa(pid)+"/maps"), "/memory-")
	}))
}
