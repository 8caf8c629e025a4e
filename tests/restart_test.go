//go:build host

package tests

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

func TestRestartHasWhatTheGuestSynced(t *testing.T) {
	ctx, h := t.Context(), newDurableHost(t, bulkhead.Config{})
	parent := create(t, h.engine, bulkhead.Spec{Labels: h.labels()})
	sh(t, parent, "echo inherited >/a")
	box := snapFork(t, parent, 1)[0]
	id := box.ID()
	require.NoError(t, parent.Remove())
	sh(t, box, "echo before >/b")
	require.NoError(t, snapFork(t, box, 1)[0].Remove())
	sh(t, box, "echo after >/c; echo lost >/dev/shm/memory; sync")

	require.NoError(t, unix.Kill(box.Info().PID, unix.SIGKILL))
	require.ErrorContains(t, box.Wait(ctx), "killed")
	h.reopen()
	box = h.box(t, id, bulkhead.Ended)
	require.ErrorContains(t, box.Err(), "killed", "the cause outlives the engine")
	require.NoError(t, box.Restart(ctx))
	require.Equal(t, "inherited\nbefore\nafter\n"+id, sh(t, box, "cat /a /b /c /etc/hostname; ls /dev/shm; echo unsynced >/d"))

	require.NoError(t, box.Restart(ctx))
	require.Equal(t, "unsynced", sh(t, box, "cat /d; echo suspended >/e"), "a running one is written out first")
	require.NoError(t, box.Suspend(ctx))
	assert.Empty(t, snapList(t, sharedState(), "disks"))
	require.NoError(t, box.Restart(ctx))
	require.Equal(t, "suspended", sh(t, box, "cat /e"))
	require.NoError(t, box.Remove())
	assert.Empty(t, snapList(t, sharedState(), "disks"))
	assert.Empty(t, snapList(t, sharedState(), "kept"))
}

func TestRestartIsTheWayOutOfAnotherCPU(t *testing.T) {
	ctx, engine := t.Context(), open(t, bulkhead.Config{})
	box := create(t, engine, bulkhead.Spec{})
	defer box.Remove() //nolint:errcheck // it is only tidying
	sh(t, box, "echo kept >/file")
	require.NoError(t, box.Suspend(ctx))
	s, err := store.Open(sharedState(), "")
	require.NoError(t, err)
	defer s.Close(true)
	stored, err := s.Load(store.Suspended, box.ID())
	require.NoError(t, err)
	defer stored.Release()
	needAnotherCPU(machineState(stored))
	require.NoError(t, s.Remove(store.Suspended, box.ID()))
	require.NoError(t, s.Commit(store.Suspended, box.ID(), stored))

	err = box.Resume(ctx)
	require.ErrorIs(t, err, bulkhead.ErrCPU)
	require.ErrorContains(t, err, "restart it")
	require.NoError(t, box.Restart(ctx))
	require.Equal(t, "kept", snapRead(t, box, "file"))
}

// noticesOf returns a listener for an engine, and the notices of the given kinds that it hears.
func noticesOf(kinds ...bulkhead.NoticeKind) (func(bulkhead.Notice), <-chan bulkhead.Notice) {
	heard := make(chan bulkhead.Notice, 64)
	return func(n bulkhead.Notice) {
		if slices.Contains(kinds, n.Kind) {
			heard <- n
		}
	}, heard
}

func TestAPassingErrorOnlyPutsOffAnAdoption(t *testing.T) {
	listener, adopted := noticesOf(bulkhead.NoticeAdopted)
	h := newDurableHost(t, bulkhead.Config{Notices: listener})
	box := create(t, h.engine, bulkhead.Spec{Labels: h.labels()})
	id, pid := box.ID(), box.Info().PID
	doors, _ := filepath.Glob(durableDir(t, id) + "/*.sock")
	require.NoError(t, h.engine.Close())
	// A loop of links gives an error that says nothing of the VMM.
	aside := "/run/" + id + ".aside" // an engine dismisses a VMM at any door in its folder that no record names
	require.NoError(t, os.Rename(doors[0], aside))
	require.NoError(t, os.Symlink(doors[0], doors[0]))
	h.reopen()
	_, err := h.engine.Sandbox(id)
	require.ErrorIs(t, err, bulkhead.ErrInUse)
	require.Equal(t, []int{pid}, h.processes())

	require.NoError(t, os.Rename(aside, doors[0]))
	require.Equal(t, id, (<-adopted).Sandbox)
	require.Equal(t, "alive", sh(t, h.box(t, id, bulkhead.Running), "echo alive"))
}

