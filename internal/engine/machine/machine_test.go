package machine

import (
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/assets"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// boot returns a guest on a fake host.
func boot(t *testing.T, timeout time.Duration) (*Machine, *fake.Host) {
	host := fake.New(t)
	home, err := store.Open(host.Config().StateDir, "")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, home.Close(true)) })
	machines, err := NewHost(Config{Store: home, Jails: host, Timeout: time.Minute})
	require.NoError(t, err)
	file, err := store.OpenForeign(filepath.Join(host.Config().AssetsDir, assets.Root))
	require.NoError(t, err)
	defer file.Release()

	shape := store.Shape{Platform: store.HostPlatform, CPUs: 1, Memory: fake.Spec().Memory, Disk: fake.Spec().Disk}
	m, err := machines.Start(t.Context(), &Options{Kernel: file, From: &store.Snapshot{Manifest: store.Manifest{Shape: shape}, AgentDisk: file, RootDisk: file}})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, m.Close()) })
	machines.Timeout = timeout
	return m, host
}

// at has the fake host do f at each step of that name.
func at(host *fake.Host, name string, f func() fake.Fault) {
	host.Inject(func(step string) fake.Fault {
		if step == name {
			return f()
		}
		return fake.None
	})
}

func start(t *testing.T, m *Machine) {
	_, err := m.Ask(t.Context(), &protocol.Request{Op: protocol.OpStart, Command: &protocol.Command{Args: []protocol.Text{"get"}}})
	require.NoError(t, err)
}

func TestASilentVMMIsKilled(t *testing.T) {
	m, host := boot(t, 10*time.Millisecond)
	v := host.VMM(m.PID())
	at(host, "vmm.resume", func() fake.Fault {
		for !v.Dying() {
			time.Sleep(time.Millisecond)
		}
		return fake.None
	})
	require.ErrorIs(t, m.Resume(t.Context(), false), api.ErrUnresponsive)
	require.ErrorIs(t, m.Err(), api.ErrUnresponsive)
}

func TestASilentAgentFailsItsRequestAndNoMore(t *testing.T) {
	m, host := boot(t, 10*time.Millisecond)
	release := make(chan struct{})
	defer close(release)
	at(host, "agent.usage", func() fake.Fault {
		<-release
		return fake.None
	})
	_, err := m.Ask(t.Context(), &protocol.Request{Op: protocol.OpUsage})
	require.ErrorIs(t, err, api.ErrUnresponsive)
	require.NoError(t, m.Err())
}

func TestAFailedSnapshotLeavesTheGuestAtWork(t *testing.T) {
	m, host := boot(t, time.Minute)
	for _, step := range []string{"jail.pagemap", "vmm.draft", "agent.freeze", "vmm.snapshot"} {
		at(host, step, func() fake.Fault { return fake.Refuse })
		_, _, err := m.Snapshot(t.Context(), true)
		require.ErrorContains(t, err, step)
		require.False(t, m.Paused())
		start(t, m)
	}
}

func TestLayersAreMergedBeforeThereAreTooMany(t *testing.T) {
	m, _ := boot(t, time.Minute)
	for range 3 * layer.MaxDepth {
		taken, _, err := m.Snapshot(t.Context(), false)
		require.NoError(t, err)
		require.LessOrEqual(t, max(len(taken.Memory), len(taken.Disk)), layer.MaxDepth)
		for _, f := range slices.Concat(taken.Memory, taken.Disk) {
			require.True(t, f.Sealed())
		}
		taken.Release()
	}
}

func TestConnectionsToPortsCannotCrowdOutCommands(t *testing.T) {
	var s streams
	fill := func(op protocol.Op) (taken int) {
		for {
			if _, err := s.take(op); err != nil {
				require.ErrorIs(t, err, api.ErrLimit)
				return taken
			}
			taken++
		}
	}
	require.Equal(t, maxDials, fill(protocol.OpDial))
	require.Equal(t, maxCalls-maxDials, fill(protocol.OpStart))
	_, err := s.take(protocol.OpKill)
	require.NoError(t, err)
}
