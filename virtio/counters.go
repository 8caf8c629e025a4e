package virtio

import "sync/atomic"

// Counters says what a device has done since its transport was made.
type Counters struct {
	// Notifications counts the turns that its queues were given, Requests the chains
	// that it returned, and Interrupts those that it raised.
	Notifications, Requests, Interrupts uint64
	// Failures counts the errors that stopped it and those that it reported, and
	// LastFailure is the latest. Both outlast a reset.
	Failures    uint64
	LastFailure error
}

// counters is outside the loop's lock, so that reading it never waits for a slow disk.
type counters struct {
	notifications, requests, interrupts, failures atomic.Uint64
	lastFailure                                   atomic.Pointer[error]
}

// Counters may be called at any time, and does not block.
func (t *MMIO) Counters() Counters {
	c := &t.counters
	now := Counters{Notifications: c.notifications.Load(), Requests: c.requests.Load(), Interrupts: c.interrupts.Load(), Failures: c.failures.Load()}
	if last := c.lastFailure.Load(); last != nil {
		now.LastFailure = *last
	}
	return now
}

// OnFailure has f called, under the loop's lock, each time that the device fails.
func (t *MMIO) OnFailure(f func()) {
	t.loop.mu.Lock()
	defer t.loop.mu.Unlock()
	t.onFailure = f
}

// Report counts an error of the host's, after which the device goes on.
func (l *Link) Report(err error) { l.t.noteFailure(err) }

// noteFailure needs the loop's lock.
func (t *MMIO) noteFailure(err error) {
	t.counters.lastFailure.Store(&err)
	t.counters.failures.Add(1)
	if t.onFailure != nil {
		t.onFailure()
	}
}
