package machine

import (
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/helper"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

const (
	// maxFavoured bounds the snapshots that a host keeps hints for.
	maxFavoured = 1024
	// maxGuesses is how many of the guests that were started last have a spare of their own.
	maxGuesses = 8
)

// guess is the memory that a spare will probably be given. A boot cache holds nothing of any
// user's, so a wrong guess costs only the time to map another. A spare that has mapped a
// snapshot serves only guests that have all of its layers.
type guess struct {
	layers   []*store.File
	snapshot snapshotID // zero for a boot cache
	machine  control.Machine
	limits   helper.Limits
	dropped  atomic.Bool // it is no longer expected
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

// fits holds for a fork or a snapshot of such a guest too, which only adds layers.
func (g *guess) fits(o *Options) bool {
	return g != nil && len(g.layers) <= len(o.From.Memory) && g.maps(o.From.Memory[:len(g.layers)])
}

// rank says how well a spare that has prepared for g suits o. It is negative if it must not serve.
func (g *guess) rank(o *Options) int {
	switch {
	case g == nil:
		return 1
	case g.fits(o):
		return 1 + len(g.layers)
	case g.isPrivate():
		return -1
	}
	return 0
}

func (g *guess) isPrivate() bool { return g != nil && g.snapshot != snapshotID{} }

// isSameFile looks past the descriptors, since each create opens a stored snapshot anew.
func isSameFile(a, b *store.File) bool {
	var x, y unix.Stat_t
	return a == b || unix.Fstat(a.FD(), &x) == nil && unix.Fstat(b.FD(), &y) == nil && x.Dev == y.Dev && x.Ino == y.Ino
}

// retain returns another hold on g.
func (g *guess) retain() *guess {
	for _, f := range g.layers {
		f.Retain()
	}
	return g
}

func (g *guess) release() {
	if g == nil {
		return
	}
	for _, f := range g.layers {
		f.Release()
	}
}

// expectation's lock comes before the pool's.
type expectation struct {
	mu      sync.Mutex
	guesses []*guess // the latest first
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
	h.dropGuessesLocked(func(g *guess) bool { return g.isPrivate() && g.snapshot == id })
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
	if i := slices.IndexFunc(x.guesses, func(g *guess) bool { return g.maps(o.From.Memory) }); i >= 0 {
		known := x.guesses[i]
		x.guesses = slices.Insert(slices.Delete(x.guesses, i, i+1), 0, known)
		return
	}

	shape := &o.From.Shape
	latest := &guess{
		layers: slices.Clone(o.From.Memory), snapshot: id, limits: h.groupLimits(shape, api.Limits{}, 0, 0),
		machine: control.Machine{CPUs: shape.CPUs, Model: vmm.Model(shape.CPUModel), Memory: shape.Memory, Prefault: o.Prefault},
	}
	x.guesses = slices.Insert(x.guesses, 0, latest.retain())
	var oldest *guess
	if len(x.guesses) > maxGuesses {
		oldest = x.guesses[maxGuesses]
		h.discarding.Go(func() { _ = h.dropUnexpected() }) // they never had a guest
	}
	h.dropGuessesLocked(func(g *guess) bool { return g == oldest })
}

// dropGuessesLocked also sizes the pool: one spare for each guess, and the rest for the latest.
func (h *Host) dropGuessesLocked(match func(*guess) bool) {
	x := &h.expected
	x.guesses = slices.DeleteFunc(x.guesses, func(g *guess) bool {
		if !match(g) {
			return false
		}
		g.dropped.Store(true)
		g.release()
		return true
	})
	h.spares.Want(h.Spares + max(len(x.guesses)-1, 0))
}

// dropUnexpected ends the spares whose guess has been dropped, which hold its files.
func (h *Host) dropUnexpected() error {
	return h.spares.Drop(func(j *jail) bool { return j.prepared != nil && j.prepared.dropped.Load() })
}

// nextGuess returns a hold on what a spare should prepare for, if anything.
func (h *Host) nextGuess() *guess {
	x := &h.expected
	x.mu.Lock()
	defer x.mu.Unlock()
	if len(x.guesses) == 0 {
		return nil
	}
	lacking := slices.IndexFunc(x.guesses, func(g *guess) bool {
		return !h.spares.Has(func(j *jail) bool { return j.prepared == g })
	})
	return x.guesses[max(lacking, 0)].retain()
}

// prepare returns once a blank spare's VMM is waiting, with an expected machine made.
func (h *Host) prepare(j *jail) error {
	request := &control.Message{Op: control.OpPing}
	if j.prepared = h.nextGuess(); j.prepared != nil {
		request.Op, request.Machine = control.OpPrepare, &j.prepared.machine
		request.Hurried = h.spares.InDemand()
		request.Files = control.Files{control.MemoryLayers: descriptors(j.prepared.layers)}
		if err := j.setLimits(j.prepared.limits, 0); err != nil {
			return err
		}
	}
	_, err := j.call(request, h.Timeout)
	return err
}
