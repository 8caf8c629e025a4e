package vmm

import (
	"bytes"
	"errors"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

func openPagemap(t *testing.T) int {
	f, err := os.Open("/proc/self/pagemap")
	require.NoError(t, err)
	t.Cleanup(func() { _ = f.Close() })
	return int(f.Fd())
}

// memoryOnly is enough of a machine to write and map layers.
func memoryOnly(t *testing.T, size int64) *Machine {
	return &Machine{paused: true, memory: testMemory(t, size)}
}

func saveLayer(t *testing.T, m *Machine, pagemap int) int {
	out := int(memoryFile(t, nil).Fd())
	require.NoError(t, m.NewDraft().Finish(out, pagemap))
	return out
}

// checkWrittenPages has more extents than one scan returns.
func checkWrittenPages(t *testing.T, find func(int, []byte) ([]layer.Extent, error)) {
	const size = 24 << 20
	m := testMemory(t, size)
	require.NoError(t, mapOver(m.data[:size/2], int(memoryFile(t, bytes.Repeat([]byte{1}, size/2)).Fd()), 0))
	var want []layer.Extent
	for at := int64(0); at < size; at += 4 * pageSize {
		m.data[at]++
		want = append(want, layer.Extent{Start: at, End: at + pageSize})
		if at < size/2 {
			require.EqualValues(t, 1, m.data[at+2*pageSize], "a page that is only read")
		}
	}
	got, err := find(openPagemap(t), m.data)
	require.NoError(t, err)
	assert.Equal(t, want, got)
}

func TestWrittenPagesAreFound(t *testing.T) {
	checkWrittenPages(t, writtenPagesSlowly)
	// The emulated host runs this too, on a kernel that is sure to scan.
	if _, err := writtenPages(openPagemap(t), testMemory(t, pageSize).data); !errors.Is(err, unix.ENOTTY) {
		checkWrittenPages(t, writtenPages)
	}
}

func TestLayersRebuildMemory(t *testing.T) {
	const pages = 160
	pagemap := openPagemap(t)
	rapid.Check(t, func(r *rapid.T) {
		m := memoryOnly(t, pages*pageSize)
		var layers []int
		page := func() []byte { return m.memory.data[rapid.IntRange(0, pages-1).Draw(r, "page")*pageSize:][:pageSize] }
		for range rapid.IntRange(1, 3).Draw(r, "layers") {
			for range rapid.IntRange(0, 20).Draw(r, "steps") {
				switch step := rapid.IntRange(0, 9).Draw(r, "step"); step {
				case 8:
					m.Release(page())
				case 9:
					saveLayer(t, m, pagemap) // and the snapshot fails
				default:
					page()[0] = byte(step % 3)
				}
			}
			want := bytes.Clone(m.memory.data)
			layers = append(layers, saveLayer(t, m, pagemap))
			require.NoError(r, m.MapLayers(layers[len(layers)-1]))
			require.True(r, bytes.Equal(want, m.memory.data), "the parent")
			child := memoryOnly(t, pages*pageSize)
			require.NoError(r, child.MapLayers(layers...))
			require.True(r, bytes.Equal(want, child.memory.data), "the copy")
		}
	})
}

func TestLayerHoldsOnlyWhatChanged(t *testing.T) {
	const size, high = 5 << 30, 4 << 30
	m, pagemap := memoryOnly(t, size), openPagemap(t)
	m.memory.data[0], m.memory.data[high] = 1, 1
	first := saveLayer(t, m, pagemap)
	require.NoError(t, m.MapLayers(first))
	// As a device would.
	_, err := memoryFile(t, []byte{2}).ReadAt(m.memory.data[high+1:][:1], 0)
	require.NoError(t, err)
	require.EqualValues(t, 1, m.memory.data[0])
	second := saveLayer(t, m, pagemap)
	extents, err := layer.ReadTable(second, size)
	require.NoError(t, err)
	assert.Equal(t, []layer.Extent{{Start: high, End: high + pageSize}}, extents)

	child := memoryOnly(t, size)
	require.NoError(t, child.MapLayers(first, second))
	assert.Equal(t, []byte{1, 2}, child.memory.regions()[1].Data[high-holeStart:][:2])
}

func TestScatteredWritesCostFewMappings(t *testing.T) {
	const size = 3 * layer.MaxMappings * pageSize
	m, pagemap := memoryOnly(t, size), openPagemap(t)
	var layers []int
	for _, start := range []int{0, pageSize} {
		for at := start; at < size; at += 2 * pageSize {
			m.memory.data[at] = 1
		}
		layers = append(layers, saveLayer(t, m, pagemap))
		require.NoError(t, m.MapLayers(layers...))
	}
	assert.Equal(t, size/pageSize, bytes.Count(m.memory.data, []byte{1}))

	var extents []layer.Extent
	for at := int64(0); len(extents) <= layer.MaxMappings; at += 2 * pageSize {
		extents = append(extents, layer.Extent{Start: at, End: at + pageSize})
	}
	many := int(memoryFile(t, nil).Fd())
	require.NoError(t, layer.WriteTable(many, size, extents))
	assert.ErrorIs(t, m.MapLayers(many), ErrCorrupt)
}

func TestReleaseFreesWholePagesOnly(t *testing.T) {
	m := memoryOnly(t, 4*pageSize)
	copy(m.memory.data, bytes.Repeat([]byte{1}, 4*pageSize))
	m.Release(m.memory.data[1 : 3*pageSize-1])
	m.Release(m.memory.data[3*pageSize+1:])
	resident, err := writtenPagesSlowly(openPagemap(t), m.memory.data)
	require.NoError(t, err)
	assert.Equal(t, []layer.Extent{{Start: 0, End: pageSize}, {Start: 2 * pageSize, End: 4 * pageSize}}, resident)
}
