package kvm

import (
	"encoding/binary"
	"errors"

	"golang.org/x/sys/unix"
)

// VCPU is one virtual CPU. Only SetImmediateExit may be called during Run.
type VCPU struct {
	fd        int
	run       []byte // struct kvm_run
	xsaveSize int
}

// Offsets in struct kvm_run.
const (
	runExitReason = 8
	runExitData   = 32
)

// ExitReason is a KVM_EXIT_ number from linux/kvm.h.
type ExitReason uint32

// The exits that a VMM for plain guests must tell apart.
const (
	ExitIO            ExitReason = 2
	ExitMMIO          ExitReason = 6
	ExitShutdown      ExitReason = 8
	ExitFailEntry     ExitReason = 9
	ExitIntr          ExitReason = 10
	ExitInternalError ExitReason = 17
)

// Close releases the vCPU.
func (c *VCPU) Close() error { return errors.Join(unix.Munmap(c.run), unix.Close(c.fd)) }

// Run runs the guest until it needs user space. A signal or SetImmediateExit
// gives ExitIntr, after KVM has finished the instruction behind the last exit.
func (c *VCPU) Run() (ExitReason, error) {
	_, err := ioctl(c.fd, reqRun, 0)
	// EAGAIN: a CPU that was waiting for its start-up IPI has been woken.
	if errors.Is(err, unix.EINTR) || errors.Is(err, unix.EAGAIN) {
		return ExitIntr, nil
	}
	if err != nil {
		return 0, err
	}
	return ExitReason(binary.NativeEndian.Uint32(c.run[runExitReason:])), nil
}

type preFaultMemory struct {
	gpa, size uint64
	_         [48]byte
}

// PreFault maps whole pages for the guest as its reads would, but with no exits. It
// fails before Linux 6.11, and on a host with no second level of page tables.
func (c *VCPU) PreFault(addr, size uint64) error {
	for left := (preFaultMemory{gpa: addr, size: size}); left.size > 0; {
		if err := ioctlOn(c.fd, reqPreFaultMemory, &left); err != nil && !errors.Is(err, unix.EINTR) {
			return err
		}
	}
	return nil
}

// Access is a guest's read or write of a port or of memory that is not RAM.
type Access struct {
	Addr  uint64
	Write bool
	// Data holds what was written, or takes the answer before the next Run.
	Data []byte
	// Width is the size of one element. String I/O moves several.
	Width int
}

// IO describes an ExitIO.
func (c *VCPU) IO() Access {
	const directionOut = 1
	e := c.run[runExitData:]
	width, count := int(e[1]), int(binary.NativeEndian.Uint32(e[4:]))
	return Access{
		Addr:  uint64(binary.NativeEndian.Uint16(e[2:])),
		Write: e[0] == directionOut,
		Data:  c.run[binary.NativeEndian.Uint64(e[8:]):][:width*count],
		Width: width,
	}
}

// MMIO describes an ExitMMIO.
func (c *VCPU) MMIO() Access {
	e := c.run[runExitData:]
	width := int(binary.NativeEndian.Uint32(e[16:]))
	return Access{Addr: binary.NativeEndian.Uint64(e), Write: e[20] != 0, Data: e[8:16][:width], Width: width}
}

// ExitDetail is the suberror of an ExitInternalError, or the hardware's reason
// for an ExitFailEntry.
func (c *VCPU) ExitDetail() uint32 { return binary.NativeEndian.Uint32(c.run[runExitData:]) }
