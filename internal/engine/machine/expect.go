package machine

import (
	"errors"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/helper"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

// maxFavoured bounds the snapshots that a host keeps hints for.
const maxFavoured = 1024

// guess is the memory that a spare will probably be given. A boot cache holds nothing of any
// user's, so a wrong guess costs only the time to map another. A spare that has mapped a
// snapshot serves no other guest.
type guess struct {
	layers   []*store.File
	snapshot snapshotID // zero for a boot cache
	machine  control.Machine
	limits   helper.Limits
}

// snapshotID tells snapshots apart well enough for a hint. Only their files decide what fits.
type snapshotID struct {
	sandbox string
	created int64
}

func idOf(m *store.Manifest) snapshotID {
	if m.Sandbox == "" {
		return snapshotID{}
	}
	return snapshotID{m.Sandbox, m.Created.UnixNano()}
}

func (g *guess) maps(layers []*store.File) bool {
	return g != nil && slices.EqualFunc(g.layers, layers, isSameFile)
}

func (g *guess) fits(o *Options) bool { return g.maps(o.From.Memory) }

func (g *guess) isPrivate() bool { return g != nil && g.snapshot != snapshotID{} }

// isSameFile looks past the descriptors, since each create opens a stored snapshot anew.
func isSameFile(a, b *store.File) bool {
	var x, y unix.Stat_t
	return a == b || unix.Fstat(a.FD(), &x) == nil && unix.Fstat(b.FD(), &y) == nil && x.Dev == y.Dev && x.Ino == y.Ino
}

// retain returns another hold on g.
func (g guess) retain() *guess {
	g.layers = slices.Clone(g.layers)
	for _, f := range g.layers {
		f.Retain()
	}
	return &g
}

func (g *guess) release() {
	if g == nil {
		return
	}
	for _, f := range g.layers {
		f.Release()
	}
}

type expectation struct {
	mu    sync.Mutex
	guess *guess
	// favoured has the Prefault of each snapshot that spares may prepare for.
	favoured map[snapshotID][]byte
}

// Favour has Expect treat a snapshot as it does a boot cache. prefault is as in control.Machine.
func (h *Host) Favour(m *store.Manifest, prefault []byte) {
	x := &h.expected
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.favoured == nil || len(x.favoured) >= maxFavoured {
		x.favoured = map[snapshotID][]byte{}
	}
	x.favoured[idOf(m)] = prefault
}

// Favoured returns what Favour was given.
func (h *Host) Favoured(m *store.Manifest) (prefault []byte, ok bool) {
	h.expected.mu.Lock()
	defer h.expected.mu.Unlock()
	prefault, ok = h.expected.favoured[idOf(m)]
	return prefault, ok
}

// Forget undoes Favour, and ends the spares that hold the snapshot's files.
func (h *Host) Forget(m *store.Manifest) error {
	x, id := &h.expected, idOf(m)
	x.mu.Lock()
	_, favoured := x.favoured[id]
	delete(x.favoured, id)
	if x.guess.isPrivate() && x.guess.snapshot == id {
		x.guess.release()
		x.guess = nil
	}
	x.mu.Unlock()
	if !favoured {
		return nil
	}
	return h.FillSpares()
}

// Expect has later spares get ready for o, if that restores a boot cache or a favoured snapshot.
func (h *Host) Expect(o *Options) {
	if h.Spares == 0 {
		return
	}
	x, id := &h.expected, idOf(&o.From.Manifest)
	x.mu.Lock()
	defer x.mu.Unlock()
	_, favoured := x.favoured[id]
	if isBootCache := id == (snapshotID{}) && o.Prefault != nil; !isBootCache && !favoured {
		return
	}
	x.guess.release()
	shape := &o.From.Shape
	x.guess = guess{
		layers: o.From.Memory, snapshot: id, limits: h.groupLimits(shape, api.Limits{}, 0, 0),
		machine: control.Machine{CPUs: shape.CPUs, Model: vmm.Model(shape.CPUModel), Memory: shape.Memory, Prefault: o.Prefault},
	}.retain()
}

var errSpent = errors.New("the spare has mapped a snapshot that is no longer expected")

// prepare returns once a spare's VMM is waiting, with the expected machine made.
func (h *Host) prepare(j *jail) error {
	request := &control.Message{Op: control.OpPing, Machine: &control.Machine{}}
	h.expected.mu.Lock()
	switch g := h.expected.guess; {
	case g != nil && j.prepared.maps(g.layers):
	case j.prepared.isPrivate():
		h.expected.mu.Unlock()
		return errSpent
	case g != nil:
		j.prepared.release()
		j.prepared = g.retain()
		request.Op, request.Files = control.OpPrepare, control.Files{control.MemoryLayers: descriptors(g.layers)}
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
