package machine

import (
	"fmt"
	"os"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// newTop makes an empty top for a request, with marks if the disk is kept. The caller
// closes both, and may close the marks once the VMM has them.
func (m *Machine) newTop(give control.Files) (top, marks *os.File, err error) {
	if m.kept == nil {
		top, err = m.host.Store.NewScratch()
	} else if top, marks, err = m.kept.NewTop(); err == nil {
		give[control.Marks] = []int{int(marks.Fd())}
	}
	if err == nil {
		give[control.Top] = []int{int(top.Fd())}
	}
	return top, marks, err
}

// keep names the disk's files, and any top that the VMM is about to be given. The guest
// may flush to that one before the engine hears of the switch.
func (m *Machine) keep(next ...*os.File) error {
	if m.kept == nil {
		return nil
	}
	chain, top, err := m.hold()
	if err != nil {
		return err
	}
	defer chain.Release()
	defer top.Release()
	if err := m.kept.Keep(chain, top, next...); err != nil {
		return fmt.Errorf("keep the disk: %w", err)
	}
	return nil
}

// KeptDisk names the folder that keeps the disk, if one does.
func (m *Machine) KeptDisk() string { return m.keptName }

// Displaced reports whether the VMM writes to a disk that is no longer the kept one.
func (m *Machine) Displaced() bool { return m.keptName != "" && m.kept == nil }

// prepareDisk gives a guest that is to boot a blank disk, unless it has one already.
func (m *Machine) prepareDisk() error {
	disk, size := &m.chain.Disk, m.chain.Shape.Disk
	if len(*disk) == 0 {
		blank, err := m.host.Store.BlankDisk(size)
		if err != nil {
			return fmt.Errorf("make the writable disk: %w", err)
		}
		*disk = []*store.File{blank}
	}
	// A salvaged disk has its tops as layers too.
	if len(*disk) > layer.MaxDepth {
		lower, upper := (*disk)[:layer.MaxDepth], (*disk)[layer.MaxDepth:]
		if err := merge(m.host.Store, &lower, size, int(size/layer.BlockSize)); err != nil {
			return err
		}
		*disk = append(lower, upper...)
	}
	return nil
}

// CheckRoot returns api.ErrRootChanged if what the guest reads can no longer be relied on.
func (m *Machine) CheckRoot() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.Err() != nil || m.chain.RootDisk.Foreign == "" {
		return nil
	}
	if path, changed := m.chain.RootDisk.Changed(); changed {
		return fmt.Errorf("%w, so its programs may crash; restart the sandbox, and from now on rename a new file over %s", api.ErrRootChanged, path)
	}
	return nil
}