// smallDisk mounts an ext4 of its own. A tmpfs would not do: there even reading a hole takes room.
func smallDisk(t *testing.T, size string) string {
	dir, err := os.MkdirTemp("", "disk")
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = unix.Unmount(dir, unix.MNT_DETACH), os.Remove(dir) })
	const script = `mkfs.ext4 -q -m0 -b4096 "$1" "$2" && mount -o loop "$1" "$3"`
	out, err := exec.Command("sh", "-c", script, "sh", t.TempDir()+"/disk", size, dir).CombinedOutput()
	require.NoError(t, err, "%s", out)
	return dir
}

func freeSpace(t *testing.T, dir string) int64 {
	var stat unix.Statfs_t
	require.NoError(t, unix.Statfs(dir, &stat))
	return int64(stat.Bavail) * stat.Frsize
}

// fillDisk leaves 2 MiB free.
func fillDisk(t *testing.T, dir string) (empty func()) {
	filler, err := os.Create(dir + "/filler")
	require.NoError(t, err)
	t.Cleanup(func() { _ = filler.Close() })
	require.NoError(t, unix.Fallocate(int(filler.Fd()), 0, 0, freeSpace(t, dir)-2*mib))
	return func() { require.NoError(t, filler.Truncate(0)) }
}

func TestSandboxesFollowTheirStateFolderToAnotherDisk(t *testing.T) {
	ctx, from, to := t.Context(), filepath.Join(t.TempDir(), "state"), smallDisk(t, "512m")+"/state"
	h := newDurableHost(t, bulkhead.Config{StateDir: from})
	_, err := h.engine.CreateVolume(bulkhead.Volume{Name: "data", Size: 16 * mib})
	require.NoError(t, err)
	box := create(t, h.engine, bulkhead.Spec{Labels: h.labels(), Disk: 32 * mib, Volumes: []bulkhead.Mount{{Volume: "data", Path: "/data"}}})
	id := box.ID()
	sh(t, box, "echo memory >/dev/shm/mark; echo volume >/data/mark")
	require.NoError(t, h.engine.Close())

	snapCopy(t, from, to+".copy")
	twin := open(t, bulkhead.Config{StateDir: to + ".copy", Durable: true, CgroupParent: h.cgroup})
	copied, err := twin.Sandbox(id)
	require.NoError(t, err)
	require.Equal(t, bulkhead.Ended, copied.State(), "a copy takes no VMM")
	require.NoError(t, twin.Close())

	snapCopy(t, from, to)
	require.NoError(t, os.RemoveAll(from))
	h.config.StateDir = to
	h.reopen()
	box = h.box(t, id, bulkhead.Running)
	require.Equal(t, "memory", sh(t, box, "cat /dev/shm/mark; echo later >>/data/mark"))
	require.NoError(t, box.Restart(ctx))
	require.Equal(t, "volume\nlater", sh(t, box, "cat /data/mark"))
}

func TestAGuestWaitsForRoomOnTheHostAndGivesItBack(t *testing.T) {
	ctx, dir := t.Context(), smallDisk(t, "128m")
	listener, notices := noticesOf(bulkhead.NoticeHeld, bulkhead.NoticeReleased)
	engine := open(t, bulkhead.Config{StateDir: dir, Notices: listener})
	box := create(t, engine, bulkhead.Spec{Cold: true, Disk: 64 * mib})
	empty := fillDisk(t, dir)
	_, err := engine.Create(ctx, bulkhead.Spec{})
	require.ErrorIs(t, err, bulkhead.ErrFull)

	data := strings.Repeat(string(fsNoise(mib)), 8)
	// The guest may write a file back at any time, so the copy to its disk is in the background too.
	snapWrite(t, box, "dev/shm/file", data)
	synced := box.Command(ctx, "sh", "-c", "cp /dev/shm/file /file && sync")
	require.NoError(t, synced.Start())
	require.Equal(t, bulkhead.NoticeHeld, (<-notices).Kind)
	assert.True(t, box.Info().Held)
	empty()
	require.NoError(t, synced.Wait())
	require.Equal(t, bulkhead.NoticeReleased, (<-notices).Kind)
	sh(t, box, snapFromDisk)
	require.True(t, data == snapRead(t, box, "file"))

	before := freeSpace(t, dir)
	sh(t, box, "rm /file; sync")
	snapAwait(t, "the space to come back", func() bool { return freeSpace(t, dir) > before+7*mib })
}

