package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// pool runs jobs in slots. A slot has at most one emulated host at a time.
type pool struct {
	slots  int
	start  func(context.Context, place) (*host, error)
	report *report

	// unstartable holds an error for each place whose host would not start, which
	// spares its other jobs the wait.
	unstartable sync.Map
}

func (p *pool) run(ctx context.Context, jobs []*job) {
	var shared, alone []*job
	var natives sync.WaitGroup
	for _, j := range jobs {
		if j.place.kind == onKVM {
			alone = append(alone, j)
			continue
		}
		shared = append(shared, j)
		if j.place.kind == native {
			natives.Add(1)
		}
	}

	var slots sync.WaitGroup
	q := newQueue(shared)
	for range p.slots {
		slots.Go(func() { p.drain(ctx, q, natives.Done) })
	}
	// Tests on this machine's KVM run one at a time, and not beside a native job, which
	// may make sandboxes of its own.
	natives.Wait()
	p.drain(ctx, newQueue(alone), nil)
	slots.Wait()
}

// drain is the life of one slot.
func (p *pool) drain(ctx context.Context, q *queue, nativeDone func()) {
	s := &slot{pool: p}
	defer s.closeHost()
	for j := q.next(place{}); j != nil; j = q.next(j.place) {
		if ctx.Err() == nil {
			p.report.add(s.run(ctx, j))
		}
		if j.place.kind == native {
			nativeDone()
		}
	}
}

type slot struct {
	*pool
	host *host
}

func (s *slot) closeHost() {
	if s.host != nil {
		s.host.close()
		s.host = nil
	}
}

func (s *slot) run(ctx context.Context, j *job) result {
	if s.host != nil && s.host.place != j.place {
		s.closeHost()
	}
	for try := 1; ; try++ {
		r := s.try(ctx, j)
		if !errors.Is(r.err, errHostLost) || try == j.place.tries() {
			return r
		}
		s.report.say("A host has died or stopped its clock, so %s gets one more try", j.name)
	}
}

func (s *slot) try(ctx context.Context, j *job) result {
	if j.place.kind != native && s.host == nil {
		if err := s.startHost(ctx, j.place); err != nil {
			return result{job: j, err: err}
		}
	}
	output := newTranscript(j, s.report.part)
	began := time.Now()
	var status int
	var err error
	if j.place.kind == native {
		status = j.execute(ctx, output)
	} else {
		status, err = s.host.execute(ctx, j.request, output)
	}
	if err != nil {
		s.host = nil
	} else {
		err = output.verdict(status)
	}
	return result{job: j, took: time.Since(began), log: output.log(), err: err}
}

func (s *slot) startHost(ctx context.Context, where place) (err error) {
	if known, ok := s.unstartable.Load(where); ok {
		return known.(error)
	}
	for range where.tries() {
		began := time.Now()
		s.host, err = s.start(ctx, where)
		if err == nil {
			s.report.line("", time.Since(began), "a host has started"+where.label())
			return nil
		}
		if !errors.Is(err, errHostLost) {
			break
		}
	}
	err = fmt.Errorf("its host did not start: %v", err) //nolint:errorlint // it has had its tries
	s.unstartable.Store(where, err)
	return err
}
