package vmm

import (
	"bytes"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestDraftCatchesUpWithTheGuest(t *testing.T) {
	const pages = 24
	pagemap, dir := openPagemap(t), t.TempDir()
	rapid.Check(t, func(r *rapid.T) {
		m := memoryOnly(t, pages*pageSize)
		run := func() {
			for range rapid.IntRange(0, 20).Draw(r, "steps") {
				page := m.memory.data[rapid.IntRange(0, pages-1).Draw(r, "page")*pageSize:][:pageSize]
				if value := rapid.ByteRange(0, 3).Draw(r, "value"); value == 3 {
					m.Release(page)
				} else {
					page[pageSize-1] = value
				}
			}
		}
		var layers []int
		for range 2 {
			out, err := os.CreateTemp(dir, "")
			require.NoError(r, err)
			defer out.Close()
			layers = append(layers, int(out.Fd()))

			run()
			draft, err := m.DraftLayer(int(out.Fd()), pagemap)
			require.NoError(r, err)
			run()
			want := bytes.Clone(m.memory.data)
			require.NoError(r, draft.Finish(int(out.Fd()), pagemap))
			require.NoError(r, m.MapLayers(int(out.Fd())))
			child := memoryOnly(t, pages*pageSize)
			require.NoError(r, child.MapLayers(layers...))
			require.True(r, bytes.Equal(want, m.memory.data) && bytes.Equal(want, child.memory.data))
		}
	})
}
