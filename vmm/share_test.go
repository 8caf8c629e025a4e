package vmm

import (
	"bytes"
	"crypto/rand"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSharedReadsAreRightAndAreSaved(t *testing.T) {
	const size = 16 << 20
	content := make([]byte, 8*pageSize)
	_, _ = rand.Read(content)
	file, m, pagemap := int(memoryFile(t, content).Fd()), memoryOnly(t, size), openPagemap(t)
	var layers []int
	for _, at := range []int{pageSize, 2 * pageSize} {
		ram := m.memory.data
		ram[at] = 1 // this write is replaced
		require.True(t, m.Share(ram[at:][:2*pageSize], file, pageSize))
		require.Equal(t, content[pageSize:3*pageSize], ram[at:][:2*pageSize])
		ram[at+pageSize]++

		layers = append(layers, saveLayer(t, m, pagemap))
		m = memoryOnly(t, size)
		require.NoError(t, m.MapLayers(layers...))
		require.True(t, bytes.Equal(ram, m.memory.data))
	}
}

func TestOnlyWholePagesOfMemoryAreShared(t *testing.T) {
	file, m := int(memoryFile(t, make([]byte, 2*pageSize)).Fd()), memoryOnly(t, 2*pageSize)
	ram := m.memory.data
	require.False(t, m.Share(ram[:512], file, 0))
	require.False(t, m.Share(ram[512:][:pageSize], file, 0))
	require.False(t, m.Share(ram[:pageSize], file, 512))
	require.False(t, m.Share(testMemory(t, pageSize).data, file, 0))
	require.Empty(t, m.memory.unsaved)
}

func TestSharedReadsAreBounded(t *testing.T) {
	file, m := int(memoryFile(t, make([]byte, pageSize)).Fd()), memoryOnly(t, pageSize)
	for range maxShares {
		require.True(t, m.Share(m.memory.data, file, 0))
	}
	require.False(t, m.Share(m.memory.data, file, 0))
}

func TestAFileThatCannotBeReadLeavesMemoryUsable(t *testing.T) {
	file, m := int(memoryFile(t, make([]byte, pageSize)).Fd()), memoryOnly(t, 2*pageSize)
	require.False(t, m.Share(m.memory.data, file, 0))
	require.Zero(t, m.memory.data[pageSize])
}

func TestNothingIsSharedUntilARebaseEnds(t *testing.T) {
	file, m, pagemap := int(memoryFile(t, make([]byte, pageSize)).Fd()), memoryOnly(t, pageSize), openPagemap(t)
	m.memory.data[0] = 1
	draft, out := m.NewDraft(), int(memoryFile(t, nil).Fd())
	require.NoError(t, draft.Finish(out, pagemap))
	rebase, err := draft.Rebase(nil, out)
	require.NoError(t, err)
	require.False(t, m.Share(m.memory.data, file, 0))
	require.NoError(t, rebase.Step(pagemap))
	require.True(t, m.Share(m.memory.data, file, 0))
}
