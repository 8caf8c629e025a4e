package engine

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
)

// content is what a copy of a sandbox takes with it.
type content struct {
	memory, disk string
	// allowed is the one name that its policy allows.
	allowed string
}

type modelBox struct {
	*Sandbox
	content
	state  api.State
	origin string
}

type modelSnapshot struct {
	content
	name, of string
}

// model takes random steps, with a fault in most, and holds what each should have led to.
type model struct {
	*rig
	random    *rand.Rand
	boxes     []*modelBox
	snapshots []modelSnapshot
	// seeds maps each guest's seed to its sandbox.
	seeds map[string]string
	// struck is the fault that has struck in this step, if any, and where.
	struck atomic.Pointer[string]
	// reach is the most steps of the fake's that each of the model's has taken.
	reach map[string]int64
	hits  map[string]int
}

const modelBoxes, modelSnapshots = 4, 3

// attempt runs call, and has one of the steps that it comes to fail, unless chance picks none.
func (m *model) attempt(name string, call func() error) error {
	var count atomic.Int64
	at, fault := m.random.Int64N(m.reach[name]*3/2+1), fake.Fault(1+m.random.IntN(2))
	m.struck.Store(nil)
	m.host.Inject(func(step string) fake.Fault {
		if count.Add(1) != at+1 {
			return fake.None
		}
		m.struck.Store(new(fmt.Sprint(name, " ", step, " ", fault)))
		return fault
	})
	err := call()
	m.host.Inject(nil)
	m.reach[name] = min(max(m.reach[name], count.Load()), 24)
	if where := m.struck.Load(); where != nil {
		m.hits[*where]++
	}
	return err
}

// move attempts a call that leads from one of some states to another. It reports whether that worked.
func (m *model) move(b *modelBox, name string, from []api.State, to api.State, call func() error) (worked bool) {
	before := b.state
	err := m.attempt(name, call)
	switch {
	case !slices.Contains(from, before):
		require.Error(m.t, err)
		require.Equal(m.t, before != api.Ended, errors.Is(err, api.ErrState), "%v", err)
	case m.struck.Load() == nil:
		require.NoError(m.t, err)
	}
	if err == nil {
		b.state = cmp.Or(to, before)
	}
	if m.struck.Load() != nil {
		m.allowForFault(b, name, to)
	}
	return err == nil
}

// allowForFault accepts the few things other than no change at all that a fault may lead to.
func (m *model) allowForFault(b *modelBox, name string, to api.State) {
	fault := *m.struck.Load()
	if v := m.vmmOf(b.Sandbox); slices.Contains(alive, b.State()) && (v == nil || v.Dying()) {
		require.NoError(m.t, b.Await(m.t.Context(), func(s api.State) bool { return s == api.Ended }))
	}
	switch now := b.State(); now {
	case b.state:
	case api.Ended:
		// A refusal ends a guest only if that has lost its memory already, or would run with another's randomness.
		crashed, thawing := strings.HasSuffix(fault, fmt.Sprint(fake.Crash)), b.state == api.Suspended && strings.Contains(fault, "agent.thaw")
		require.True(m.t, crashed || name == "restart" || thawing, "it has ended: %v", b.Err())
		// What was stored is given up only for a guest that is about to run.
		require.True(m.t, b.state != api.Suspended || name == "resume" || name == "rollback" || name == "restart", "a stored sandbox has ended")
		b.state = now
	default:
		require.True(m.t, now == to && strings.Contains(fault, "agent.thaw"), "it is %s", now)
		b.state = now
	}
}

func (m *model) check(b *modelBox) {
	require.Equal(m.t, b.state, b.State())
	eventually(m.t, "notice of its state", func() bool { return slices.Contains(stateAfter(m.t, m.heard(b.ID())), b.state) })
	require.Equal(m.t, allowing(b.allowed), b.Policy())
	if b.state != api.Running {
		return
	}
	lines := strings.Split(m.run(b.Sandbox, "get"), "\n")
	require.Equal(m.t, []string{b.memory, b.disk, b.ID()}, lines[:3])
	require.Equal(m.t, b.ID(), cmp.Or(m.seeds[lines[3]], b.ID()), "two guests have one seed")
	m.seeds[lines[3]] = b.ID()
	require.True(m.t, m.resolves(b.Sandbox, b.allowed).IsValid())
	require.False(m.t, m.resolves(b.Sandbox, "other.example.org").IsValid())
}

