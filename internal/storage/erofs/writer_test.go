package erofs

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

// The host tests of package image check these disks against the kernel.

func newDisk(t require.TestingT, dir string) *Writer {
	f, err := os.Create(filepath.Join(dir, "disk"))
	require.NoError(t, err)
	return NewWriter(f)
}

func folder(children map[string]*Node) *Node {
	return &Node{Mode: unix.S_IFDIR | 0o755, Children: children}
}

func link(target string) *Node { return &Node{Mode: unix.S_IFLNK | 0o777, Target: target} }

func file(t require.TestingT, w *Writer, content string) *Node {
	data, err := w.WriteData(strings.NewReader(content), int64(len(content)))
	require.NoError(t, err)
	return &Node{Mode: unix.S_IFREG | 0o644, Data: data}
}

// requireRoundTrip finishes the disk and has erofs-utils check and unpack it.
func requireRoundTrip(t require.TestingT, w *Writer, root *Node, contents map[*Node]string) {
	require.NoError(t, w.Finish(root))
	require.NoError(t, w.f.Close())
	dir := w.f.Name() + ".root"
	defer os.RemoveAll(dir)
	out, err := exec.Command("fsck.erofs", "--extract="+dir, w.f.Name()).CombinedOutput()
	require.NoError(t, err, "%s", out)
	var compare func(path string, n *Node)
	compare = func(path string, n *Node) {
		switch {
		case n.IsDir():
			entries, err := os.ReadDir(path)
			require.NoError(t, err)
			require.Len(t, entries, len(n.Children))
			for name, child := range n.Children {
				compare(path+"/"+name, child)
			}
		case n.IsSymlink():
			target, err := os.Readlink(path)
			require.NoError(t, err)
			require.Equal(t, n.Target, target)
		default:
			data, err := os.ReadFile(path)
			require.NoError(t, err)
			require.True(t, contents[n] == string(data), "%q differs", path)
		}
	}
	compare(dir, root)
}

func TestAnyTreeComesBack(t *testing.T) {
	dir := t.TempDir()
	nearABlock := rapid.OneOf(rapid.IntRange(1, MaxTarget), rapid.IntRange(BlockSize-2*inodeSize, MaxTarget))
	rapid.Check(t, func(t *rapid.T) {
		w, contents := newDisk(t, dir), map[*Node]string{}
		dirs := []*Node{folder(map[string]*Node{})}
		for i := range rapid.IntRange(0, 60).Draw(t, "nodes") {
			parent := dirs[rapid.IntRange(0, len(dirs)-1).Draw(t, "parent")]
			var n *Node
			switch kind := rapid.IntRange(0, 3).Draw(t, "kind"); {
			case kind == 0 && len(dirs) < 8:
				n = folder(map[string]*Node{})
				dirs = append(dirs, n)
			case kind == 1:
				n = link(strings.Repeat("t", nearABlock.Draw(t, "target")))
			default:
				content := strings.Repeat(string(rune(i)), rapid.IntRange(0, 3*BlockSize).Draw(t, "size"))
				n = file(t, w, content)
				contents[n] = content
			}
			if rapid.Bool().Draw(t, "attribute") {
				n.Xattrs = []Xattr{{"user.a", strings.Repeat("v", nearABlock.Draw(t, "value"))}}
			}
			name := rapid.SampledFrom([]string{"!", ".", "a", "\xff"}).Draw(t, "start") + fmt.Sprint(i)
			parent.Children[name+strings.Repeat("n", rapid.IntRange(0, MaxName-len(name)).Draw(t, "name"))] = n
		}
		requireRoundTrip(t, w, dirs[0], contents)
	})
}

func TestFoldersThatEndNearABlocksEdgeComeBack(t *testing.T) {
	w, root := newDisk(t, t.TempDir()), folder(map[string]*Node{})
	// With the dot entries, these fill a block when the last name has 52 bytes.
	for _, length := range []int{1, 51, 52, 53} {
		dir := folder(map[string]*Node{strings.Repeat("z", length): file(t, w, "")})
		for i := range 15 {
			dir.Children[fmt.Sprintf("%0*d", MaxName, i)] = file(t, w, "")
		}
		require.Equal(t, length == 52, dirSize(sortedNames(dir)) == BlockSize)
		root.Children[fmt.Sprint(length)] = dir
	}
	requireRoundTrip(t, w, root, nil)
}

func TestDataAcrossBuffersAndHolesComesBack(t *testing.T) {
	w, root, contents := newDisk(t, t.TempDir()), folder(map[string]*Node{}), map[*Node]string{}
	hole := strings.Repeat("\x00", 2*writeBufferSize)
	for i, content := range []string{strings.Repeat("abc", writeBufferSize), "a" + hole + "b", "", "short", hole} {
		n := file(t, w, content)
		root.Children[fmt.Sprint(i)], contents[n] = n, content
	}
	for n, content := range contents {
		r, err := w.ReadData(n.Data)
		require.NoError(t, err)
		data, err := io.ReadAll(r)
		require.NoError(t, err)
		require.True(t, content == string(data))
	}
	requireRoundTrip(t, w, root, contents)
}

func TestWhatTheFormatCannotHoldIsRefused(t *testing.T) {
	withXattrs := func(xattrs ...Xattr) *Node { return &Node{Mode: unix.S_IFREG, Xattrs: xattrs} }
	longest := strings.Repeat("v", maxXattrValue)
	shared := folder(nil)
	cases := []map[string]*Node{{"a": shared, "b": shared}}
	for _, name := range []string{"", ".", "..", "a/b", "a\x00", strings.Repeat("n", MaxName+1)} {
		cases = append(cases, map[string]*Node{name: link("a")})
	}
	for _, n := range []*Node{
		{}, {Mode: unix.S_IFREG | 1<<16}, {Mode: unix.S_IFCHR, Major: maxMajor + 1}, {Mode: unix.S_IFBLK, Minor: maxMinor + 1},
		link(""), link("a\x00"), link(strings.Repeat("t", MaxTarget+1)),
		withXattrs(Xattr{"other.a", ""}), withXattrs(Xattr{"user.", ""}), withXattrs(Xattr{"user.a", longest + "v"}),
		withXattrs(Xattr{"user." + strings.Repeat("n", maxXattrName), ""}),
		withXattrs(Xattr{"user.a", longest}, Xattr{"user.b", longest}, Xattr{"user.c", longest}, Xattr{"user.d", longest}),
	} {
		cases = append(cases, map[string]*Node{"a": n})
	}
	w := newDisk(t, t.TempDir())
	defer w.f.Close()
	for i, children := range cases {
		require.ErrorIs(t, w.Finish(folder(children)), ErrInvalid, "case %d", i)
	}
	require.ErrorIs(t, w.Finish(link("a")), ErrInvalid)
	for size, want := range map[int64]error{-1: ErrInvalid, 1: io.ErrUnexpectedEOF, 16 << 40: errTooLarge} {
		_, err := w.WriteData(strings.NewReader(""), size)
		require.ErrorIs(t, err, want)
	}
}

func TestInodesThatEndWithABlockPassFsck(t *testing.T) {
	dir := t.TempDir()
	// One of these counts puts the last inode at the very end of a block.
	for count := 45; count < 55; count++ {
		w, root := newDisk(t, dir), folder(map[string]*Node{})
		for i := range count {
			root.Children[fmt.Sprintf("%04d", i)] = file(t, w, "")
		}
		requireRoundTrip(t, w, root, nil)
	}
}
