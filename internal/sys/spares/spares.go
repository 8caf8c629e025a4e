// Package spares keeps things ready that are slow to make.
package spares

import (
	"errors"
	"io"
	"log/slog"
	"sync"
	"time"
)

// refillDelay keeps the making of a spare from competing with the create that
// took one, and with its first command.
const refillDelay = 50 * time.Millisecond

// Pool keeps a few of something slow to make. Each is used once.
type Pool[T io.Closer] struct {
	want    int
	make    func() (T, error)
	log     *slog.Logger
	filling sync.Mutex

	mu     sync.Mutex
	ready  []T
	timer  *time.Timer // while a refill is due
	closed bool
}

// New keeps up to want, from the first Take on.
func New[T io.Closer](want int, make func() (T, error), log *slog.Logger) *Pool[T] {
	return &Pool[T]{want: want, make: make, log: log}
}

// Take returns a spare, if one is ready.
func (s *Pool[T]) Take() (spare T, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.want > 0 && s.timer == nil && !s.closed {
		s.timer = time.AfterFunc(refillDelay, s.refill)
	}
	if len(s.ready) == 0 {
		return spare, false
	}
	spare, s.ready = s.ready[0], s.ready[1:]
	return spare, true
}

func (s *Pool[T]) refill() {
	if err := s.Fill(); err != nil {
		s.log.Warn("could not make a spare, so creates will be slower", "error", err)
	}
}

// Fill makes spares until there are enough.
func (s *Pool[T]) Fill() error {
	s.filling.Lock()
	defer s.filling.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.stopTimer()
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

// Each calls f on the spares in turn, each of which is not ready meanwhile. One
// for which it fails is closed.
func (s *Pool[T]) Each(f func(T) error) error {
	s.filling.Lock()
	defer s.filling.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	for n := len(s.ready); n > 0 && len(s.ready) > 0; n-- {
		spare := s.ready[0]
		s.ready = s.ready[1:]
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
func (s *Pool[T]) Close() (err error) {
	s.mu.Lock()
	s.closed = true
	s.stopTimer()
	s.mu.Unlock()

	s.filling.Lock()
	defer s.filling.Unlock()
	for spare, ok := s.Take(); ok; spare, ok = s.Take() {
		err = errors.Join(err, spare.Close())
	}
	return err
}
