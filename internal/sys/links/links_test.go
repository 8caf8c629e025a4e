package links

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyLinksThatStayInsideArrive(t *testing.T) {
	root, err := os.OpenRoot(t.TempDir())
	require.NoError(t, err)
	defer root.Close()
	require.NoError(t, root.Mkdir("sub", 0o700))
	require.NoError(t, root.Symlink(t.TempDir(), "sub/theirs"))
	var all []Link
	var want, got []string
	for _, c := range []struct {
		name, target string
		arrives      bool
	}{
		{"absolute", "/etc/hostname", false},
		{"above", "../beside", false},
		{"sub/above", "../../beside", false},
		{"here", ".", true},
		{"seems-inside", "here/../beside", false},
		{"would-be-inside", "later/../beside", false},
		{"through-theirs", "sub/theirs/file", false},
		{"through-both", "alias/theirs/file", false},
		{"alias", "sub", true},
		{"sub/up", "../file", true},
		{"winding", "sub/../file", true},
	} {
		all = append(all, Link{c.name, c.target, func() error { return root.Symlink(c.target, c.name) }})
		if !c.arrives {
			want = append(want, c.name)
		}
		defer func() {
			_, err := root.Lstat(c.name)
			assert.Equal(t, c.arrives, err == nil, c.name)
		}()
	}
	c := Copy{root, func(name string) bool { return name == "sub" }, func(name, _ string) { got = append(got, name) }}
	require.NoError(t, c.Place(all))
	assert.ElementsMatch(t, want, got)
}

func TestAFolderGoesInsideWhereAFileWould(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, c := range [][3]string{
		{"/result.json", ".", "result.json"}, {"/out/", "got/", "got/out"}, {"/out", "got/.", "got/out"},
		{"/out", "got", "got"}, {"/out/.", ".", "."}, {"/", "got/", "got"},
	} {
		got, err := Destination(c[0], c[1])
		require.NoError(t, err)
		assert.Equal(t, c[2], filepath.Clean(got), c)
	}
	require.NoError(t, os.Symlink(".", "out"))
	_, err := Destination("/out", ".")
	assert.ErrorIs(t, err, os.ErrExist)
}