func TestARootFileMayBeMovedButNotWrittenTo(t *testing.T) {
	ctx, root := t.Context(), filepath.Join(t.TempDir(), "root")
	snapCopy(t, asset("root.erofs"), root)
	engine := open(t, bulkhead.Config{})
	box := create(t, engine, bulkhead.Spec{RootFS: root, Cold: true})
	defer box.Remove() //nolint:errcheck // it is only tidying
	other := snapFork(t, box, 1)[0]
	require.NoError(t, os.Chmod(root, 0o400))
	require.NoError(t, os.Rename(root, root+".moved"))
	require.NoError(t, box.Suspend(ctx))

	require.NoError(t, os.WriteFile(root+".moved", []byte("overwritten"), 0))
	err := other.Command(ctx, "true").Run()
	require.ErrorIs(t, err, bulkhead.ErrRootChanged)
	require.ErrorContains(t, err, root+".moved")
}

func TestACopyLearnsThatItIsOne(t *testing.T) {
	parent := create(t, open(t, bulkhead.Config{}), bulkhead.Spec{})
	files := parent.FS()
	const hooks = "etc/bulkhead/after-copy.d/"
	require.NoError(t, files.MkdirAll(strings.TrimSuffix(hooks, "/"), 0o755))
	for name, mode := range map[string]fs.FileMode{"2": 0o755, "1": 0o755, "README": 0o644} {
		require.NoError(t, files.WriteFile(hooks+name, strings.NewReader("#!/bin/sh\necho "+name+" $HOSTNAME >>/ran\n"), mode))
	}
	generation := snapRead(t, parent, "dev/sysgenid")
	fork := snapFork(t, parent, 1)[0]
	assert.Equal(t, "1 "+fork.ID()+"\n2 "+fork.ID(), sh(t, fork, "cat /ran"))
	assert.Len(t, generation, 4)
	assert.NotEqual(t, generation, snapRead(t, fork, "dev/sysgenid"))
	assert.Equal(t, generation, snapRead(t, parent, "dev/sysgenid"))

	require.NoError(t, files.WriteFile(hooks+"1", strings.NewReader("#!/bin/sh\nexit 3\n"), 0o755))
	_, err := parent.Fork(t.Context(), 1)
	assert.ErrorContains(t, err, "after-copy.d/1: exit status 3")
}

func TestAHookGivesEachCopyOfPythonItsOwnNumbers(t *testing.T) {
	parent := create(t, open(t, bulkhead.Config{}), debian())
	// This is the manual's handler.
	cmd := parent.Command(t.Context(), "python3", "-uc", `
import os, random, signal, ssl, sys
signal.signal(signal.SIGUSR1, lambda *_: (random.seed(), ssl.RAND_add(os.urandom(32), 32)))
for line in sys.stdin:
    mark = line.split()[1].rstrip(";")
    print(mark, random.random(), ssl.RAND_bytes(8).hex(), mark, sep="\n")`)
	cmd.KeepStdin = true
	process, err := cmd.Background()
	require.NoError(t, err)
	draw := func(box *bulkhead.Sandbox) []string { return strings.Fields(snapShell(process.ID).ask(t, box, "")) }
	draw(parent)
	require.NoError(t, parent.FS().MkdirAll("etc/bulkhead/after-copy.d", 0o755))
	hook := strings.NewReader("#!/bin/sh\nkill -USR1 " + strconv.Itoa(process.PID))
	require.NoError(t, parent.FS().WriteFile("etc/bulkhead/after-copy.d/python", hook, 0o755))

	forks := snapFork(t, parent, 2)
	first, second := draw(forks[0]), draw(forks[1])
	assert.NotEqual(t, first[0], second[0])
	assert.NotEqual(t, first[1], second[1])
}

func TestGuestsAreKilledBeforeTheHostAndSaySo(t *testing.T) {
	p := newPlot(t)
	engine := open(t, bulkhead.Config{CgroupParent: p.cgroup})
	box := create(t, engine, bulkhead.Spec{})
	assert.Equal(t, "1000", hostFile(t, "/proc/"+strconv.Itoa(box.Info().PID)+"/oom_score_adj"))
	var host unix.Sysinfo_t
	require.NoError(t, unix.Sysinfo(&host))
	bound, err := strconv.ParseUint(hostFile(t, p.jails()+"/memory.max"), 10, 64)
	require.NoError(t, err)
	assert.Less(t, bound, host.Totalram*uint64(host.Unit)/100*91)

	require.NoError(t, os.WriteFile(p.jails()+"/memory.max", []byte("32M"), 0))
	_ = box.Command(t.Context(), "dd", "if=/dev/zero", "of=/dev/shm/hog", "bs=1M", "count=48").Run()
	require.Eventually(t, func() bool { return box.Err() != nil }, patience, 10*time.Millisecond)
	require.ErrorIs(t, box.Err(), bulkhead.ErrHostMemory)
}
