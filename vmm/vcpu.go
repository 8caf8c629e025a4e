package vmm

import (
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

type vcpu struct {
	*kvm.VCPU
	id int

	// Under Machine.mu.
	thread int // while it is not parked; otherwise 0
}

func (m *Machine) addVCPUs(count int) error {
	for id := range count {
		raw, err := m.vm.CreateVCPU(id)
		if err != nil {
			return err
		}
		m.cleanup.Close(raw)
		m.vcpus = append(m.vcpus, &vcpu{VCPU: raw, id: id})
	}
	for _, c := range m.vcpus {
		m.threads.Go(func() { m.serveVCPU(c) })
	}
	return nil
}

// kickAll takes every vCPU out of the guest. The caller holds m.mu.
func (m *Machine) kickAll() {
	for _, c := range m.vcpus {
		if c.thread != 0 {
			c.SetImmediateExit(true)
			// The Go runtime handles SIGURG, and expects spurious ones.
			_ = unix.Tgkill(unix.Getpid(), c.thread, unix.SIGURG) // the thread cannot end while m.mu is held
		}
	}
}

func (m *Machine) serveVCPU(c *vcpu) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	thread := unix.Gettid()

	m.mu.Lock()
	defer m.mu.Unlock()
	for m.cause == nil {
		if m.paused || m.hasLapsed() {
			m.changed.Wait()
			continue
		}
		c.SetImmediateExit(false)
		c.thread = thread
		m.running++
		m.mu.Unlock()
		if err := m.runUntilSignal(c); err != nil {
			m.end(err)
		}
		m.mu.Lock()
		c.thread = 0
		m.running--
		if m.paused {
			m.changed.Broadcast()
		}
	}
}

// runUntilSignal returns only from ExitIntr, since an access is not complete,
// and so cannot be saved, until KVM_RUN has been entered again.
func (m *Machine) runUntilSignal(c *vcpu) error {
	for {
		if m.hasLapsed() {
			c.SetImmediateExit(true)
		}
		reason, err := c.Run()
		if err != nil {
			return fmt.Errorf("%w: vCPU %d: %w", ErrExit, c.id, err)
		}
		switch reason {
		case kvm.ExitIntr:
			return nil
		case kvm.ExitMMIO:
			m.serveMMIO(c.MMIO())
		case kvm.ExitIO:
			if err := m.servePort(c.IO()); err != nil {
				return err
			}
		case kvm.ExitShutdown:
			return fmt.Errorf("%w on vCPU %d", ErrTripleFault, c.id)
		case kvm.ExitFailEntry:
			return fmt.Errorf("%w: KVM_EXIT_FAIL_ENTRY, reason %#x, on vCPU %d", ErrExit, c.ExitDetail(), c.id)
		case kvm.ExitInternalError:
			return fmt.Errorf("%w: KVM_EXIT_INTERNAL_ERROR, suberror %d, on vCPU %d", ErrExit, c.ExitDetail(), c.id)
		default:
			return fmt.Errorf("%w: unknown exit %d on vCPU %d", ErrExit, reason, c.id)
		}
	}
}
