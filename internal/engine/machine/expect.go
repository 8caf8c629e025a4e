package machine

import (
	"sync"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/helper"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

// guess is the boot cache that a spare will probably be given. A boot cache holds
// nothing of any user's, so a wrong guess costs only the time to map another.
type guess struct {
	layer   *store.File
	machine control.Machine
	limits  helper.Limits
}

func (g *guess) fits(o *Options) bool {
	return g != nil && len(o.From.Memory) == 1 && o.From.Memory[0] == g.layer
}

func (g *guess) release() {
	if g != nil {
		g.layer.Release()
	}
}

type expectation struct {
	mu    sync.Mutex
	guess *guess
}

// Expect has later spares get ready for o, if that restores a boot cache.
func (h *Host) Expect(o *Options) {
	if h.Spares == 0 || o.Prefault == nil || len(o.From.Memory) != 1 {
		return
	}
	h.expected.mu.Lock()
	defer h.expected.mu.Unlock()
	h.expected.guess.release()
	shape := &o.From.Shape
	h.expected.guess = &guess{
		layer: o.From.Memory[0].Retain(), limits: h.groupLimits(shape, api.Limits{}, 0, 0),
		machine: control.Machine{CPUs: shape.CPUs, Model: vmm.Model(shape.CPUModel), Memory: shape.Memory, Prefault: o.Prefault},
	}
}

// prepare returns once a spare's VMM is waiting, with the expected machine made.
func (h *Host) prepare(j *jail) error {
	request := &control.Message{Op: control.OpPing, Machine: &control.Machine{}}
	h.expected.mu.Lock()
	if g := h.expected.guess; g != nil && (j.prepared == nil || j.prepared.layer != g.layer) {
		j.prepared.release()
		j.prepared = &guess{g.layer.Retain(), g.machine, g.limits}
		request.Op, request.Files = control.OpPrepare, control.Files{control.MemoryLayers: {g.layer.FD()}}
		request.Machine = &j.prepared.machine
	}
	h.expected.mu.Unlock()
	if j.prepared != nil {
		if err := j.setLimits(j.prepared.limits, 0); err != nil {
			return err
		}
	}
	_, err := j.call(request, h.Timeout)
	return err
}
