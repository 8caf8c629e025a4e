package tree

import (
	"bytes"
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

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

var fromGuest = Options{MaxBytes: 1 << 20, MaxEntries: 100, Modes: fs.ModePerm, UID: -1, GID: -1}

type stream struct {
	io.Reader
	io.Writer
}

func (stream) Close() error { return nil }

type item struct {
	protocol.Entry
	content string
}

func folder(name string) item {
	return item{Entry: protocol.Entry{Name: protocol.Text(name), Mode: fs.ModeDir | 0o755}}
}

func file(name, content string) item {
	return item{protocol.Entry{Name: protocol.Text(name), Mode: 0o644}, content}
}

func hardLink(name, target string) item {
	return item{Entry: protocol.Entry{Name: protocol.Text(name), Mode: 0o644, Target: protocol.Text(target)}}
}

func symlink(name, target string) item { return hardLink(name, target).mode(fs.ModeSymlink | 0o777) }

func (i item) mode(mode fs.FileMode) item { i.Mode = mode; return i }

func encode(items ...item) []byte {
	var frames bytes.Buffer
	conn := protocol.NewConn(stream{Writer: &frames})
	for _, i := range items {
		_ = conn.Send(protocol.Reply{Entry: &i.Entry})
		if i.Mode.IsRegular() && i.Target == "" {
			_, _ = conn.SendAll(strings.NewReader(i.content))
		}
	}
	_ = conn.Send(protocol.Reply{})
	return frames.Bytes()
}

func unpack(frames []byte, destination string, o Options) error {
	return Unpack(protocol.NewConn(stream{Reader: bytes.NewReader(frames)}), destination, "lone", o)
}

// describe maps each name under root, but for those under skip, to all that is known of it.
func describe(t testing.TB, root, skip string) map[string]string {
	all := map[string]string{}
	require.NoError(t, filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		if path == skip {
			return fs.SkipDir
		}
		require.NoError(t, err)
		content, err := os.Readlink(path)
		if err != nil && info.Mode().IsRegular() {
			data, _ := os.ReadFile(path)
			content = fmt.Sprintf("%s links=%d", data, info.Sys().(*syscall.Stat_t).Nlink)
		}
		all[strings.TrimPrefix(path, root)] = fmt.Sprint(info.Mode(), " ", info.ModTime().UTC(), " ", content)
		return nil
	}))
	return all
}

// unpackWatched unpacks beside files that must not change, into a folder that
// already has links to them, and checks what may never come of any tree.
func unpackWatched(t *testing.T, frames []byte) (destination string, err error) {
	top := t.TempDir()
	destination = top + "/destination"
	require.NoError(t, os.Mkdir(destination, 0o755))
	require.NoError(t, os.Mkdir(top+"/outside", 0o750))
	require.NoError(t, os.WriteFile(top+"/outside/secret", []byte("secret"), 0o600))
	require.NoError(t, os.Symlink("../outside", destination+"/old-folder"))
	require.NoError(t, os.Symlink("../outside/secret", destination+"/old-file"))
	require.NoError(t, os.Symlink(".", destination+"/old-inside"))
	before := describe(t, top, destination)

	err = unpack(frames, destination, fromGuest)

	var size, count int64
	require.NoError(t, filepath.WalkDir(destination, func(path string, e fs.DirEntry, _ error) error {
		info, err := e.Info()
		if err != nil { // deeper than a path can say
			return nil
		}
		assert.Zero(t, info.Mode()&^(fs.ModePerm|fs.ModeDir|fs.ModeSymlink), path)
		count++
		if e.IsDir() {
			_ = os.Chmod(path, info.Mode()|0o700) // so that any user can look inside
		} else if info.Sys().(*syscall.Stat_t).Nlink == 1 && info.Mode().IsRegular() {
			size += info.Size()
		}
		return nil
	}))
	assert.LessOrEqual(t, size, fromGuest.MaxBytes)
	assert.LessOrEqual(t, count, fromGuest.MaxEntries+4)
	assert.Equal(t, before, describe(t, top, destination))
	if err != nil {
		assert.NotRegexp(t, "[\x00-\x1f]", err.Error())
	}
	return destination, err
}

