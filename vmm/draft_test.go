package vmm

import (
	"bytes"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

func rebased(t require.TestingT, d *Draft, pagemap int, below []int, newest int) {
	r, err := d.Rebase(below, newest)
	require.NoError(t, err)
	require.NoError(t, d.Close())
	for !r.Done() {
		require.NoError(t, r.Step(pagemap))
	}
}

// The writes here are a device's, since there is no KVM to log a guest's.
func TestDraftsAndRebasesLoseNoWrite(t *testing.T) {
	const pages = 3 * stepBytes / pageSize
	pagemap, dir := openPagemap(t), t.TempDir()
	rapid.Check(t, func(r *rapid.T) {
		m := memoryOnly(t, pages*pageSize)
		// A page that has been released may hold anything, and has no entry.
		want := map[int]byte{}
		for i := range pages {
			want[i] = 0
		}
		pick := rapid.OneOf(rapid.IntRange(0, 8), rapid.IntRange(0, pages-1))
		run := func() {
			for range rapid.IntRange(0, 12).Draw(r, "steps") {
				i, value := pick.Draw(r, "page"), rapid.ByteRange(0, 3).Draw(r, "value")
				page := m.memory.data[i*pageSize:][:pageSize]
				if value == 3 {
					m.Release(page)
					delete(want, i)
					continue
				}
				page[pageSize-1], want[i] = value, value
				m.memory.noteWrite(page[pageSize-1:])
			}
		}
		check := func(m *Machine, whose string) {
			for i, value := range want {
				if got := m.memory.data[(i+1)*pageSize-1]; got != value {
					r.Fatalf("page %d of the %s has %d, not %d", i, whose, got, value)
				}
			}
		}

		var layers []int
		for range 3 {
			file, err := os.CreateTemp(dir, "")
			require.NoError(r, err)
			defer file.Close()
			out, draft := int(file.Fd()), m.NewDraft()
			run()
			if rapid.Bool().Draw(r, "copy") {
				require.NoError(r, draft.Copy(out, pagemap))
				run()
			}
			require.NoError(r, draft.Finish(out, pagemap))
			child := memoryOnly(t, pages*pageSize)
			require.NoError(r, child.MapLayers(append(layers, out)...))
			check(child, "copy")

			var below []int
			if rapid.Bool().Draw(r, "replace") {
				below = layers
			}
			rebase, err := draft.Rebase(below, out)
			require.NoError(r, err)
			require.NoError(r, draft.Close())
			layers = append(layers, out)
			for steps := rapid.IntRange(0, 4).Draw(r, "rebase"); steps > 0 && !rebase.Done(); steps-- {
				run()
				require.NoError(r, rebase.Step(pagemap))
			}
			check(m, "parent")
		}
	})
}

func TestThePauseWritesOnlyWhatChangedAfterTheCopy(t *testing.T) {
	const size = 8 * layer.MaxMappings * pageSize
	m, pagemap := memoryOnly(t, size), openPagemap(t)
	copy(m.memory.data, bytes.Repeat([]byte{1}, size))
	base := saveLayer(t, m, pagemap)
	require.NoError(t, m.MapLayers(base))
	for at := 0; at < size; at += 4 * pageSize {
		m.memory.data[at] = 2
	}
	draft, copied := m.NewDraft(), int(memoryFile(t, nil).Fd())
	require.NoError(t, draft.Copy(copied, pagemap))

	late := m.memory.data[size-2*pageSize-1:][:2]
	m.memory.noteWrite(late)
	rest := memoryFile(t, nil)
	require.NoError(t, draft.Finish(int(rest.Fd()), pagemap))
	var blocks []int64
	require.NoError(t, layer.EachBlock(rest, func(at int64, _ []byte) error {
		if at < size {
			blocks = append(blocks, at)
		}
		return nil
	}))
	assert.Equal(t, []int64{size - 3*pageSize, size - 2*pageSize}, blocks)
}

func TestFilledGapsKeepWhatLayBelow(t *testing.T) {
	const size = 4 * layer.MaxMappings * pageSize
	m, pagemap := memoryOnly(t, size), openPagemap(t)
	copy(m.memory.data, bytes.Repeat([]byte{1}, size))
	base := saveLayer(t, m, pagemap)
	require.NoError(t, m.MapLayers(base))
	scatter := func(start, end int) {
		for at := start; at < end; at += 2 * pageSize {
			m.memory.data[at] = 2
			m.memory.noteWrite(m.memory.data[at:][:1])
		}
	}
	draft, out := m.NewDraft(), int(memoryFile(t, nil).Fd())
	scatter(0, size/2)
	require.NoError(t, draft.Copy(out, pagemap))
	scatter(size/2, size)
	require.NoError(t, draft.Finish(out, pagemap))

	child := memoryOnly(t, size)
	require.NoError(t, child.MapLayers(base, out))
	assert.True(t, bytes.Equal(m.memory.data, child.memory.data))
}

func TestARebaseFreesAllButWhatIsNewer(t *testing.T) {
	const size = 2*stepBytes + 8*pageSize
	m, pagemap := memoryOnly(t, size), openPagemap(t)
	copy(m.memory.data, bytes.Repeat([]byte{1}, size))
	clear(m.memory.data[:pageSize])
	draft, out := m.NewDraft(), int(memoryFile(t, nil).Fd())
	require.NoError(t, draft.Finish(out, pagemap))
	m.memory.data[stepBytes] = 2
	rebased(t, draft, pagemap, nil, out)

	changed, err := m.memory.changed(pagemap)
	require.NoError(t, err)
	assert.Equal(t, []layer.Extent{{Start: stepBytes, End: stepBytes + pageSize}}, changed)
	assert.Equal(t, []byte{1, 2, 1}, m.memory.data[stepBytes-1:][:3])
}
