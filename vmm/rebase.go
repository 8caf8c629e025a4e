package vmm

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// One step of a rebase takes at most stepBytes, in stepPieces mappings.
const (
	stepBytes  = 1 << 20
	stepPieces = 16
)

// Rebase trades a machine's own copies of pages for those in the layer that it has just written.
// That frees them, and keeps them out of the next layer. The guest sees no change, so a rebase can
// go in short steps while it runs, or be given up.
type Rebase struct {
	machine *Machine
	newest  int     // the layer's file
	stored  pageSet // its pages that are not holes
	// replaces is set if the layers under the newest have been exchanged, and the old files must be let go.
	replaces bool
	left     []piece // in order
}

// piece is a part of memory, and the file that is to show there.
type piece struct {
	layer.Extent
	file int
}

// Rebase follows Finish in the same pause, and makes the layer the start of the next. newest is
// its file, which must never change again. Any files in below replace the layers that the machine
// had, and must read the same. Keep all open until the last step.
func (d *Draft) Rebase(below []int, newest int) (*Rebase, error) {
	m := d.machine
	if err := m.checkPaused(); err != nil {
		return nil, err
	}
	files := append(slices.Clone(below), newest)
	tables, err := m.memory.readTables(files)
	if err != nil {
		return nil, err
	}

	r := &Rebase{machine: m, newest: newest, stored: d.stored, replaces: len(below) > 0}
	var covered []layer.Extent
	for i, table := range slices.Backward(tables) {
		for _, e := range layer.Subtract(table, covered) {
			r.left = append(r.left, piece{e, files[i]})
		}
		covered = layer.Union(covered, table)
	}
	slices.SortFunc(r.left, func(a, b piece) int { return cmp.Compare(a.Start, b.Start) })
	m.memory.cover(covered)
	m.memory.setRebasing(!r.Done())
	return r, nil
}

// Done reports whether no step is left.
func (r *Rebase) Done() bool { return len(r.left) == 0 }

// Step does the next part, and pauses a running machine for that. pagemap is as for a Draft.
// If a mapping fails, the machine ends. Any other error leaves it unharmed.
func (r *Rebase) Step(pagemap int) error {
	pieces := r.next()
	start, end := pieces[0].Start, pieces[len(pieces)-1].End
	view, err := unix.Mmap(r.newest, start, int(end-start), unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("map a layer to compare with: %w", err)
	}
	defer func() { _ = unix.Munmap(view) }()
	spare, err := unix.Mmap(-1, 0, stepBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return fmt.Errorf("map room for changed pages: %w", err)
	}
	defer func() { _ = unix.Munmap(spare) }()
	for _, p := range pieces {
		r.readAhead(p, view[p.Start-start:])
	}

	m := r.machine
	if !m.isPaused() {
		m.Pause()
		defer m.Resume()
	}
	for _, p := range pieces {
		if err := r.exchange(p, view[p.Start-start:], spare, pagemap); err != nil {
			return err
		}
	}
	m.memory.setRebasing(!r.Done())
	return nil
}

func (r *Rebase) next() (pieces []piece) {
	for room := int64(stepBytes); room > 0 && len(pieces) < stepPieces && !r.Done(); {
		p := r.left[0]
		p.End = min(p.End, p.Start+room)
		pieces = append(pieces, p)
		room -= p.End - p.Start

		r.left[0].Start = p.End
		if r.left[0].Start == r.left[0].End {
			r.left = r.left[1:]
		}
	}
	return pieces
}

// readAhead keeps the host's disk out of the pause. It passes over holes, which a tmpfs would fill.
func (r *Rebase) readAhead(p piece, view []byte) {
	var stored []layer.Extent
	for at := p.Start; at < p.End; at += pageSize {
		if r.stored.has(at) {
			stored = layer.Append(stored, layer.Extent{Start: at - p.Start, End: at - p.Start + pageSize})
		}
	}
	for _, e := range stored {
		_ = unix.Madvise(view[e.Start:e.End], unix.MADV_POPULATE_READ) // at worst the pause takes the faults
	}
}

// exchange maps a piece, and puts back the pages that have been written since the layer was. view
// is the newest layer from the piece's start on.
func (r *Rebase) exchange(p piece, view, spare []byte, pagemap int) error {
	memory := r.machine.memory
	private, err := memory.private(pagemap, p.Extent)
	if err != nil {
		return err
	}
	var newer []int64
	for _, e := range private {
		for at := e.Start; at < e.End; at += pageSize {
			if p.file != r.newest || !r.matches(at, view[at-p.Start:][:pageSize]) {
				newer = append(newer, at)
			}
		}
	}
	if freed := layer.Total(private) - int64(len(newer))*pageSize; freed == 0 && !r.replaces {
		return nil
	}

	for i, at := range newer {
		copy(spare[i*pageSize:], memory.data[at:at+pageSize])
	}
	if err := mapOver(memory.data[p.Start:p.End], p.file, p.Start); err != nil {
		r.machine.end(err)
		return err
	}
	for i, at := range newer {
		copy(memory.data[at:at+pageSize], spare[i*pageSize:])
	}
	return nil
}

// matches reports whether a page of memory is as saved in the newest layer.
func (r *Rebase) matches(at int64, saved []byte) bool {
	page := r.machine.memory.data[at : at+pageSize]
	if !r.stored.has(at) {
		return layer.IsZero(page)
	}
	return bytes.Equal(page, saved)
}
