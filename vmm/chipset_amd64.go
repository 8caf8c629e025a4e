package vmm

import (
	"bytes"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

// The guest's physical map. Saved guests depend on it.
const (
	holeStart  = 3 << 30 // RAM stops here, and goes on at holeEnd
	deviceBase = 0xd000_0000
	ioapicBase = 0xfec0_0000
	lapicBase  = 0xfee0_0000
	tssBase    = 0xfffb_d000
	holeEnd    = 4 << 30

	serialIRQ      = 4
	firstDeviceIRQ = 5
	lastDeviceIRQ  = 23

	serialPort   = 0x3f8
	cmosDataPort = 0x71
	keyboardPort = 0x64
	keyboardBoot = 0xfe // the command that pulses the reset line
)

// CheckKVM names what a machine needs and this host's KVM lacks.
func CheckKVM(system *kvm.System) error {
	for _, need := range []struct {
		cap  kvm.Cap
		name string
	}{
		{kvm.CapIRQChip, "KVM_CAP_IRQCHIP"},
		{kvm.CapIRQFD, "KVM_CAP_IRQFD"},
		{kvm.CapIOEventFD, "KVM_CAP_IOEVENTFD"},
		{kvm.CapImmediateExit, "KVM_CAP_IMMEDIATE_EXIT"},
		{kvm.CapPMUEventFilter, "KVM_CAP_PMU_EVENT_FILTER"},
		// There is no PIT to calibrate any other timer against.
		{kvm.CapTSCDeadlineTimer, "KVM_CAP_TSC_DEADLINE_TIMER"},
	} {
		value, err := system.CheckExtension(need.cap)
		if err != nil {
			return err
		}
		if value == 0 {
			return fmt.Errorf("this host's KVM lacks %s", need.name)
		}
	}
	return nil
}

func (m *Machine) addChipset() error {
	if err := m.vm.SetTSSAddr(tssBase); err != nil {
		return err
	}
	// On AMD, KVM gives a guest four counters whatever its CPUID says.
	if err := m.vm.DenyPMUEvents(); err != nil {
		return err
	}
	if err := m.vm.CreateIRQChip(); err != nil {
		return err
	}
	irq, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return fmt.Errorf("create eventfd: %w", err)
	}
	m.cleanup.Push(func() error { return unix.Close(irq) })
	m.serial = &serial{interrupt: func() {
		_, _ = unix.Write(irq, []byte{1, 0, 0, 0, 0, 0, 0, 0}) // KVM keeps the counter from filling
	}}
	return m.vm.IRQFD(irq, serialIRQ)
}

// servePort returns an error if the access ends the machine.
func (m *Machine) servePort(a kvm.Access) error {
	switch {
	case a.Addr&^7 == serialPort && a.Width == 1:
		m.serial.access(int(a.Addr&7), a.Write, a.Data)
	case a.Addr == keyboardPort && a.Write && a.Data[0] == keyboardBoot:
		return m.resetCause()
	case a.Addr == keyboardPort, a.Addr == cmosDataPort:
		clear(a.Data) // Linux would wait a long time for all ones to change
	default:
		float(a)
	}
	return nil
}

// resetCause tells a panic from a reboot. Both end in a reset, given panic=-1.
func (m *Machine) resetCause() error {
	log := m.Console()
	const marker = "Kernel panic - not syncing: "
	at := bytes.LastIndex(log, []byte(marker))
	if at < 0 {
		return ErrReset
	}
	reason, _, _ := bytes.Cut(log[at+len(marker):], []byte("\r"))
	return fmt.Errorf("%w: %.200q", ErrPanic, reason)
}
