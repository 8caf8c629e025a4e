//go:build host

package tests

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
)

func TestVolumeHasOneWriterOrManyReaders(t *testing.T) {
	state := t.TempDir()
	engine := open(t, bulkhead.Config{StateDir: state})
	cli := func(args ...string) result {
		return finish(t, command(t, append([]string{"--state", state}, args...)...))
	}
	mounted := func(readOnly bool) bulkhead.Spec {
		return bulkhead.Spec{Memory: 128 * mib, User: "nobody", Volumes: []bulkhead.Mount{{Volume: "data", Path: "/mnt/data", ReadOnly: readOnly}}}
	}
	refusal := func(spec bulkhead.Spec) error { _, err := engine.Create(t.Context(), spec); return err }
	checkDisk := func() {
		said, err := exec.Command("/sbin/e2fsck", "-fn", filepath.Join(state, "volumes/data/disk")).CombinedOutput()
		require.NoError(t, err, "%s", said)
		require.NotContains(t, string(said), "journal")
	}

	assert.ErrorIs(t, refusal(mounted(false)), bulkhead.ErrNotFound)
	require.Equal(t, result{}, cli("volume", "create", "--size=32M", "data"))
	var listed []bulkhead.Volume
	require.NoError(t, json.Unmarshal([]byte(cli("volume", "ls", "--json").stdout), &listed))
	require.Len(t, listed, 1)
	assert.EqualValues(t, 32*mib, listed[0].Size)

	writer := create(t, engine, mounted(false))
	output(t, writer, "cp", "/etc/passwd", "/mnt/data/kept")
	want := fsGet(t, writer.FS(), "etc/passwd")
	assert.ErrorIs(t, refusal(mounted(false)), bulkhead.ErrInUse)
	assert.ErrorIs(t, refusal(mounted(true)), bulkhead.ErrInUse)
	for _, got := range []result{cli("run", "-v", "data:/d:ro", "--", "true"), cli("volume", "rm", "data")} {
		assert.Equal(t, 125, got.status)
		assert.Contains(t, got.stderr, "in use")
	}
	_, err := writer.Fork(t.Context(), 1)
	assert.ErrorIs(t, err, bulkhead.ErrWritableVolume)
	require.NoError(t, writer.Close())
	checkDisk()

	reader := create(t, engine, mounted(true))
	assert.Equal(t, result{stdout: want}, cli("run", "--memory=128M", "-v", "data:/d:ro", "--", "cat", "/d/kept"))
	assert.ErrorIs(t, reader.FS().WriteFile("mnt/data/new", strings.NewReader(""), 0o644), syscall.EROFS)
	assert.Equal(t, "1\n", fsGet(t, reader.FS(), "sys/block/vdd/ro"), "the device itself is read-only")
	assert.ErrorIs(t, refusal(mounted(false)), bulkhead.ErrInUse)
	assert.ErrorIs(t, engine.RemoveVolume("data"), bulkhead.ErrInUse)

	require.NoError(t, reader.Suspend(t.Context()))
	assert.ErrorIs(t, refusal(mounted(false)), bulkhead.ErrInUse)
	require.NoError(t, reader.Resume(t.Context()))
	assert.Equal(t, want, fsGet(t, reader.FS(), "mnt/data/kept"))
	require.NoError(t, reader.Close())

	require.Equal(t, result{}, cli("volume", "rm", "data"))
	assert.ErrorIs(t, engine.RemoveVolume("data"), bulkhead.ErrNotFound)
}

func TestVolumesOfOneSizeShareABootCacheThatHoldsNothingOfThem(t *testing.T) {
	state := t.TempDir()
	engine := open(t, bulkhead.Config{StateDir: state})
	for _, name := range []string{"a", "b"} {
		_, err := engine.CreateVolume(bulkhead.Volume{Name: name, Size: 32 * mib})
		require.NoError(t, err)
	}
	for _, step := range [][2]string{{"a", ""}, {"b", ""}, {"a", "a"}} {
		name := step[0]
		box := create(t, engine, bulkhead.Spec{Volumes: []bulkhead.Mount{{Volume: name, Path: "/" + name}}})
		assert.Equal(t, step[1], sh(t, box, "cd /"+name+"; touch mark; cat mark; echo "+name+" >mark"))
		require.NoError(t, box.Close())
	}
	assert.Len(t, snapList(t, state, "templates"), 1)
}

func TestADiskThatWaitsHoldsUpNoOther(t *testing.T) {
	const fiFreeze, fiThaw = 0xc0045877, 0xc0045878 // from linux/fs.h
	state := smallDisk(t, "256M")
	engine := open(t, bulkhead.Config{StateDir: state, DiskReserve: -1})
	_, err := engine.CreateVolume(bulkhead.Volume{Name: "data", Size: 16 * mib})
	require.NoError(t, err)
	box := create(t, engine, bulkhead.Spec{Cold: true, Volumes: []bulkhead.Mount{{Volume: "data", Path: "/data"}}})
	shell := snapStartShell(t, box)
	const read = "dd if=/dev/vdb bs=4k count=1 iflag=direct status=none | wc -c; dd if=/dev/vdc bs=4k count=1 iflag=direct status=none | wc -c"
	shell.ask(t, box, "head -c 4096 /dev/zero >/data/f; "+read+"; sync")

	folder, err := os.Open(state)
	require.NoError(t, err)
	defer folder.Close()
	require.NoError(t, unix.IoctlSetInt(int(folder.Fd()), fiFreeze, 0))
	defer func() { require.NoError(t, unix.IoctlSetInt(int(folder.Fd()), fiThaw, 0)) }()
	const write = "dd if=/dev/zero of=/data/f bs=4k count=1 oflag=direct conv=notrunc status=none & " +
		`until read -r _ writes </sys/block/vdd/inflight; [ $writes -gt 0 ]; do :; done; `
	assert.Equal(t, "4096\n4096", shell.ask(t, box, write+read))
}

func TestVolumeKeepsSyncedWritesThroughACrash(t *testing.T) {
	engine := open(t, bulkhead.Config{StateDir: t.TempDir()})
	_, err := engine.CreateVolume(bulkhead.Volume{Name: "data", Size: 32 * mib})
	require.NoError(t, err)
	spec := bulkhead.Spec{Volumes: []bulkhead.Mount{{Volume: "data", Path: "/data"}}}

	crashed := create(t, engine, spec)
	fsPut(t, crashed.FS(), "data/f", "synced")
	output(t, crashed, "sync")
	require.NoError(t, syscall.Kill(crashed.Info().PID, syscall.SIGKILL))
	require.Error(t, crashed.Wait(t.Context()))
	require.NoError(t, crashed.Close())

	_, err = engine.Create(t.Context(), bulkhead.Spec{Memory: 128 * mib, Volumes: []bulkhead.Mount{{Volume: "data", Path: "/data", ReadOnly: true}}})
	assert.ErrorContains(t, err, "unclean")
	assert.Equal(t, "synced", fsGet(t, create(t, engine, spec).FS(), "data/f"))
}
