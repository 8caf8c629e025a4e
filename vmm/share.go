package vmm

import (
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// maxShares bounds the mappings that a guest can cause. A boot makes a few hundred.
const maxShares = 8192

// Share serves a device's read of a file that never changes by mapping it into guest memory, so
// that all guests use the host's one copy until they write. It takes only whole pages, and only
// so many. If it does not, what the pages hold is undefined, and the caller must read into them.
func (m *Machine) Share(pages []byte, file int, offset int64) (shared bool) {
	if !m.memory.noteShare(pages, offset) {
		return false
	}
	// A vCPU that had to wait for the host's disk would get a private copy.
	if mapOver(pages, file, offset) == nil && unix.Madvise(pages, unix.MADV_POPULATE_READ) == nil {
		return true
	}
	// A page that cannot be read would end the machine when it is next touched.
	if err := mapZeros(pages); err != nil {
		m.end(err)
	}
	return false
}

func (m *memory) noteShare(pages []byte, offset int64) (allowed bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	start, size := addressOf(pages)-addressOf(m.data), uint64(len(pages))
	whole := size > 0 && (start|size|uint64(offset))%pageSize == 0
	if !whole || start >= uint64(m.size()) || m.rebasing || m.shares == maxShares {
		return false
	}
	m.shares++
	m.noteUnsaved(layer.Extent{Start: int64(start), End: int64(start + size)})
	return true
}

// noteUnsaved needs the lock, once the machine runs.
func (m *memory) noteUnsaved(e layer.Extent) {
	if m.unsaved == nil {
		m.unsaved = newPageSet(m.size())
	}
	for at := e.Start; at < e.End; at += pageSize {
		m.unsaved.add(at)
	}
}

func (m *memory) setRebasing(rebasing bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.rebasing = rebasing
}
