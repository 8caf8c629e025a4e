// Package machine is the engine's hold on one jailed VMM and on the agent inside
// it: starting, restoring, calling, snapshotting and ending them.
//
// It trusts neither. Every message from them is bounded, every wait for them has
// a deadline, and no file that a VMM wrote is shared until it is sealed.
package machine

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bulkhead-vm/bulkhead/cgroups"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/jailer"
	"github.com/bulkhead-vm/bulkhead/vmm"
	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

// Config is what all of an engine's machines share.
type Config struct {
	Store *store.Store
	// VMM is the path of bulkhead-vmm.
	VMM string
	// Cgroups is nil to go without limits.
	Cgroups *cgroups.Parent
	IDs     jailer.IDRange
	Spares  int
	// Durable starts VMMs that can be detached.
	Durable bool
	// Timeout bounds each wait for a VMM or an agent.
	Timeout time.Duration
	// NoCoreScheduling lets VMMs share a core, even where the host could prevent it.
	NoCoreScheduling bool
	// Held, if set, hears when a guest starts and stops waiting for room on the host's disk.
	Held func(hostname string, held bool)
	// Logger defaults to slog.Default.
	Logger *slog.Logger
}

// Host starts machines. It is safe for concurrent use.
type Host struct {
	Config

	kvm      *os.File
	cpus     map[vmm.Model]func() (vmm.CPU, error)
	serial   atomic.Uint64
	spares   *Spares[*jail]
	leaked   atomic.Bool
	expected expectation
}

// NewHost opens KVM. It starts no spare until a machine has been started.
func NewHost(c Config) (_ *Host, err error) {
	h := &Host{Config: c, cpus: map[vmm.Model]func() (vmm.CPU, error){}}
	h.Logger = cmp.Or(c.Logger, slog.Default())
	if h.kvm, err = os.OpenFile("/dev/kvm", os.O_RDWR, 0); err != nil {
		return nil, err
	}
	system, err := kvm.NewSystem(h.kvm)
	if err == nil {
		err = vmm.CheckKVM(system)
	}
	if err == nil && c.Cgroups != nil {
		err = c.Store.Note(filepath.Dir(c.Cgroups.Path("any")))
	}
	if err != nil {
		return nil, errors.Join(err, h.kvm.Close())
	}
	for _, model := range vmm.Models() {
		h.cpus[model] = sync.OnceValues(func() (vmm.CPU, error) { return vmm.OfferedCPU(system, model) })
	}
	h.spares = NewSpares(c.Spares, h.newSpare, h.Logger.With("kind", "jail"))
	return h, nil
}

// CPU says what a guest of a shape that has been checked gets here.
func (h *Host) CPU(shape *store.Shape) (vmm.CPU, error) {
	return h.cpus[cmp.Or(vmm.Model(shape.CPUModel), vmm.ModelHost)]()
}

// FillSpares returns once every spare jail is ready, and prepared as Expect says.
func (h *Host) FillSpares() error { return errors.Join(h.spares.Fill(), h.spares.Each(h.prepare)) }

// Close ends the spares. Close every machine first. It reports whether nothing
// is left for the next engine to reclaim.
func (h *Host) Close() (clean bool, err error) {
	err = errors.Join(h.spares.Close(), h.kvm.Close())
	h.expected.guess.release()
	return !h.leaked.Load(), err
}

func (h *Host) groupName() string {
	return h.Store.Owner + "-" + store.NewID()[:6] + strconv.FormatUint(h.serial.Add(1), 10)
}

// ReclaimGroups ends and removes the cgroups that owner made in the parents that
// it noted, apart from those that keep holds.
func ReclaimGroups(owner string, parents []string, keep map[string]bool) (err error) {
	for _, parent := range parents {
		entries, failure := os.ReadDir(parent)
		if failure != nil && !errors.Is(failure, fs.ErrNotExist) {
			err = errors.Join(err, failure)
		}
		for _, e := range entries {
			if path := filepath.Join(parent, e.Name()); strings.HasPrefix(e.Name(), owner+"-") && !keep[path] {
				err = errors.Join(err, removeGroup(path))
			}
		}
	}
	return err
}

func removeGroup(path string) error {
	group, err := cgroups.Reopen(path)
	if err == nil {
		err = group.Remove()
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("reclaim a cgroup: %w", err)
	}
	return nil
}
