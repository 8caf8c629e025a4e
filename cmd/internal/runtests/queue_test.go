package main

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLumpsGoFirstAndSlotsKeepTheirHosts(t *testing.T) {
	other := place{emulated, "--linux 6.1"}
	q := newQueue([]*job{
		{name: "short", place: usualHost, expected: 1},
		{name: "long", place: usualHost, expected: 90},
		{name: "middle", place: usualHost, expected: 9},
		{name: "small native", expected: 2},
		{name: "large native", expected: 7},
		{name: "other 3", place: other, expected: 3},
		{name: "other 5", place: other, expected: 5},
	})
	var last [2]place
	for _, turn := range []struct {
		slot int
		want string
	}{{0, "other 5"}, {1, "large native"}, {1, "small native"}, {1, "long"}, {1, "middle"}, {0, "other 3"}, {0, "short"}} {
		j := q.next(last[turn.slot])
		require.Equal(t, turn.want, j.name)
		last[turn.slot] = j.place
	}
	assert.Nil(t, q.next(usualHost))
}

func TestASlotWithNothingElseHelpsOnAnUnusualHost(t *testing.T) {
	other := place{emulated, "--linux 6.1"}
	q := newQueue([]*job{{name: "second", place: other, expected: 1}, {name: "first", place: other, expected: 2}})
	assert.Equal(t, "first", q.next(place{}).name)
	assert.Equal(t, "second", q.next(place{}).name)
}

func TestTimesAreKeptAcrossNarrowRuns(t *testing.T) {
	path := filepath.Join(t.TempDir(), "times")
	require.NoError(t, os.WriteFile(path, []byte("damaged"), 0o644))
	require.NoError(t, times{"a": 1, "b": 2}.save(path))
	require.NoError(t, times{"b": 2.5}.save(path))
	kept := loadTimes(path)
	assert.Equal(t, time.Second, kept.expect(&job{name: "a"}))
	assert.Equal(t, 2500*time.Millisecond, kept.expect(&job{name: "b"}))
	assert.Greater(t, kept.expect(&job{name: "./tests TestVerifyNew", place: usualHost}), kept.expect(&job{name: "./tests TestNew", place: usualHost}))
}
