// Package spares keeps things ready that are slow to make.
package spares

import (
	"errors"
	"io"
	"log/slog"
	"slices"
	"sync"
	"time"
)

// refillDelay keeps the making of a spare from competing with the create that
// took one, and with its first command.
const refillDelay = 50 * time.Millisecond

// Pool keeps a few of something slow to make. Each is used once.
type Pool[T io.Closer] struct {
	make    func() (T, error)
	log     *slog.Logger
	filling sync.Mutex

	mu        sync.Mutex
	want      int
	ready     []T
	timer     *time.Timer // while a refill is due
	asked     time.Time   // for a spare, last
	refilling bool        // by the timer, and not for a caller of Fill
	closed    bool
}

// New keeps up to want, from the first Take on.
func New[T io.Closer](want int, make func() (T, error), log *slog.Logger) *Pool[T] {
	return &Pool[T]{want: want, make: make, log: log}
}

// Want sets how many to keep, from the next refill on.
func (s *Pool[T]) Want(want int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.want = want
}

// Take returns a spare, if one is ready.
func (s *Pool[T]) Take() (spare T, ok bool) { return s.TakeBest(func(T) int { return 0 }) }

// TakeBest returns the oldest spare of the highest rank, unless that is negative.
func (s *Pool[T]) TakeBest(rank func(T) int) (spare T, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.asked = time.Now()
	if s.want > 0 && s.timer == nil && !s.closed {
		s.timer = time.AfterFunc(refillDelay, s.refill)
	}
	return s.takeLocked(rank)
}

// InDemand reports whether spares are being asked for faster than they are replaced.
func (s *Pool[T]) InDemand() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.refilling && time.Since(s.asked) < refillDelay
}

func (s *Pool[T]) takeLocked(rank func(T) int) (spare T, ok bool) {
	best, highest := -1, -1
	for i, candidate := range s.ready {
		if r := rank(candidate); r > highest {
			best, highest = i, r
		}
	}
	if best < 0 {
		return spare, false
	}
	spare = s.ready[best]
	s.ready = slices.Delete(s.ready, best, best+1)
	return spare, true
}

// Has reports whether a spare that is ready matches.
func (s *Pool[T]) Has(match func(T) bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.ready, match)
}

// Drop closes the spares that match, once any that is being made is ready.
func (s *Pool[T]) Drop(match func(T) bool) (err error) {
	s.filling.Lock()
	defer s.filling.Unlock()
	rank := func(spare T) int {
		if match(spare) {
			return 0
		}
		return -1
	}
	for {
		s.mu.Lock()
		spare, ok := s.takeLocked(rank)
		s.mu.Unlock()
		if !ok {
			return err
		}
		err = errors.Join(err, spare.Close())
	}
}

func (s *Pool[T]) refill() {
	if err := s.fill(true); err != nil {
		s.log.Warn("could not make a spare, so creates will be slower", "error", err)
	}
}

// Fill makes spares until there are enough.
func (s *Pool[T]) Fill() error { return s.fill(false) }

func (s *Pool[T]) fill(refilling bool) error {
	s.filling.Lock()
	defer s.filling.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.stopTimer()
	s.refilling = refilling
	defer func() { s.refilling = false }()
	for len(s.ready) < s.want && !s.closed {
		s.mu.Unlock()
		spare, err := s.make()
		s.mu.Lock()
		if err != nil {
			return err
		}
		s.ready = append(s.ready, spare)
	}
	return nil
}

// Amend calls f in turn on the spares that match, each of which is not ready meanwhile. One
// for which it fails is closed.
func (s *Pool[T]) Amend(match func(T) bool, f func(T) error) error {
	s.filling.Lock()
	defer s.filling.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	for range len(s.ready) {
		i := slices.IndexFunc(s.ready, match)
		if i < 0 {
			break
		}
		spare := s.ready[i]
		s.ready = slices.Delete(s.ready, i, i+1)
		s.mu.Unlock()
		err := f(spare)
		s.mu.Lock()
		if err != nil {
			return errors.Join(err, spare.Close())
		}
		s.ready = append(s.ready, spare)
	}
	return nil
}

func (s *Pool[T]) stopTimer() {
	if s.timer != nil {
		s.timer.Stop()
		s.timer = nil
	}
}

// Close closes those that are ready, and makes no more.
func (s *Pool[T]) Close() error {
	s.mu.Lock()
	s.closed = true
	s.stopTimer()
	s.mu.Unlock()

	return s.Drop(func(T) bool { return true })
}
