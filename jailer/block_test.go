package jailer

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestBlocksNeverOverlap(t *testing.T) {
	file, pool := filepath.Join(t.TempDir(), "lock"), IDRange{2_000_000, 2*defaultIDCount + 5}
	first, lock, err := AcquireBlock(file, pool)
	require.NoError(t, err)
	second, other, err := AcquireBlock(file, pool)
	require.NoError(t, err)
	defer other.Close()
	require.Equal(t, first.First+first.Count, second.First)
	_, _, err = AcquireBlock(file, IDRange{pool.First + 1, defaultIDCount})
	require.ErrorIs(t, err, ErrNoFreeID)
	require.NoError(t, lock.Close())
	again, lock, err := AcquireBlock(file, pool)
	require.NoError(t, err)
	defer lock.Close()
	require.Equal(t, first, again)
}
