//go:build host

package tests

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// machineState is what follows vsock's part of the saved state.
func machineState(n *store.Snapshot) []byte {
	return n.State[8+8*binary.LittleEndian.Uint32(n.State[4:]):]
}

func needAnotherCPU(state []byte) {
	for entry := state[28:]; ; entry = entry[40:] {
		if binary.LittleEndian.Uint64(entry) == 1 {
			entry[22] |= 1 // bit 16 of ECX, which no CPU has
			return
		}
	}
}

func TestFullDiskThenDamage(t *testing.T) {
	ctx, dir := t.Context(), t.TempDir()
	require.NoError(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "size=512m"))
	t.Cleanup(func() { require.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	used := func() int64 {
		var stat unix.Statfs_t
		require.NoError(t, unix.Statfs(dir, &stat))
		return int64(stat.Blocks-stat.Bfree) * stat.Bsize
	}
	leave := func(room int64) {
		require.NoError(t, unix.Mount("", dir, "", unix.MS_REMOUNT, fmt.Sprint("size=", used()+room)))
	}
	engine := open(t, bulkhead.Config{StateDir: snapOwnState(t, dir)})
	box := create(t, engine, bulkhead.Spec{})
	content := strings.Repeat("x", mib)
	snapWrite(t, box, "dev/shm/file", content)
	snapWrite(t, box, "unsynced", content)

	// The first fails in the VMM, and the second while the root is copied.
	leave(256 << 10)
	_, err := box.Snapshot(ctx, bulkhead.SnapshotOptions{Name: "a"})
	require.ErrorIs(t, err, syscall.ENOSPC)
	sooner, cancel := context.WithTimeout(ctx, patience/2)
	defer cancel()
	require.ErrorIs(t, box.Suspend(sooner), syscall.ENOSPC, "it must not wait for a sync that has no room")
	leave(256 * mib)
	require.True(t, content == snapRead(t, snapFork(t, box, 1)[0], "dev/shm/file"), "the failures forgot no page")
	leave(2 * mib)
	require.ErrorIs(t, box.Suspend(ctx), syscall.ENOSPC)
	assert.Equal(t, bulkhead.Running, box.State())
	snapWrite(t, box, "dev/shm/later", "later")
	leave(256 * mib)
	_, err = box.Snapshot(ctx, bulkhead.SnapshotOptions{Name: "a"})
	require.NoError(t, err)
	require.NoError(t, box.Rollback(ctx, "a"))
	assert.Equal(t, "later", snapRead(t, box, "dev/shm/later"))

	// rewrite stores a changed copy of the snapshot, with checksums that match.
	rewrite := func(name string, change func(state []byte)) {
		s, err := store.Open(dir, "")
		require.NoError(t, err)
		defer s.Close(true)
		n, err := s.Load(store.Snapshots, "a")
		require.NoError(t, err)
		defer n.Release()
		change(machineState(n))
		require.NoError(t, s.Commit(store.Snapshots, name, n))
	}
	rewrite("newer", func(state []byte) { state[8] = 2 })
	rewrite("other-cpu", needAnotherCPU)
	rewrite("corrupt", func(state []byte) { state[0] ^= 1 })
	rewrite("truncated", func([]byte) {})
	require.NoError(t, os.Truncate(filepath.Join(dir, "snapshots/truncated/state"), 100))
	for name, want := range map[string]error{
		"newer": bulkhead.ErrVersion, "other-cpu": bulkhead.ErrCPU, "corrupt": bulkhead.ErrCorrupt, "truncated": bulkhead.ErrCorrupt,
	} {
		_, err := engine.Create(ctx, bulkhead.Spec{Snapshot: name})
		assert.ErrorIs(t, err, want)
		assert.ErrorContains(t, err, `"`+name+`"`)
		if name == "other-cpu" {
			assert.ErrorIs(t, box.Rollback(ctx, name), want)
		}
		require.NoError(t, engine.RemoveSnapshot(name))
	}

	require.NoError(t, engine.RemoveSnapshot("a"))
	assert.Equal(t, "later", snapRead(t, box, "dev/shm/later"))
	require.NoError(t, engine.Close())
	require.NoError(t, os.RemoveAll(filepath.Join(dir, "templates")))
	assert.Less(t, used(), int64(32<<10), "all but the template is collected")
}

func TestTemplatesAndSpares(t *testing.T) {
	ctx, dir := t.Context(), snapOwnState(t, t.TempDir())
	engine := open(t, bulkhead.Config{StateDir: dir, Spares: 1})
	require.NoError(t, engine.Warm(ctx, bulkhead.Spec{Memory: 128 * mib}))
	var spares []string
	for _, list := range snapList(t, "/proc/self/task") {
		children, _ := os.ReadFile(list + "/children") // the thread may have ended
		spares = append(spares, strings.Fields(string(children))...)
	}
	first, second := create(t, engine, bulkhead.Spec{}), create(t, engine, bulkhead.Spec{})
	assert.Contains(t, spares, fmt.Sprint(first.Info().PID))
	assert.NotEqual(t, first.Info().PID, second.Info().PID)
	const uuid = "proc/sys/kernel/random/boot_id"
	assert.NotEqual(t, snapRead(t, first, uuid), snapRead(t, second, uuid))
	templates := snapList(t, dir, "templates")
	require.Len(t, templates, 1)
	require.NoError(t, engine.Close())

	t.Run("a damaged one is made again", func(t *testing.T) {
		require.NoError(t, os.Remove(filepath.Join(templates[0], "state")))
		create(t, open(t, bulkhead.Config{StateDir: dir}), bulkhead.Spec{})
		assert.FileExists(t, filepath.Join(templates[0], "state"))
	})
	changes := []string{"agent.erofs", "vmlinux", "root.erofs"}
	for i, changed := range changes[:rounds(1, len(changes))] {
		t.Run("another "+changed+" gets its own", func(t *testing.T) {
			assets := t.TempDir()
			for _, path := range snapList(t, asset("")) {
				if filepath.Base(path) == changed {
					snapCopy(t, path, assets)
				} else {
					require.NoError(t, os.Symlink(path, filepath.Join(assets, filepath.Base(path))))
				}
			}
			create(t, open(t, bulkhead.Config{StateDir: dir, AssetsDir: assets}), bulkhead.Spec{})
			assert.Len(t, snapList(t, dir, "templates"), 2+i)
		})
	}
}

func TestNamedTemplateSurvivesAKill(t *testing.T) {
	dir := snapOwnState(t, t.TempDir())
	cli := func(args ...string) result {
		return finish(t, command(t, append([]string{"--state", dir}, args...)...))
	}
	save := []string{"--state", dir, "run", "--memory=128M", "--save", "ready", "--", "touch", "/set-up"}

	// The store's own tests kill a commit at each of its system calls.
	cmd := command(t, save...)
	require.NoError(t, cmd.Start())
	for deadline := time.Now().Add(patience); len(snapList(t, dir, "scratch", "*"))+len(snapList(t, dir, "snapshots")) == 0; time.Sleep(time.Millisecond) {
		require.True(t, time.Now().Before(deadline))
	}
	_, _ = cmd.Process.Kill(), cmd.Wait()
	if len(snapList(t, dir, "snapshots")) == 0 {
		require.Equal(t, result{}, finish(t, command(t, save...)))
	}

	var listed []bulkhead.Snapshot
	require.NoError(t, json.Unmarshal([]byte(cli("template", "ls", "--json").stdout), &listed))
	require.Len(t, listed, 1)
	assert.Equal(t, "ready", listed[0].Name)
	assert.Equal(t, result{}, cli("run", "--from", "ready", "--", "cat", "/set-up"))
	assert.Equal(t, result{}, cli("template", "rm", "ready"))
	assert.Equal(t, result{stderr: "bulkhead: template or snapshot \"ready\" not found\n", status: 125}, cli("template", "rm", "ready"))
	for _, folder := range []string{"scratch", "copies", "snapshots", "owners"} {
		assert.Empty(t, snapList(t, dir, folder))
	}
}

type snapLoopback struct{}

func (snapLoopback) LookupNetIP(context.Context, string, string) ([]netip.Addr, error) {
	return []netip.Addr{netip.MustParseAddr("127.0.0.1")}, nil
}

// Large segments pass only if the new tap has the offloads that the guest chose at boot.
func TestForkKeepsItsNetwork(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	body := strings.Repeat("0123456789abcdef", 16<<10)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, body) })}
	go func() { _ = server.Serve(listener) }()
	defer server.Close()
	port := listener.Addr().(*net.TCPAddr).Port

	var policy bulkhead.Policy
	require.NoError(t, json.Unmarshal(fmt.Appendf(nil, `{"allow":[{"host":"example.com","ports":[{"first":%d}]},{"host":"127.0.0.1"}]}`, port), &policy))
	engine := open(t, bulkhead.Config{Upstream: bulkhead.Upstream{Resolver: snapLoopback{}}})
	fork := snapFork(t, create(t, engine, bulkhead.Spec{Policy: &policy}), 1)[0]
	output(t, fork, "wget", "-O", "/page", fmt.Sprintf("http://example.com:%d/", port))
	assert.True(t, body == snapRead(t, fork, "page"))

	// Bytes that came in, over packets, is above the MTU only with those offloads.
	var size, packets int
	for line := range strings.Lines(snapRead(t, fork, "proc/net/dev")) {
		_, _ = fmt.Sscanf(line, " eth0: %d %d", &size, &packets) // other lines do not match
	}
	assert.Greater(t, size, 1514*packets)
}
