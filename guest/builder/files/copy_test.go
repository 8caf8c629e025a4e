package files

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"io"
	"io/fs"
	"os"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/ulikunitz/xz"

	"github.com/bulkhead-vm/bulkhead/guest/builder/job"
)

func copyTree(source string, choice job.Selection, to Placement) error {
	var chosen bytes.Buffer
	if err := Select(&chosen, source, choice); err != nil {
		return err
	}
	to.Owner = me()
	return to.Place(&chosen)
}

func paths(list string) job.Selection { return job.Selection{Paths: strings.Fields(list)} }

func TestCopiesGoWhereADockerfileMeans(t *testing.T) {
	source := plant(t, "a.txt=a", "b.md=b", "d/c.txt=c", "d/e/f.md=f", "d/link->/a.txt", "to-d->/d", "up->../../a.txt", "[x]=x", "none/")
	with := func(list string, change func(*job.Selection)) job.Selection {
		choice := paths(list)
		change(&choice)
		return choice
	}
	parents := func(s *job.Selection) { s.Parents = true }
	for name, c := range map[string]struct {
		choice            job.Selection
		dest, given, want string
	}{
		"a file to a name":         {paths("a.txt"), "/x/y", "", "x/y=a"},
		"a file into a new folder": {paths("a.txt"), "/x/", "", "x/a.txt=a"},
		"a file into a folder":     {paths("a.txt"), "/x", "x/", "x/a.txt=a"},
		"a folder's content":       {paths("d"), "/x", "x/old=1", "x/c.txt=c x/e/f.md=f x/link->/a.txt x/old=1"},
		"an empty folder":          {paths("none"), "/x", "", "x/"},
		"wildcards":                {paths("*.txt d/*/*.md"), "/", "", "a.txt=a f.md=f"},
		"no match":                 {paths("*.go"), "/x/", "", ""},
		"a literal name":           {with("[x]", func(s *job.Selection) { s.Literal = true }), "/", "", "[x]=x"},
		"links in the source":      {paths("up to-d/link ../b.md"), "/", "", "b.md=b link=a up=a"},
		"a link kept":              {with("to-d", func(s *job.Selection) { s.KeepLinks = true }), "/", "", "to-d->/d"},
		"a link to the folder":     {paths("a.txt"), "/x/", "x->/../y", "x->/../y y/a.txt=a"},
		"a link to the file":       {paths("a.txt"), "/x", "x->/y y=old", "x->/y y=a"},
		"a link on the way":        {paths("d"), "/", "e->/y y/ c.txt->/z", "c.txt=c e->/y link->/a.txt y/f.md=f"},
		"parents":                  {with("d/e/f.md a.txt", parents), "/x", "", "x/a.txt=a x/d/e/f.md=f"},
		"parents from a pivot":     {with("d/./e/*.md", parents), "/x", "", "x/e/f.md=f"},
		"parents at any depth":     {with("**/*.md", parents), "/", "", "b.md=b d/e/f.md=f"},
		"exclusions":               {with("d *.md", func(s *job.Selection) { s.Exclude = []string{"*.md", "*.txt"} }), "/", "", "e/f.md=f link->/a.txt"},
		"an exception":             {with("d", func(s *job.Selection) { s.Exclude = []string{"*", "!e/f.md"} }), "/", "", "e/f.md=f"},
	} {
		t.Run(name, func(t *testing.T) {
			root := plant(t, strings.Fields(c.given)...)
			require.NoError(t, copyTree(source, c.choice, Placement{Root: root, Dest: c.dest}))
			assert.Equal(t, c.want, strings.Join(survey(t, root), " "))
		})
	}
}

func TestCopiesThatCannotBeMadeSayWhy(t *testing.T) {
	source := plant(t, "d/x=1", "e/y/z=1", "loop->loop", "broken->nothing")
	for list, want := range map[string]string{
		"missing": `"/missing" is not in the source`, "broken": "not in the source", "loop": "too many levels", "[": "syntax error",
		"d": `cannot replace the folder "/x" with a file`, "e": `cannot copy a folder over "/y"`,
	} {
		assert.ErrorContains(t, copyTree(source, paths(list), Placement{Root: plant(t, "x/", "y=1"), Dest: "/"}), want)
	}
	assert.ErrorContains(t, copyTree(source, paths("d"), Placement{Root: plant(t, "y=1"), Dest: "/y/z"}), `"/y" is not a folder`)
}

func statOf(t *testing.T, file string) fs.FileInfo {
	info, err := os.Lstat(file)
	require.NoError(t, err)
	return info
}

func TestCopiesKeepModesTimesAndHardLinks(t *testing.T) {
	source, root := plant(t, "top/d/a=1", "top/d/b==top/d/a"), plant(t, "x/d/a=old", "other==x/d/a")
	require.NoError(t, os.Chmod(source+"/top", 0o700))
	require.NoError(t, os.Chmod(source+"/top/d", 0o750))
	require.NoError(t, os.Chmod(source+"/top/d/a", 0o755|fs.ModeSetuid))
	require.NoError(t, copyTree(source, paths("top"), Placement{Root: root, Dest: "/x"}))

	assert.Equal(t, []string{"other=old", "x/d/a=1", "x/d/b=1"}, survey(t, root))
	assert.True(t, os.SameFile(statOf(t, root+"/x/d/a"), statOf(t, root+"/x/d/b")))
	assert.Equal(t, "drwxr-xr-x", statOf(t, root+"/x").Mode().String())
	for name, mode := range map[string]string{"/x/d": "drwxr-x---", "/x/d/a": "urwxr-xr-x"} {
		assert.Equal(t, mode, statOf(t, root+name).Mode().String())
		assert.True(t, longAgo.Equal(statOf(t, root+name).ModTime()), name)
	}
}

