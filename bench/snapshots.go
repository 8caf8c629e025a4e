package bench

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/bulkhead-vm/bulkhead"
)

// fork takes the time from the call of Fork to the first output of a command in the copy.
func (m *sample) fork(box *bulkhead.Sandbox, command []string) error {
	ctx := m.start()
	forks, err := box.Fork(ctx, 1)
	if err != nil {
		return err
	}
	at, err := greet(ctx, sandbox{forks[0]}, command)
	m.stop("command", at)
	return errors.Join(err, forks[0].Close())
}

// spareSandbox makes one on an engine of its own that keeps a spare, and returns what awaits that.
func (s *session) spareSandbox(memory int64) (_ sandbox, awaitSpare func() error, _ error) {
	engine, err := s.open(true, bulkhead.Upstream{})
	if err != nil {
		return sandbox{}, nil, err
	}
	defer s.alive()
	box, err := engine.Create(s.ctx, s.spec(memory))
	return sandbox{box}, func() error {
		defer time.Sleep(10 * time.Millisecond) // for it to fall idle
		return engine.Warm(s.ctx, s.spec(memory))
	}, err
}

func measureFork(s *session) error {
	var trials []trial
	for _, c := range []struct {
		label  string
		memory int64
		dirty  int
	}{{"256MiB", 256, 4}, {"2GiB", 2048, 4}, {"256MiB", 256, 32}} {
		box, awaitSpare, err := s.spareSandbox(c.memory)
		if err != nil {
			return err
		}
		dirty := s.startWorker(box).task("dirty", c.dirty, "")
		name := fmt.Sprintf("memory=%s/dirty=%dMiB", c.label, c.dirty)
		trials = append(trials, trial{"fork/first-output/" + name, "ms", func(m *sample) error {
			if err := errors.Join(dirty(), awaitSpare()); err != nil {
				return err
			}
			err := m.fork(box.Sandbox, echo)
			m.also("fork/pause/"+name, "ms", milliseconds(box.Info().LastPause))
			m.also("fork/written/"+name, "MiB", float64(box.Info().LastWritten)/mib)
			time.Sleep(refillTime) // and for the parent to free its pages
			return err
		}})
	}
	return s.sample(trials...)
}

func measureSnapshot(s *session) error {
	box, awaitSpare, err := s.spareSandbox(256)
	if err != nil {
		return err
	}
	dirty := s.startWorker(box).task("dirty", 4, "")
	err = s.sample(trial{"snapshot/store/dirty=4MiB", "ms", func(m *sample) error {
		time.Sleep(refillTime)
		if err := dirty(); err != nil {
			return err
		}
		return m.time("store", func(ctx context.Context) error {
			_, err := box.Snapshot(ctx, bulkhead.SnapshotOptions{})
			return err
		})
	}})
	if err != nil {
		return err
	}
	return s.sample(
		trial{"snapshot/suspend", "ms", func(m *sample) error { return m.time("end", box.Suspend) }},
		trial{"snapshot/resume", "ms", func(m *sample) error {
			if err := awaitSpare(); err != nil {
				return err
			}
			ctx := m.start()
			if err := box.Resume(ctx); err != nil {
				return err
			}
			at, err := greet(ctx, box, echo)
			m.stop("command", at)
			return err
		}})
}
