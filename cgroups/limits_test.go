package cgroups

import (
	"io/fs"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLimitsAreSpeltForTheKernel(t *testing.T) {
	got, err := Limits{IO: IOLimits{Path: "unused"}}.settings()
	require.NoError(t, err)
	assert.Equal(t, unlimited, got)

	got, err = Limits{CPU: 0.29, Memory: 2 << 30, MemoryHigh: 1 << 30, Pids: 7}.settings()
	require.NoError(t, err)
	assert.Equal(t, settings{cpu: "29000 100000", high: "1073741824", memory: "2147483648", swap: "0", pids: "7"}, got)
}

func TestBadLimitsAreRefused(t *testing.T) {
	for want, all := range map[string][]Limits{
		"CPU limit":       {{CPU: -1}, {CPU: 0.009}, {CPU: maxCPU + 1}, {CPU: math.NaN()}, {CPU: math.Inf(1)}},
		"negative":        {{Memory: -1}, {MemoryHigh: -1}},
		"above Memory":    {{Memory: 1, MemoryHigh: 2}},
		"processes":       {{Pids: -1}, {Pids: maxPids + 1}},
		"I/O rate":        {{IO: IOLimits{ReadBytes: 1}}, {IO: IOLimits{WriteOps: -1}}},
		"find the disk":   {{IO: IOLimits{ReadOps: 2}}},
		"no block device": {{IO: IOLimits{Path: "/proc", ReadOps: 2}}},
	} {
		for _, limits := range all {
			_, err := limits.settings()
			assert.ErrorContains(t, err, want, "%+v", limits)
		}
	}
}

func TestBadNamesAreRefused(t *testing.T) {
	p := &Parent{dir: t.TempDir()}
	for _, name := range []string{"", ".", "..", "a/b", "cgroup.kill", "a\n", "é", strings.Repeat("a", maxNameLength+1)} {
		_, err := p.Create(name, Limits{})
		assert.ErrorContains(t, err, "letters, digits", "%q", name)
	}
}

func TestReopenRefusesPathsThatCreateCannotHaveMade(t *testing.T) {
	for _, dir := range []string{
		"", mountpoint, mountpoint + "/system.slice", mountpoint + "/a/b", mountpoint + "/bulkhead-jails",
		mountpoint + "/bulkhead-jails/", mountpoint + "/bulkhead-jails/..", mountpoint + "/bulkhead-jails/a/b",
		mountpoint + "/../bulkhead-jails/a", mountpoint + "2/bulkhead-jails/a", "/tmp/bulkhead-jails/a", "bulkhead-jails/a",
	} {
		_, err := Reopen(dir)
		assert.ErrorIs(t, err, ErrNotOurs, "%q", dir)
	}
	_, err := Reopen(mountpoint + "/never-made/bulkhead-jails/a")
	assert.ErrorIs(t, err, fs.ErrNotExist)
}
