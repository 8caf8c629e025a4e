package bench

import (
	"context"
	"errors"
	"fmt"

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

func measureFork(s *session) error {
	var trials []trial
	for _, c := range []struct {
		label  string
		memory int64
		dirty  int
	}{{"256MiB", 256, 4}, {"2GiB", 2048, 4}, {"256MiB", 256, 1}, {"256MiB", 256, 32}} {
		box, err := s.plainSandbox(c.memory)
		if err != nil {
			return err
		}
		dirty := s.startWorker(box).task("dirty", c.dirty, "")
		name := fmt.Sprintf("memory=%s/dirty=%dMiB", c.label, c.dirty)
		trials = append(trials, trial{"fork/first-output/" + name, "ms", func(m *sample) error {
			if err := dirty(); err != nil {
				return err
			}
			err := m.fork(box.Sandbox, echo)
			m.also("fork/pause/"+name, "ms", milliseconds(box.Info().LastPause))
			m.also("fork/written/"+name, "MiB", float64(box.Info().LastWritten)/mib)
			return err
		}})
	}
	return s.sample(trials...)
}

func measureSnapshot(s *session) error {
	box, err := s.plainSandbox(256)
	if err != nil {
		return err
	}
	dirty := s.startWorker(box).task("dirty", 4, "")
	err = s.sample(trial{"snapshot/store/dirty=4MiB", "ms", func(m *sample) error {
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
			ctx := m.start()
			if err := box.Resume(ctx); err != nil {
				return err
			}
			at, err := greet(ctx, box, echo)
			m.stop("command", at)
			return err
		}})
}
