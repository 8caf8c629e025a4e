package vmmserver

import (
	"encoding/binary"
	"errors"
	"os"
	"runtime"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
	"github.com/bulkhead-vm/bulkhead/virtio/vsock"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

// prepare makes a machine with memory and no devices.
func (s *server) prepare(c *control.Machine, layers []int) (err error) {
	if old := s.machine; old != nil {
		go old.Close() // it never ran, and KVM takes its time
	}
	runtime.GOMAXPROCS(control.Procs(c.CPUs, 0))
	if s.machine, err = vmm.New(vmm.Config{KVM: s.kvm, CPUs: c.CPUs, Lanes: control.FixedLanes, Memory: c.Memory, Model: c.Model}); err != nil {
		return err
	}
	s.mapped = 0
	return s.mapLayers(c, layers)
}

// mapLayers maps those that the machine does not have yet.
func (s *server) mapLayers(c *control.Machine, layers []int) error {
	if len(layers) < s.mapped {
		return errors.New("the machine was prepared with other layers")
	}
	if err := s.machine.MapLayers(layers[s.mapped:]...); err != nil {
		return err
	}
	s.mapped = len(layers)
	for pages := c.Prefault; len(pages) >= 8; pages = pages[8:] {
		s.machine.Prefault(int64(binary.LittleEndian.Uint32(pages))*layer.BlockSize, int64(binary.LittleEndian.Uint32(pages[4:]))*layer.BlockSize)
	}
	return nil
}

// rehearse restores and discards a machine, so that the real one finds the VMM's own
// pages in place.
func (s *server) rehearse() {
	m, err := vmm.New(vmm.Config{KVM: s.kvm, CPUs: 1, Memory: vmm.MinMemory})
	if err != nil {
		return
	}
	defer m.Close()
	if m.AddDevices(vmm.Device{Device: vsock.New()}) == nil {
		if state, err := m.Save(); err == nil {
			_ = m.Restore(state) // only the attempt matters
		}
	}
}

// load completes the machine. The engine discards a VMM whose load has failed.
func (s *server) load(r *control.Message) error {
	s.config, s.files = *r.Machine, control.Files{}
	for _, role := range []control.Role{control.Disks, control.RootDeltas, control.MemoryLayers, control.DiskLayers, control.Top, control.Tap} {
		s.files[role] = r.Files.Take(role)
	}
	complete := s.prepare
	if r.Prepared && s.machine != nil {
		complete = s.mapLayers
	}
	if err := complete(r.Machine, s.files[control.MemoryLayers]); err != nil {
		return err
	}
	devices, err := s.devices()
	if err != nil {
		return err
	}
	runtime.GOMAXPROCS(control.Procs(s.config.CPUs, len(s.config.Disks)-2))
	s.takeMarks(r.Files)
	if err := s.machine.AddDevices(devices...); err != nil {
		return err
	}
	if len(r.Blob) > 0 {
		return s.restore(r.Blob)
	}
	for _, stream := range r.Files.Take(control.Stream) {
		if err := s.vsock.Offer(protocol.SetupPort, stream); err != nil {
			return err
		}
	}
	kernel := os.NewFile(uintptr(r.Files.One(control.Kernel)), "kernel")
	r.Files.Take(control.Kernel)
	return errors.Join(s.machine.Boot(kernel, s.config.Arguments), kernel.Close())
}
