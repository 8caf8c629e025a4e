package machine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine/phase"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
)

// snapshotTimeout allows for a disk that takes 16 MiB a second.
func (m *Machine) snapshotTimeout() time.Duration {
	return m.host.Timeout + time.Duration(m.Shape().Memory>>24)*time.Second
}

// Snapshot captures the guest, and says for how long its workload stood still.
// It goes on as it was, unless stay is set and the VMM saved it: then it is paused.
// After an error the guest is unharmed, and nothing that it changed is forgotten.
func (m *Machine) Snapshot(ctx context.Context, stay bool) (_ *store.Snapshot, stillness time.Duration, err error) {
	if m.paused && !m.frozen {
		return nil, 0, fmt.Errorf("when it was paused, the guest's agent gave %w", api.ErrUnresponsive)
	}
	var files undo.Stack
	defer func() { _ = files.Run() }()
	next, err := m.prepareSnapshot(&files)
	if err != nil {
		return nil, 0, err
	}
	if !m.paused {
		given := next.request.Files
		draft := control.Files{control.MemoryOut: given[control.MemoryOut], control.Pagemap: given[control.Pagemap]}
		if _, err := m.call(&control.Message{Op: control.OpDraft, Files: draft}, m.snapshotTimeout()); err != nil {
			return nil, 0, err
		}
		next.request.Prepared = true
	}
	if ctx.Err() != nil {
		return nil, 0, context.Cause(ctx)
	}

	phase.End(ctx, "draft")
	began := time.Now()
	var reply *control.Message
	if !m.paused {
		err = m.freeze(ctx)
	}
	if err == nil {
		next.request.Paused = stay
		reply, err = m.call(next.request, m.snapshotTimeout())
		phase.End(ctx, "save")
	}
	if err == nil {
		m.advance(next)
		m.paused = m.paused || stay
	}
	if errors.Is(err, api.ErrUnresponsive) {
		m.thawLater(ctx)
	} else if !m.paused {
		if failure := m.thaw(ctx, false); err == nil {
			err = failure
		}
	}
	stillness = time.Since(began)
	defer phase.End(ctx, "seal")

	_ = files.Run() // this process too must be no writer
	if err != nil {
		return nil, 0, err
	}
	snapshot, err := m.seal()
	if err != nil {
		return nil, 0, err
	}
	// Salvage writes to a top, so none may be shared.
	if err := m.keep(); err != nil {
		snapshot.Release()
		return nil, 0, err
	}
	snapshot.State, snapshot.Created = reply.Blob, began.UTC()
	if len(snapshot.State) == 0 {
		snapshot.Release()
		return nil, 0, fmt.Errorf("the VMM's saved state is %w", store.ErrCorrupt)
	}
	return snapshot, stillness, nil
}

// thawLater leaves a thaw behind a freeze that the agent has yet to read.
func (m *Machine) thawLater(ctx context.Context) {
	call, err := m.Open(context.WithoutCancel(ctx), &protocol.Request{Op: protocol.OpThaw}, nil)
	if err != nil {
		return
	}
	// The stream must outlast the wait to be accepted. It ends with the VMM at the latest.
	_ = call.Release() // this context never ends
	go func() { _, _ = call.Receive(&protocol.Reply{}), call.Close() }()
}

// hold returns the chain, and a view of the disk's top.
func (m *Machine) hold() (*store.Snapshot, *store.File, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.Err(); err != nil {
		return nil, nil, err // Close may have released the files
	}
	top, err := store.Unsealed(m.top)
	if err != nil {
		return nil, nil, err
	}
	return m.chain.Clone(), top, nil
}

// pending is a snapshot's request, and the files that follow if it succeeds.
type pending struct {
	request *control.Message
	chain   *store.Snapshot
	top     *os.File
}

