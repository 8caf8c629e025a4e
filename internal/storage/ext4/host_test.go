//go:build host

package ext4

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestHostTheKernelCanFillADisk(t *testing.T) {
	for _, journal := range []bool{false, true} {
		t.Run(fmt.Sprint("journal=", journal), func(t *testing.T) {
			// The middle group's bitmaps are left for the kernel to work out.
			const size = 2*groupSize + minGroupBlocks*blockSize
			disk, dir := format(t, t.TempDir(), size, Options{Journal: journal, Dirs: scratch.Dirs}), t.TempDir()
			out, err := exec.Command("sh", "-c", `modprobe loop && mount -t ext4 -o loop "$0" "$1"`, disk, dir).CombinedOutput()
			require.NoError(t, err, "%s", out)
			defer func() {
				require.NoError(t, unix.Unmount(dir, 0))
				requireClean(t, disk)
			}()

			content := bytes.Repeat([]byte("data"), 3000)
			for i := range 300 {
				sub := fmt.Sprintf("%s/upper/a-name-that-fills-the-folder-%d", dir, i)
				require.NoError(t, os.Mkdir(sub, 0o755))
				require.NoError(t, os.WriteFile(sub+"/file", content, 0o644))
				require.NoError(t, unix.Setxattr(sub, "trusted.overlay.opaque", []byte("y"), 0))
			}
			f, err := os.Create(dir + "/work/rest")
			require.NoError(t, err)
			defer f.Close()
			require.ErrorIs(t, unix.Fallocate(int(f.Fd()), 0, 0, size), unix.ENOSPC)
			info, err := f.Stat()
			require.NoError(t, err)
			require.Greater(t, info.Size(), int64(size/100*85))
		})
	}
}
