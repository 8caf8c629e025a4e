//go:build unix

package buildcontext

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
)

// folderOf makes files, given as NAME, NAME=CONTENT or NAME>TARGET.
func folderOf(t *testing.T, files ...string) string {
	dir := t.TempDir()
	for _, file := range files {
		name, content, isFile := strings.Cut(file, "=")
		target, isLink := "", false
		if !isFile {
			name, target, isLink = strings.Cut(file, ">")
		}
		name = filepath.Join(dir, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(name), 0o755))
		if isLink {
			require.NoError(t, os.Symlink(target, name))
		} else {
			require.NoError(t, os.WriteFile(name, []byte(content), 0o644))
		}
	}
	return dir
}

func openFolder(t *testing.T, dir string) *Context {
	c, err := Open(&api.Build{Names: []string{"a"}, Context: dir, Dockerfile: []byte{}})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, c.Close()) })
	return c
}

var everything = Query{Paths: []string{"."}}

func tarOf(t *testing.T, c *Context, q Query) *bytes.Buffer {
	chosen, err := c.Select(t.Context(), q)
	require.NoError(t, err)
	var stream bytes.Buffer
	require.NoError(t, chosen.WriteTar(t.Context(), &stream))
	return &stream
}

// listing spells a selection as folderOf takes it.
func listing(t *testing.T, c *Context, q Query) string {
	var entries []string
	for archive := tar.NewReader(tarOf(t, c, q)); ; {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return strings.Join(entries, " ")
		}
		require.NoError(t, err)
		content, err := io.ReadAll(archive)
		require.NoError(t, err)
		entries = append(entries, strings.TrimSuffix(strings.TrimSuffix(h.Name+">"+h.Linkname, ">")+"="+string(content), "="))
	}
}

func receive(t *testing.T, stream io.Reader) (*Context, error) {
	file, err := os.Create(filepath.Join(t.TempDir(), "spool"))
	require.NoError(t, err)
	c, err := Receive(stream, file)
	if err == nil {
		t.Cleanup(func() { assert.NoError(t, c.Close()) })
	}
	return c, err
}

// bothWays opens a folder, and what a daemon would get of it.
func bothWays(t *testing.T, dir string) []*Context {
	spooled, err := receive(t, tarOf(t, openFolder(t, dir), everything))
	require.NoError(t, err)
	return []*Context{openFolder(t, dir), spooled}
}

func TestASelectionHasWhatItsPathsLeadTo(t *testing.T) {
	dir := folderOf(t, "a.txt=1", "b.md", "d/e/f.txt=2", "d/g.md", "d/up>../a.txt", "to-e>/d/e", "[x]")
	require.NoError(t, syscall.Mkfifo(filepath.Join(dir, "d/fifo"), 0o644))
	for _, files := range bothWays(t, dir) {
		for want, q := range map[string]Query{
			"a.txt=1":      {Paths: []string{"../../a.txt", "/a.txt"}},
			"a.txt=1 b.md": {Paths: []string{"?.*"}},
			"":             {Paths: []string{"none*", "none/*"}},
			"[x]":          {Paths: []string{"[x]"}, Literal: true},
			"d/ d/e/ d/e/f.txt=2 d/g.md d/up>../a.txt": {Paths: []string{"d/"}},
			"a.txt=1 d/ d/up>../a.txt":                 {Paths: []string{"d/up"}},
			"d/ d/e/ d/e/f.txt=2 to-e>/d/e":            {Paths: []string{"to-*/f.txt"}},
			"d/ d/g.md":                                {Paths: []string{"d"}, Exclude: []string{"e", "u*"}},
			"a.txt=1 d/ d/e/ d/e/f.txt=2":              {Paths: []string{"./**/*.txt"}, Parents: true},
		} {
			assert.Equal(t, want, listing(t, files, q), "%+v", q)
		}
		for _, missing := range []string{"c", "a.txt/c", "d/fifo"} {
			assert.ErrorIs(t, files.Check(t.Context(), Query{Paths: []string{"a.txt", missing}}), fs.ErrNotExist, missing)
		}
	}
}

func TestLinksNeverLeadOutOfAContext(t *testing.T) {
	outside := folderOf(t, "key=private", "Dockerfile=FROM private")
	up := "../" + filepath.Base(outside)
	dir := folderOf(t, "absolute>"+outside, "relative>"+up, "file>"+outside+"/key", "loop>loop", "Dockerfile>"+up+"/Dockerfile")
	require.FileExists(t, filepath.Join(dir, "relative/key"))
	for _, files := range bothWays(t, dir) {
		for _, name := range []string{"absolute/key", "relative/key", "file", up + "/key"} {
			_, err := files.Select(t.Context(), Query{Paths: []string{name}})
			assert.ErrorIs(t, err, fs.ErrNotExist, name)
		}
		assert.NotContains(t, listing(t, files, Query{Paths: []string{".", "[ar]*/*"}}), "private")
		assert.ErrorContains(t, files.Check(t.Context(), Query{Paths: []string{"loop"}}), "more than 40 links")
	}
	for _, file := range []string{"", filepath.Join(dir, "Dockerfile"), filepath.Join(dir, "absolute/Dockerfile")} {
		_, err := Open(&api.Build{Names: []string{"a"}, Context: dir, File: file})
		assert.ErrorContains(t, err, "escapes", file)
	}

	// A file that becomes a link after it was listed.
	dir = folderOf(t, "a=0123456")
	chosen, err := openFolder(t, dir).Select(t.Context(), everything)
	require.NoError(t, err)
	require.NoError(t, os.Remove(filepath.Join(dir, "a")))
	require.NoError(t, os.Symlink(outside+"/key", filepath.Join(dir, "a")))
	assert.ErrorContains(t, chosen.WriteTar(t.Context(), io.Discard), "escapes")
}

