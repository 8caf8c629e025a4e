// Package vmm runs one Linux guest on KVM: its memory, vCPUs, serial console and
// virtio devices. It boots an ELF kernel directly, with no firmware or PCI, and
// can save a paused guest and restore it in another process.
//
// It opens nothing, so it works inside an empty jail. It trusts its caller and
// the host kernel. It trusts neither the guest nor a kernel file or saved state,
// all of which can only end the machine.
package vmm

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
	"github.com/bulkhead-vm/bulkhead/virtio"
	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

// The limits on a machine.
const (
	MaxCPUs    = 32
	MinMemory  = 2 << 20
	MaxMemory  = 512 << 30
	MaxDevices = lastDeviceIRQ - firstDeviceIRQ + 1
)

// The causes for which a machine ends by itself.
var (
	ErrPanic       = api.ErrGuestPanic
	ErrReset       = api.ErrGuestReset
	ErrTripleFault = api.ErrTripleFault
	ErrExit        = api.ErrKVM
)

// ErrClosed is the cause when Close ended the machine.
var ErrClosed = errors.New("the machine was closed")

// Config describes a machine.
type Config struct {
	// KVM is an open /dev/kvm, which the caller keeps open.
	KVM *os.File
	// CPUs is from 1 to MaxCPUs. Each, and each lane of devices, keeps a
	// thread in a system call, so GOMAXPROCS should exceed their number.
	CPUs int
	// Lanes is how many slow lanes get their thread at once. Others get it with their first device.
	Lanes int
	// Memory is the size of RAM in bytes, a whole number of MiB.
	Memory int64
	// Model is the CPU that a guest which boots is offered. The default is ModelHost.
	Model Model
}

// Device is a virtio device of a machine.
type Device struct {
	virtio.Device
	// Slow marks one that may block, as a disk does. Slow devices have threads apart from
	// the rest: one for each Lane, which is less than MaxDevices.
	Slow bool
	Lane int
	// Failed, if set, is called when the device fails. It must not block.
	Failed func()
}

// Machine is a virtual machine. It starts out paused and empty: call AddDevices,
// then Boot or else MapLayers and Restore, and then Resume. Wait, Console, Devices,
// Share and Release are safe at any time once it has its devices. Call the other methods, and
// those of its Draft and Rebase, from one goroutine at a time.
type Machine struct {
	system         *kvm.System
	vm             *kvm.VM
	memory         *memory
	slots          []virtio.Region  // what KVM has of it
	hostCPU, cpuid []kvm.CPUIDEntry // what this host has, and what the guest is told
	vcpus          []*vcpu
	serial         *serial
	loops          []*virtio.Loop // the fast devices', and then each lane's
	transports     []*virtio.MMIO
	notifiers      *time.Timer // from the first Resume on
	threads        sync.WaitGroup
	cleanup        undo.Stack
	cannotPreFault bool
	loaded         bool // by Boot or Restore

	mu      sync.Mutex
	changed sync.Cond
	paused  bool
	running int   // vCPUs that are not parked
	cause   error // why the machine has ended
	// until is as in RunUntil, or 0 for ever. Changing it needs mu.
	until  atomic.Int64
	expiry *time.Timer
}

// New makes a machine.
func New(c Config) (_ *Machine, err error) {
	switch err := checkMemory(c.Memory); {
	case c.CPUs < 1 || c.CPUs > MaxCPUs:
		return nil, fmt.Errorf("%d vCPUs: use 1 to %d", c.CPUs, MaxCPUs)
	case err != nil:
		return nil, err
	}
	m := &Machine{paused: true}
	m.changed.L = &m.mu
	defer func() {
		if err != nil {
			_ = m.Close() // the first failure is the one to report
		}
	}()

	if m.system, err = kvm.NewSystem(c.KVM); err != nil {
		return nil, err
	}
	if err := CheckKVM(m.system); err != nil {
		return nil, err
	}
	if m.memory, err = newMemory(c.Memory); err != nil {
		return nil, err
	}
	m.cleanup.Close(m.memory)
	if m.vm, err = m.system.CreateVM(); err != nil {
		return nil, err
	}
	m.cleanup.Close(m.vm)
	// Memory comes before the interrupt controllers, whose creation can start a
	// grace period that a change of memory would have to wait out.
	m.slots = m.memory.regions()
	if err := m.setSlots(0); err != nil {
		return nil, err
	}
	if err := m.addChipset(); err != nil {
		return nil, err
	}
	if err := m.addLoops(1 + min(max(c.Lanes, 0), MaxDevices)); err != nil {
		return nil, err
	}
	if err := m.addVCPUs(c.CPUs); err != nil {
		return nil, err
	}
	if m.hostCPU, err = readHostCPU(m.system); err != nil {
		return nil, err
	}
	chosen, err := c.Model.choose(m.hostCPU, underQEMU())
	if err != nil {
		return nil, err
	}
	if err := m.setCPUID(describeCPU(m.hostCPU, chosen)); err != nil {
		return nil, err
	}
	return m, nil
}

func (m *Machine) setSlots(flags kvm.MemoryFlags) error {
	for slot, r := range m.slots {
		if err := m.vm.SetMemory(uint32(slot), uint64(r.Addr), r.Data, flags); err != nil {
			return err
		}
	}
	return nil
}

// Resume lets the guest and its devices run.
func (m *Machine) Resume() {
	for _, loop := range m.loops {
		loop.SetPaused(false)
	}
	m.resumeVCPUs()
	if m.notifiers == nil && m.loaded {
		m.threads.Add(1)
		m.notifiers = time.AfterFunc(notifierDelay, m.addNotifiers)
	}
}

func (m *Machine) resumeVCPUs() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.paused || m.cause != nil {
		return
	}
	m.paused = false
	for _, c := range m.vcpus {
		_ = c.NotifyPaused() // refused until the guest has set up its clock
	}
	m.changed.Broadcast()
}

// Pause stops the guest between instructions, and its devices between requests.
// Its clocks go on.
func (m *Machine) Pause() {
	// The guest runs on while a disk finishes its request.
	for _, loop := range slices.Backward(m.loops) {
		loop.SetPaused(true)
	}
	m.pauseVCPUs()
}

func (m *Machine) pauseVCPUs() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.paused = true
	m.kickAll()
	for m.running > 0 {
		m.changed.Wait()
	}
}

func (m *Machine) isPaused() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.paused
}

// Wait waits until the machine has ended, and returns the cause.
func (m *Machine) Wait() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	for m.cause == nil {
		m.changed.Wait()
	}
	return m.cause
}

// Console returns the last 16 KiB that the guest wrote to its serial port.
func (m *Machine) Console() []byte { return m.serial.tail() }

// Close ends the machine and releases all that it holds.
func (m *Machine) Close() error {
	m.end(ErrClosed)
	for _, loop := range m.loops {
		loop.Stop()
	}
	if m.notifiers != nil && m.notifiers.Stop() {
		m.threads.Done()
	}
	m.threads.Wait()
	m.loops = nil
	return m.cleanup.Run()
}

func (m *Machine) end(cause error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.cause == nil {
		m.cause = cause
		m.kickAll()
		m.changed.Broadcast()
	}
}

func (m *Machine) checkPaused() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.cause == nil && !m.paused {
		return errors.New("the machine is not paused")
	}
	return m.cause
}
