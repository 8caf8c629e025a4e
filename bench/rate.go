package bench

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/bench/internal/peer"
)

const (
	sustainedCount = 20
	maxBurst       = 100
)

// life starts a guest, runs echo in it, and returns what ends it.
type life func() (end func() error, err error)

// measureRate has the default settings, spares included.
func measureRate(s *session) error {
	engine, err := s.openWith(s.defaults())
	if err != nil {
		return err
	}
	trials := s.rates("bulkhead", func(n int) ([]life, error) {
		lives := make([]life, n)
		for i := range lives {
			lives[i] = func() (func() error, error) {
				box, err := s.usedCopy(engine)
				if err != nil {
					return nil, err
				}
				return box.Close, nil
			}
		}
		return lives, engine.Warm(s.ctx, s.spec(guestMiB))
	})
	for _, vmm := range s.vmms {
		if !peer.CanCheckpoint(vmm) {
			continue // a burst of QEMU's takes minutes
		}
		saved, err := s.peerSnapshot(vmm, peer.Shape{})
		if err != nil {
			return err
		}
		trials = append(trials, s.rates(vmm.Name(), func(n int) ([]life, error) { return s.peerLives(vmm, saved, n) })...)
	}
	return s.sampleAll(trials...)
}

func (s *session) peerLives(vmm peer.VMM, saved *peer.Guest, n int) (lives []life, _ error) {
	for range n {
		g, err := s.stage(vmm, peer.Shape{From: saved})
		if err != nil {
			return nil, err
		}
		s.cleanup.Close(g)
		s.alive()
		lives = append(lives, func() (func() error, error) {
			defer s.alive()
			if err := g.Start(s.ctx); err != nil {
				return nil, err
			}
			_, err := greet(s.ctx, agent(g.Dial), echo)
			return g.Close, err
		})
	}
	return lives, nil
}

func (s *session) rates(vmm string, prepare func(n int) ([]life, error)) []trial {
	sustained := trial{"rate/sustained/vmm=" + vmm, "creates/s", func(m *sample) error {
		lives, err := prepare(sustainedCount)
		if err != nil {
			return err
		}
		err = m.time("", func(context.Context) error { return liveInTurn(lives) })
		m.value, m.counts = sustainedCount/m.value*1000, nil
		return err
	}}
	size := min(s.options.Crowd, maxBurst)
	burst := trial{fmt.Sprintf("rate/burst=%d/vmm=%s", size, vmm), "ms", func(m *sample) error {
		lives, err := prepare(size)
		if err != nil {
			return err
		}
		ends := make([]func() error, size)
		var starts errgroup.Group
		err = m.time("", func(context.Context) error {
			for i, live := range lives {
				starts.Go(func() (err error) { ends[i], err = live(); return err })
			}
			return starts.Wait()
		})
		for i := 0; i < size && err == nil; i++ {
			err = ends[i]()
			s.alive()
		}
		return err
	}}
	return []trial{sustained, burst}
}

// liveInTurn starts each guest once the last has answered, and ends them meanwhile.
func liveInTurn(lives []life) error {
	var ends errgroup.Group
	for _, live := range lives {
		end, err := live()
		if err != nil {
			return errors.Join(err, ends.Wait())
		}
		ends.Go(end)
	}
	return ends.Wait()
}

// usedCopy returns a sandbox from the boot cache that has run echo.
func (s *session) usedCopy(engine *bulkhead.Engine) (*bulkhead.Sandbox, error) {
	defer s.alive()
	box, err := engine.Create(s.ctx, s.spec(guestMiB))
	if err == nil {
		_, err = greet(s.ctx, sandbox{box}, echo)
	}
	return box, err
}

func (s *session) closeAll(boxes []*bulkhead.Sandbox) error {
	var closes errgroup.Group
	for _, box := range boxes {
		closes.Go(func() error { defer s.alive(); return box.Close() })
	}
	return closes.Wait()
}
