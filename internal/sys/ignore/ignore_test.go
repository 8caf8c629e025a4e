package ignore

import (
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
)

func write(t *testing.T, path, content string) {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(content), 0o644))
}

func kept(t *testing.T, root string, options api.CopyOptions) (names []string) {
	f, err := New(root, options)
	require.NoError(t, err)
	require.NoError(t, fs.WalkDir(os.DirFS(root), ".", func(name string, entry fs.DirEntry, err error) error {
		if name == "." || err != nil {
			return err
		}
		skips, err := f.Skips(name, entry.IsDir())
		if entry.IsDir() && (skips || name == ".git") {
			return fs.SkipDir
		} else if !skips && !entry.IsDir() {
			names = append(names, name)
		}
		return err
	}))
	return names
}

func TestGitLeavesOutTheSame(t *testing.T) {
	top := t.TempDir()
	git := func(dir string, args ...string) []string {
		cmd := exec.CommandContext(t.Context(), "git", args...)
		cmd.Dir, cmd.Env = dir, []string{"GIT_CONFIG_NOSYSTEM=1"}
		out, err := cmd.Output()
		require.NoError(t, err)
		return strings.FieldsFunc(string(out), func(r rune) bool { return r == 0 })
	}
	git(top, "init", "-q")
	for _, folder := range []string{"", "src/", "src/a/", "src/a/b/", "src/build/", "build/", "a/b/", "a/src/"} {
		for _, name := range []string{"x.log", "y.go", "#z", "!w", "s p ", "b.txt"} {
			write(t, filepath.Join(top, folder+name), "")
		}
	}
	lines := []string{
		"*.log", "!x.log", "/build", "build/", "!build/", "a/b", "a/**", "**/b", "a/**/y.go", "!a/b/", "*", "!*/", "!*.go", "[!x].*", "[a-x].???",
		`\#z`, "#z", `\!w`, `s p\ `, "y.go  ", "b*", "b/", "a/*", "!/a/b", "/*.go", "**/a/**/*.txt", "[", "", "**",
	}
	random := rand.New(rand.NewPCG(1, 2))
	for range 100 {
		var all []string
		for _, name := range []string{".git/info/exclude", ".gitignore", "src/.gitignore", "src/a/.gitignore"} {
			content := []string{"", "\uFEFF"}[random.IntN(2)]
			for range random.IntN(4) {
				content += lines[random.IntN(len(lines))] + []string{"\n", "\r\n"}[random.IntN(2)]
			}
			write(t, filepath.Join(top, name), content)
			all = append(all, content)
		}
		list := []string{"ls-files", "-z", "--others", "--exclude-standard"}
		whole := git(top, list...)
		require.ElementsMatch(t, whole, kept(t, top, api.CopyOptions{Gitignore: true}), "%q", all)
		// A folder that is asked for by name is copied, even if git ignores it.
		if inner := git(top+"/src", list...); len(inner) > 0 {
			require.ElementsMatch(t, inner, kept(t, top+"/src", api.CopyOptions{Gitignore: true}), "%q", all)
		}
	}
}

func TestExcludeWinsAndIsChecked(t *testing.T) {
	top := t.TempDir()
	for _, name := range []string{"a.log", "b.log", "out/c", "sub/out/d"} {
		write(t, filepath.Join(top, name), "")
	}
	write(t, top+"/.gitignore", "*.log\n")
	require.Equal(t, []string{"b.log", "sub/out/d"}, kept(t, top, api.CopyOptions{Gitignore: true, Exclude: []string{"./out", "!b.log", ".git*"}}))
	require.Len(t, kept(t, top, api.CopyOptions{}), 5)
	for _, bad := range []string{"", "[", "/"} {
		_, err := New(top, api.CopyOptions{Exclude: []string{bad}})
		require.ErrorIs(t, err, api.ErrInvalid)
	}
}
