// Package machine is the engine's hold on one jailed VMM and on the agent inside
// it: starting, restoring, calling, snapshotting and ending them.
//
// It trusts neither. Every message from them is bounded, every wait for them has
// a deadline, and no file that a VMM wrote is shared until it is sealed.
package machine

import (
	"cmp"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/engine/helper"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/spares"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

// Config is what all of an engine's machines share.
type Config struct {
	Store  *store.Store
	Jails  helper.Jails
	Spares int
	// Timeout bounds each wait for a VMM or an agent.
	Timeout time.Duration
	// Held, if set, hears when a guest starts and stops waiting for room on the host's disk.
	Held func(hostname string, held bool)
	// Logger defaults to slog.Default.
	Logger *slog.Logger
}

// Host starts machines. It is safe for concurrent use.
type Host struct {
	Config

	cpus       sync.Map // from a model to its identity
	spares     *spares.Pool[*jail]
	leaked     atomic.Bool
	expected   expectation
	discarding sync.WaitGroup // spares that are of no more use
}

// NewHost readies the host. It starts no spare until a machine has been started.
func NewHost(c Config) (*Host, error) {
	h := &Host{Config: c}
	h.Logger = cmp.Or(c.Logger, slog.Default())
	pool, err := c.Jails.Prepare()
	if err == nil && pool != "" {
		err = c.Store.Note(pool)
	}
	if err != nil {
		return nil, err
	}
	h.spares = spares.New(c.Spares, h.newSpare, h.Logger.With("kind", "jail"))
	return h, nil
}

// CPU names what a guest of a shape that has been checked gets here.
func (h *Host) CPU(shape *store.Shape) (identity string, err error) {
	model := cmp.Or(vmm.Model(shape.CPUModel), vmm.ModelHost)
	if known, ok := h.cpus.Load(model); ok {
		return known.(string), nil
	}
	if identity, err = h.Jails.CPU(model); err == nil {
		h.cpus.Store(model, identity)
	}
	return identity, err
}

// FillSpares returns once every spare jail is ready, and prepared as Expect says.
func (h *Host) FillSpares() error {
	if err := h.dropUnexpected(); err != nil {
		return err
	}
	err := h.spares.Amend(func(j *jail) bool { return j.prepared == nil }, h.prepare)
	return errors.Join(err, h.spares.Fill())
}

// Close ends the spares. Close every machine first. It reports whether nothing
// is left for the next engine to reclaim.
func (h *Host) Close() (clean bool, err error) {
	err = h.spares.Close()
	h.discarding.Wait()
	for _, g := range h.expected.guesses {
		g.release()
	}
	return !h.leaked.Load(), err
}
