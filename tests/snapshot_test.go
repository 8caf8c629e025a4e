//go:build host

package tests

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

func TestSnapshotsAreIncremental(t *testing.T) {
	engine := open(t, bulkhead.Config{})
	box := create(t, engine, bulkhead.Spec{})
	shell := snapStartShell(t, box)
	file := func(snapshot, name string) os.FileInfo {
		info, err := os.Stat(filepath.Join(sharedState(), "snapshots", snapshot, name))
		require.NoError(t, err)
		return info
	}

	// Only the disk device writes the pages that hold the file when it is read back.
	shell.ask(t, box, "dd if=/dev/urandom of=/data bs=1M count=2; "+snapFromDisk)
	first := snapTake(t, engine, box)
	assert.Greater(t, box.Info().LastWritten, int64(2*mib))
	busy := box.Info().LastWritten
	second := snapTake(t, engine, box)
	assert.Less(t, box.Info().LastWritten, busy/2)
	for _, name := range []string{"root", "agent", "memory-0", "memory-1", "disk-0", "disk-1"} {
		assert.True(t, os.SameFile(file(first, name), file(second, name)), "%s is shared", name)
	}

	t.Run("with the pages that devices wrote", func(t *testing.T) {
		want := snapRead(t, box, "data")
		assert.True(t, want == snapRead(t, snapFork(t, box, 1)[0], "data"))
	})

	t.Run("after the earlier ones are removed", func(t *testing.T) {
		shared := file(second, "memory-1")
		require.NoError(t, engine.RemoveSnapshot(first))
		require.NoError(t, engine.RemoveSnapshot(second))
		assert.True(t, os.SameFile(shared, file(snapTake(t, engine, box), "memory-1")))
	})

	t.Run("past the depth at which layers merge", func(t *testing.T) {
		var names []string
		for i := range rounds(layer.MaxDepth-1, 5*layer.MaxDepth) {
			shell.ask(t, box, fmt.Sprintf("n=%d; echo $n >>/log; sync", i))
			names = append(names, snapTake(t, engine, box))
			assert.LessOrEqual(t, len(snapList(t, sharedState(), "snapshots", names[i])), 2*layer.MaxDepth+4)
		}
		check := func(box *bulkhead.Sandbox, last int) {
			want := strconv.Itoa(last)
			for i := range last + 1 {
				want += "\n" + strconv.Itoa(i)
			}
			assert.Equal(t, want, shell.ask(t, box, snapFromDisk+"; echo $n; cat /log"))
			require.NoError(t, box.Close())
		}
		last := len(names) - 1
		check(box, last)
		check(create(t, engine, bulkhead.Spec{Snapshot: names[last]}), last)
		check(create(t, engine, bulkhead.Spec{Snapshot: names[0]}), 0)
	})
}