func TestDockerignoreLeavesFilesOut(t *testing.T) {
	files := []string{"a.log", "keep.log", "src/b.log", "src/main", "vendor/x/LICENSE", "vendor/x/code", "vendor/y/code"}
	const usual = ".*\n# comment\n/*.log\n!keep.log\n\n vendor/ \n"
	for _, c := range [][2]string{
		{usual, "keep.log src/ src/b.log src/main"},
		{"\ufeff" + strings.ReplaceAll(usual, "\n", "\r\n"), "keep.log src/ src/b.log src/main"},
		{strings.ReplaceAll(usual, "\n", "\r"), "keep.log src/ src/b.log src/main"},
		{"\xff\xfe*\x00\r\x00\n\x00!\x00s\x00r\x00c\x00", "src/ src/b.log src/main"},
		{".*\n**/*.log\nvendor\n!**/LICENSE", "src/ src/main vendor/ vendor/x/ vendor/x/LICENSE"},
		{"*\n!vendor/y/code", "vendor/ vendor/y/ vendor/y/code"},
		{"*\n!v*/y", "vendor/ vendor/y/ vendor/y/code"},
	} {
		for _, context := range bothWays(t, folderOf(t, append(files, ".dockerignore="+c[0])...)) {
			assert.Equal(t, c[1], listing(t, context, everything), c[0])
		}
	}
	hidden := openFolder(t, folderOf(t, ".dockerignore=key", "key=private", "link>key"))
	assert.ErrorIs(t, hidden.Check(t.Context(), Query{Paths: []string{"link"}}), fs.ErrNotExist)

	for content, message := range map[string]string{
		"a\n[": `the pattern "["`, "![z-a]": `the pattern "![z-a]"`, "k\x00e\x00y\x00": "NUL",
		strings.Repeat("a\n", maxIgnorePatterns+1): "more than 4096 patterns", strings.Repeat("\n", maxIgnoreBytes+1): "is over",
	} {
		_, err := Open(&api.Build{Names: []string{"a"}, Context: folderOf(t, "Dockerfile", ".dockerignore="+content)})
		assert.ErrorIs(t, err, api.ErrInvalid)
		assert.ErrorContains(t, err, message)
	}
}

func TestTheDockerfileAndItsOwnIgnoreFileAreFound(t *testing.T) {
	dir := folderOf(t, "dockerfile=lower", "a", "b", ".dockerignore=*\n!a", "sub/other=other", "sub/other.dockerignore=*\n!b")
	for file, want := range map[string][2]string{"": {"lower", "a"}, filepath.Join(dir, "sub/other"): {"other", "b"}} {
		b := api.Build{Names: []string{"a"}, Context: dir, File: file}
		files, err := Open(&b)
		require.NoError(t, err)
		assert.Equal(t, want, [2]string{string(b.Dockerfile), listing(t, files, everything)})
		assert.NoError(t, files.Close())
	}
	for message, b := range map[string]api.Build{
		"name the Dockerfile with -f": {Context: t.TempDir()},
		"must be a folder":            {Context: filepath.Join(dir, "a")},
		"is over 1048576 bytes":       {Context: folderOf(t, "Dockerfile="+strings.Repeat("#", api.MaxDockerfile+1))},
		"a context or a Dockerfile":   {},
		"UTF-8":                       {Context: dir, Args: map[string]string{"A": "\xff"}},
		"may take":                    {Context: dir, SecretFiles: map[string][]byte{"a": make([]byte, api.MaxBuildText)}},
		"it is a secret":              {Context: dir, Args: map[string]string{"A": "1"}, Policy: &api.Policy{Secrets: []api.Secret{{Name: "A"}}}},
	} {
		b.Names = []string{"a"}
		_, err := Open(&b)
		assert.ErrorIs(t, err, api.ErrInvalid, message)
		assert.ErrorContains(t, err, message)
	}
}

