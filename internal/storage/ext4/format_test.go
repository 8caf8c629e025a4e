package ext4

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

const groupSize = blocksPerGroup * blockSize

var scratch = Options{Dirs: []string{"upper", "work"}}

func format(t require.TestingT, dir string, size int64, opts Options) string {
	f, err := os.Create(filepath.Join(dir, "disk"))
	require.NoError(t, err)
	defer f.Close()
	require.NoError(t, Format(f, size, opts))
	return f.Name()
}

// e2fsprogs runs one of that package's tools, which are off most users' PATH.
func e2fsprogs(t require.TestingT, tool string, args ...string) string {
	if _, err := exec.LookPath(tool); err != nil {
		tool = "/sbin/" + tool
	}
	out, err := exec.Command(tool, args...).CombinedOutput()
	require.NoError(t, err, "%s", out)
	return string(out)
}

func requireClean(t require.TestingT, disk string) {
	// e2fsck exits with 0 after some questions, such as about free counts.
	require.NotContains(t, e2fsprogs(t, "e2fsck", "-fn", disk), "? no")
}

func TestSizesAtTheEdgesPassFsck(t *testing.T) {
	for _, size := range []int64{
		MinSize, MinSize + 1, MinSize + blockSize, groupSize - blockSize, groupSize, groupSize + blockSize,
		groupSize + (minGroupBlocks-1)*blockSize, groupSize + minGroupBlocks*blockSize, 2 * groupSize,
		2*groupSize + (minGroupBlocks+3)*blockSize, 4 << 30, 128 * groupSize, 129 * groupSize,
		3e10, MaxSize,
	} {
		for _, journal := range []bool{false, true} {
			if size == MaxSize && !journal {
				continue // e2fsck takes seconds at this size, and a journal only adds
			}
			t.Run(fmt.Sprint(size, journal), func(t *testing.T) {
				disk := format(t, t.TempDir(), size, Options{Journal: journal, Dirs: scratch.Dirs})
				requireClean(t, disk)
				info, err := os.Stat(disk)
				require.NoError(t, err)
				require.Equal(t, size, info.Size())
			})
		}
	}
}

func TestAnySizeAndOptionsPassFsck(t *testing.T) {
	dir := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.Int64Range(0, 10).Draw(t, "groups")*groupSize + rapid.Int64Range(0, groupSize).Draw(t, "rest")
		requireClean(t, format(t, dir, max(size, MinSize), Options{
			Journal: rapid.Bool().Draw(t, "journal"),
			Dirs:    rapid.SliceOfNDistinct(rapid.StringMatching(`[a-zé ]{1,100}`), 0, maxDirs, rapid.ID).Draw(t, "dirs"),
		}))
	})
}

func TestTheMostAndLongestNamesFit(t *testing.T) {
	var opts Options
	for i := range maxDirs {
		opts.Dirs = append(opts.Dirs, fmt.Sprintf("%0*d", maxName, i))
	}
	requireClean(t, format(t, t.TempDir(), MinSize, opts))
}

func TestFoldersHaveTheirModes(t *testing.T) {
	disk := format(t, t.TempDir(), MinSize, Options{Dirs: scratch.Dirs, RootMode: fs.ModeSticky | 0o777})
	listing := e2fsprogs(t, "debugfs", "-R", "ls -p /", disk)
	for _, want := range []string{"/041777/0/0/./", "/040755/0/0/upper/", "/040755/0/0/work/"} {
		require.Contains(t, listing, want)
	}
}

func TestAScratchDiskTakesFewBlocks(t *testing.T) {
	for size, limit := range map[int64]int64{4 << 30: 64 << 10, MaxSize: 320 << 10} {
		info, err := os.Stat(format(t, t.TempDir(), size, scratch))
		require.NoError(t, err)
		require.LessOrEqual(t, info.Sys().(*syscall.Stat_t).Blocks*512, limit)
	}
}

func TestAVolumeIsRepairedFromItsSpareSuperblock(t *testing.T) {
	disk := format(t, t.TempDir(), 1<<30, Options{Journal: true, Dirs: []string{"kept"}})
	f, err := os.OpenFile(disk, os.O_WRONLY, 0)
	require.NoError(t, err)
	defer f.Close()
	_, err = f.Write(make([]byte, 2*blockSize))
	require.NoError(t, err)
	// Status 1 means repaired.
	e2fsprogs(t, "sh", "-c", `PATH=$PATH:/sbin e2fsck -fy "$0"; [ $? -le 1 ]`, disk)
	requireClean(t, disk)
	require.Contains(t, e2fsprogs(t, "debugfs", "-R", "ls -p /", disk), "/kept/")
}

func TestOldContentIsDiscarded(t *testing.T) {
	f, err := os.Create(filepath.Join(t.TempDir(), "disk"))
	require.NoError(t, err)
	defer f.Close()
	_, err = f.Write(bytes.Repeat([]byte("previous"), 1<<17))
	require.NoError(t, err)
	require.NoError(t, Format(f, MinSize, Options{}))
	data, err := os.ReadFile(f.Name())
	require.NoError(t, err)
	require.False(t, bytes.Contains(data, []byte("previous")))
}

func TestBadInputLeavesTheFileAlone(t *testing.T) {
	f, err := os.Create(filepath.Join(t.TempDir(), "disk"))
	require.NoError(t, err)
	defer f.Close()
	_, err = f.WriteString("kept")
	require.NoError(t, err)
	for _, size := range []int64{-1, 0, MinSize - 1, MaxSize + 1} {
		require.ErrorContains(t, Format(f, size, Options{}), "16 MiB to 1 TiB")
	}
	for _, dirs := range [][]string{
		{""}, {"."}, {".."}, {"a/b"}, {"a\x00"}, {"a", "a"}, {lostAndFound},
		{strings.Repeat("n", maxName+1)}, strings.Split("abcdefghijklmnop", ""),
	} {
		require.Error(t, Format(f, MinSize, Options{Dirs: dirs}), "%q", dirs)
	}
	require.Error(t, Format(f, MinSize, Options{RootMode: fs.ModeSymlink}))
	data, err := os.ReadFile(f.Name())
	require.NoError(t, err)
	require.Equal(t, "kept", string(data))
}

func BenchmarkFormat(b *testing.B) {
	for _, size := range []int64{4 << 30, MaxSize} {
		b.Run(fmt.Sprintf("%dGiB", size>>30), func(b *testing.B) {
			dir := b.TempDir()
			for b.Loop() {
				require.NoError(b, os.Remove(format(b, dir, size, scratch)))
			}
		})
	}
}
