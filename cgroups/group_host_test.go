//go:build host

package cgroups

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// engine does as Bulkhead would below the parent args[0]: it makes the group
// args[1], starts a process in it, prints its path and stays.
func engine(args []string) error {
	p, err := Open(args[0])
	if err != nil {
		return err
	}
	g, err := p.Create(args[1], Limits{CPU: 0.5, Memory: 64 * mib, Pids: 16})
	if err != nil {
		return err
	}
	if err := inside(g.File(), exec.Command("sleep", "3600")).Start(); err != nil {
		return err
	}
	fmt.Println(g.Path())
	return echo()
}

// checkEngineGroup looks at what engine made.
func checkEngineGroup(t *testing.T, dir string) {
	t.Helper()
	for name, want := range map[string]string{"cpu.max": "50000 100000", "memory.max": "67108864", "pids.max": "16", "pids.current": "1"} {
		assert.Equal(t, want, read(t, dir+"/"+name), name)
	}
}

func TestHostGroupIsReclaimedAfterItsMakerIsKilled(t *testing.T) {
	top := subtree(t)
	maker := start(t, subtree(t), role("engine", spelt(top), "box"))
	dir := maker.line()
	assert.Equal(t, must(Open(spelt(top))).Path("box"), dir)
	require.NoError(t, maker.Process.Kill())
	require.Error(t, maker.Wait())
	checkEngineGroup(t, dir)

	// Several processes may find the same leftovers.
	var groups []*Group
	for range 4 {
		groups = append(groups, must(Reopen(dir)))
	}
	assert.EqualValues(t, 1, must(groups[0].Usage()).Pids)
	straggler := start(t, groups[0].File(), role("echo"))
	straggler.answers()
	var all sync.WaitGroup
	for _, g := range groups {
		all.Go(func() { assert.NoError(t, g.Remove()) })
	}
	all.Wait()
	require.NoDirExists(t, dir)
	assert.EqualError(t, straggler.Wait(), "signal: killed")

	_, err := Reopen(dir)
	assert.ErrorIs(t, err, fs.ErrNotExist)
	_, err = groups[0].Usage()
	assert.ErrorIs(t, err, fs.ErrNotExist)
}

func TestHostOldHandleLeavesANewGroupOfTheSameNameAlone(t *testing.T) {
	p := newParent(t)
	first := create(t, p, "box", Limits{})
	_, err := p.Create("box", Limits{})
	require.ErrorIs(t, err, fs.ErrExist)
	stale := must(Reopen(first.Path()))
	require.NoError(t, first.Remove())

	second := create(t, p, "box", Limits{})
	for _, old := range []*Group{first, stale} {
		_, err = old.Usage()
		assert.ErrorIs(t, err, fs.ErrNotExist)
		assert.NoError(t, old.Remove())
		require.DirExists(t, second.Path())
	}
}

func TestHostGroupsLeaveNothingBehind(t *testing.T) {
	p := newParent(t)
	descriptors := len(must(os.ReadDir("/proc/self/fd")))
	var all sync.WaitGroup
	for i := range 20 {
		all.Go(func() {
			_, err := p.Create(fmt.Sprint("bad", i), Limits{CPU: -1})
			assert.Error(t, err)
			g, err := p.Create(fmt.Sprint("good", i), Limits{CPU: 1, Memory: mib, Pids: 1})
			if assert.NoError(t, err) {
				_, err = g.Usage()
				assert.NoError(t, err)
				assert.NoError(t, g.Remove())
			}
		})
	}
	all.Wait()
	assert.Contains(t, read(t, p.dir+"/cgroup.stat"), "nr_descendants 0\n")
	assert.Len(t, must(os.ReadDir("/proc/self/fd")), descriptors)
}
