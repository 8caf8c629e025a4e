package vmm

import (
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/sys/boottime"
)

// RunUntil has the vCPUs stand still from a time on the host's CLOCK_BOOTTIME, until a call gives a later
// one. That holds even if this process was frozen at the time, since a freeze takes each vCPU out of the guest.
func (m *Machine) RunUntil(until time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if int64(until) <= m.until.Load() {
		return
	}
	m.until.Store(int64(until))
	if m.expiry != nil {
		m.expiry.Stop()
	}
	m.expiry = time.AfterFunc(until-boottime.Now(), m.expire)
	m.changed.Broadcast()
}

func (m *Machine) expire() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if left := time.Duration(m.until.Load()) - boottime.Now(); left > 0 {
		m.expiry.Reset(left)
		return
	}
	m.kickAll()
}

func (m *Machine) hasLapsed() bool {
	until := m.until.Load()
	return until != 0 && int64(boottime.Now()) >= until
}
