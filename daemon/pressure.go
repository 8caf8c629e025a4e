package daemon

import (
	"slices"
	"time"

	"github.com/bulkhead-vm/bulkhead"
)

const (
	pressureEvery = 250 * time.Millisecond
	// Below this pressure, what was suspended to relieve it is resumed.
	easedPressure = 0.6
	causePressure = "memory pressure"
)

// relievePressure suspends the idlest sandboxes while memory is short, so that the kernel
// need kill none. It resumes them once there is room, since they may have been at work.
func (s *Server) relievePressure() {
	var squeezed []*sandbox
	var calm time.Time // nothing is resumed before it
	for {
		select {
		case <-s.stopping.Done():
			return
		case <-time.After(pressureEvery):
		}
		squeezed = slices.DeleteFunc(squeezed, func(b *sandbox) bool { return b.State() != bulkhead.Suspended })
		switch pressure := s.engine.MemoryPressure(); {
		case pressure >= 1:
			squeezed = append(squeezed, s.squeeze()...)
			calm = time.Now().Add(retryTime)
		case pressure < easedPressure && len(squeezed) > 0 && passed(calm):
			b := squeezed[len(squeezed)-1]
			squeezed, calm = squeezed[:len(squeezed)-1], time.Now().Add(time.Second)
			// If this fails, its next request wakes it.
			if end, err := b.use(s.stopping, false); err == nil {
				end()
			}
		}
	}
}

// squeeze suspends sandboxes until the pressure is off, and returns those that were running.
func (s *Server) squeeze() (squeezed []*sandbox) {
	boxes, since := s.all(), map[*sandbox]time.Time{}
	for _, b := range boxes {
		since[b] = b.idleSince()
	}
	slices.SortFunc(boxes, func(a, b *sandbox) int { return since[a].Compare(since[b]) })
	for _, b := range boxes {
		if s.engine.MemoryPressure() < 1 || s.stopping.Err() != nil {
			break
		}
		if !b.tryTurn() {
			continue
		}
		var err error
		switch state := b.State(); {
		case !b.mayRetry():
		case state == bulkhead.Paused:
			err = b.park(s.stopping, causePressure)
		case state == bulkhead.Running:
			err, squeezed = b.suspend(s.stopping, causePressure), append(squeezed, b)
		}
		b.noteFailure("a suspension under memory pressure failed", err)
		b.yield()
	}
	return squeezed
}
