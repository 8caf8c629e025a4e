//go:build host

package image

import (
	"archive/tar"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const (
	// struct vfs_cap_data, revision 2, with CAP_NET_RAW permitted and effective.
	capNetRaw = "\x01\x00\x00\x02\x00\x20\x00\x00" + "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
	// user::rwx user:7:r-x group::r-x mask::r-x other::r-x
	acl = "\x02\x00\x00\x00" + "\x01\x00\x07\x00\xff\xff\xff\xff" + "\x02\x00\x05\x00\x07\x00\x00\x00" +
		"\x04\x00\x05\x00\xff\xff\xff\xff" + "\x10\x00\x05\x00\xff\xff\xff\xff" + "\x20\x00\x05\x00\xff\xff\xff\xff"
)

func mount(t *testing.T, args ...string) string {
	dir := t.TempDir()
	run(t, "mount", append(args, dir)...)
	t.Cleanup(func() { require.NoError(t, unix.Unmount(dir, 0)) })
	return dir
}

// mountImport shows what a guest's kernel makes of the image at path.
func mountImport(t *testing.T, path string) string {
	run(t, "modprobe", "-a", "loop", "erofs")
	s := newStore(t)
	mustImport(t, s, path, "app")
	return mount(t, "-t", "erofs", "-o", "ro,loop", rawDisk(t, s, "app"))
}

// umociUnpack uses tmpfs, which holds larger attributes than ext4.
func umociUnpack(t *testing.T, layout string) string {
	root := mount(t, "-t", "tmpfs", "tmpfs") + "/root"
	run(t, "umoci", "raw", "unpack", "--image", layout, root)
	return root
}

// describe gives a line for each inode's name, with all that an image can say of it.
func describe(t *testing.T, root string) (lines []string) {
	firstName := map[uint64]string{}
	buf := make([]byte, 64<<10)
	require.NoError(t, filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
		require.NoError(t, err)
		var st unix.Stat_t
		require.NoError(t, unix.Lstat(path, &st))
		name := path[len(root):]
		if _, ok := firstName[st.Ino]; !ok {
			firstName[st.Ino] = name
		}
		line := fmt.Sprintf("%q %v mode=%o owner=%d:%d mtime=%v links=%d first=%q rdev=%x",
			name, d.Type(), st.Mode, st.Uid, st.Gid, st.Mtim, st.Nlink, firstName[st.Ino], st.Rdev)
		if d.Type().IsRegular() {
			line += fmt.Sprint(" size=", st.Size, " ", digestOf(must(os.ReadFile(path))))
		} else if d.Type() == fs.ModeSymlink {
			line += fmt.Sprintf(" size=%d target=%q", st.Size, must(os.Readlink(path)))
		}
		names := strings.Split(string(buf[:must(unix.Llistxattr(path, buf))]), "\x00")
		for _, name := range slices.Sorted(slices.Values(names))[1:] {
			line += fmt.Sprintf(" %s=%.20s", name, digestOf(buf[:must(unix.Lgetxattr(path, name, buf))]))
		}
		lines = append(lines, line)
		return nil
	}))
	return lines
}

func everyKindOfEntry() recipe {
	base := []entry{
		folder(".").mode(0o751).owner(1, 2),
		folder("bin"),
		file("bin/su", "su").mode(0o4755),
		file("bin/wall", "wall").mode(0o2755).owner(0, 5),
		file("bin/ping", "ping").mode(0o755).owner(3, 3).xattr("security.capability", capNetRaw),
		hardLink("bin/ping6", "bin/ping"),
		file("bin/replaced", "old").xattr("user.old", "1"),
		hardLink("bin/keeps-old", "bin/replaced"),
		folder("tmp").mode(0o1777),
		folder("dev"),
		device(tar.TypeChar, "dev/null", 1, 3),
		device(tar.TypeBlock, "dev/last", 1<<12-1, 1<<20-1),
		newEntry(tar.TypeFifo, "dev/fifo", 0o600),
		file("nobody", "").mode(0).owner(1<<32-2, 1<<31),
		file("past", "").at(time.Unix(-86400, 0)),
		file("future", "").at(time.Unix(1<<33, 999_999_999)),
		folder("shared").xattr("system.posix_acl_access", acl).xattr("system.posix_acl_default", acl),
		file("attributes", "1").xattr("user.big", noise(60000)).xattr("trusted.a", "\x00").
			xattr("user."+strings.Repeat("n", 250), "1"),
		folder("merged").xattr("user.old", "1"), file("merged/old", "1"),
		folder("opaque"), folder("opaque/sub"), file("opaque/sub/old", "1"), file("opaque/old", "1"),
		folder("gone"), file("gone/old", "1"),
		folder("usr"), folder("usr/lib"), symlink("lib", "usr/lib").owner(4, 4),
		folder("sizes"), folder("names"), folder("wide"),
	}
	for _, size := range []int{1, 4031, 4032, 4033, 4095} {
		base = append(base, symlink(fmt.Sprint("sizes/link", size), strings.Repeat("t", size)))
	}
	for _, size := range []int{0, 1, 4095, 4096, 4097, 1<<20 + 1} {
		base = append(base, file(fmt.Sprint("sizes/file", size), noise(size)))
	}
	base = append(base, file("sizes/holes", "a"+strings.Repeat("\x00", 3<<20)))
	for _, name := range []string{
		" ", "!", "-rf", "...", ".a", "new\nline", "\x01", "\xff\xfe", "é", "e\u0301", `back\slash`, "a", "A", "a.wh.b",
		strings.Repeat("n", 255),
	} {
		base = append(base, file("names/"+name, name))
	}
	for i := range 600 {
		base = append(base, file(fmt.Sprintf("wide/%0*d", 1+i%70, i), ""))
	}
	return layered(tarOf(base...), tarOf(
		file(".wh.gone", ""),
		folder("merged").mode(0o700).owner(9, 9).xattr("user.new", "2"), file("merged/new", "2"),
		folder("opaque"), file("opaque/"+opaqueMarker, ""), folder("opaque/sub"), file("opaque/sub/new", "2"),
		file("lib/through-link", "2"),
		file("bin/replaced", "new"),
		hardLink("bin/sudo", "bin/su"),
	))
}

