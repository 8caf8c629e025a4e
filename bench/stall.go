package bench

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/bench/internal/peer"
)

// The patterns of writes, in the order that one guest goes through them.
const (
	contiguous = "contiguous"
	scattered  = "scattered"
	changing   = "changing"
)

// forker is a running guest that can be captured, and goes on.
type forker struct {
	guest
	capture func(context.Context) error
	close   func() error
	// cuts is set if a capture ends the commands that are under way.
	cuts bool
}

func measureStall(s *session) error {
	engine, err := s.open(true, bulkhead.Upstream{})
	if err != nil {
		return err
	}
	// The heap is a file in /dev/shm, which may take half of a guest's memory.
	memory := int64(2*s.options.Heap + guestMiB)
	err = s.stalls("bulkhead", func() (*forker, error) {
		box, err := engine.Create(s.ctx, s.spec(memory))
		if err != nil {
			return nil, err
		}
		fork := func(ctx context.Context) error {
			forks, err := box.Fork(ctx, 1)
			if err != nil {
				return err
			}
			return forks[0].Close()
		}
		return &forker{guest: sandbox{box}, capture: fork, close: box.Close}, nil
	})
	for _, vmm := range s.vmms {
		if err != nil || !peer.CanCheckpoint(vmm) {
			continue
		}
		err = s.stalls(vmm.Name(), func() (*forker, error) {
			g, err := s.startPeer(vmm, peer.Shape{Memory: memory * mib, ToCheckpoint: true})
			if err != nil {
				return nil, err
			}
			return &forker{guest: agent(g.Dial), capture: g.Checkpoint, close: g.Close, cuts: true}, nil
		})
	}
	return err
}

// stalls takes a new guest for each sample, so that no fork has to merge layers.
func (s *session) stalls(vmm string, start func() (*forker, error)) error {
	name := func(figure, pattern string) string {
		return fmt.Sprintf("stall/%s/vmm=%s/heap=%dMiB/%s", figure, vmm, s.options.Heap, pattern)
	}
	for len(s.report.find(name("ticker", changing)).Samples) < s.options.Samples {
		f, err := start()
		if err != nil {
			return err
		}
		results, err := s.stallsOf(f, name)
		if err := errors.Join(err, f.close()); err != nil {
			return err
		}
		s.report.add(results...)
	}
	return nil
}

func (s *session) stallsOf(f *forker, name func(figure, pattern string) string) (results []Result, _ error) {
	if err := s.startWorker(f).task("tick", 0, "")(); err != nil {
		return nil, err
	}
	heap := s.options.Heap
	for _, pattern := range []string{contiguous, scattered, changing} {
		// Each step takes as long as there is memory to write.
		s.watchdog.Reset(s.options.Config.Timeout * time.Duration(1+heap/128))
		var err error
		switch pattern {
		case contiguous:
			_, err = s.once(f, "fill", heap)
		case scattered:
			_, err = s.once(f, "scatter", heap)
		case changing:
			err = s.startWorker(f).task("churn", heap, "")()
		}
		if err != nil {
			return nil, err
		}
		m := &sample{session: s}
		stall, delay, err := s.watchCapture(f, m)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name("capture", pattern), err)
		}
		results = append(results, single(name("ticker", pattern), "ms", milliseconds(stall)),
			single(name("command", pattern), "ms", milliseconds(delay)), m.result(trial{name: name("capture", pattern), unit: "ms"}))
	}
	return results, nil
}

// watchCapture returns the longest gap of the ticker and the longest command, from the start of a
// capture until as long again after its end. That takes in what a VMM leaves for later.
func (s *session) watchCapture(f *forker, m *sample) (stall, delay time.Duration, _ error) {
	if _, err := s.once(f, "gap", 0); err != nil {
		return 0, 0, err
	}
	watching, stop := context.WithCancel(s.ctx)
	commands := make(chan error)
	go func() {
		var err error
		delay, err = longestCommand(s.ctx, f, watching.Done())
		commands <- err
	}()
	began := time.Now()
	err := m.time("copy", f.capture)
	if err == nil {
		time.Sleep(time.Since(began) + 100*time.Millisecond)
	}
	stop()
	if err := errors.Join(err, <-commands); err != nil {
		return 0, 0, err
	}

	noted, err := s.once(f, "gap", 0)
	var gaps []time.Duration
	for _, word := range strings.Fields(noted) {
		gap, failure := strconv.ParseInt(word, 10, 64)
		gaps, err = append(gaps, time.Duration(gap)), errors.Join(err, failure)
	}
	if err != nil || gaps == nil {
		return 0, 0, errors.Join(errors.New("the ticker has noted nothing"), err)
	}
	return slices.Max(gaps), delay, nil
}

func longestCommand(ctx context.Context, f *forker, stop <-chan struct{}) (longest time.Duration, _ error) {
	for {
		select {
		case <-stop:
			return longest, nil
		case <-time.After(20 * time.Millisecond):
		}
		began := time.Now()
		at, err := greet(ctx, f, echo)
		if err != nil && f.cuts {
			at, err = greet(ctx, f, echo)
		}
		if err != nil {
			return 0, err
		}
		longest = max(longest, at.Sub(began))
	}
}

// once has a new worker do one task, and returns what that printed.
func (s *session) once(g guest, task string, n int) (string, error) {
	var out bytes.Buffer
	err := g.run(s.ctx, strings.NewReader(fmt.Sprintln(task, n)), &out, "/load")
	return out.String(), err
}
