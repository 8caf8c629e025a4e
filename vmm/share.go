package vmm

import (
	"github.com/bulkhead-vm/bulkhead/internal/sys/iov"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// maxShares bounds the mappings that a guest can cause. A boot makes a few hundred.
const maxShares = 2048

// ReadShared fills buffers of guest memory from a file that never changes. Until the machine has layers it
// maps whole pages, as it does the kernel's, so those that the guest never touches cost nothing.
func (m *Machine) ReadShared(buffers [][]byte, file int, offset int64) error {
	for i, b := range buffers {
		shared, err := m.memory.share(b, file, offset)
		if err != nil {
			return err
		}
		if !shared {
			return iov.All(buffers[i:]).ReadAt(file, offset)
		}
		offset += int64(len(b))
	}
	return nil
}

func (m *memory) share(pages []byte, file int, offset int64) (shared bool, _ error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	start, size := addressOf(pages)-addressOf(m.data), uint64(len(pages))
	whole := size > 0 && (start|size|uint64(offset))%pageSize == 0
	if !whole || start >= uint64(m.size()) || m.layered != nil || m.shares == maxShares {
		return false, nil
	}
	m.shares++
	m.unsaved = layer.Union(m.unsaved, []layer.Extent{{Start: int64(start), End: int64(start + size)}})
	return true, mapOver(pages, file, offset)
}
