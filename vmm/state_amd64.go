package vmm

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/bulkhead-vm/bulkhead/virtio"
	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

// xstateBVOffset is where an XSAVE area says which components it holds.
const xstateBVOffset = 512

// state is all of a machine but its memory. state_unsafe.go encodes it.
type state struct {
	memory     int64
	cpuid      []kvm.CPUIDEntry
	tscKHz     uint32
	clock      uint64
	chips      [kvm.IRQChips]kvm.IRQChip
	serial     serialState
	vcpus      []vcpuState
	transports []virtio.State
}

type vcpuState struct {
	mpState uint32
	regs    kvm.Regs
	sregs   kvm.Sregs
	xsave   []byte
	xcrs    kvm.XCRs
	debug   kvm.DebugRegs
	lapic   kvm.LAPIC
	msrs    []kvm.MSR
	events  kvm.Events
}

// Save returns all of a paused machine but its memory and what its devices keep
// beyond their transports. Call it before a Draft's Finish, since KVM may write to memory.
func (m *Machine) Save() (_ []byte, err error) {
	if err := m.checkPaused(); err != nil {
		return nil, err
	}
	s := &state{memory: m.memory.size(), cpuid: m.cpuid, serial: m.serial.save(), vcpus: make([]vcpuState, len(m.vcpus))}
	xsaveSize, err := m.vm.XSAVESize()
	if err != nil {
		return nil, err
	}
	for i, c := range m.vcpus {
		if s.vcpus[i], err = c.save(xsaveSize, xsaveComponents(m.cpuid)); err != nil {
			return nil, fmt.Errorf("save vCPU %d: %w", i, err)
		}
	}
	for i := range s.chips {
		if s.chips[i], err = m.vm.IRQChip(uint8(i)); err != nil {
			return nil, err
		}
	}
	for _, t := range m.transports {
		s.transports = append(s.transports, t.Save())
	}
	if s.tscKHz, err = m.vcpus[0].TSCKHz(); err != nil {
		return nil, err
	}
	if s.clock, err = m.vm.Clock(); err != nil {
		return nil, err
	}
	return s.encode(), nil
}

// Restore gives a new machine, made from a like Config and devices, what Save returned. Call
// MapLayers first. The guest's clocks go on from where they were saved.
func (m *Machine) Restore(saved []byte) error {
	if err := m.checkPaused(); err != nil {
		return err
	}
	s, err := decodeState(saved)
	if err != nil {
		return err
	}
	if s.memory != m.memory.size() || len(s.vcpus) != len(m.vcpus) || len(s.transports) != len(m.transports) {
		return fmt.Errorf("saved state is %w: it is of a machine with %d MiB, %d vCPUs and %d devices",
			ErrCorrupt, s.memory>>20, len(s.vcpus), len(s.transports))
	}
	if !slices.Equal(s.cpuid, m.cpuid) {
		if err := checkCPUID(s.cpuid, m.hostCPU); err != nil {
			return err
		}
		if err := m.setCPUID(s.cpuid); err != nil {
			return err
		}
	}
	m.loaded = true
	xsaveSize, err := m.vm.XSAVESize()
	if err != nil {
		return err
	}
	for i, c := range m.vcpus {
		if err := c.matchTSC(s.tscKHz); err != nil {
			return err
		}
		if i == 0 {
			if err := c.unsettleTSC(s.vcpus[0].msrs); err != nil {
				return err
			}
		}
		if err := c.restore(&s.vcpus[i], xsaveSize); err != nil {
			return fmt.Errorf("restore vCPU %d: %w", i, err)
		}
	}
	for _, chip := range s.chips {
		if err := m.vm.SetIRQChip(chip); err != nil {
			return err
		}
	}
	if err := m.vm.SetClock(s.clock); err != nil {
		return err
	}
	// Devices come last, since they may raise interrupts.
	m.serial.restore(s.serial)
	for i, t := range m.transports {
		if err := t.Restore(s.transports[i]); err != nil {
			return fmt.Errorf("restore device %d: %w", i, err)
		}
	}
	return nil
}

func (c *vcpu) save(xsaveSize int, components uint64) (s vcpuState, err error) {
	s.xsave = make([]byte, xsaveSize)
	// Reading the MP state delivers a pending INIT or SIPI, which changes the rest.
	read(&err, &s.mpState, c.MPState)
	read(&err, &s.regs, c.Regs)
	read(&err, &s.sregs, c.Sregs)
	read(&err, &s.xcrs, c.XCRs)
	read(&err, &s.debug, c.DebugRegs)
	read(&err, &s.lapic, c.LAPIC)
	read(&err, &s.msrs, c.saveMSRs)
	read(&err, &s.events, c.Events)
	write(&err, s.xsave, c.XSAVE)
	// Some kernels mark the host's components too, which a lesser host would refuse.
	present := s.xsave[xstateBVOffset:]
	binary.LittleEndian.PutUint64(present, binary.LittleEndian.Uint64(present)&components)
	return s, err
}

func (c *vcpu) restore(s *vcpuState, xsaveSize int) (err error) {
	// The order is KVM's: registers clear pending exceptions, the APIC needs its
	// base from the special registers, and the deadline needs the APIC's mode.
	write(&err, s.mpState, c.SetMPState)
	write(&err, s.regs, c.SetRegs)
	write(&err, s.sregs, c.SetSregs)
	write(&err, slices.Concat(s.xsave, make([]byte, max(xsaveSize-len(s.xsave), 0))), c.SetXSAVE)
	write(&err, s.xcrs, c.SetXCRs)
	write(&err, s.debug, c.SetDebugRegs)
	write(&err, s.lapic, c.SetLAPIC)
	write(&err, s.msrs, c.restoreMSRs)
	write(&err, s.events, c.SetEvents)
	return err
}

// read and write take one step of a sequence, unless an earlier one has failed.
func read[T any](err *error, into *T, get func() (T, error)) {
	if *err == nil {
		*into, *err = get()
	}
}

func write[T any](err *error, value T, set func(T) error) {
	if *err == nil {
		*err = set(value)
	}
}

// unsettleTSC sets the TSC far from its saved value. KVM takes a write within a second
// of the TSC to mean "keep the vCPUs in step", and drops it. Before Linux 6.7 it does
// so with the first write too, which would lose the TSC of a guest that was saved young.
func (c *vcpu) unsettleTSC(saved []kvm.MSR) error {
	if len(saved) == 0 {
		return nil
	}
	return c.setMSRs([]kvm.MSR{{Index: msrTSC, Data: saved[0].Data + 1<<44}})
}

func (c *vcpu) matchTSC(saved uint32) error {
	own, err := c.TSCKHz()
	if err != nil {
		return err
	}
	// One CPU's measured speed varies from boot to boot. kvmclock absorbs that.
	if max(own, saved)-min(own, saved) <= own/100 {
		return nil
	}
	if err := c.SetTSCKHz(saved); err != nil {
		return fmt.Errorf("%w: its TSC runs at %d kHz and cannot be scaled to %d kHz: %w", ErrCPU, own, saved, err)
	}
	return nil
}
