package store

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/testkit/crashtest"
)

const childVariable = "STORE_TEST_CHILD"

func init() {
	if os.Getenv(childVariable) != "" {
		runtime.LockOSThread() // only the first thread is traced
	}
}

type panicker struct{}

func (panicker) Errorf(format string, args ...any) { fmt.Fprintf(os.Stderr, format, args...) }
func (panicker) FailNow()                          { panic("failed") }

func TestMain(m *testing.M) {
	dir := os.Getenv(childVariable)
	if dir == "" {
		os.Exit(m.Run())
	}
	var t panicker
	s := openStore(t, dir)
	n, err := s.Load(Snapshots, "earlier")
	require.NoError(t, err)
	n.Disk = append(n.Disk, newLayer(t, s, 3, "later"))
	n.RootDisk = foreign(t, dir+".other", "other root")
	crashtest.Watch(func() { err = s.Commit(Snapshots, "later", n) })
	if err != nil {
		require.True(t, errors.Is(err, unix.ENOSPC), "%v", err)
		require.NoError(t, s.Commit(Snapshots, "later", n))
	}
	unix.Exit(0) // the race detector would linger
}

var changingCalls = []uint64{
	unix.SYS_OPENAT, unix.SYS_MKDIRAT, unix.SYS_LINKAT, unix.SYS_WRITE, unix.SYS_PWRITEV,
	unix.SYS_FTRUNCATE, unix.SYS_FSYNC, unix.SYS_RENAMEAT,
}

func TestCommitSurvivesEachStep(t *testing.T) {
	for name, kill := range map[string]bool{"killed": true, "disk full": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			target := 0
			for ; ; target++ {
				s := openStore(t, filepath.Join(t.TempDir(), "state"))
				commitSample(t, s, Snapshots, "earlier")
				earlier := stored(t, s, "earlier")
				require.NoError(t, s.Close(true))

				calls := crashtest.Trace(t, childVariable+"="+s.Path(), changingCalls, target, kill)
				finished := len(calls) <= target
				s = openStore(t, s.Path())
				assertEmpty(t, s, scratchDir)
				assert.Equal(t, earlier, stored(t, s, "earlier"))
				if renamed := slices.Contains(calls[:min(target, len(calls))], unix.SYS_RENAMEAT); renamed || !kill {
					assert.Equal(t, "other root", stored(t, s, "later")["root"])
				} else {
					_, err := s.Load(Snapshots, "later")
					assert.ErrorIs(t, err, ErrNotFound)
					commitSample(t, s, Snapshots, "later")
				}
				require.NoError(t, errors.Join(s.Remove(Snapshots, "earlier"), s.Remove(Snapshots, "later"), s.Close(true)))
				assertEmpty(t, s, scratchDir, copiesDir, ownersDir)
				if finished {
					// Six disks and layers, two blobs, the manifest and the folder; then its shelf.
					rename := slices.Index(calls, unix.SYS_RENAMEAT)
					syncs := slices.DeleteFunc(slices.Clone(calls[:rename]), func(call uint64) bool { return call != unix.SYS_FSYNC })
					assert.GreaterOrEqual(t, len(syncs), 10)
					assert.Contains(t, calls[rename:], uint64(unix.SYS_FSYNC))
					break
				}
			}
			t.Log(target, "steps")
		})
	}
}
