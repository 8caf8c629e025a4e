package vmm

import (
	"bytes"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/iov"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// WriteLayer writes to the empty file out what has changed in a paused machine's
// memory since it was made, or since MapLayers. pagemap is this process's
// /proc/self/pagemap.
func (m *Machine) WriteLayer(out, pagemap int) error {
	return (&Draft{machine: m}).Finish(out, pagemap)
}

// Draft is a layer that was written while the guest ran.
type Draft struct {
	machine *Machine
	written []layer.Extent
}

// DraftLayer does most of WriteLayer's work with no pause. Comparing a page costs
// far less than writing it, so Finish is then quick. out must be readable too.
func (m *Machine) DraftLayer(out, pagemap int) (*Draft, error) {
	changed, err := m.memory.changed(pagemap)
	if err != nil {
		return nil, err
	}
	d := &Draft{machine: m}
	d.written, err = m.memory.write(out, changed, func(_ int64, page []byte) bool { return !layer.IsZero(page) })
	return d, err
}

// Finish makes the draft, in the same file, what WriteLayer would write now.
func (d *Draft) Finish(out, pagemap int) error {
	if err := d.machine.checkPaused(); err != nil {
		return err
	}
	m := d.machine.memory
	changed, err := m.changed(pagemap)
	if err != nil {
		return err
	}
	changed = layer.Union(changed, d.written)
	// Under the first layer all is zero, so a gap in it is only a hole, and
	// costs less than another mapping would.
	var gap int64
	if m.layered == nil {
		gap = 256 << 10
	}
	extents := layer.Coalesce(changed, gap, layer.MaxMappings)

	var drafted []byte
	if len(d.written) > 0 {
		if drafted, err = unix.Mmap(out, 0, int(d.written[len(d.written)-1].End), unix.PROT_READ, unix.MAP_SHARED); err != nil {
			return fmt.Errorf("map the draft of a layer: %w", err)
		}
		defer func() { _ = unix.Munmap(drafted) }()
	}
	ahead := d.written
	_, err = m.write(out, layer.Intersect(extents, layer.Union(changed, m.layered)), func(at int64, page []byte) bool {
		for len(ahead) > 0 && ahead[0].End <= at {
			ahead = ahead[1:]
		}
		if len(ahead) > 0 && ahead[0].Start <= at {
			return !bytes.Equal(page, drafted[at:at+pageSize])
		}
		return !layer.IsZero(page)
	})
	if err != nil {
		return err
	}
	return layer.WriteTable(out, m.size(), extents)
}

func (m *memory) changed(pagemap int) ([]layer.Extent, error) {
	written, err := writtenPages(pagemap, m.data)
	if errors.Is(err, unix.ENOTTY) {
		written, err = writtenPagesSlowly(pagemap, m.data)
	}
	if err != nil {
		return nil, fmt.Errorf("find the changed pages: %w", err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return layer.Union(written, m.unsaved), nil
}

// write writes the pages of extents that are wanted, and returns which those were.
func (m *memory) write(out int, extents []layer.Extent, wanted func(at int64, page []byte) bool) (written []layer.Extent, err error) {
	for _, e := range extents {
		for at := e.Start; at < e.End; at += pageSize {
			if wanted(at, m.data[at:at+pageSize]) {
				written = layer.Append(written, layer.Extent{Start: at, End: at + pageSize})
			}
		}
	}
	for _, e := range written {
		if err := iov.All([][]byte{m.data[e.Start:e.End]}).WriteAt(out, e.Start); err != nil {
			return nil, fmt.Errorf("write guest memory: %w", err)
		}
	}
	return written, nil
}
