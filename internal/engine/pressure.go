package engine

import (
	"slices"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
)

const (
	pressureEvery = 250 * time.Millisecond
	// Below this pressure, what was suspended to relieve it is resumed.
	easedPressure = 0.6
)

// relievePressure suspends the idlest sandboxes while memory is short, so that the kernel
// need kill none. It resumes them once there is room, since they may have been at work.
func (e *Engine) relievePressure() {
	var squeezed []*Sandbox
	var calm time.Time // nothing is resumed before it
	for {
		select {
		case <-e.closing.Done():
			return
		case <-time.After(pressureEvery):
		}
		squeezed = slices.DeleteFunc(squeezed, func(s *Sandbox) bool { return s.State() != api.Suspended })
		switch pressure := e.MemoryPressure(); {
		case pressure >= 1:
			squeezed = append(squeezed, e.squeeze()...)
			calm = time.Now().Add(retryTime)
		case pressure < easedPressure && len(squeezed) > 0 && passed(calm):
			s := squeezed[len(squeezed)-1]
			squeezed, calm = squeezed[:len(squeezed)-1], time.Now().Add(time.Second)
			// If this fails, its next use wakes it.
			if done, err := s.use(e.closing, false); err == nil {
				done()
			}
		}
	}
}

// squeeze suspends sandboxes until the pressure is off, and returns those that were running.
func (e *Engine) squeeze() (squeezed []*Sandbox) {
	boxes, since := e.Handles(), map[*Sandbox]time.Time{}
	for _, s := range boxes {
		since[s] = s.idleSince()
	}
	slices.SortFunc(boxes, func(a, b *Sandbox) int { return since[a].Compare(since[b]) })
	for _, s := range boxes {
		if e.MemoryPressure() < 1 || e.closing.Err() != nil {
			break
		}
		if !s.tryTurn() {
			continue
		}
		s.attempt("a suspension under memory pressure", &s.suspendAfter, func() error {
			switch now := s.settleEnd(); now.state {
			case api.Paused:
				return s.suspend(e.closing, now, causePressure, (*Life).park)
			case api.Running:
				squeezed = append(squeezed, s)
				return s.suspend(e.closing, now, causePressure, nil)
			}
			return nil
		})
		s.yield()
	}
	return squeezed
}
