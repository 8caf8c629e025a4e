package vmmserver

import (
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
	"github.com/bulkhead-vm/bulkhead/virtio/vsock"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

// settleDelay lets a fork's copy start before its parent spends time on a rebase.
const settleDelay = 50 * time.Millisecond

// startDraft drops any draft that the engine gave up.
func (s *server) startDraft() {
	s.settle()
	if s.draft != nil {
		_ = s.draft.Close() // a log that stays on does no harm
	}
	s.draft = s.machine.NewDraft()
}

// copyMemory serves OpDraft.
func (s *server) copyMemory(files control.Files) error {
	s.startDraft()
	err := s.draft.Copy(files.One(control.MemoryOut), files.One(control.Pagemap))
	if err != nil {
		_ = s.draft.Close() // the first failure is the one to report
		s.draft = nil
	}
	return err
}

// snapshot serves OpSnapshot.
func (s *server) snapshot(r *control.Message) ([]byte, error) {
	if !r.Prepared || s.draft == nil {
		s.startDraft()
	}
	draft, wasPaused := s.draft, s.paused
	s.draft = nil

	s.setPaused(true)
	state, rebase, err := s.save(draft, r.Files)
	stays := r.Paused && err == nil
	s.setPaused(wasPaused || stays)

	pagemap := r.Files.Take(control.Pagemap)
	s.settle = sync.OnceFunc(func() {
		defer control.CloseAll(pagemap)
		_ = draft.Close() // a log that stays on does no harm
		if rebase != nil {
			s.rebase(rebase, pagemap[0])
		}
	})
	// A machine that stays paused is most often ended next.
	s.stayed = stays
	if !stays {
		time.AfterFunc(settleDelay, s.settle)
	}
	return state, err
}

// resume settles first if that was put off. The next layer then has every page that the guest
// writes from now on, changed or not, which is how a boot cache learns what to prefault.
func (s *server) resume() {
	if s.stayed {
		s.stayed = false
		s.settle()
	}
	s.setPaused(false)
}

// rebase leaves a running guest at least half of its time. If it fails, the guest keeps its own pages.
func (s *server) rebase(r *vmm.Rebase, pagemap int) {
	for !r.Done() {
		began := time.Now()
		s.pausing.Lock()
		err := r.Step(pagemap)
		running := !s.paused
		s.pausing.Unlock()
		if err != nil {
			return
		}
		if running {
			time.Sleep(time.Since(began))
		}
	}
}

// save is the work of the pause. All that can fail for want of space comes before
// anything that changes the machine.
func (s *server) save(draft *vmm.Draft, files control.Files) (state []byte, _ *vmm.Rebase, _ error) {
	for _, role := range []control.Role{control.Pagemap, control.NewMemory, control.NewDisk, control.Top} {
		if files.One(role) < 0 {
			return nil, nil, errors.New("the request lacks a file")
		}
	}
	machine, err := s.machine.Save()
	if err != nil {
		return nil, nil, err
	}
	if err := draft.Finish(files.One(control.MemoryOut), files.One(control.Pagemap)); err != nil {
		return nil, nil, err
	}
	if err := s.disk.Finish(); err != nil {
		return nil, nil, err
	}
	var below *layer.Chain
	if fds := files[control.DiskLayers]; fds != nil {
		if below, err = layer.OpenChain(s.config.Disk, fds); err != nil {
			return nil, nil, err
		}
	}
	rebase, err := draft.Rebase(files[control.MemoryLayers], files.One(control.NewMemory))
	if err != nil {
		return nil, nil, err
	}
	s.disk.Advance(below, files.One(control.NewDisk), files.One(control.Top))
	s.takeMarks(files)

	for _, role := range []control.Role{control.MemoryLayers, control.DiskLayers, control.Top} {
		if files[role] != nil {
			control.CloseAll(s.files[role])
			s.files[role] = files.Take(role)
		}
	}
	s.files[control.MemoryLayers] = append(s.files[control.MemoryLayers], files.Take(control.NewMemory)...)
	s.files[control.DiskLayers] = append(s.files[control.DiskLayers], files.Take(control.NewDisk)...)
	return append(appendStreams(nil, s.vsock.Save()), machine...), rebase, nil
}

func (s *server) restore(state []byte) error {
	streams, machine, err := cutStreams(state)
	if err != nil {
		return err
	}
	if err := s.vsock.Restore(streams); err != nil {
		return err
	}
	return s.machine.Restore(machine)
}

// A saved state starts with the socket device's: the last host port, a count, and
// that many pairs of ports, in 32 bits each. The manifest's format covers it.
func appendStreams(state []byte, s vsock.State) []byte {
	add := binary.LittleEndian.AppendUint32
	state = add(add(state, s.LastHostPort), uint32(len(s.Streams)))
	for _, ports := range s.Streams {
		state = add(add(state, ports.Host), ports.Guest)
	}
	return state
}

func cutStreams(state []byte) (s vsock.State, rest []byte, err error) {
	get := binary.LittleEndian.Uint32
	if len(state) < 8 || get(state[4:]) > uint32(len(state)/8-1) {
		return s, nil, fmt.Errorf("saved state is %w", vmm.ErrCorrupt)
	}
	s.LastHostPort, rest = get(state), state[8:]
	for range get(state[4:]) {
		s.Streams, rest = append(s.Streams, vsock.Ports{Host: get(rest), Guest: get(rest[4:])}), rest[8:]
	}
	return s, rest, nil
}
