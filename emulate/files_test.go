package emulate

import (
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/hugelgupf/p9/linux"
	"github.com/hugelgupf/p9/p9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func attach(t *testing.T, dir string, writable bool, names ...string) p9.File {
	ours, theirs, err := socketPair()
	require.NoError(t, err)
	go serveFiles(theirs, dir, writable)
	client, err := p9.NewClient(ours)
	require.NoError(t, err)
	t.Cleanup(func() { client.Close() })
	root, err := client.Attach("")
	require.NoError(t, err)
	_, file, err := root.Walk(names)
	require.NoError(t, err)
	return file
}

func TestLongFolderIsListedWhole(t *testing.T) {
	dir := t.TempDir()
	var want, got []string
	for i := range 300 {
		want = append(want, strconv.Itoa(i))
		require.NoError(t, os.WriteFile(filepath.Join(dir, want[i]), nil, 0o644))
	}
	folder := attach(t, dir, false)
	_, _, err := folder.Open(p9.ReadOnly)
	require.NoError(t, err)
	for offset := uint64(0); ; {
		entries, err := folder.Readdir(offset, 512)
		require.NoError(t, err)
		if len(entries) == 0 {
			break
		}
		for _, e := range entries {
			got, offset = append(got, e.Name), e.Offset
		}
	}
	assert.ElementsMatch(t, want, got)
}

func TestOnlySharesCanBeChanged(t *testing.T) {
	for _, writable := range []bool{false, true} {
		dir := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(dir, "file"), []byte("text"), 0o644))
		root, file := attach(t, dir, writable), attach(t, dir, writable, "file")
		var results [7]error
		_, _, results[0] = file.Open(p9.ReadWrite)
		results[1] = file.SetAttr(p9.SetAttrMask{Permissions: true}, p9.SetAttr{Permissions: 0o700})
		_, results[2] = root.Mkdir("folder", 0o755, p9.NoUID, p9.NoGID)
		_, results[3] = root.Symlink("file", "link", p9.NoUID, p9.NoGID)
		results[4] = root.RenameAt("file", root, "moved")
		results[5] = root.UnlinkAt("moved", 0)
		_, _, _, results[6] = root.Create("new", p9.WriteOnly, 0o600, p9.NoUID, p9.NoGID)
		entries, err := os.ReadDir(dir)
		require.NoError(t, err)
		if writable {
			assert.Zero(t, results)
			assert.Len(t, entries, 3)
			continue
		}
		for _, err := range results {
			assert.ErrorIs(t, err, linux.EROFS)
		}
		assert.Len(t, entries, 1)
	}
}