func TestHostTheKernelSeesUmocisTree(t *testing.T) {
	layout := layoutOf(t, everyKindOfEntry())
	ours, theirs := mountImport(t, layout), umociUnpack(t, layout)
	want := describe(t, theirs)
	require.Equal(t, want, describe(t, ours))

	// The comparison would also hold if both had lost these.
	buf := make([]byte, 64)
	require.Equal(t, capNetRaw, string(buf[:must(unix.Getxattr(ours+"/bin/ping6", "security.capability", buf))]))
	require.Equal(t, fs.ModeSetuid|0o755, must(os.Stat(ours+"/bin/sudo")).Mode())

	t.Run("from a folder", func(t *testing.T) {
		require.Equal(t, want, describe(t, mountImport(t, theirs)))
	})
	t.Run("from GNU tar", func(t *testing.T) {
		archive := t.TempDir() + "/root.tar"
		run(t, "tar", "-C", theirs, "--format=posix", "--xattrs", "--xattrs-include=*", "-cf", archive, ".")
		require.Equal(t, want, describe(t, mountImport(t, archive)))
	})
}

func TestHostRandomLayersGiveUmocisTree(t *testing.T) {
	for seed := range rounds(4) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			layout := layoutOf(t, randomImage(seed, false))
			require.Equal(t, describe(t, umociUnpack(t, layout)), describe(t, mountImport(t, layout)))
		})
	}
}

func TestHostUmociUnpacksWrittenLayersToTheSameTree(t *testing.T) {
	s, layout := newStore(t), layoutOf(t, everyKindOfEntry())
	mustImport(t, s, layout, "app")
	written := layoutOf(t, layered(writtenLayers(t, s, "app")...))
	require.Equal(t, describe(t, umociUnpack(t, layout)), describe(t, umociUnpack(t, written)))
}

func TestHostAChrootsProcIsLeftOut(t *testing.T) {
	root := t.TempDir()
	require.NoError(t, os.Mkdir(root+"/proc", 0o755))
	require.NoError(t, unix.Mount("proc", root+"/proc", "proc", 0, ""))
	defer func() { require.NoError(t, unix.Unmount(root+"/proc", 0)) }()
	require.Equal(t, map[string]string{"proc": "/"}, readFolder(t, mountImport(t, root)))
}

func TestHostAFullDiskStoresNothing(t *testing.T) {
	s := openStore(t, mount(t, "-t", "tmpfs", "-o", "size=512k", "tmpfs"))
	require.ErrorIs(t, failImport(t, s, layoutOf(t, layered(bigLayer))), unix.ENOSPC)
	mustImport(t, s, version(t, "1"), "app")
}

func TestHostAnImageCanBeRemovedFromAFullDisk(t *testing.T) {
	dir := mount(t, "-t", "tmpfs", "-o", "size=512k", "tmpfs")
	s := openStore(t, dir)
	mustImport(t, s, version(t, "1"), "app")
	require.ErrorIs(t, os.WriteFile(dir+"/filler", bigLayer, 0o600), unix.ENOSPC)
	require.NoError(t, s.Remove("app"))
	requireHolds(t, s, 0, 0)
}