func TestPauseRollbackAndSuspend(t *testing.T) {
	ctx := t.Context()
	engine := open(t, bulkhead.Config{})
	box := create(t, engine, bulkhead.Spec{Env: []string{"KEPT=yes"}})
	id, shell := box.ID(), snapStartShell(t, box)
	set := func(value string) { shell.ask(t, box, "v="+value+"; echo $v >/file; sync") }
	get := func() string { return shell.ask(t, box, `read -r text </file; echo "$v $text"`) }
	set("one")

	t.Run("pause keeps the process", func(t *testing.T) {
		pid := box.Info().PID
		require.NoError(t, box.Pause(ctx))
		require.NoError(t, box.Pause(ctx))
		assert.Equal(t, bulkhead.Paused, box.State())
		assert.ErrorIs(t, box.Command(ctx, "true").Run(), bulkhead.ErrState)
		assert.Positive(t, snapHostMemory(t, box, "status", "RssAnon"))
		require.NoError(t, box.Resume(ctx))
		assert.Equal(t, pid, box.Info().PID)
		assert.Equal(t, "one one", get())
	})

	one := snapTake(t, engine, box)
	t.Run("rollback", func(t *testing.T) {
		_, err := box.Snapshot(ctx, bulkhead.SnapshotOptions{Name: one})
		assert.ErrorIs(t, err, bulkhead.ErrExists)
		_, err = box.Snapshot(ctx, bulkhead.SnapshotOptions{Name: "../x"})
		assert.ErrorIs(t, err, bulkhead.ErrInvalid)

		set("two")
		assert.ErrorIs(t, box.Rollback(ctx, "absent"), bulkhead.ErrNotFound)
		assert.Equal(t, "two two", get())
		waiter := box.Process(uint64(shell)).Attach(ctx)
		require.NoError(t, waiter.Start())
		require.NoError(t, box.Rollback(ctx, one))
		assert.ErrorIs(t, waiter.Wait(), bulkhead.ErrState)
		assert.Equal(t, "one one", get())
		assert.Equal(t, id, snapRead(t, box, "etc/hostname"))

		stranger := create(t, engine, bulkhead.Spec{})
		assert.ErrorIs(t, stranger.Rollback(ctx, one), bulkhead.ErrInvalid)
		require.NoError(t, stranger.Close())
	})

	set("three")
	pid := box.Info().PID
	require.NoError(t, box.Suspend(ctx))
	assert.ErrorIs(t, syscall.Kill(pid, 0), syscall.ESRCH)
	assert.Equal(t, bulkhead.Suspended, box.State())
	require.NoError(t, engine.RemoveSnapshot(one))
	require.NoError(t, engine.Close())

	engine = open(t, bulkhead.Config{})
	box, err := engine.Sandbox(id)
	require.NoError(t, err)
	rival, err := open(t, bulkhead.Config{}).Sandbox(id)
	require.NoError(t, err)
	root, err := os.Stat(filepath.Join(sharedState(), "suspended", id, "root"))
	require.NoError(t, err)
	require.NoError(t, box.Resume(ctx))
	assert.ErrorIs(t, rival.Resume(ctx), bulkhead.ErrNotFound, "it resumes only once")
	assert.Equal(t, "three three", get())
	assert.Equal(t, "yes", output(t, box, "printenv", "KEPT"))

	require.NoError(t, box.Suspend(ctx))
	again, err := os.Stat(filepath.Join(sharedState(), "suspended", id, "root"))
	require.NoError(t, err)
	assert.True(t, os.SameFile(root, again), "the root is not copied again")
	require.NoError(t, box.Remove())
	_, err = engine.Sandbox(id)
	assert.ErrorIs(t, err, bulkhead.ErrNotFound)
}

func TestCheckpointsRoll(t *testing.T) {
	engine := open(t, bulkhead.Config{})
	box := create(t, engine, bulkhead.Spec{Checkpoints: bulkhead.Checkpoints{Every: 200 * time.Millisecond, Keep: 2}})
	own := func() (names []string) {
		all, err := engine.Snapshots()
		require.NoError(t, err)
		for _, s := range all {
			if s.Sandbox == box.ID() && s.Checkpoint {
				names = append(names, s.Name)
			}
		}
		return names
	}
	snapWrite(t, box, "file", "kept")
	asked := snapTake(t, engine, box)
	seen := map[string]bool{}
	snapAwait(t, "four checkpoints", func() bool {
		for _, name := range own() {
			seen[name] = true
		}
		return len(seen) >= 4
	})
	require.NoError(t, box.Pause(t.Context()))
	kept := own()
	require.Len(t, kept, 2)
	assert.Equal(t, "kept", snapRead(t, create(t, engine, bulkhead.Spec{Snapshot: kept[1]}), "file"))

	require.NoError(t, box.Remove())
	assert.Empty(t, own())
	_, err := engine.Snapshot(asked)
	assert.NoError(t, err)
}