// prepareSnapshot does all that needs no pause.
func (m *Machine) prepareSnapshot(files *undo.Stack) (*pending, error) {
	chain, newDisk, err := m.hold()
	if err != nil {
		return nil, err
	}
	defer newDisk.Release()
	p := &pending{request: &control.Message{Op: control.OpSnapshot, Files: control.Files{}}, chain: chain}
	// After advance, these are the old ones.
	files.Push(func() error { p.chain.Release(); return p.top.Close() })
	s, shape, give := m.host.Store, &p.chain.Shape, p.request.Files

	pagemap, err := m.process.Pagemap()
	if errors.Is(err, api.ErrNotFound) {
		<-m.Done()
	}
	if err != nil {
		return nil, fmt.Errorf("open the VMM's page map: %w", m.Explain(err))
	}
	files.Close(pagemap)
	memoryOut, err := s.NewScratch()
	if err != nil {
		return nil, err
	}
	files.Close(memoryOut)
	newMemory, err := store.Unsealed(memoryOut)
	if err != nil {
		return nil, err
	}
	defer newMemory.Release()
	var marks *os.File
	if p.top, marks, err = m.newTop(give); err != nil {
		return nil, err
	}
	files.Close(marks)
	if err := m.keep(p.top); err != nil {
		return nil, err
	}
	give[control.Pagemap], give[control.MemoryOut] = []int{int(pagemap.Fd())}, []int{int(memoryOut.Fd())}

	for _, c := range []struct {
		layers     *[]*store.File
		size       int64
		limit      int
		written    *store.File
		below, new control.Role
	}{
		{&p.chain.Memory, shape.Memory, layer.MaxMappings, newMemory, control.MemoryLayers, control.NewMemory},
		{&p.chain.Disk, shape.Disk, int(shape.Disk / layer.BlockSize), newDisk, control.DiskLayers, control.NewDisk},
	} {
		if len(*c.layers) >= layer.MaxDepth {
			if err := merge(s, c.layers, c.size, c.limit); err != nil {
				return nil, err
			}
			give[c.below] = descriptors(*c.layers)
		}
		*c.layers, give[c.new] = append(*c.layers, c.written.Retain()), []int{c.written.FD()}
	}
	return p, nil
}

// merge joins at least the newest four layers. It leaves the oldest, which many
// share, and any that dwarfs those above it, so that each byte is copied few times.
func merge(s *store.Store, layers *[]*store.File, size int64, limit int) error {
	keep, above := len(*layers), int64(0)
	for keep > 1 && (len(*layers)-keep < 4 || (*layers)[keep-1].Used <= 2*above) {
		keep--
		above += (*layers)[keep].Used
	}
	chain, err := layer.OpenChain(size, descriptors(*layers))
	if err != nil {
		return err
	}
	merged, err := s.Make(func(out *os.File) error { return chain.Merge(int(out.Fd()), keep, limit) })
	if err != nil {
		return err
	}
	for _, f := range (*layers)[keep:] {
		f.Release()
	}
	*layers = append(slices.Clone((*layers)[:keep]), merged)
	return nil
}

func (m *Machine) advance(p *pending) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.Err() == nil { // or else nothing might release them
		m.chain, p.chain = p.chain, m.chain
		m.top, p.top = p.top, m.top
	}
}

// seal makes every layer safe to share, and returns a hold on them. One that it
// cannot seal still serves this guest, and the next snapshot tries again.
func (m *Machine) seal() (*store.Snapshot, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.Err(); err != nil {
		return nil, err // Close may have released the files
	}
	for _, layers := range [][]*store.File{m.chain.Memory, m.chain.Disk} {
		for i, f := range layers {
			if f.Sealed() {
				continue
			}
			sealed, err := m.host.Store.Seal(f)
			if err != nil {
				return nil, fmt.Errorf("take a layer back from the VMM: %w", err)
			}
			f.Release()
			layers[i], m.savedBytes = sealed, m.savedBytes+sealed.Used
		}
	}
	if err := m.setLimits(m.host.groupLimits(&m.chain.Shape, m.bounds, m.volumeBytes, m.savedBytes), 0); err != nil {
		return nil, err
	}
	return m.chain.Clone(), nil
}
