package virtio

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
)

// From linux/virtio_config.h and linux/virtio_ring.h.
const (
	statusDriverOK   = 4
	statusFeaturesOK = 8
	statusNeedsReset = 0x40

	featureIndirectDesc = 1 << 28
	featureEventIdx     = 1 << 29
	featureVersion1     = 1 << 32

	interruptVring  = 1
	interruptConfig = 2
)

// State is all that a driver has told a transport, and how far each queue has
// got. With guest memory, it is enough to restore one.
type State struct {
	Status           uint32
	DriverFeatures   uint64
	DeviceFeatureSel uint32
	DriverFeatureSel uint32
	QueueSel         uint32
	Interrupts       uint32
	Queues           []QueueState
}

// QueueState is one queue's part of a State.
type QueueState struct {
	Ready               bool
	Size                uint32
	Desc, Avail, Used   Addr
	NextAvail, NextUsed uint16
}

// MMIO is a device on the virtio-mmio transport, version 2.
type MMIO struct {
	loop      *Loop
	mem       *Memory
	device    Device
	desc      Description
	notifyFDs []int
	irqFD     int

	// The interrupt registers are outside the lock, so that a vCPU in its
	// interrupt handler never waits for a slow disk.
	interrupts atomic.Uint32
	counters   counters

	kickMu sync.Mutex
	closed bool // set under both kickMu and loop.mu

	// Under loop.mu.
	state     State
	queues    []*Queue
	failure   error
	onFailure func()
	cleanup   undo.Stack
}

// NewMMIO puts device on a transport served by loop.
func NewMMIO(loop *Loop, mem *Memory, device Device) (_ *MMIO, err error) {
	t := &MMIO{loop: loop, mem: mem, device: device, desc: device.Describe()}
	t.desc.Features |= featureVersion1 | featureEventIdx | featureIndirectDesc
	t.state.Queues = make([]QueueState, len(t.desc.QueueSizes))
	t.queues = make([]*Queue, len(t.desc.QueueSizes))

	loop.mu.Lock()
	defer loop.mu.Unlock()
	defer t.cleanup.OnError(&err)
	if t.irqFD, err = t.eventFD(); err != nil {
		return nil, err
	}
	for i := range t.queues {
		fd, err := t.eventFD()
		if err != nil {
			return nil, err
		}
		forget, err := loop.watch(fd, unix.EPOLLIN, func(uint32) { t.notify(i) })
		if err != nil {
			return nil, err
		}
		t.cleanup.Push(func() error { forget(); return nil })
		t.notifyFDs = append(t.notifyFDs, fd)
	}
	device.Attach(&Link{t})
	return t, nil
}

func (t *MMIO) eventFD() (int, error) {
	fd, err := newEventFD()
	if err == nil {
		t.cleanup.Push(func() error { return unix.Close(fd) })
	}
	return fd, err
}

// NotifyFDs returns an eventfd for each queue. Signalling one stands for a
// write of its index to MMIONotify, so a VMM can register it as an ioeventfd.
func (t *MMIO) NotifyFDs() []int { return slices.Clone(t.notifyFDs) }

// InterruptFD returns the eventfd that the transport signals to interrupt the guest.
func (t *MMIO) InterruptFD() int { return t.irqFD }

// Err returns why the device has failed, or nil if it has not.
func (t *MMIO) Err() error {
	t.loop.mu.Lock()
	defer t.loop.mu.Unlock()
	return t.failure
}

// Close resets the device and releases the eventfds.
func (t *MMIO) Close() error {
	t.loop.mu.Lock()
	defer t.loop.mu.Unlock()
	t.reset()
	t.kickMu.Lock()
	defer t.kickMu.Unlock()
	t.closed = true
	return t.cleanup.Run()
}

func (t *MMIO) kick(queue int) {
	t.kickMu.Lock()
	defer t.kickMu.Unlock()
	if !t.closed {
		signal(t.notifyFDs[queue])
	}
}

func (t *MMIO) notify(queue int) {
	if t.queues[queue] != nil {
		t.counters.notifications.Add(1)
		t.endTurn(t.device.Notify(queue))
	}
}

func (t *MMIO) endTurn(err error) {
	raise := false
	for i, q := range t.queues {
		if q == nil {
			continue
		}
		t.counters.requests.Add(uint64(q.nextUsed - q.published))
		interrupt, more := q.endTurn()
		q.reportWrites(t.desc.ReadsOnly)
		raise = raise || interrupt
		if more {
			signal(t.notifyFDs[i])
		}
	}
	if raise {
		t.interrupt(interruptVring)
	}
	if err != nil {
		t.fail(err)
	}
}

func (t *MMIO) interrupt(cause uint32) {
	t.interrupts.Or(cause)
	t.counters.interrupts.Add(1)
	signal(t.irqFD)
}

func (t *MMIO) fail(err error) {
	clear(t.queues)
	t.device.Reset()
	t.failure = err
	t.noteFailure(err)
	t.state.Status |= statusNeedsReset
	t.interrupt(interruptConfig)
}

func (t *MMIO) reset() {
	clear(t.queues)
	t.device.Reset()
	t.failure = nil
	t.state = State{Queues: make([]QueueState, len(t.queues))}
	t.interrupts.Store(0)
}

func (t *MMIO) featuresAcceptable() bool {
	f := t.state.DriverFeatures
	return f&^t.desc.Features == 0 && f&featureVersion1 != 0
}

// start checks what the driver has set up and begins to serve it.
func (t *MMIO) start() error {
	if t.state.Status&statusFeaturesOK == 0 || !t.featuresAcceptable() {
		return fmt.Errorf("%w: features %#x were not agreed", ErrMalformed, t.state.DriverFeatures)
	}
	for i, s := range t.state.Queues {
		if !s.Ready {
			continue
		}
		q, err := newQueue(t.mem, s, t.desc.QueueSizes[i], t.state.DriverFeatures)
		if err != nil {
			return fmt.Errorf("queue %d: %w", i, err)
		}
		t.queues[i] = q
		signal(t.notifyFDs[i])
	}
	return nil
}

// Save returns the transport's state. Pause the loop and the vCPUs first.
func (t *MMIO) Save() State {
	t.loop.mu.Lock()
	defer t.loop.mu.Unlock()
	s := t.state
	s.Interrupts = t.interrupts.Load()
	s.Queues = slices.Clone(s.Queues)
	for i, q := range t.queues {
		if q != nil {
			s.Queues[i].NextAvail, s.Queues[i].NextUsed = q.nextAvail, q.nextUsed
		}
	}
	return s
}

// Restore gives a new transport a saved state, which is checked as a driver's
// writes are. Notifications and interrupts that were in flight are in no saved
// state, so both are repeated; a spare one is harmless.
func (t *MMIO) Restore(s State) error {
	t.loop.mu.Lock()
	defer t.loop.mu.Unlock()
	if t.closed || t.state.Status != 0 {
		return errors.New("only a new virtio transport can be restored")
	}
	if len(s.Queues) != len(t.queues) {
		return fmt.Errorf("%w: state of %d queues for a device with %d", ErrMalformed, len(s.Queues), len(t.queues))
	}
	t.state = s
	t.state.Queues = slices.Clone(s.Queues)
	if s.Interrupts != 0 {
		t.interrupt(s.Interrupts & (interruptVring | interruptConfig))
	}
	switch {
	case s.Status&statusNeedsReset != 0:
		t.failure = errors.New("the device had failed before it was saved")
		t.noteFailure(t.failure)
	case s.Status&statusDriverOK != 0:
		if err := t.start(); err != nil {
			t.reset()
			return err
		}
	}
	return nil
}
