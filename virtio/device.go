package virtio

import (
	"fmt"
	"os"
)

// Device is a virtio device, apart from its transport. Its methods are called
// under its loop's lock.
type Device interface {
	// Describe returns what never changes about the device.
	Describe() Description
	// Attach is called once, before anything but Describe.
	Attach(link *Link)
	// Notify says that a running queue may hold new chains. It is also called
	// for each queue when a driver starts the device, and after a restore. An
	// error fails the device until its driver resets it.
	Notify(queue int) error
	// Reset drops all that belongs to the current driver.
	Reset()
}

// Description is what a driver learns by probing.
type Description struct {
	// ID is a VIRTIO_ID_ number from linux/virtio_ids.h.
	ID uint32
	// Features holds the device's own bits. The transport adds its own.
	Features uint64
	// QueueSizes holds each queue's largest size, a power of two. It is also
	// the most descriptors that a chain may have.
	QueueSizes []uint16
	// Config is the read-only configuration space.
	Config []byte
	// ReadsOnly promises that the device writes to no chain, not even to a writable part.
	ReadsOnly bool
}

// Link is a device's hold on its transport. Kick and Do may be called from
// anywhere; the rest only under the loop's lock.
type Link struct{ t *MMIO }

// Queue returns a queue, or nil unless the driver has it running.
func (l *Link) Queue(index int) *Queue { return l.t.queues[index] }

// Features returns the bits that the driver accepted.
func (l *Link) Features() uint64 { return l.t.state.DriverFeatures }

// Kick has Notify called for a queue soon, as if the driver had asked.
func (l *Link) Kick(queue int) { l.t.kick(queue) }

// Do runs f under the loop's lock. The loop may be paused, so f must leave the
// queues alone and Kick instead.
func (l *Link) Do(f func()) {
	l.t.loop.mu.Lock()
	defer l.t.loop.mu.Unlock()
	f()
}

// Watch calls handle, as Notify is called, on each edge of the epoll events on
// fd. Call forget before closing fd. A failed or closed device is refused.
func (l *Link) Watch(fd int, events uint32, handle func(events uint32) error) (forget func(), err error) {
	if l.t.closed {
		return nil, fmt.Errorf("virtio device: %w", os.ErrClosed)
	}
	if l.t.failure != nil {
		return nil, fmt.Errorf("virtio device has failed: %w", l.t.failure)
	}
	return l.t.loop.watch(fd, events, func(got uint32) { l.t.endTurn(handle(got)) })
}