func (m *model) word() string { return "w" + strconv.FormatUint(m.random.Uint64(), 36) }

func (m *model) add(box *Sandbox, c content, origin string) {
	m.boxes = append(m.boxes, &modelBox{box, c, api.Running, origin})
	b := m.boxes[len(m.boxes)-1]
	if m.struck.Load() != nil {
		m.allowForFault(b, "create", api.Running)
	}
	m.check(b)
}

// arrive attempts a create.
func (m *model) arrive(name string, spec api.Spec, c content) {
	var box *Sandbox
	err := m.attempt(name, func() (err error) {
		box, err = m.Create(m.t.Context(), spec, Extras{})
		return err
	})
	if m.struck.Load() == nil {
		require.NoError(m.t, err)
	}
	if err == nil {
		m.add(box, c, spec.Snapshot)
	}
}

func (m *model) create() {
	spec, c := fake.Spec(), content{allowed: m.word() + ".example.com"}
	spec.Policy, spec.Cold = allowing(c.allowed), m.random.IntN(4) == 0
	m.arrive("create", spec, c)
}

func (m *model) remove(b *modelBox) {
	require.NoError(m.t, m.attempt("remove", func() error { return b.Remove(m.t.Context()) }))
	require.Equal(m.t, []api.State{api.Closed}, stateAfter(m.t, m.heard(b.ID())))
	m.boxes = slices.DeleteFunc(m.boxes, func(other *modelBox) bool { return other == b })
}

func (m *model) keepSnapshots(count int) {
	for ; len(m.snapshots) > count; m.snapshots = m.snapshots[1:] {
		require.NoError(m.t, m.RemoveSnapshot(m.snapshots[0].name))
	}
}

// adopt has the next engine take over, after a reboot or not.
func (m *model) adopt(reboot bool) {
	require.NoError(m.t, m.Close())
	if reboot {
		require.NoError(m.t, m.host.Reboot())
	}
	if err := m.attempt("adopt", m.open); err != nil {
		require.NotNil(m.t, m.struck.Load(), "%v", err)
	}
	// One that was put off would be tried again in a second.
	if m.closing.Err() != nil || slices.ContainsFunc(m.boxes, func(b *modelBox) bool { return m.awaitsAdoption(b.ID()) != nil }) {
		m.reopen()
	}
	for _, b := range m.boxes {
		b.Sandbox = m.find(b.ID())
		if reboot && slices.Contains(alive, b.state) {
			require.ErrorIs(m.t, b.Err(), api.ErrHostRestart)
			b.state = api.Ended
		}
		if m.struck.Load() != nil {
			m.allowForFault(b, "adopt", "")
		}
	}
}

