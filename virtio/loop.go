package virtio

import (
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"
)

const maxEvents = 32

// Loop runs devices. All that a device does happens under its loop's lock, so
// devices need none of their own. Give slow devices a loop apart.
type Loop struct {
	epoll, wake int

	mu       sync.Mutex
	resumed  sync.Cond
	handlers map[int32]func(events uint32)
	lastID   int32
	paused   bool
	stopped  bool
	closed   bool
}

// NewLoop returns a loop with no devices. It is the only caller of
// epoll_create1, so a VMM can make its loops before it enters its filter.
func NewLoop() (*Loop, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create epoll: %w", err)
	}
	l := &Loop{epoll: epoll, handlers: map[int32]func(uint32){}}
	l.resumed.L = &l.mu
	if l.wake, err = newEventFD(); err != nil {
		return nil, errors.Join(err, unix.Close(epoll))
	}
	if _, err := l.watch(l.wake, unix.EPOLLIN, func(uint32) {}); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

// Run serves the devices until Stop.
func (l *Loop) Run() error {
	var room [maxEvents]unix.EpollEvent
	for {
		events, err := l.wait(room[:], -1)
		if err != nil || !l.dispatch(events) {
			return err
		}
	}
}

// Step is one round of Run that does not wait for events. It reports whether
// there were any. It lets a test drive devices from its own goroutine.
func (l *Loop) Step() (busy bool, err error) {
	var room [maxEvents]unix.EpollEvent
	events, err := l.wait(room[:], 0)
	return len(events) > 0 && l.dispatch(events), err
}

func (l *Loop) wait(room []unix.EpollEvent, milliseconds int) ([]unix.EpollEvent, error) {
	for {
		n, err := unix.EpollWait(l.epoll, room, milliseconds)
		if err == nil {
			return room[:n], nil
		}
		if !errors.Is(err, unix.EINTR) {
			return nil, fmt.Errorf("wait for device events: %w", err)
		}
	}
}

func (l *Loop) dispatch(events []unix.EpollEvent) (goOn bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.paused && !l.stopped {
		l.resumed.Wait()
	}
	if l.stopped {
		return false
	}
	for _, e := range events {
		// Events carry an ID, not a descriptor, which might be reused by now.
		if handle := l.handlers[e.Fd]; handle != nil {
			handle(e.Events)
		}
	}
	return true
}

// SetPaused stops or restarts the devices. Once paused, no request is half
// done and no device touches guest memory.
func (l *Loop) SetPaused(paused bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.paused = paused
	l.resumed.Broadcast()
}

// Stop makes Run return.
func (l *Loop) Stop() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.stopped {
		l.stopped = true
		l.resumed.Broadcast()
		signal(l.wake)
	}
}

// Close releases the loop, once Run has returned and its devices are closed.
func (l *Loop) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return nil
	}
	l.stopped, l.closed = true, true
	return errors.Join(unix.Close(l.wake), unix.Close(l.epoll))
}

// watch calls handle on each edge of events on fd. The caller holds l.mu.
func (l *Loop) watch(fd int, events uint32, handle func(uint32)) (forget func(), err error) {
	id := l.lastID + 1
	for l.handlers[id] != nil {
		id++
	}
	event := unix.EpollEvent{Events: events | unix.EPOLLET, Fd: id}
	if err := unix.EpollCtl(l.epoll, unix.EPOLL_CTL_ADD, fd, &event); err != nil {
		return nil, fmt.Errorf("watch descriptor: %w", err)
	}
	l.lastID, l.handlers[id] = id, handle
	return func() {
		delete(l.handlers, id)
		_ = unix.EpollCtl(l.epoll, unix.EPOLL_CTL_DEL, fd, nil) // fails only if fd is gone already
	}, nil
}

func newEventFD() (int, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return -1, fmt.Errorf("create eventfd: %w", err)
	}
	return fd, nil
}

// signal wakes an eventfd's watcher. Edge-triggered epoll reports each write,
// so the counter is never read; it would take 2^64 writes to fail.
func signal(eventfd int) {
	one := [8]byte{1}
	_, _ = unix.Write(eventfd, one[:])
}
