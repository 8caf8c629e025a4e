// Package fake is a host with no KVM, no namespaces and no need of root, for tests of all that
// lies above those.
//
// Its VMMs and agents are goroutines that speak the real protocols, over real sockets and layer
// files. Its gateway is the real one, in this process, and sends no packet. Each thing that the
// engine asks of any of them is a step, which a test can make fail.
package fake

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/sys/assets"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

// ErrInjected is in the words of every refusal that a test has asked for.
var ErrInjected = errors.New("an injected fault")

// Fault is what happens at a step.
type Fault int

// The faults.
const (
	None Fault = iota
	// Refuse fails the step, if it is one that can fail.
	Refuse
	// Crash kills the VMM whose step it is, or else the gateway.
	Crash
)

// Host implements [helper.Jails] and [egress.Host]. It outlives the engines that use it.
type Host struct {
	// Dir holds its state folder, its assets and its live records.
	Dir string

	mu      sync.Mutex
	faults  func(step string) Fault
	lastPID int
	vmms    map[int]*VMM
	links   map[uint64]*guestLink
	gateway *gatewayProcess
	share   float64
}

// New returns a host that lasts as long as t.
func New(t testing.TB) *Host {
	// A socket's path is too short for t.TempDir, and in memory a sync costs nothing.
	dir, err := os.MkdirTemp("/dev/shm", "fake")
	require.NoError(t, err)
	h := &Host{Dir: dir, lastPID: 1 << 30, vmms: map[int]*VMM{}, links: map[uint64]*guestLink{}}
	t.Cleanup(func() {
		h.KillAll()
		require.NoError(t, os.RemoveAll(dir))
	})

	disk := make([]byte, 4096)
	copy(disk, "hsqs")
	require.NoError(t, os.Mkdir(h.Config().AssetsDir, 0o755))
	for _, name := range []string{assets.Kernel, assets.Agent, assets.Root} {
		require.NoError(t, os.WriteFile(filepath.Join(h.Config().AssetsDir, name), disk, 0o644))
	}
	return h
}

// Config suits an engine on this host. It has no spares, and logs nothing.
func (h *Host) Config() setup.Config {
	return setup.Config{
		StateDir: filepath.Join(h.Dir, "state"), AssetsDir: filepath.Join(h.Dir, "assets"),
		Spares: -1, DiskReserve: -1, Logger: slog.New(slog.DiscardHandler),
	}
}

// LiveRoot stands for /run/bulkhead.
func (h *Host) LiveRoot() string { return filepath.Join(h.Dir, "run") }

// Spec returns the smallest sandbox.
func Spec() api.Spec { return api.Spec{Memory: 64 << 20, Disk: 16 << 20} }

// Inject has decide asked at each step from now on, by any number of goroutines. Nil ends that.
func (h *Host) Inject(decide func(step string) Fault) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.faults = decide
}

// step returns an error if the step is to fail. v is nil for one that is no VMM's.
func (h *Host) step(name string, v *VMM) error {
	h.mu.Lock()
	decide := h.faults
	h.mu.Unlock()
	if decide == nil {
		return nil
	}
	switch fault := decide(name); {
	case fault == None:
		return nil
	case fault == Crash && v != nil:
		v.Crash()
	case fault == Crash:
		h.KillGateway()
		return nil
	}
	return fmt.Errorf("%w at %s", ErrInjected, name)
}

// SetMemoryShare sets what MemoryShare returns.
func (h *Host) SetMemoryShare(share float64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.share = share
}

// MemoryShare implements [helper.Jails].
func (h *Host) MemoryShare() float64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.share
}

// Prepare implements [helper.Jails].
func (h *Host) Prepare() (string, error) { return "", nil }

// CPU implements [helper.Jails].
func (h *Host) CPU(model vmm.Model) (string, error) { return string(model), nil }

// Reclaim implements [helper.Jails].
func (h *Host) Reclaim(keep []string) error {
	for _, v := range h.VMMs() {
		if !v.held.Load() && !slices.Contains(keep, v.group()) {
			v.end()
		}
	}
	return nil
}

// VMMs returns those that are alive.
func (h *Host) VMMs() []*VMM {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Collect(maps.Values(h.vmms))
}

// VMM returns the one of that PID, or nil if it has ended.
func (h *Host) VMM(pid int) *VMM {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.vmms[pid]
}

// KillAll ends every VMM.
func (h *Host) KillAll() {
	for _, v := range h.VMMs() {
		v.end()
	}
}

// Reboot is a loss of power, while no engine is open.
func (h *Host) Reboot() error {
	h.KillAll()
	return os.RemoveAll(h.LiveRoot())
}

// socketPair returns ends that both have deadlines.
func socketPair() (ours, theirs *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, nil, err
	}
	return os.NewFile(uintptr(fds[0]), "fake"), os.NewFile(uintptr(fds[1]), "fake"), nil
}

// silentLog is the standard error of a process that writes none.
func silentLog() (*os.File, error) { return os.Open(os.DevNull) }