func TestChmodIsOctalOrSymbolic(t *testing.T) {
	source := plant(t, "d/a=1")
	for text, want := range map[string][3]string{
		"0750":       {"drwxr-x---", "drwxr-x---", "-rwxr-x---"},
		"u=rwX,go=X": {"drwxr-xr-x", "drwx--x--x", "-rw-------"},
		"u+xs":       {"drwxr-xr-x", "durwxr-xr-x", "urwxr--r--"},
	} {
		mode, err := ParseMode(text)
		require.NoError(t, err)
		root := plant(t)
		require.NoError(t, copyTree(source, paths("."), Placement{Root: root, Dest: "/x", Mode: mode}))
		for i, name := range []string{"/x", "/x/d", "/x/d/a"} {
			assert.Equal(t, want[i], statOf(t, root+name).Mode().String(), "%s of %s", text, name)
		}
	}
	for _, text := range []string{"10000", "89", "rw"} {
		_, err := ParseMode(text)
		assert.ErrorContains(t, err, "is no mode", text)
	}
}

func TestOwnersAreTheTargets(t *testing.T) {
	root := plant(t, "etc->/private", "private/passwd=\nodd\napp:x:1000:2000::/:\r\n", "private/group=staff:x:50:app")
	for text, want := range map[string]*Owner{"": nil, "app": {1000, 2000}, "7": {7, 7}, "app:staff": {1000, 50}, "7:root": {7, 0}, ":9": {0, 9}} {
		owner, err := FindOwner(root, text)
		require.NoError(t, err)
		assert.Equal(t, want, owner, text)
	}
	_, err := FindOwner(root, "app:odd")
	assert.ErrorContains(t, err, `/etc/group has no "odd"`)
}

func archiveOf(t *testing.T, compress func(io.Writer) (io.WriteCloser, error), headers ...tar.Header) string {
	var plain, packed bytes.Buffer
	out := tar.NewWriter(&plain)
	for _, h := range headers {
		h.Mode = 0o755
		require.NoError(t, out.WriteHeader(&h))
		_, err := out.Write(bytes.Repeat([]byte("x"), int(h.Size)))
		require.NoError(t, err)
	}
	require.NoError(t, out.Close())
	if compress == nil {
		return plain.String()
	}
	w, err := compress(&packed)
	require.NoError(t, err)
	_, err = plain.WriteTo(w)
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return packed.String()
}

func TestArchivesAreUnpackedByTheirContent(t *testing.T) {
	// Go writes no bzip2. This has the one file that the others have.
	bzipped, err := base64.StdEncoding.DecodeString("QlpoOTFBWSZTWbosGxMAAG5bgMmAYAD9AAACZAAeQAgIIABURqAAA0aBJETRoaMmmmmazHQg+iCEctfvY64nJAhgYvSAoMI8cEu9NbqpzxvpmiJ6IAIvi7kinChIXRYNiYA=")
	require.NoError(t, err)
	file, choice := tar.Header{Name: "d/a", Size: 1}, job.Selection{Paths: []string{"any"}, Unpack: true}
	for kind, archive := range map[string]string{
		"plain": archiveOf(t, nil, file), "bzip2": string(bzipped),
		"gzip": archiveOf(t, func(w io.Writer) (io.WriteCloser, error) { return gzip.NewWriter(w), nil }, file),
		"xz":   archiveOf(t, func(w io.Writer) (io.WriteCloser, error) { return xz.NewWriter(w) }, file),
		"zstd": archiveOf(t, func(w io.Writer) (io.WriteCloser, error) { return zstd.NewWriter(w) }, file),
	} {
		root := plant(t)
		require.NoError(t, copyTree(plant(t, "any="+archive), choice, Placement{Root: root, Dest: "/x"}), kind)
		assert.Equal(t, []string{"x/d/a=x"}, survey(t, root), kind)
	}

	root := plant(t)
	require.NoError(t, copyTree(plant(t, "any=\x1f\x8b\x08 is no archive"), choice, Placement{Root: root, Dest: "/x"}))
	assert.Equal(t, []string{"x=\x1f\x8b\x08 is no archive"}, survey(t, root))
	cut := archiveOf(t, nil, tar.Header{Name: "a", Size: 2000})[:1000]
	assert.ErrorContains(t, copyTree(plant(t, "any="+cut), choice, Placement{Root: root, Dest: "/y"}), `unpack "/any": unexpected EOF`)
}

func TestAnArchiveStaysInsideTheRoot(t *testing.T) {
	outer := plant(t, "root/x/was-folder/a=1", "outside/")
	archive := archiveOf(t, nil,
		tar.Header{Name: "../../up", Size: 1},
		tar.Header{Name: "way", Typeflag: tar.TypeSymlink, Linkname: "../../outside"},
		tar.Header{Name: "way/in", Size: 2},
		tar.Header{Name: "./was-folder", Typeflag: tar.TypeLink, Linkname: "/way/in"})
	choice := job.Selection{Paths: []string{"any"}, Unpack: true}
	require.NoError(t, copyTree(plant(t, "any="+archive), choice, Placement{Root: outer + "/root", Dest: "/x"}))
	assert.Equal(t, []string{"outside/", "root/outside/in=xx", "root/x/up=x", "root/x/was-folder=xx", "root/x/way->../../outside"}, survey(t, outer))
}
