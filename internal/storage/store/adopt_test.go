package store

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestASuccessorLinksWhatItAdoptsAndDropsTheRest(t *testing.T) {
	dir := t.TempDir()
	open := func() *Store {
		s, err := Open(dir, "named")
		require.NoError(t, err)
		require.NoError(t, s.Reclaim(func(string, []string) error { return nil }))
		return s
	}
	first := open()
	commitSample(t, first, Suspended, "a")
	running, err := first.Load(Suspended, "a")
	require.NoError(t, err)
	require.NoError(t, first.Remove(Suspended, "a"))
	inVMM, err := Reader(running.RootDisk.file)
	require.NoError(t, err)
	defer inVMM.Close()
	first.KeepAnchors()
	running.Release()
	require.NoError(t, first.Close(false))

	second := open()
	defer second.Close(true)
	root, err := second.Adopt(int(inVMM.Fd()), "")
	require.NoError(t, err)
	require.NoError(t, second.Settle())
	left, err := second.names(scratchDir)
	require.NoError(t, err)
	require.Len(t, left, 1)

	_, err = second.link(root, dir+"/again")
	require.NoError(t, err)
	before, _ := inVMM.Stat()
	after, _ := os.Stat(dir + "/again")
	require.True(t, os.SameFile(before, after), "the root was copied")
	root.Release()
	require.NoFileExists(t, second.Path(scratchDir, left[0]))
}
