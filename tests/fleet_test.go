//go:build host

package tests

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/daemon"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet/fake"
	"github.com/bulkhead-vm/bulkhead/daemon/router"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keyfile"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
)

// fleetLease outlasts the pauses of an emulated host.
const fleetLease = 20 * time.Second

type fleetWorker struct {
	*daemon.Server
	cluster  *fake.Cluster
	operator *client.Client
}

func serveUntilCleanup(t *testing.T, serve func(context.Context) error) {
	var serving sync.WaitGroup
	serving.Go(func() { assert.NoError(t, serve(t.Context())) })
	t.Cleanup(serving.Wait)
}

func awaitTrue(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(200 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), what)
	}
}

// The chart's tests have real pods. This has real guests, on one host.
func TestAGuestOutlivesItsWorkers(t *testing.T) {
	dir, ctx := t.TempDir(), t.Context()
	require.NoError(t, os.Mkdir(dir+"/bucket", 0o700))
	secret, err := keyfile.File{Path: dir + "/key"}.Make()
	require.NoError(t, err)
	trust, err := fleet.TLS(secret)
	require.NoError(t, err)
	key, err := keys.In(dir, nil).Create("team", keys.DefaultQuota)
	require.NoError(t, err)
	newCluster := func() *fake.Cluster { return &fake.Cluster{Dir: dir, Poll: time.Second} }
	join := func(uid string) *fleetWorker {
		w, name := &fleetWorker{cluster: newCluster()}, fleet.WorkerName(uid)
		w.Server, err = daemon.Open(daemon.Config{
			Engine: bulkhead.Config{StateDir: filepath.Join(dir, uid), AssetsDir: asset(""), Spares: -1, Timeout: patience, Remote: dir + "/bucket", RemoteKeyFile: dir + "/key"},
			Keys:   dir + "/keys", Worker: &daemon.Worker{Name: name, Cluster: w.cluster, TLS: trust, Lease: fleetLease},
		})
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, w.Close()) })
		peers, err := daemon.ListenPeers("127.0.0.1:0", trust)
		require.NoError(t, err)
		socket, err := net.Listen("unix", "@"+name)
		require.NoError(t, err)
		serveUntilCleanup(t, func(ctx context.Context) error { return w.Serve(ctx, peers, socket) })
		require.NoError(t, newCluster().Set(fleet.Member{Name: name, Address: peers.Addr().String(), Ready: true}))
		w.operator, err = client.New(client.Config{Address: "@" + name})
		require.NoError(t, err)
		return w
	}
	first := join("first")
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	rt := router.New(router.Config{Cluster: newCluster(), TLS: trust, Keys: dir + "/keys", Lease: fleetLease, Hold: patience})
	serveUntilCleanup(t, func(ctx context.Context) error { return rt.Serve(ctx, listener) })
	c, err := client.New(client.Config{Address: "http://" + listener.Addr().String(), Key: key})
	require.NoError(t, err)
	defer c.Close()

	var box client.Sandbox
	awaitTrue(t, "a create", func() bool {
		box, err = c.Create(ctx, client.Spec{Memory: 64 * mib, Recover: time.Hour})
		return !errors.Is(err, bulkhead.ErrDraining)
	})
	require.NoError(t, err)
	_, err = c.Background(ctx, box.ID, client.Command{Args: []string{"sh", "-c", "while :; do echo >>/dev/shm/count; sleep 0.2; done"}})
	require.NoError(t, err)
	countsOn := func() {
		count := func() int {
			n, _ := strconv.Atoi(servedOutput(t, c, box.ID, "sh", "-c", "cat /dev/shm/count | wc -l"))
			return n
		}
		from := count()
		awaitTrue(t, "it counts", func() bool { return count() > from })
	}
	countsOn()

	second := join("second")
	require.NoError(t, first.Leave(ctx))
	countsOn()
	awaitTrue(t, "the second worker's checkpoint", func() bool {
		box, err = second.operator.Sandbox(ctx, box.ID)
		return err == nil && !box.Checkpointed.IsZero()
	})
	require.Zero(t, box.WentBack)

	third := join("third")
	second.cluster.CutOff.Store(true)
	awaitTrue(t, "it is recovered", func() bool {
		all, err := third.operator.Sandboxes(ctx)
		return err == nil && len(all) == 1 && all[0].State == bulkhead.Running
	})
	// Its VMM is still there, and has stopped the guest by itself.
	entries := func() string { return vcpuRuns(t, box.PID) }
	before := entries()
	countsOn()
	assert.Equal(t, before, entries())
	second.cluster.CutOff.Store(false)
	awaitTrue(t, "that VMM is killed", func() bool {
		_, err := os.Stat("/proc/" + strconv.Itoa(box.PID))
		return err != nil
	})
	box, err = c.Sandbox(ctx, box.ID)
	require.NoError(t, err)
	assert.NotZero(t, box.WentBack)
	require.NoError(t, c.Remove(ctx, box.ID))
}

// vcpuRuns returns KVM's count of the exits of a VMM's guest.
func vcpuRuns(t *testing.T, pid int) string {
	mount := t.TempDir()
	require.NoError(t, unix.Mount("debugfs", mount, "debugfs", 0, ""))
	defer func() { require.NoError(t, unix.Unmount(mount, unix.MNT_DETACH)) }()
	threads, err := os.ReadDir("/proc/" + strconv.Itoa(pid) + "/task")
	require.NoError(t, err)
	for _, thread := range threads {
		if files, _ := filepath.Glob(mount + "/kvm/" + thread.Name() + "-*/exits"); len(files) > 0 {
			count, err := os.ReadFile(files[0])
			require.NoError(t, err)
			return string(count)
		}
	}
	require.Fail(t, "KVM has no such guest")
	return ""
}
