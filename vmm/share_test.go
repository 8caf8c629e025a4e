package vmm

import (
	"bytes"
	"crypto/rand"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSharedReadsAreRightAndAreSaved(t *testing.T) {
	const size = 16 << 20
	content := make([]byte, 8*pageSize)
	_, _ = rand.Read(content)
	file, m, pagemap := int(memoryFile(t, content).Fd()), memoryOnly(t, size), openPagemap(t)
	ram := m.memory.data
	ram[pageSize] = 1 // this write is replaced
	buffers := [][]byte{ram[pageSize : 3*pageSize], ram[9*pageSize:][:512], ram[12*pageSize:][:pageSize]}
	require.NoError(t, m.ReadShared(buffers, file, pageSize))
	require.Equal(t, content[pageSize:4*pageSize+512], slices.Concat(buffers...))
	require.Equal(t, 1, m.memory.shares, "only whole pages at a whole page of the file")

	ram[2*pageSize]++
	restored := memoryOnly(t, size)
	require.NoError(t, restored.MapLayers(saveLayer(t, m, pagemap)))
	require.True(t, bytes.Equal(ram, restored.memory.data))

	require.NoError(t, restored.ReadShared([][]byte{restored.memory.data[:pageSize]}, file, 0))
	require.Equal(t, content[:pageSize], restored.memory.data[:pageSize])
	require.Zero(t, restored.memory.shares, "a machine that has layers copies")
}

func TestSharedReadsAreBounded(t *testing.T) {
	page := bytes.Repeat([]byte{7}, pageSize)
	file, m := int(memoryFile(t, page).Fd()), memoryOnly(t, 16<<20)
	for i := range maxShares + 1 {
		into := m.memory.data[i*pageSize:][:pageSize]
		require.NoError(t, m.ReadShared([][]byte{into}, file, 0))
		require.Equal(t, page, into)
	}
	require.Equal(t, maxShares, m.memory.shares)

	outside := testMemory(t, pageSize).data
	other := memoryOnly(t, pageSize)
	require.NoError(t, other.ReadShared([][]byte{outside}, file, 0))
	require.Equal(t, page, outside)
	require.Empty(t, other.memory.unsaved)
}
