package daemon

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
)

const (
	// A guest is at work while it takes over one part in busyShare of a CPU.
	busyShare = 100
	// looksPerIdle is how often it is looked at in the time that makes it idle, and
	// longestLook the most time between two looks.
	looksPerIdle = 4
	longestLook  = 15 * time.Second
)

// activity is what a guest had used at some time.
type activity struct {
	at    time.Time
	pid   int
	cpu   time.Duration
	bytes uint64
}

// nextLook returns when to see whether the guest is at work, or zero for never.
func (b *sandbox) nextLook() time.Time {
	idle := b.server.config.Idle
	if idle == 0 {
		return time.Time{}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.activity.at.Add(min(idle/looksPerIdle, longestLook))
}

// look counts it as use if the guest has computed or used its network since the last look.
func (b *sandbox) look() {
	now := activity{at: time.Now()}
	if info := b.Info(); info.State == bulkhead.Running {
		// This is the id of a process's CPU clock, as clock_getcpuclockid(3) makes it. It needs no cgroup.
		var cpu unix.Timespec
		_ = unix.ClockGettime(int32(^info.PID<<3|2), &cpu) // it may just have ended
		traffic := b.Traffic()
		now.pid, now.cpu, now.bytes = info.PID, time.Duration(cpu.Nano()), traffic.BytesSent+traffic.BytesReceived
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	last := b.activity
	b.activity = now
	if now.pid == last.pid && (now.cpu-last.cpu > now.at.Sub(last.at)/busyShare || now.bytes != last.bytes) {
		b.lastUsed = now.at
	}
}

// idleSince returns when the sandbox was last used, which is now if it is in use.
func (b *sandbox) idleSince() time.Time {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.users > 0 {
		return time.Now()
	}
	return b.lastUsed
}

func (b *sandbox) isIdle() bool {
	idle := b.server.config.Idle
	return idle != 0 && b.State() == bulkhead.Running && passed(b.idleSince().Add(idle))
}

func (b *sandbox) touch(users int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.users, b.lastUsed = b.users+users, time.Now()
}
