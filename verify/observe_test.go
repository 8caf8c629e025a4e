package verify

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestASearchOfMemorySkipsOnlyUntouchedPages(t *testing.T) {
	page := os.Getpagesize()
	memory, err := unix.Mmap(-1, 0, 8*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	defer func() { require.NoError(t, unix.Munmap(memory)) }()
	_ = unix.Madvise(memory, unix.MADV_NOHUGEPAGE) // refused by a host without them
	for _, n := range []int{0, 3, 4, 7} {
		memory[n*page] = 1
	}
	base, err := strconv.ParseInt(fmt.Sprintf("%p", memory), 0, 64)
	require.NoError(t, err)
	pagemap, err := os.Open("/proc/self/pagemap")
	require.NoError(t, err)
	defer pagemap.Close()

	var runs [][2]int
	eachTouched(pagemap, base, base+int64(len(memory)), func(start, end int64) {
		runs = append(runs, [2]int{int(start-base) / page, int(end-base) / page})
	})
	assert.Equal(t, [][2]int{{0, 1}, {3, 5}, {7, 8}}, runs)
}

func TestASearchFindsTextAcrossItsSteps(t *testing.T) {
	const text = "canary"
	for _, at := range []int{0, searchStep - 3, searchStep, 2*searchStep + 1} {
		path := filepath.Join(t.TempDir(), "file")
		require.NoError(t, os.WriteFile(path, append(make([]byte, at), text...), 0o600))
		assert.True(t, treeHolds(path, text), at)
		assert.False(t, treeHolds(path, text+"!"), at)
	}
}
