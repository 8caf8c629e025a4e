package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/engine/phase"
	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
)

var errStuck = errors.New("a step did not end in time")

// session is one try at a group.
type session struct {
	*run
	// ctx ends if too long passes with no call of alive.
	ctx      context.Context
	cancel   context.CancelCauseFunc
	watchdog *time.Timer
	cleanup  undo.Stack
}

func (r *run) newSession(ctx context.Context) *session {
	s := &session{run: r}
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	s.watchdog = time.AfterFunc(r.options.Config.Timeout, func() { s.cancel(errStuck) })
	return s
}

func (s *session) alive() { s.watchdog.Reset(s.options.Config.Timeout) }

// rest waits, and that does not count against any step.
func (s *session) rest(d time.Duration) {
	s.watchdog.Stop()
	defer s.alive()
	select {
	case <-time.After(d):
	case <-s.ctx.Done():
	}
}

// patience is short if a group can start again on an emulated host, whose clock crawls
// while a guest is hung. It still allows for a snapshot that merges layers.
func (s *session) patience(longest time.Duration) time.Duration {
	if s.options.Clock == "" || s.options.Retries == 0 || longest == 0 {
		return s.options.Config.Timeout
	}
	return min(s.options.Config.Timeout, 10*longest+50*time.Millisecond)
}

func (s *session) end(err error) error {
	s.watchdog.Stop()
	defer s.cancel(nil)
	return errors.Join(err, s.cleanup.Run())
}

// open opens an engine that lasts as long as the session.
func (s *session) open(spares bool, upstream bulkhead.Upstream) (*bulkhead.Engine, error) {
	config := s.options.Config
	config.Spares, config.Upstream = -1, upstream
	if spares {
		config.Spares = 1
	}
	return s.openWith(config)
}

// defaults is the engine's settings with its own number of spares.
func (s *session) defaults() bulkhead.Config {
	config := s.options.Config
	config.Spares = 0
	return config
}

func (s *session) openWith(config bulkhead.Config) (*bulkhead.Engine, error) {
	engine, err := bulkhead.Open(config)
	if err == nil {
		s.cleanup.Close(engine)
		context.AfterFunc(s.ctx, func() { _ = engine.Close() }) // end reports this
	}
	return engine, err
}

func (s *session) asset(name string) string { return filepath.Join(s.options.Config.AssetsDir, name) }

// The sizes of a guest, unless a figure's name says otherwise.
const (
	guestMiB = 128
	diskSize = 4 << 30
)

// refillTime is long enough for an idle engine to replace a spare.
const refillTime = 200 * time.Millisecond

// spec is a guest of one vCPU whose root has /echo and /load.
func (s *session) spec(memory int64) bulkhead.Spec {
	return bulkhead.Spec{RootFS: s.asset("bench.erofs"), Memory: memory * mib, Disk: diskSize}
}

// sandbox makes one on an engine of its own.
func (s *session) sandbox(spec bulkhead.Spec, upstream bulkhead.Upstream) (sandbox, error) {
	engine, err := s.open(false, upstream)
	if err != nil {
		return sandbox{}, err
	}
	defer s.alive()
	box, err := engine.Create(s.ctx, spec)
	return sandbox{box}, err
}

func (s *session) plainSandbox(memory int64) (sandbox, error) {
	return s.sandbox(s.spec(memory), bulkhead.Upstream{})
}

// trial takes one sample of a figure.
type trial struct {
	name, unit string
	take       func(*sample) error
}

// sample takes turns among trials, so that drift reaches all alike. The first
// round fills caches and is not counted.
func (s *session) sample(trials ...trial) error { return s.sampleFrom(0, trials) }

// sampleAll counts the first round too, for trials that are long and warm themselves.
func (s *session) sampleAll(trials ...trial) error { return s.sampleFrom(1, trials) }

func (s *session) sampleFrom(firstRound int, trials []trial) error {
	enough := func(t trial) bool { return len(s.report.find(t.name).Samples) >= s.options.Samples }
	defer s.alive()
	longest := make([]time.Duration, len(trials))
	for round := firstRound; slices.ContainsFunc(trials, func(t trial) bool { return !enough(t) }); round++ {
		for i, t := range trials {
			// What the last sample left to the kernel must not land in this one.
			time.Sleep(30 * time.Millisecond)
			s.watchdog.Reset(s.patience(longest[i]))
			began := time.Now()
			taken := &sample{session: s}
			err := t.take(taken)
			if err = cmp.Or(context.Cause(s.ctx), err); err != nil {
				return fmt.Errorf("%s: %w", t.name, err)
			}
			longest[i] = max(longest[i], time.Since(began))
			if round > 0 && !enough(t) {
				s.report.add(append([]Result{taken.result(t)}, taken.others...)...)
			}
		}
	}
	return nil
}

// sample is one measurement in the making.
type sample struct {
	session *session
	value   float64
	counts  []Series
	others  []Result

	mu          sync.Mutex
	began, last time.Time
	before      []uint64
	phases      []Series
}

// start starts the clock, and returns a context that hears of phases.
func (m *sample) start() context.Context {
	m.before = m.session.counters.read()
	m.began = time.Now()
	m.last = m.began
	return phase.Listen(m.session.ctx, m.endPhase)
}

func (m *sample) endPhase(name string, at time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if at.Before(m.last) {
		at = m.last
	}
	i := indexOf(&m.phases, name)
	if m.phases[i].Samples == nil {
		m.phases[i].Samples = []float64{0}
	}
	m.phases[i].Samples[0] += milliseconds(at.Sub(m.last))
	m.last = at
}

// stop takes the time up to at, with a last phase if there were others, and the
// counts up to now.
func (m *sample) stop(lastPhase string, at time.Time) {
	m.value = milliseconds(at.Sub(m.began))
	if m.phases != nil {
		m.endPhase(lastPhase, at)
	}
	for i, after := range m.session.counters.read() {
		// Another machine that ends meanwhile takes its counts with it.
		if m.before != nil && after >= m.before[i] {
			m.counts = append(m.counts, Series{counterNames[i], []float64{float64(after - m.before[i])}})
		}
	}
}

// also adds a figure that came with this one.
func (m *sample) also(name, unit string, value float64) {
	m.others = append(m.others, single(name, unit, value))
}

func (m *sample) result(t trial) Result {
	r := single(t.name, t.unit, m.value)
	r.Phases, r.Counts = m.phases, m.counts
	return r
}

func single(name, unit string, value float64) Result {
	return Result{Series: Series{name, []float64{value}}, Unit: unit}
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

// time takes how long f takes.
func (m *sample) time(lastPhase string, f func(context.Context) error) error {
	err := f(m.start())
	m.stop(lastPhase, time.Now())
	return err
}

// rate is a trial of how many units a second f gets through, if it does amount.
func rate(name, unit string, amount float64, f func() error) trial {
	return trial{name, unit, func(m *sample) error {
		err := m.time("", func(context.Context) error { return f() })
		m.value = amount / m.value * 1000
		return err
	}}
}
