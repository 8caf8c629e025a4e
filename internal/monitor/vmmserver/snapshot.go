package vmmserver

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
	"github.com/bulkhead-vm/bulkhead/virtio/vsock"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

// snapshot serves OpSnapshot. All that can fail for want of space comes before
// anything that changes the machine.
func (s *server) snapshot(files control.Files) ([]byte, error) {
	if files.One(control.NewMemory) < 0 || files.One(control.NewDisk) < 0 || files.One(control.Top) < 0 {
		return nil, errors.New("the request lacks a file")
	}
	machine, err := s.machine.Save()
	if err != nil {
		return nil, err
	}
	write := s.machine.WriteLayer
	if s.draft != nil {
		write, s.draft = s.draft.Finish, nil
	}
	if err := write(files.One(control.MemoryOut), files.One(control.Pagemap)); err != nil {
		return nil, err
	}
	if err := s.disk.Finish(); err != nil {
		return nil, err
	}
	var below *layer.Chain
	if fds := files[control.DiskLayers]; fds != nil {
		if below, err = layer.OpenChain(s.config.Disk, fds); err != nil {
			return nil, err
		}
	}
	if err := s.machine.MapLayers(append(files[control.MemoryLayers], files.One(control.NewMemory))...); err != nil {
		return nil, err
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
	return append(appendStreams(nil, s.vsock.Save()), machine...), nil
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
