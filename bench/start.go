package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/bench/internal/peer"
)

// create is a trial from the call of Create to the first output of a command.
func (s *session) create(name string, engine *bulkhead.Engine, spec bulkhead.Spec, command []string) trial {
	return trial{name, "ms", func(m *sample) error {
		if err := engine.Warm(s.ctx, spec); err != nil {
			return err
		}
		time.Sleep(10 * time.Millisecond) // for a new spare to fall idle
		ctx := m.start()
		box, err := engine.Create(ctx, spec)
		if err != nil {
			return err
		}
		at, err := greet(ctx, sandbox{box}, command)
		m.stop("command", at)
		// The next spare must not be made during another trial.
		return cmp.Or(err, box.Close(), engine.Warm(s.ctx, spec))
	}}
}

// launch is a trial from the start of a peer's process to the first output of echo.
func (s *session) launch(group string, vmm peer.VMM, shape peer.Shape) trial {
	return trial{group + "/vmm=" + vmm.Name(), "ms", func(m *sample) (err error) {
		g, err := s.stage(vmm, shape)
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, g.Close()) }()
		ctx := m.start()
		if err := g.Start(ctx); err != nil {
			return err
		}
		at, err := greet(ctx, agent(g.Dial), echo)
		m.stop("command", at)
		return err
	}}
}

func measureBoot(s *session) error {
	engine, err := s.open(false, bulkhead.Upstream{})
	if err != nil {
		return err
	}
	small := s.spec(guestMiB)
	small.Cold = true
	large := small
	if large.RootFS, err = s.paddedRoot(16 << 30); err != nil {
		return err
	}
	trials := []trial{s.create("boot/vmm=bulkhead", engine, small, echo), s.create("boot/vmm=bulkhead/root=16GiB", engine, large, echo)}
	for _, vmm := range s.vmms {
		trials = append(trials, s.launch("boot", vmm, peer.Shape{}))
	}
	return s.sample(trials...)
}

// paddedRoot returns the usual root on a much larger disk.
func (s *session) paddedRoot(size int64) (string, error) {
	path := filepath.Join(s.options.Config.StateDir, "padded.erofs")
	disk, err := os.ReadFile(s.asset("bench.erofs"))
	if err != nil {
		return "", err
	}
	return path, errors.Join(os.WriteFile(path, disk, 0o600), os.Truncate(path, size))
}

// engines returns one that keeps a spare jail, and one that does not.
func (s *session) engines() (ready, bare *bulkhead.Engine, err error) {
	if ready, err = s.open(true, bulkhead.Upstream{}); err == nil {
		bare, err = s.open(false, bulkhead.Upstream{})
	}
	return ready, bare, err
}

func measureCreate(s *session) error {
	ready, bare, err := s.engines()
	if err != nil {
		return err
	}
	online := s.spec(guestMiB)
	online.Policy = &bulkhead.Policy{Allow: []bulkhead.Rule{{Host: "example.com"}, {Host: "*.example.com"}}}
	trials := []trial{
		s.create("create/vmm=bulkhead/spare", ready, s.spec(guestMiB), echo),
		s.create("create/vmm=bulkhead/spare/network", ready, online, echo),
		s.create("create/vmm=bulkhead/spare/memory=256MiB", ready, s.spec(256), echo),
		s.create("create/vmm=bulkhead/spare/memory=2GiB", ready, s.spec(2048), echo),
		s.create("create/vmm=bulkhead", bare, s.spec(guestMiB), echo),
	}
	for _, vmm := range s.vmms {
		saved, err := s.peerSnapshot(vmm)
		if err != nil {
			return err
		}
		trials = append(trials, s.launch("create", vmm, peer.Shape{From: saved}))
	}
	return s.sample(trials...)
}

// roundTrip is a trial of a command in a running guest, from its start to its exit.
func roundTrip(name string, g guest, command []string) trial {
	return trial{name, "ms", func(m *sample) error {
		return m.time("", func(ctx context.Context) error {
			_, err := greet(ctx, g, command)
			return err
		})
	}}
}

func measureCommand(s *session) error {
	all, err := s.contenders()
	if err != nil {
		return err
	}
	var trials []trial
	for _, c := range all {
		trials = append(trials, roundTrip("command/vmm="+c.name, c, echo))
	}
	return s.sample(trials...)
}

func measurePython(s *session) error {
	spec := bulkhead.Spec{Image: s.options.Python, Memory: 256 * mib, Progress: func(bulkhead.ImageProgress) { s.alive() }}
	if spec.Image == "" {
		s.report.note("Python was not measured, since no root or image was named.")
		return nil
	}
	if info, err := os.Stat(spec.Image); err == nil && info.Mode().IsRegular() {
		spec.RootFS, spec.Image = spec.Image, ""
	}
	ready, bare, err := s.engines()
	if err != nil {
		return err
	}
	python := []string{"python3", "-c", "print('" + greeting + "')"}
	box, err := bare.Create(s.ctx, spec)
	if err != nil {
		return err
	}
	parent, err := bare.Create(s.ctx, spec)
	if err != nil {
		return err
	}
	if _, err := greet(s.ctx, sandbox{parent}, python); err != nil {
		return err
	}
	return s.sample(
		s.create("python/from=template", ready, spec, python),
		roundTrip("python/again", sandbox{box}, python),
		trial{"python/from=fork", "ms", func(m *sample) error { return m.fork(parent, python) }},
	)
}

// measureRate has no spares, which only move work to when the host is idle.
func measureRate(s *session) error {
	engine, err := s.open(false, bulkhead.Upstream{})
	if err == nil {
		err = engine.Warm(s.ctx, s.spec(guestMiB))
	}
	if err != nil {
		return err
	}
	var trials []trial
	for _, atOnce := range []int{1, 10, 50} {
		boxes := make([]*bulkhead.Sandbox, max(atOnce, 10))
		t := rate(fmt.Sprint("rate/at-once=", atOnce), "creates/s", float64(len(boxes)), func() error {
			var creates errgroup.Group
			creates.SetLimit(atOnce)
			for i := range boxes {
				creates.Go(func() (err error) { boxes[i], err = s.usedCopy(engine); return err })
			}
			return creates.Wait()
		})
		trials = append(trials, trial{t.name, t.unit, func(m *sample) error {
			if err := t.take(m); err != nil {
				return err
			}
			for _, count := range m.counts {
				count.Samples[0] /= float64(len(boxes))
			}
			return s.closeAll(boxes)
		}})
	}
	return s.sample(trials...)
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
