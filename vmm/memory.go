package vmm

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
	"github.com/bulkhead-vm/bulkhead/virtio"
)

const pageSize = layer.BlockSize

// memory is guest RAM as one private mapping, without the hole. Parts of it come
// from files, so a page is anonymous only once the guest or a device has written
// it. Only a draft needs any other tracking.
type memory struct {
	data []byte
	log  atomic.Pointer[writeLog] // during a draft

	// mu guards the rest while the machine runs. layered changes only while it is paused.
	mu      sync.Mutex
	layered []layer.Extent // what the layers cover
	unsaved pageSet        // what has come from other files since, such as the kernel's; nil for none
	shares  int            // how many reads have been mapped
	// rebasing stops those, since a rebase keeps only anonymous pages.
	rebasing bool
}

func checkMemory(size int64) error {
	if size < MinMemory || size > MaxMemory || size%(1<<20) != 0 {
		return fmt.Errorf("%d bytes of memory: use a whole number of MiB from %d to %d", size, MinMemory>>20, MaxMemory>>20)
	}
	return nil
}

func newMemory(size int64) (*memory, error) {
	data, err := unix.Mmap(-1, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return nil, fmt.Errorf("map %d MiB of guest memory: %w", size>>20, err)
	}
	// A huge page would make 2 MiB resident, and dirty, for each byte touched.
	_ = unix.Madvise(data, unix.MADV_NOHUGEPAGE) // refused by a host without them
	return &memory{data: data}, nil
}

func (m *memory) Close() error { return unix.Munmap(m.data) }

func (m *memory) size() int64 { return int64(len(m.data)) }

func (m *memory) low() []byte { return m.data[:min(len(m.data), holeStart)] }

func (m *memory) regions() []virtio.Region {
	regions := []virtio.Region{{Data: m.low()}}
	if len(m.data) > holeStart {
		regions = append(regions, virtio.Region{Addr: holeEnd, Data: m.data[holeStart:]})
	}
	return regions
}

// Release gives the host back the whole pages of free, a part of guest memory
// whose content no longer matters. It suits balloon.New.
func (m *Machine) Release(free []byte) {
	if skip := int(-addressOf(free) % pageSize); len(free) >= skip+pageSize {
		free = free[skip:]
		_ = unix.Madvise(free[:len(free)&^(pageSize-1)], unix.MADV_DONTNEED) // at worst the pages stay
	}
}

// prefault makes pages private in one go, which costs less than a guest's fault to
// read each and another to write it. It ignores a range that makes no sense.
func (m *memory) prefault(start, end int64) (done bool) {
	return start >= 0 && start < end && end <= m.size() && unix.Madvise(m.data[start&^(pageSize-1):end], unix.MADV_POPULATE_WRITE) == nil
}

// Prefault gets a paused machine's memory ready to be written with no exit, from
// offset start up to end. It counts as changed. A range that makes no sense is ignored.
func (m *Machine) Prefault(start, end int64) {
	if m.memory.prefault(start, end) {
		m.mapForGuest(start&^(pageSize-1), (end+pageSize-1)&^(pageSize-1))
	}
}

// maxPrefaultLayers takes in a template that has a language's runtime and libraries loaded.
const maxPrefaultLayers = 512 << 20

// PrefaultLayers gets the layers' pages ready to be read with no exit, unless they are
// too many. That costs more than the faults that it spares, so it suits idle time.
func (m *Machine) PrefaultLayers() {
	if layer.Total(m.memory.layered) > maxPrefaultLayers {
		return
	}
	for _, e := range m.memory.layered {
		_ = unix.Madvise(m.memory.data[e.Start:e.End], unix.MADV_POPULATE_READ) // at worst the guest faults them in
		m.mapForGuest(e.Start, e.End)
	}
}

// mapForGuest does nothing on a host that cannot, where the guest takes the faults.
func (m *Machine) mapForGuest(start, end int64) {
	var offset int64
	for _, r := range m.memory.regions() {
		if from, to := max(start-offset, 0), min(end-offset, int64(len(r.Data))); from < to && !m.cannotPreFault {
			m.cannotPreFault = m.vcpus[0].PreFault(uint64(r.Addr)+uint64(from), uint64(to-from)) != nil
		}
		offset += int64(len(r.Data))
	}
}

// MapLayers makes a paused machine's memory show layers that a Draft wrote,
// oldest first, wherever they cover it. The pages are shared until written. The
// descriptors may be closed afterwards, but the files must never change.
// If mapping fails half way, the machine ends.
func (m *Machine) MapLayers(files ...int) error {
	if err := m.checkPaused(); err != nil {
		return err
	}
	tables, err := m.memory.readTables(files)
	if err != nil {
		return err
	}
	// Successive layers have many of the same pages, and a mapping that is hidden at once is wasted.
	var covered []layer.Extent
	for i, table := range slices.Backward(tables) {
		tables[i] = layer.Meeting(table, layer.Subtract(table, covered))
		covered = layer.Union(covered, table)
	}
	for i, f := range files {
		for _, e := range tables[i] {
			if err := mapOver(m.memory.data[e.Start:e.End], f, e.Start); err != nil {
				m.end(err)
				return err
			}
		}
	}
	if len(files) > 0 {
		m.memory.cover(covered)
	}
	return nil
}

func (m *memory) readTables(files []int) (tables [][]layer.Extent, _ error) {
	for _, f := range files {
		table, err := layer.ReadTable(f, m.size())
		if err != nil {
			return nil, fmt.Errorf("memory: %w", err)
		}
		if len(table) > layer.MaxMappings {
			return nil, fmt.Errorf("memory: layer is %w: it has %d extents", layer.ErrCorrupt, len(table))
		}
		tables = append(tables, table)
	}
	return tables, nil
}

// cover notes that a new layer has all that was unsaved.
func (m *memory) cover(table []layer.Extent) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.layered, m.unsaved = layer.Union(m.layered, table), nil
}

// changed returns what may differ from the layers.
func (m *memory) changed(pagemap int) ([]layer.Extent, error) {
	written, err := m.private(pagemap, layer.Extent{End: m.size()})
	if err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return layer.Union(written, m.unsaved.extents()), nil
}

// private returns the parts of within that are anonymous.
func (m *memory) private(pagemap int, within layer.Extent) ([]layer.Extent, error) {
	data := m.data[within.Start:within.End]
	found, err := writtenPages(pagemap, data)
	if errors.Is(err, unix.ENOTTY) {
		found, err = writtenPagesSlowly(pagemap, data)
	}
	if err != nil {
		return nil, fmt.Errorf("find the changed pages: %w", err)
	}
	for i := range found {
		found[i].Start += within.Start
		found[i].End += within.Start
	}
	return found, nil
}