// steps lists what can be done to a sandbox.
func (m *model) steps(b *modelBox) map[string]func() {
	ctx := m.t.Context()
	resume := func() { m.move(b, "resume", notEnded, api.Running, func() error { return b.Resume(ctx) }) }
	steps := map[string]func(){
		"create": m.create,
		"remove": func() { m.remove(b) },
		"resume": resume,
		"pause": func() {
			// An agent that would not freeze leaves a guest that cannot be saved, until it has been resumed.
			if m.move(b, "pause", alive, api.Paused, func() error { return b.Pause(ctx) }) && b.state == api.Paused && m.struck.Load() != nil {
				require.NoError(m.t, errors.Join(b.Resume(ctx), b.Pause(ctx)))
			}
		},
		"suspend": func() {
			m.move(b, "suspend", notEnded, api.Suspended, func() error {
				_, err := b.Suspend(ctx)
				return err
			})
		},
		"write": func() {
			resume()
			if b.state == api.Running {
				word := m.word()
				m.run(b.Sandbox, "set", word)
				b.memory, b.disk = word, word
			}
		},
		"fork": func() {
			var forks []*Sandbox
			m.move(b, "fork", alive, "", func() (err error) {
				forks, err = b.Fork(ctx, 1+m.random.IntN(2), api.ForkOptions{}, Extras{})
				return err
			})
			for _, fork := range forks {
				m.add(fork, b.content, b.origin)
			}
		},
		"snapshot": func() {
			name := m.word()
			if m.move(b, "snapshot", alive, "", func() error {
				_, err := b.Snapshot(ctx, api.SnapshotOptions{Name: name})
				return err
			}) {
				m.snapshots = append(m.snapshots, modelSnapshot{b.content, name, b.ID()})
				m.keepSnapshots(modelSnapshots)
			}
		},
		"policy": func() {
			name := m.word() + ".example.com"
			if m.move(b, "policy", notEnded, "", func() error { return b.SetPolicy(ctx, *allowing(name)) }) {
				b.allowed = name
			}
		},
		"gateway": m.host.KillGateway,
	}
	if m.config.Durable || b.state == api.Suspended {
		steps["restart"] = func() {
			if m.move(b, "restart", anyOpen, api.Running, func() error { return b.Restart(ctx) }) {
				b.memory = ""
			}
		}
	}
	if m.config.Durable {
		steps["adopt"] = func() { m.adopt(m.random.IntN(5) == 0) }
	}
	if len(m.snapshots) > 0 {
		m.addSnapshotSteps(steps, b, m.snapshots[m.random.IntN(len(m.snapshots))])
	}
	return steps
}

func (m *model) addSnapshotSteps(steps map[string]func(), b *modelBox, saved modelSnapshot) {
	steps["restore"] = func() { m.arrive("restore", api.Spec{Snapshot: saved.name}, saved.content) }
	steps["rollback"] = func() {
		rollBack := func() error { return b.Rollback(m.t.Context(), saved.name) }
		if saved.of != b.ID() && saved.name != b.origin {
			require.ErrorIs(m.t, rollBack(), api.ErrInvalid)
		} else if m.move(b, "rollback", anyOpen, api.Running, rollBack) {
			b.memory, b.disk = saved.memory, saved.disk
		}
	}
}

func (m *model) step() {
	for len(m.boxes) == 0 {
		m.create()
	}
	b := m.boxes[m.random.IntN(len(m.boxes))]
	steps := m.steps(b)
	name := slices.Sorted(maps.Keys(steps))[m.random.IntN(len(steps))]
	m.struck.Store(nil)
	defer func(was api.State) {
		if m.t.Failed() {
			m.t.Logf("the step was %s, of a sandbox that was %s, and the fault %q: %s", name, was, *cmp.Or(m.struck.Load(), new("")), m.story(b.ID()))
		}
	}(b.state)
	steps[name]()

	running := 0
	for _, b := range m.boxes {
		m.check(b)
		if slices.Contains(alive, b.state) {
			running++
		}
	}
	require.Len(m.t, m.Handles(), len(m.boxes))
	eventually(m.t, "a VMM and a link for each that is alive", func() bool { return len(m.host.VMMs()) == running && m.host.Links() == running })
	for len(m.boxes) > modelBoxes {
		m.remove(m.boxes[m.random.IntN(len(m.boxes))])
	}
}

// rounds returns few, or many under "make test-full".
func rounds(few int) int {
	if os.Getenv("BULKHEAD_FULL") != "" {
		return 10 * few
	}
	return few
}

func TestRandomLivesWithFaultsMatchTheModel(t *testing.T) {
	for name, configure := range map[string][]func(*setup.Config){
		"embedded": nil, "durable": {durable}, "durable with a remote store": {durable, ownRemote},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			seed := rand.Uint64()
			t.Log("seed", seed)
			m := &model{
				rig: newRig(t, configure...), random: rand.New(rand.NewPCG(seed, 0)),
				seeds: map[string]string{}, reach: map[string]int64{}, hits: map[string]int{},
			}
			for range rounds(1000) {
				m.step()
			}
			for len(m.boxes) > 0 {
				m.remove(m.boxes[0])
			}
			m.keepSnapshots(0)
			m.checkNothingIsLeft()
			t.Log(len(m.hits), "kinds of fault struck")
			assert.Greater(t, len(m.hits), 50)
		})
	}
}
