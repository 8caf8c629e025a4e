package machine

import (
	"sync"

	"github.com/bulkhead-vm/bulkhead/cgroups"
	"github.com/bulkhead-vm/bulkhead/internal/control"
	"github.com/bulkhead-vm/bulkhead/internal/store"
)

// guess is the template that a spare will probably be given. A template holds
// nothing of any user's, so a wrong guess costs only the time to map another.
type guess struct {
	layer    *store.File
	cpus     int
	memory   int64
	prefault []byte
	limits   cgroups.Limits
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

// Expect has later spares get ready for o, if that restores a template.
func (h *Host) Expect(o *Options) {
	if h.Spares == 0 || o.Prefault == nil || len(o.From.Memory) != 1 {
		return
	}
	h.expected.mu.Lock()
	defer h.expected.mu.Unlock()
	h.expected.guess.release()
	h.expected.guess = &guess{o.From.Memory[0].Retain(), o.From.Shape.CPUs, o.From.Shape.Memory, o.Prefault, h.groupLimits(&o.From.Shape, Limits{}, 0, 0)}
}

// prepare returns once a spare's VMM is waiting, with the expected machine made.
func (h *Host) prepare(j *jail) error {
	request := &control.Message{Op: control.OpPing, Machine: &control.Machine{}}
	h.expected.mu.Lock()
	if g := h.expected.guess; g != nil && (j.prepared == nil || j.prepared.layer != g.layer) {
		j.prepared.release()
		j.prepared = &guess{g.layer.Retain(), g.cpus, g.memory, g.prefault, g.limits}
		request.Op, request.Files = control.OpPrepare, control.Files{control.MemoryLayers: {g.layer.FD()}}
		request.Machine.CPUs, request.Machine.Memory, request.Machine.Prefault = g.cpus, g.memory, g.prefault
	}
	h.expected.mu.Unlock()
	if j.prepared != nil {
		if err := j.setLimits(j.prepared.limits); err != nil {
			return err
		}
	}
	_, err := j.call(request, h.Timeout)
	return err
}
