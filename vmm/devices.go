package vmm

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/virtio"
	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

const (
	deviceStride = 0x1000
	// notifierDelay is long enough for a restored guest to start its first command.
	notifierDelay = 10 * time.Millisecond
)

func deviceAddr(index int) uint64 { return deviceBase + uint64(index)*deviceStride }

// addLoops makes sure that there are count.
func (m *Machine) addLoops(count int) error {
	for len(m.loops) < count {
		loop, err := virtio.NewLoop()
		if err != nil {
			return err
		}
		m.cleanup.Close(loop)
		m.loops = append(m.loops, loop)
		loop.SetPaused(true)
		m.threads.Go(func() {
			if err := loop.Run(); err != nil {
				m.end(err)
			}
		})
	}
	return nil
}

// AddDevices gives a new machine devices, which the guest sees in the order that they
// were added. A machine to be restored needs the same kinds as the one that was saved.
// After an error, close the machine.
func (m *Machine) AddDevices(devices ...Device) error {
	switch err, n := m.checkPaused(), len(m.transports)+len(devices); {
	case err != nil:
		return err
	case m.loaded:
		return errors.New("a machine that has a guest takes no more devices")
	case n > MaxDevices:
		return fmt.Errorf("%d devices: the limit is %d", n, MaxDevices)
	}
	memory := virtio.NewMemory(m.memory.regions()...)
	memory.Written = m.memory.noteWrite
	for _, d := range devices {
		i := len(m.transports)
		loop, err := m.loopFor(d)
		if err != nil {
			return err
		}
		t, err := virtio.NewMMIO(loop, memory, d.Device)
		if err != nil {
			return err
		}
		m.cleanup.Close(t)
		t.OnFailure(d.Failed)
		m.transports = append(m.transports, t)
		if err := m.vm.IRQFD(t.InterruptFD(), uint32(firstDeviceIRQ+i)); err != nil {
			return err
		}
	}
	return nil
}

func (m *Machine) loopFor(d Device) (*virtio.Loop, error) {
	if !d.Slow {
		return m.loops[0], nil
	}
	if d.Lane < 0 || d.Lane >= MaxDevices {
		return nil, fmt.Errorf("lane %d: use 0 to %d", d.Lane, MaxDevices-1)
	}
	if err := m.addLoops(d.Lane + 2); err != nil {
		return nil, err
	}
	return m.loops[d.Lane+1], nil
}

// addNotifiers lets the guest notify its queues with no exit to this process. KVM waits out a
// grace period for each, so that is done while the guest runs.
func (m *Machine) addNotifiers() {
	defer m.threads.Done()
	for i, t := range m.transports {
		for queue, fd := range t.NotifyFDs() {
			_ = m.vm.IOEventFD(fd, deviceAddr(i)+virtio.MMIONotify, uint32(queue)) // without it serveMMIO does the same
		}
	}
}

// Devices returns what each device has done, in the order that they were added.
func (m *Machine) Devices() []virtio.Counters {
	all := make([]virtio.Counters, len(m.transports))
	for i, t := range m.transports {
		all[i] = t.Counters()
	}
	return all
}

// deviceArguments is how the kernel's command line announces the devices.
func (m *Machine) deviceArguments() string {
	var b strings.Builder
	for i := range m.transports {
		fmt.Fprintf(&b, "virtio_mmio.device=%d@%#x:%d ", virtio.MMIOSize, deviceAddr(i), firstDeviceIRQ+i)
	}
	return b.String()
}

func (m *Machine) serveMMIO(a kvm.Access) {
	index, offset := (a.Addr-deviceBase)/deviceStride, a.Addr%deviceStride
	switch {
	case a.Addr < deviceBase || index >= uint64(len(m.transports)):
		float(a)
	case a.Write:
		m.transports[index].Write(offset, a.Data)
	default:
		m.transports[index].Read(offset, a.Data)
	}
}

// float answers an access that no device claims, as an empty bus does.
func float(a kvm.Access) {
	for i := range a.Data {
		a.Data[i] = 0xff
	}
}
