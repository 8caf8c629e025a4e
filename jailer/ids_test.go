package jailer

import (
	"math"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestEachIDIsGivenOutOnceUntilItIsClosed(t *testing.T) {
	lock, r := t.TempDir()+"/lock", IDRange{First: 2_000_000_000, Count: 3}
	held := map[uint32]*ID{}
	for range r.Count {
		id, err := acquireID(lock, r)
		require.NoError(t, err)
		defer id.Close()
		held[id.Value()] = id
	}
	for n := range r.Count {
		require.Contains(t, held, r.First+n)
	}
	_, err := acquireID(lock, r)
	require.ErrorIs(t, err, ErrNoFreeID)

	require.NoError(t, held[r.First+1].Close())
	require.NoError(t, held[r.First+1].Close())
	id, err := acquireID(lock, r)
	require.NoError(t, err)
	defer id.Close()
	assert.Equal(t, r.First+1, id.Value())
}

func TestBadIDRangesAreRefused(t *testing.T) {
	for want, r := range map[string]IDRange{
		"is empty":        {First: 5},
		"includes root":   {Count: 5},
		"includes nobody": {First: 65000, Count: 535},
		"must end by":     {First: math.MaxUint32, Count: 2},
	} {
		_, err := acquireID(t.TempDir()+"/lock", r)
		assert.ErrorContains(t, err, want)
	}
}

func TestLockFileMayNotBeALink(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.Symlink(dir+"/other", dir+"/lock"))
	_, err := acquireID(dir+"/lock", IDRange{})
	assert.ErrorIs(t, err, unix.ELOOP)
}