func TestVolumesAndCopies(t *testing.T) {
	ctx := t.Context()
	engine := open(t, bulkhead.Config{})
	name := "copies-" + strconv.Itoa(os.Getpid())
	_, err := engine.CreateVolume(bulkhead.Volume{Name: name, Size: 16 * mib})
	require.NoError(t, err)
	spec := func(readOnly bool) bulkhead.Spec {
		return bulkhead.Spec{Memory: 128 * mib, Volumes: []bulkhead.Mount{{Volume: name, Path: "/data", ReadOnly: readOnly}}}
	}

	writer := create(t, engine, spec(false))
	snapWrite(t, writer, "data/file", "before")
	_, err = writer.Fork(ctx, 1)
	assert.ErrorIs(t, err, bulkhead.ErrWritableVolume)
	_, err = writer.Snapshot(ctx, bulkhead.SnapshotOptions{})
	assert.ErrorIs(t, err, bulkhead.ErrWritableVolume)
	require.NoError(t, writer.Suspend(ctx))
	_, err = engine.Create(ctx, spec(true))
	assert.ErrorIs(t, err, bulkhead.ErrInUse)
	assert.ErrorIs(t, engine.RemoveVolume(name), bulkhead.ErrInUse)
	require.NoError(t, writer.Resume(ctx))
	snapWrite(t, writer, "data/file", snapRead(t, writer, "data/file")+" and after")
	require.NoError(t, writer.Close())

	reader := create(t, engine, spec(true))
	fork := snapFork(t, reader, 1)[0]
	assert.Equal(t, "before and after", snapRead(t, fork, "data/file"))
	snapshot := snapTake(t, engine, reader)
	require.NoError(t, reader.Close())
	assert.ErrorIs(t, engine.RemoveVolume(name), bulkhead.ErrInUse, "the fork has it")
	require.NoError(t, fork.Close())

	require.NoError(t, engine.RemoveVolume(name))
	_, err = engine.CreateVolume(bulkhead.Volume{Name: name, Size: 16 * mib})
	require.NoError(t, err)
	_, err = engine.Create(ctx, bulkhead.Spec{Snapshot: snapshot})
	assert.ErrorIs(t, err, bulkhead.ErrStale)
	require.NoError(t, engine.RemoveVolume(name))
}

func TestBalloonReturnsFreedMemory(t *testing.T) {
	engine := open(t, bulkhead.Config{})
	for name, cold := range map[string]bool{"booted": true, "restored": false} {
		t.Run(name, func(t *testing.T) {
			box := create(t, engine, bulkhead.Spec{Cold: cold})
			defer box.Close()
			snapWrite(t, box, "dev/shm/kept", "kept")
			// No command may run meanwhile. Its pages would lie among the file's, and
			// leave holes too small to be reported.
			const size = 32 * mib
			snapWrite(t, box, "dev/shm/big", strings.Repeat("x", size))
			full := snapHostMemory(t, box, "status", "RssAnon")
			require.NoError(t, box.FS().Remove("dev/shm/big"))
			snapAwait(t, "the host to get the pages back", func() bool { return snapHostMemory(t, box, "status", "RssAnon") < full-size/2 })
			t.Logf("from %d KiB to %d", full>>10, snapHostMemory(t, box, "status", "RssAnon")>>10)
			assert.Equal(t, "kept", snapRead(t, snapFork(t, box, 1)[0], "dev/shm/kept"))
		})
	}
}

func TestUncooperativeGuestCostsADeadline(t *testing.T) {
	// The template is made first, with all the time that it needs.
	require.NoError(t, open(t, bulkhead.Config{}).Warm(t.Context(), bulkhead.Spec{Memory: 128 * mib}))
	const timeout = 8 * time.Second
	engine := open(t, bulkhead.Config{Timeout: timeout})
	box := create(t, engine, bulkhead.Spec{})
	// The guest freezes its own agent for a while. The cgroup for that must be beside the workload's,
	// which is all that a mount shows: inside it, the agent would freeze itself with the workload.
	script := box.Command(t.Context(), "sh", "-c", fmt.Sprintf(`
		for fd in /proc/1/fd/*; do [ -d $fd/../workload ] && agent=$fd/../agent; done
		mkdir "$agent" && echo 1 > $agent/cgroup.procs || exit
		echo 1 > $agent/cgroup.freeze
		sleep %d
		echo 0 > $agent/cgroup.freeze`, 2*timeout/time.Second))
	process, err := script.Background()
	require.NoError(t, err)
	snapAwait(t, "a fork to time out", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err = box.GuestUsage(ctx); err != nil {
			_, err = box.Fork(t.Context(), 1)
		}
		return err != nil
	})
	require.ErrorIs(t, err, bulkhead.ErrUnresponsive)
	assert.Equal(t, bulkhead.Running, box.State())

	// The freeze that it gets late does not hold.
	snapAwait(t, "the agent to be thawed", func() bool {
		err = process.Wait(t.Context())
		return !errors.Is(err, bulkhead.ErrUnresponsive)
	})
	require.NoError(t, err)
	output(t, box, "true")
}
