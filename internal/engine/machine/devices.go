package machine

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

// maxAlarms bounds what a guest that keeps breaking its devices can add to the log.
const maxAlarms = 16

// alarmPause bounds what it can cost the engine.
const alarmPause = 100 * time.Millisecond

// Console returns the end of the guest's console, as it was written.
func (m *Machine) Console() ([]byte, error) {
	reply, err := m.call(&control.Message{Op: control.OpConsole}, m.snapshotTimeout())
	if err != nil {
		return nil, err
	}
	return reply.Blob[max(len(reply.Blob)-vmm.ConsoleSize, 0):], nil
}

// Devices returns each device's counters, with their text made safe to print.
func (m *Machine) Devices() ([]control.Device, error) {
	if m.version < control.VersionDevices {
		return nil, fmt.Errorf("its VMM is of an earlier release, and has no counters; suspend and resume it: %w", errors.ErrUnsupported)
	}
	reply, err := m.call(&control.Message{Op: control.OpDevices}, m.snapshotTimeout())
	if err != nil {
		return nil, err
	}
	devices := reply.Devices[:min(len(reply.Devices), vmm.MaxDevices)]
	for i := range devices {
		d := &devices[i]
		d.Name, d.LastFailure = protocol.Printable(d.Name), protocol.Printable(d.LastFailure)
	}
	return devices, nil
}

// callWithAlarm makes a request that gives the VMM an alarm, and follows it from then on.
func (m *Machine) callWithAlarm(request *control.Message, timeout time.Duration) (*control.Message, error) {
	alarm, theirs, err := socketPair()
	if err != nil {
		return nil, err
	}
	m.cleanup.Close(alarm)
	request.Files[control.Alarm] = []int{theirs}
	reply, err := m.call(request, timeout)
	_ = unix.Close(theirs)
	if err == nil {
		go m.followAlarm(alarm)
	}
	return reply, err
}

// Held reports whether one of the guest's disks waits for room on the host.
func (m *Machine) Held() bool { return m.held.Load() && m.Err() == nil }

func (m *Machine) followAlarm(alarm *os.File) {
	var logged [vmm.MaxDevices]uint64
	for rings, left := make([]byte, 256), maxAlarms; ; time.Sleep(alarmPause) {
		if _, err := alarm.Read(rings); err != nil {
			return
		}
		devices, err := m.Devices()
		if err != nil {
			return // the VMM has ended, which is reported in its own right
		}
		held := false
		for i, d := range devices {
			if d.Failures > logged[i] && left > 0 {
				m.host.Logger.Warn("a device failed", "sandbox", m.hostname, "device", d.Name, "failures", d.Failures, "error", d.LastFailure)
				left--
				if left == 0 {
					m.host.Logger.Warn("devices keep failing, and from now on are only counted", "sandbox", m.hostname)
				}
			}
			logged[i], held = d.Failures, held || d.Held
		}
		if m.held.Swap(held) != held && m.host.Held != nil {
			m.host.Held(m.hostname, held)
		}
		if endSync := m.onHold.Load(); held && endSync != nil {
			(*endSync)()
		}
	}
}