func TestADigestGoesByContentModesAndNames(t *testing.T) {
	digest := func(change func(dir string) error) string {
		dir := folderOf(t, "src/a=1", "src/link>a", "other")
		require.NoError(t, change(dir))
		var digests []string
		for _, files := range bothWays(t, dir) {
			chosen, err := files.Select(t.Context(), Query{Paths: []string{"src"}})
			require.NoError(t, err)
			sum, err := chosen.Digest(t.Context())
			require.NoError(t, err)
			digests = append(digests, sum)
		}
		require.Equal(t, digests[0], digests[1])
		return digests[0]
	}
	first := digest(func(string) error { return nil })
	assert.Equal(t, first, digest(func(dir string) error { return os.Chtimes(dir+"/src/a", time.Time{}, time.Unix(1, 0)) }))
	assert.Equal(t, first, digest(func(dir string) error { return os.WriteFile(dir+"/other", []byte("2"), 0) }))
	for i, change := range []func(string) error{
		func(dir string) error { return os.WriteFile(dir+"/src/a", []byte("2"), 0) },
		func(dir string) error { return os.Chmod(dir+"/src/a", 0o644|fs.ModeSetuid) },
		func(dir string) error { return os.Rename(dir+"/src/a", dir+"/src/b") },
		func(dir string) error { return os.Mkdir(dir+"/src/empty", 0o755) },
		func(dir string) error {
			return errors.Join(os.Remove(dir+"/src/link"), os.Symlink("b", dir+"/src/link"))
		},
	} {
		assert.NotEqual(t, first, digest(change), i)
	}
}

// Otherwise the cache would keep the new content under the old one's key.
func TestAFileThatChangesAfterItsDigestFailsTheCopy(t *testing.T) {
	dir := folderOf(t, "a=1")
	chosen, err := openFolder(t, dir).Select(t.Context(), everything)
	require.NoError(t, err)
	_, err = chosen.Digest(t.Context())
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(dir+"/a", []byte("2"), 0))
	assert.ErrorContains(t, chosen.WriteTar(t.Context(), io.Discard), `"a" changed during the build`)
}

func TestAContextHasLimits(t *testing.T) {
	dir := folderOf(t, "a", "b")
	require.NoError(t, os.Truncate(dir+"/a", MaxBytes+1))
	chosen, err := openFolder(t, dir).Select(t.Context(), everything)
	require.NoError(t, err)
	_, err = chosen.Digest(t.Context())
	assert.ErrorIs(t, err, api.ErrImageLimit)

	for what, fill := range map[string]func(*Context){
		"files": func(c *Context) { c.entries = MaxEntries - 1 }, "bytes of names": func(c *Context) { c.names = maxNames - 1 },
	} {
		files := openFolder(t, dir)
		fill(files)
		_, err := files.Select(t.Context(), everything)
		assert.ErrorIs(t, err, api.ErrImageLimit)
		assert.ErrorContains(t, err, what)
	}
}

func streamOf(t *testing.T, headers ...tar.Header) *bytes.Buffer {
	var stream bytes.Buffer
	archive := tar.NewWriter(&stream)
	for _, h := range headers {
		require.NoError(t, archive.WriteHeader(&h))
		if h.Size > 1 {
			return &stream
		}
		_, err := fmt.Fprint(archive, "x"[:h.Size])
		require.NoError(t, err)
	}
	require.NoError(t, archive.Close())
	return &stream
}

func TestAStreamIsTakenAsTarMakesItOrRefused(t *testing.T) {
	files, err := receive(t, streamOf(t,
		tar.Header{Name: "./", Typeflag: tar.TypeDir}, tar.Header{Name: "./d/a", Size: 1}, tar.Header{Name: "d", Typeflag: tar.TypeDir},
		tar.Header{Name: "b", Typeflag: tar.TypeLink, Linkname: "./d/a"}, tar.Header{Name: "null", Typeflag: tar.TypeChar}))
	require.NoError(t, err)
	assert.Equal(t, "b=x d/ d/a=x", listing(t, files, everything))

	link := tar.Header{Name: "a", Typeflag: tar.TypeSymlink, Linkname: "/"}
	for message, stream := range map[string]io.Reader{
		`"../a" lies outside`:   streamOf(t, tar.Header{Name: "../a"}),
		`"/a" lies outside`:     streamOf(t, tar.Header{Name: "/a"}),
		"is not a folder":       streamOf(t, link, tar.Header{Name: "a/b"}),
		"not to an earlier":     streamOf(t, tar.Header{Name: "a", Typeflag: tar.TypeLink, Linkname: "../b"}),
		"more than 4096 bytes":  streamOf(t, tar.Header{Name: strings.Repeat("a/", maxPath)}),
		"ends in the middle":    streamOf(t, tar.Header{Name: "a", Size: 2}),
		"more than 68719476736": streamOf(t, tar.Header{Name: "a", Size: MaxBytes + 1}),
		"not a whole tar":       strings.NewReader(strings.Repeat("text", 200)),
		"does not end where":    io.MultiReader(streamOf(t), bytes.NewReader(make([]byte, 2<<20))),
	} {
		_, err := receive(t, stream)
		assert.ErrorContains(t, err, message)
	}
}
