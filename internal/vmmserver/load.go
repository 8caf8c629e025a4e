package vmmserver

import (
	"encoding/binary"
	"errors"
	"os"
	"runtime"
	"slices"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/control"
	"github.com/bulkhead-vm/bulkhead/internal/layer"
	"github.com/bulkhead-vm/bulkhead/virtio/balloon"
	"github.com/bulkhead-vm/bulkhead/virtio/blk"
	"github.com/bulkhead-vm/bulkhead/virtio/net"
	"github.com/bulkhead-vm/bulkhead/virtio/rng"
	"github.com/bulkhead-vm/bulkhead/virtio/vsock"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

// prepare makes a machine with memory and no devices.
func (s *server) prepare(c *control.Machine, layers []int) (err error) {
	if old := s.machine; old != nil {
		go old.Close() // it never ran, and KVM takes its time
	}
	runtime.GOMAXPROCS(min(c.CPUs, vmm.MaxCPUs) + spareThreads)
	if s.machine, err = vmm.New(vmm.Config{KVM: s.kvm, CPUs: c.CPUs, Memory: c.Memory}); err != nil {
		return err
	}
	err = s.machine.MapLayers(layers...)
	for pages := c.Prefault; err == nil && len(pages) >= 8; pages = pages[8:] {
		s.machine.Prefault(int64(binary.LittleEndian.Uint32(pages))*layer.BlockSize, int64(binary.LittleEndian.Uint32(pages[4:]))*layer.BlockSize)
	}
	return err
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
	for _, role := range []control.Role{control.Disks, control.MemoryLayers, control.DiskLayers, control.Top, control.Tap} {
		s.files[role] = r.Files.Take(role)
	}
	if !r.Prepared || s.machine == nil {
		if err := s.prepare(r.Machine, s.files[control.MemoryLayers]); err != nil {
			return err
		}
	}
	devices, err := s.devices()
	if err != nil {
		return err
	}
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

// devices lists them in an order that saved guests depend on.
func (s *server) devices() (devices []vmm.Device, err error) {
	c := &s.config
	if len(c.Disks) < 2 || len(c.Disks) != len(s.files[control.Disks]) || len(s.files[control.Tap]) > 0 && len(c.MAC) != 6 {
		return nil, errors.New("the machine does not match its files")
	}
	chain, err := layer.OpenChain(c.Disk, s.files[control.DiskLayers])
	if err != nil {
		return nil, err
	}
	s.disk = layer.NewDisk(chain, s.files.One(control.Top))
	var disks []blk.Config
	for i, d := range c.Disks {
		disks = append(disks, blk.Config{Disk: blk.File(s.wrap(s.files[control.Disks][i])), Size: d.Size, ReadOnly: !d.Writable})
	}
	for _, config := range slices.Insert(disks, 2, blk.Config{Disk: s.disk, Size: c.Disk, BlockSize: layer.BlockSize}) {
		config.BytesPerSecond, config.OpsPerSecond = c.DiskBytes, c.DiskOps
		device, err := blk.New(config)
		if err != nil {
			return nil, err
		}
		devices = append(devices, vmm.Device{Device: device, Slow: true})
	}
	s.vsock = vsock.New()
	socket := &lifeline{Device: s.vsock, cut: func() { s.end(vmm.ErrReset) }}
	devices = append(devices, vmm.Device{Device: socket}, vmm.Device{Device: rng.New()},
		vmm.Device{Device: balloon.New(func(free []byte) { s.machine.Release(free) }), Slow: true})
	for _, tap := range s.files[control.Tap] {
		device, err := net.New(net.Config{Tap: s.wrap(tap), MAC: [6]byte(c.MAC), BytesPerSecond: c.NetworkBytes, PacketsPerSecond: c.NetworkPackets})
		if err != nil {
			return nil, err
		}
		devices = append(devices, vmm.Device{Device: device})
	}
	return devices, nil
}

// wrap makes a file that stays open for good.
func (s *server) wrap(fd int) *os.File {
	f := os.NewFile(uintptr(fd), "")
	s.wrapped = append(s.wrapped, f)
	return f
}
