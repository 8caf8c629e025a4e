package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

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
		// The next spare must not be made during another trial.
		return cmp.Or(m.create(engine, spec, command), engine.Warm(s.ctx, spec))
	}}
}

func (m *sample) create(engine *bulkhead.Engine, spec bulkhead.Spec, command []string) error {
	ctx := m.start()
	box, err := engine.Create(ctx, spec)
	if err != nil {
		return err
	}
	at, err := greet(ctx, sandbox{box}, command)
	m.stop("command", at)
	return errors.Join(err, box.Close())
}

// launch is a trial from the start of a peer's process to the first output of a command.
func (s *session) launch(group string, vmm peer.VMM, shape peer.Shape, command []string) trial {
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
		at, err := greet(ctx, agent(g.Dial), command)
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
		trials = append(trials, s.launch("boot", vmm, peer.Shape{}, echo))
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
	mounting := s.spec(guestMiB)
	mounting.Volumes = []bulkhead.Mount{{Volume: "data", Path: "/data"}}
	if _, err := ready.CreateVolume(bulkhead.Volume{Name: "data"}); err != nil && !errors.Is(err, bulkhead.ErrExists) {
		return err
	}
	trials := []trial{
		s.create("create/vmm=bulkhead/spare", ready, s.spec(guestMiB), echo),
		s.create("create/vmm=bulkhead/spare/network", ready, online, echo),
		s.create("create/vmm=bulkhead/spare/volume", ready, mounting, echo),
		s.create("create/vmm=bulkhead/spare/memory=2GiB", ready, s.spec(2048), echo),
		s.create("create/vmm=bulkhead", bare, s.spec(guestMiB), echo),
	}
	for _, vmm := range s.vmms {
		saved, err := s.peerSnapshot(vmm, peer.Shape{})
		if err != nil {
			return err
		}
		trials = append(trials, s.launch("create", vmm, peer.Shape{From: saved}, echo))
	}
	return s.sample(trials...)
}

// measureTemplates creates from each of several snapshots in turn. Nothing is warmed after the start.
func measureTemplates(s *session) error {
	const count = 8
	engine, err := s.open(true, bulkhead.Upstream{})
	if err != nil {
		return err
	}
	specs := make([]bulkhead.Spec, count)
	for i := range specs {
		box, err := s.usedCopy(engine)
		if err != nil {
			return err
		}
		saved, err := box.Snapshot(s.ctx, bulkhead.SnapshotOptions{})
		if err := errors.Join(err, box.Close()); err != nil {
			return err
		}
		specs[i].Snapshot = saved.Name
	}
	for _, spec := range specs {
		s.alive()
		if err := engine.Warm(s.ctx, spec); err != nil {
			return err
		}
	}
	turn := 0
	return s.sample(trial{fmt.Sprint("templates/in-use=", count), "ms", func(m *sample) error {
		time.Sleep(refillTime)
		turn++
		return m.create(engine, specs[turn%count], echo)
	}})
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
