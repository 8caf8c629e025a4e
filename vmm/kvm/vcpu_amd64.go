package kvm

import (
	"errors"
	"fmt"
)

func get[T any](c *VCPU, req request) (value T, err error) {
	err = ioctlOn(c.fd, req, &value)
	return value, err
}

// Regs reads the general registers.
func (c *VCPU) Regs() (Regs, error) { return get[Regs](c, reqGetRegs) }

// SetRegs writes the general registers.
func (c *VCPU) SetRegs(v Regs) error { return ioctlOn(c.fd, reqSetRegs, &v) }

// Sregs reads the segment and control registers.
func (c *VCPU) Sregs() (Sregs, error) { return get[Sregs](c, reqGetSregs) }

// SetSregs writes the segment and control registers.
func (c *VCPU) SetSregs(v Sregs) error { return ioctlOn(c.fd, reqSetSregs, &v) }

// LAPIC reads the local APIC.
func (c *VCPU) LAPIC() (LAPIC, error) { return get[LAPIC](c, reqGetLAPIC) }

// SetLAPIC writes the local APIC.
func (c *VCPU) SetLAPIC(v LAPIC) error { return ioctlOn(c.fd, reqSetLAPIC, &v) }

// Events reads pending exceptions and interrupts.
func (c *VCPU) Events() (Events, error) { return get[Events](c, reqGetVCPUEvents) }

// SetEvents writes pending exceptions and interrupts.
func (c *VCPU) SetEvents(v Events) error { return ioctlOn(c.fd, reqSetVCPUEvents, &v) }

// DebugRegs reads the debug registers.
func (c *VCPU) DebugRegs() (DebugRegs, error) { return get[DebugRegs](c, reqGetDebugRegs) }

// SetDebugRegs writes the debug registers.
func (c *VCPU) SetDebugRegs(v DebugRegs) error { return ioctlOn(c.fd, reqSetDebugRegs, &v) }

// XCRs reads the extended control registers.
func (c *VCPU) XCRs() (XCRs, error) { return get[XCRs](c, reqGetXCRs) }

// SetXCRs writes the extended control registers.
func (c *VCPU) SetXCRs(v XCRs) error { return ioctlOn(c.fd, reqSetXCRs, &v) }

// MPState reads whether the vCPU runs, halts or waits to be started.
func (c *VCPU) MPState() (uint32, error) { return get[uint32](c, reqGetMPState) }

// SetMPState sets whether the vCPU runs, halts or waits to be started.
func (c *VCPU) SetMPState(v uint32) error { return ioctlOn(c.fd, reqSetMPState, &v) }

// SetCPUID sets what the CPUID instruction returns. It must precede Run.
func (c *VCPU) SetCPUID(entries []CPUIDEntry) error {
	if len(entries) > MaxCPUIDEntries {
		return fmt.Errorf("%d CPUID entries; KVM takes %d", len(entries), MaxCPUIDEntries)
	}
	t := &cpuidTable{}
	t.count = uint32(copy(t.entries[:], entries))
	return ioctlOn(c.fd, reqSetCPUID2, t)
}

// GetMSRs fills in the Data of msrs, in order, and returns how many it read.
// KVM stops at the first MSR that it refuses, which is not an error.
func (c *VCPU) GetMSRs(msrs []MSR) (int, error) {
	t := &msrTable{}
	t.count = uint32(copy(t.entries[:], msrs))
	n, err := ioctlWith(c.fd, reqGetMSRs, t)
	copy(msrs, t.entries[:n])
	return n, err
}

// SetMSRs writes msrs, in order, and returns how many it wrote, as GetMSRs does.
func (c *VCPU) SetMSRs(msrs []MSR) (int, error) {
	t := &msrTable{}
	t.count = uint32(copy(t.entries[:], msrs))
	return ioctlWith(c.fd, reqSetMSRs, t)
}

// xsaveLegacySize is the size of struct kvm_xsave without its flexible array.
const xsaveLegacySize = 4096

// XSAVESize returns the size of the buffers that XSAVE and SetXSAVE need.
func (v *VM) XSAVESize() (int, error) {
	size, err := v.CheckExtension(capXSAVE2)
	return max(size, xsaveLegacySize), err
}

var errShortXSAVE = errors.New("the XSAVE buffer is shorter than VM.XSAVESize")

// XSAVE reads the floating-point and vector state into area.
func (c *VCPU) XSAVE(area []byte) error {
	if len(area) < c.xsaveSize {
		return errShortXSAVE
	}
	if c.xsaveSize > xsaveLegacySize {
		return ioctlOn(c.fd, reqGetXSAVE2, &area[0])
	}
	return ioctlOn(c.fd, reqGetXSAVE, &area[0])
}

// SetXSAVE writes the floating-point and vector state.
func (c *VCPU) SetXSAVE(area []byte) error {
	if len(area) < c.xsaveSize {
		return errShortXSAVE
	}
	return ioctlOn(c.fd, reqSetXSAVE, &area[0])
}

// TSCKHz returns the frequency of the guest's time-stamp counter.
func (c *VCPU) TSCKHz() (uint32, error) {
	khz, err := ioctl(c.fd, reqGetTSCKHz, 0)
	return uint32(khz), err
}

// SetTSCKHz scales the guest's time-stamp counter.
func (c *VCPU) SetTSCKHz(khz uint32) error {
	_, err := ioctl(c.fd, reqSetTSCKHz, uintptr(khz))
	return err
}

// NotifyPaused tells the guest's watchdogs that a gap in time was the host's
// doing. It fails with EINVAL until the guest has turned kvmclock on.
func (c *VCPU) NotifyPaused() error {
	_, err := ioctl(c.fd, reqKVMClockCtrl, 0)
	return err
}