var hostile = map[string][]item{
	"a parent":                       {folder("."), file("../outside/secret", "x")},
	"the parent itself":              {folder("."), folder("..")},
	"a parent in the middle":         {folder("."), folder("a"), file("a/../../outside/secret", "x")},
	"an absolute name":               {folder("."), file("/", "x")},
	"no name":                        {folder("."), file("", "x")},
	"a NUL":                          {folder("."), file("a\x00\x1b[2J", "x")},
	"an overlong name":               {folder("."), file(strings.Repeat("\x1b", 256), "x")},
	"an overlong path":               {folder("."), file(strings.Repeat("a/", 2049), "x")},
	"through its own link":           {folder("."), symlink("l", "../outside"), file("l/secret", "x")},
	"through a link that stays in":   {folder("."), folder("a"), symlink("l", "a"), file("l/f", "x")},
	"through an old link":            {folder("."), file("old-folder/secret", "x")},
	"a folder over an old link":      {folder("."), folder("old-folder"), file("old-folder/secret", "x")},
	"over an old link that stays in": {folder("."), folder("old-inside"), file("old-inside/f", "x")},
	"a link over its folder":         {folder("."), folder("a"), symlink("a", "../outside")},
	"a name twice":                   {folder("."), file("f", "x"), file("f", "y")},
	"the root twice":                 {folder("."), folder(".").mode(fs.ModeDir)},
	"a hard link to the outside":     {folder("."), hardLink("h", "../outside/secret")},
	"a hard link to an old file":     {folder("."), hardLink("h", "old-file")},
	"a hard link to a symbolic link": {folder("."), symlink("l", "../outside/secret"), hardLink("h", "l")},
	"a device":                       {folder("."), file("d", "").mode(fs.ModeDevice | 0o666)},
	"a FIFO":                         {folder("."), file("p", "").mode(fs.ModeNamedPipe)},
	"a link for a root":              {symlink(".", "../outside")},
	"a root with a name":             {file("../outside/secret", "x")},
	"more after a lone file":         {file(".", "x"), file("f", "x")},
	"nothing":                        {},
}

func TestHostileTreesAreRefused(t *testing.T) {
	for name, items := range hostile {
		t.Run(name, func(t *testing.T) {
			_, err := unpackWatched(t, encode(items...))
			assert.Error(t, err)
		})
	}
}

var awkward = []item{
	folder("."), folder("d").mode(fs.ModeDir | fs.ModeSetgid | fs.ModeSticky | 0o777),
	file("d/setuid", "x").mode(fs.ModeSetuid | fs.ModeSetgid | 0o755), hardLink("again", "d/setuid"),
	file("old-file", "new"), symlink("out", "../outside/secret"), folder("shut").mode(fs.ModeDir), file("shut/f", "x"),
}

func TestSpecialBitsAreDroppedAndOldLinksReplaced(t *testing.T) {
	destination, err := unpackWatched(t, encode(awkward...))
	require.NoError(t, err)
	got := describe(t, destination, "")
	assert.Regexp(t, "^-rwxr-xr-x .* x links=2$", got["/again"])
	assert.Regexp(t, "^-rw-r--r-- .* new links=1$", got["/old-file"])
	assert.Contains(t, got, "/shut/f")
}

func TestLimitsAreExact(t *testing.T) {
	frames := encode(folder("."), file("f", "12345678"))
	for _, c := range []struct {
		bytes, entries int64
		want           error
	}{{10, 2, nil}, {9, 2, ErrLimit}, {1, 2, ErrLimit}, {10, 1, ErrLimit}} {
		dir := t.TempDir()
		require.ErrorIs(t, unpack(frames, dir, Options{MaxBytes: c.bytes, MaxEntries: c.entries, Modes: fs.ModePerm, UID: -1}), c.want, c)
		assert.Equal(t, c.want == nil, len(describe(t, dir, "")) == 2, c)
	}
}

