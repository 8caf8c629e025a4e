package kvm

import "slices"

// SupportedCPUID returns the CPUID leaves that KVM can offer on this host.
func (s *System) SupportedCPUID() ([]CPUIDEntry, error) {
	t := &cpuidTable{count: MaxCPUIDEntries}
	if err := ioctlOn(s.fd(), reqGetSupportedCPUID, t); err != nil {
		return nil, err
	}
	return slices.Clone(t.entries[:t.count]), nil
}

// SetTSSAddr gives Intel hosts the three pages they need to run real mode.
func (v *VM) SetTSSAddr(addr uint32) error {
	_, err := ioctl(v.fd, reqSetTSSAddr, uintptr(addr))
	return err
}

// DenyPMUEvents keeps the guest's performance counters from reaching the host's.
func (v *VM) DenyPMUEvents() error { return ioctlOn(v.fd, reqSetPMUEventFilter, &pmuEventFilter{}) }

// IRQChip reads the state of one in-kernel chip.
func (v *VM) IRQChip(id uint8) (chip IRQChip, err error) {
	chip[0] = id
	err = ioctlOn(v.fd, reqGetIRQChip, &chip)
	return chip, err
}

// SetIRQChip writes the state of the chip that it was read from.
func (v *VM) SetIRQChip(chip IRQChip) error { return ioctlOn(v.fd, reqSetIRQChip, &chip) }

// Clock reads kvmclock, in nanoseconds.
func (v *VM) Clock() (uint64, error) {
	var data clockData
	err := ioctlOn(v.fd, reqGetClock, &data)
	return data.clock, err
}

// SetClock sets kvmclock.
func (v *VM) SetClock(ns uint64) error { return ioctlOn(v.fd, reqSetClock, &clockData{clock: ns}) }
