package bench

import (
	"errors"
	"fmt"
	"io"
	"strconv"

	"github.com/bulkhead-vm/bulkhead"
)

// dirtier starts a process that holds size MiB, and returns a function that has it
// write to every page of them.
func (s *session) dirtier(box *bulkhead.Sandbox, size int) (func() error, error) {
	cmd := box.Command(s.ctx, "/load", "dirty", strconv.Itoa(size))
	in, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr, cmd.Start()); err != nil {
		return nil, err
	}
	return func() error {
		line := []byte{'\n'}
		if _, err := in.Write(line); err != nil {
			return err
		}
		_, err := io.ReadFull(out, line)
		return err
	}, nil
}

func measureFork(s *session) error {
	var trials []trial
	for _, c := range []struct {
		label  string
		memory int64
		dirty  int
	}{{"256MiB", 256, 4}, {"2GiB", 2048, 4}, {"256MiB", 256, 32}} {
		box, err := s.sandbox(s.spec(c.memory), bulkhead.Upstream{})
		if err != nil {
			return err
		}
		dirty, err := s.dirtier(box, c.dirty)
		if err != nil {
			return err
		}
		name := fmt.Sprintf("memory=%s/dirty=%dMiB", c.label, c.dirty)
		trials = append(trials, trial{"fork/pause/" + name, "ms", func() (float64, error) {
			if err := dirty(); err != nil {
				return 0, err
			}
			forks, err := box.Fork(s.ctx, 1)
			if err != nil {
				return 0, err
			}
			return milliseconds(box.Info().LastPause), forks[0].Close()
		}}, trial{"fork/written/" + name, "MiB", func() (float64, error) { return float64(box.Info().LastWritten) / mib, nil }})
	}
	return s.sample(trials...)
}

func measureSnapshot(s *session) error {
	box, err := s.sandbox(s.spec(256), bulkhead.Upstream{})
	if err != nil {
		return err
	}
	dirty, err := s.dirtier(box, 4)
	if err != nil {
		return err
	}
	store := timed("snapshot/store/dirty=4MiB", func() error {
		_, err := box.Snapshot(s.ctx, bulkhead.SnapshotOptions{})
		return err
	})
	err = s.sample(trial{store.name, store.unit, func() (float64, error) {
		if err := dirty(); err != nil {
			return 0, err
		}
		return store.take()
	}})
	if err != nil {
		return err
	}
	return s.sample(timed("snapshot/suspend", func() error { return box.Suspend(s.ctx) }),
		timed("snapshot/resume", func() error { return box.Resume(s.ctx) }))
}
