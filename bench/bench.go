// Package bench measures Bulkhead through its public API, with the jail on. It
// runs unchanged on hardware and in the emulated host, and says which it was.
// docs/performance.md gives each method.
package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"github.com/bulkhead-vm/bulkhead"
)

const (
	mib        = 1 << 20
	maxSamples = 10_000
)

// Options says what to measure.
type Options struct {
	// Config is the engine's. The benchmarks work in a folder of their own under
	// its StateDir, and set Spares themselves.
	Config bulkhead.Config
	// Only selects groups by name. Nil selects all.
	Only *regexp.Regexp
	// Samples is how many to take of each figure, up to 10,000. The default is 10.
	Samples int
	// Clock names the clock, if it is not the wall clock of real hardware.
	Clock string
	// Progress, if set, gets a line for each group.
	Progress io.Writer
}

var groups = []struct {
	name string
	run  func(*session) error
}{
	{"boot", measureBoot},
	{"create", measureCreate},
	{"command", measureCommand},
	{"fork", measureFork},
	{"snapshot", measureSnapshot},
	{"memory", measureMemory},
	{"throughput", measureThroughput},
	{"network", measureNetwork},
}

// Groups lists the names that Options.Only can select.
func Groups() (names []string) {
	for _, g := range groups {
		names = append(names, g.name)
	}
	return names
}

// session is one group's run.
type session struct {
	ctx     context.Context
	options *Options
	report  *Report
	engines []*bulkhead.Engine
}

// Run takes the measurements.
func Run(ctx context.Context, o Options) (_ *Report, err error) {
	if o.Samples < 0 || o.Samples > maxSamples {
		return nil, fmt.Errorf("%d samples: take 1 to %d", o.Samples, maxSamples)
	}
	if o.Only != nil && !slices.ContainsFunc(Groups(), o.Only.MatchString) {
		return nil, fmt.Errorf("%q matches none of the groups %v", o.Only, Groups())
	}
	o.Samples = cmp.Or(o.Samples, 10)
	if o.Config.AssetsDir == "" {
		o.Config.AssetsDir = bulkhead.DefaultAssetsDir()
	}
	parent := cmp.Or(o.Config.StateDir, bulkhead.DefaultStateDir)
	if err := os.MkdirAll(parent, 0o700); err != nil {
		return nil, err
	}
	if o.Config.StateDir, err = os.MkdirTemp(parent, "bench-"); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(o.Config.StateDir)) }()

	report := newReport(&o)
	for _, g := range groups {
		if o.Only != nil && !o.Only.MatchString(g.name) {
			continue
		}
		if o.Progress != nil {
			fmt.Fprintln(o.Progress, "Measuring:", g.name)
		}
		s := &session{ctx: ctx, options: &o, report: report}
		err := g.run(s)
		for _, engine := range s.engines {
			err = errors.Join(err, engine.Close())
		}
		if err != nil {
			return nil, fmt.Errorf("measure %s: %w", g.name, err)
		}
	}
	return report, nil
}

// open opens an engine that lasts as long as the group.
func (s *session) open(spares bool, upstream bulkhead.Upstream) (*bulkhead.Engine, error) {
	config := s.options.Config
	if config.Spares, config.Upstream = -1, upstream; spares {
		config.Spares = 1
	}
	engine, err := bulkhead.Open(config)
	if err == nil {
		s.engines = append(s.engines, engine)
	}
	return engine, err
}

func (s *session) asset(name string) string { return filepath.Join(s.options.Config.AssetsDir, name) }

// spec is a guest of one vCPU whose root has /echo and /load.
func (s *session) spec(memory int64) bulkhead.Spec {
	return bulkhead.Spec{RootFS: s.asset("bench.erofs"), Memory: memory * mib}
}

// sandbox makes one on an engine of its own.
func (s *session) sandbox(spec bulkhead.Spec, upstream bulkhead.Upstream) (*bulkhead.Sandbox, error) {
	engine, err := s.open(false, upstream)
	if err != nil {
		return nil, err
	}
	return engine.Create(s.ctx, spec)
}

// trial takes one sample of a figure.
type trial struct {
	name, unit string
	take       func() (float64, error)
}

// sample takes turns among trials, so that drift reaches all alike. The first
// round fills caches and is not counted.
func (s *session) sample(trials ...trial) error {
	for round := range s.options.Samples + 1 {
		for _, t := range trials {
			// What the last sample left to the kernel must not land in this one.
			select {
			case <-time.After(30 * time.Millisecond):
			case <-s.ctx.Done():
				return context.Cause(s.ctx)
			}
			value, err := t.take()
			if err != nil {
				return fmt.Errorf("%s: %w", t.name, err)
			}
			if round > 0 {
				s.report.add(t.name, t.unit, value)
			}
		}
	}
	return nil
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

// timed is a trial of how long f takes.
func timed(name string, f func() error) trial {
	return trial{name, "ms", func() (float64, error) {
		start := time.Now()
		err := f()
		return milliseconds(time.Since(start)), err
	}}
}

// rate is a trial of how many units a second f gets through, if it does amount.
func rate(name, unit string, amount float64, f func() error) trial {
	return trial{name, unit, func() (float64, error) {
		ms, err := timed(name, f).take()
		return amount / ms * 1000, err
	}}
}