func TestNamesHaveALimitOfTheirOwn(t *testing.T) {
	u := unpacker{Options: fromGuest, names: maxNames - 3}
	u.conn = protocol.NewConn(stream{Reader: bytes.NewReader(encode(symlink("a", "bc"), folder("d")))})
	_, err := u.next()
	require.NoError(t, err)
	_, err = u.next()
	assert.ErrorIs(t, err, ErrLimit)
}

func TestATreeCutAnywhereLeavesOnlyWholeFiles(t *testing.T) {
	frames := encode(folder("."), file("f", "12345678"))
	for n := range len(frames) {
		// The smaller limit ends where some of the cuts do.
		for _, limit := range []int64{6, 100} {
			dir := t.TempDir()
			require.Error(t, unpack(frames[:n], dir, Options{MaxBytes: limit, MaxEntries: 2, Modes: fs.ModePerm, UID: -1}))
			for name, got := range describe(t, dir, "") {
				assert.True(t, name == "" || name == "/f" && strings.Contains(got, "12345678"), "cut at %d: %s %s", n, name, got)
			}
		}
	}
}

// removing removes a file when the second frame is written.
type removing struct {
	bytes.Buffer
	path string
}

func (r *removing) Write(p []byte) (int, error) {
	if r.Len() > 0 {
		_ = os.Remove(r.path)
	}
	return r.Buffer.Write(p)
}

func TestPackAndUnpackKeepATree(t *testing.T) {
	source, back := t.TempDir(), t.TempDir()+"/made/too"
	require.NoError(t, os.MkdirAll(source+"/a/empty", 0o750))
	require.NoError(t, os.WriteFile(source+"/a/\xff\n", bytes.Repeat([]byte("data"), 50_000), 0o751))
	require.NoError(t, os.Link(source+"/a/\xff\n", source+"/hard"))
	require.NoError(t, os.Symlink("/absent", source+"/link"))
	require.NoError(t, os.Chtimes(source+"/a", time.Time{}, time.Unix(-1000, 5)))
	want := describe(t, source, "")
	require.NoError(t, syscall.Mkfifo(source+"/fifo", 0o600))
	require.NoError(t, os.WriteFile(source+"/vanishes", nil, 0o600))
	want[""] = describe(t, source, "")[""]

	frames := &removing{path: source + "/vanishes"}
	conn := protocol.NewConn(stream{Writer: frames})
	require.NoError(t, Pack(conn, source))
	require.NoError(t, conn.Send(protocol.Reply{}))
	require.NoError(t, unpack(frames.Bytes(), back, fromGuest))
	assert.Equal(t, want, describe(t, back, ""))
}

func FuzzUnpack(f *testing.F) {
	f.Add(encode(awkward...))
	for _, items := range hostile {
		f.Add(encode(items...))
	}
	f.Fuzz(func(t *testing.T, frames []byte) { _, _ = unpackWatched(t, frames) })
}

// FuzzUnpackEntries reaches past the framing and base64, which mutations of raw
// bytes seldom survive. Each line is a kind, a name and a target.
func FuzzUnpackEntries(f *testing.F) {
	f.Add("d a\nf a/f\nh g a/f\nl l ../outside\nf l/secret")
	f.Add("d old-folder\nf old-folder/secret\nf old-file\nh h old-file")
	f.Fuzz(func(t *testing.T, script string) {
		items := []item{folder(".")}
		for line := range strings.SplitSeq(script, "\n") {
			w := strings.Split(line+"  ", " ")
			items = append(items, map[string]item{
				"d": folder(w[1]).mode(fs.ModeDir | fs.ModeSetgid), "f": file(w[1], w[2]).mode(fs.ModeSetuid | 0o777),
				"l": symlink(w[1], w[2]), "h": hardLink(w[1], w[2]),
			}[w[0]])
		}
		_, _ = unpackWatched(t, encode(items...))
	})
}
