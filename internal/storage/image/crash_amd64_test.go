package image

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/testkit/crashtest"
)

const crashVariable = "IMAGE_TEST_CHILD"

// The child moves the name "app" to another image on the same base. An init runs on the first thread.
func init() {
	dir := os.Getenv(crashVariable)
	if dir == "" {
		return
	}
	s := must(Open(filepath.Join(dir, "store"), nil))
	crashtest.Watch(func() {
		if _, err := s.Import(context.Background(), filepath.Join(dir, "layout"), "app", nil); !errors.Is(err, unix.ENOSPC) {
			must(0, err)
		}
	})
	unix.Exit(0)
}

func TestTheStoreSurvivesEachStepOfAnImport(t *testing.T) {
	base := tarOf(file("base", "1"))
	before, after := layered(base, tarOf(file("v", "1")), tarOf()), layered(base, tarOf(file("v", "2")))
	start, layout := newStore(t), layoutOf(t, after)
	old := mustImport(t, start, layoutOf(t, before), "app")
	steps := []uint64{unix.SYS_MKDIRAT, unix.SYS_LINKAT, unix.SYS_RENAMEAT, unix.SYS_UNLINKAT, unix.SYS_FSYNC}

	for name, kill := range map[string]bool{"killed": true, "disk full": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			for target, finished := 0, false; !finished; target++ {
				dir := t.TempDir()
				require.NoError(t, os.CopyFS(filepath.Join(dir, "store"), os.DirFS(start.dir)))
				require.NoError(t, os.Symlink(layout, filepath.Join(dir, "layout")))
				finished = len(crashtest.Trace(t, crashVariable+"="+dir, steps, target, kill)) <= target

				s, want := openStore(t, filepath.Join(dir, "store")), after
				img := acquire(t, s, "app")
				if img.DiskID == old.DiskID && !finished {
					want = before
				}
				require.Equal(t, listDisk(flatDisk(t, want.layers)), listDisk(wholeDisk(img)), "step %d", target)
				require.NoError(t, img.Close())
				requireHolds(t, s, 1, len(want.layers))
				require.NoError(t, s.Remove("app"))
				requireHolds(t, s, 0, 0)
			}
		})
	}
}
