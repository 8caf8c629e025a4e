// Package kvm is a thin, typed layer over the KVM ioctls: one method per
// request, with the names of Documentation/virt/kvm/api.rst. It trusts the
// host kernel and its caller, and holds no policy.
package kvm

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// apiVersion is KVM_API_VERSION, which has been stable since Linux 2.6.22.
const apiVersion = 12

// Cap is a KVM_CAP_ number from linux/kvm.h.
type Cap uintptr

// The capabilities that callers of this package ask about.
const (
	CapIRQChip          Cap = 0
	CapIRQFD            Cap = 32
	CapIOEventFD        Cap = 36
	CapTSCDeadlineTimer Cap = 72
	CapImmediateExit    Cap = 136
	CapPMUEventFilter   Cap = 173
	capXSAVE2           Cap = 208
	CapPreFaultMemory   Cap = 236
)

// System is an open /dev/kvm.
type System struct{ file *os.File }

// NewSystem checks that file is KVM's device. The caller keeps the file open
// while it uses the result.
func NewSystem(file *os.File) (*System, error) {
	s := &System{file: file}
	version, err := ioctl(s.fd(), reqGetAPIVersion, 0)
	if err != nil {
		return nil, err
	}
	if version != apiVersion {
		return nil, fmt.Errorf("KVM has API version %d, not %d", version, apiVersion)
	}
	return s, nil
}

func (s *System) fd() int { return int(s.file.Fd()) }

// CheckExtension returns 0 if KVM lacks c, and otherwise c's value.
func (s *System) CheckExtension(c Cap) (int, error) {
	return ioctl(s.fd(), reqCheckExtension, uintptr(c))
}

// CreateVM makes a machine with no memory and no vCPUs.
func (s *System) CreateVM() (*VM, error) {
	runSize, err := ioctl(s.fd(), reqGetVCPUMmapSize, 0)
	if err != nil {
		return nil, err
	}
	for {
		// Any pending signal fails this call, and the Go runtime sends them freely.
		fd, err := ioctl(s.fd(), reqCreateVM, 0)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil {
			return nil, err
		}
		return &VM{fd: fd, runSize: runSize}, nil
	}
}

// VM is a KVM machine.
type VM struct{ fd, runSize int }

// Close releases the descriptor. The machine ends once its vCPUs are closed too.
func (v *VM) Close() error { return unix.Close(v.fd) }

// CheckExtension is System.CheckExtension for values that depend on the machine.
func (v *VM) CheckExtension(c Cap) (int, error) {
	return ioctl(v.fd, reqCheckExtension, uintptr(c))
}

// MemoryFlags are KVM_MEM_ flags from linux/kvm.h.
type MemoryFlags uint32

// LogDirtyPages has KVM keep a log for DirtyLog.
const LogDirtyPages MemoryFlags = 1

// SetMemory backs guest physical memory at addr with host, which must be
// page-aligned and stay mapped for the machine's life. A later call may change only the flags.
func (v *VM) SetMemory(slot uint32, addr uint64, host []byte, flags MemoryFlags) error {
	return ioctlOn(v.fd, reqSetUserMemoryRegion, &userMemoryRegion{
		slot: slot, flags: flags, guestPhysAddr: addr, memorySize: uint64(len(host)), userspaceAddr: addressOf(host),
	})
}

// DirtyLog overwrites pages, which must have a bit for each page of the slot, with those that
// the guest or KVM has written since the last call. It misses what this process writes.
func (v *VM) DirtyLog(slot uint32, pages []uint64) error {
	return ioctlOn(v.fd, reqGetDirtyLog, &dirtyLog{slot: slot, bitmap: &pages[0]})
}

// CreateIRQChip gives the machine in-kernel interrupt controllers.
func (v *VM) CreateIRQChip() error {
	_, err := ioctl(v.fd, reqCreateIRQChip, 0)
	return err
}

// IRQFD makes each write to eventfd raise an edge on interrupt line gsi.
func (v *VM) IRQFD(eventfd int, gsi uint32) error {
	return ioctlOn(v.fd, reqIRQFD, &irqFD{fd: uint32(eventfd), gsi: gsi})
}

// IOEventFD makes a guest's 32-bit write of value to addr signal eventfd, with
// no exit to user space.
func (v *VM) IOEventFD(eventfd int, addr uint64, value uint32) error {
	const flagDatamatch = 1
	return ioctlOn(v.fd, reqIOEventFD, &ioEventFD{
		datamatch: uint64(value), addr: addr, length: 4, fd: int32(eventfd), flags: flagDatamatch,
	})
}

// CreateVCPU adds the vCPU whose APIC ID is id.
func (v *VM) CreateVCPU(id int) (*VCPU, error) {
	xsaveSize, err := v.XSAVESize()
	if err != nil {
		return nil, err
	}
	fd, err := ioctl(v.fd, reqCreateVCPU, uintptr(id))
	if err != nil {
		return nil, err
	}
	run, err := unix.Mmap(fd, 0, v.runSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("map kvm_run: %w", err), unix.Close(fd))
	}
	return &VCPU{fd: fd, run: run, xsaveSize: xsaveSize}, nil
}

type userMemoryRegion struct {
	slot          uint32
	flags         MemoryFlags
	guestPhysAddr uint64
	memorySize    uint64
	userspaceAddr uint64
}

type dirtyLog struct {
	slot   uint32
	_      uint32
	bitmap *uint64
}

type irqFD struct {
	fd, gsi uint32
	_       [24]byte
}

type ioEventFD struct {
	datamatch, addr uint64
	length          uint32
	fd              int32
	flags           uint32
	_               [36]byte
}
