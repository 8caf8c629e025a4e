package engine

import (
	"encoding/json"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
)

func withTimeout(timeout time.Duration, suspend bool) func(*api.Spec) {
	return func(spec *api.Spec) { spec.Timeout, spec.SuspendOnTimeout = timeout, suspend }
}

func (r *rig) grant(box *Sandbox, timeout time.Duration) {
	require.NoError(r.t, box.Amend(r.t.Context(), func(l *Life, _ *json.RawMessage) { l.Grant(timeout) }))
}

func TestADeadlineRemovesOrSuspends(t *testing.T) {
	r := newRig(t)
	r.awaitStory(r.create(withTimeout(time.Nanosecond, false)).ID(), "created closed removed:timeout")

	box := r.create(withTimeout(time.Nanosecond, true))
	r.awaitStory(box.ID(), "created suspended:timeout")
	assert.Zero(t, box.Info().Deadline)
	_, err := command(t.Context(), box, "get")
	require.ErrorIs(t, err, api.ErrState, "a use does not wake it")
	r.grant(box, time.Hour)
	require.NoError(t, box.Resume(t.Context()))
	assert.WithinDuration(t, time.Now().Add(time.Hour), box.Info().Deadline, patience)
}

func TestADeadlineThatPassesWithNoEngineIsActedOnByTheNext(t *testing.T) {
	r := newRig(t, durable)
	box := r.create(withTimeout(time.Hour, false))
	// Only the record has the earlier deadline.
	box.takeTurn()
	stored := box.current()
	stored.settings.Life.Deadline = time.Now().Add(-time.Second)
	require.NoError(t, box.ledger.write(stored))
	box.yield()
	r.reopen()
	r.awaitStory(box.ID(), "created closed adopted closed removed:timeout")
	r.checkNothingIsLeft()
}

func TestAnIdleSandboxIsSuspendedAndItsNextUseWakesIt(t *testing.T) {
	r := newRig(t, func(c *setup.Config) { c.Idle = 20 * time.Millisecond })
	box := r.create(withTimeout(time.Hour, false))
	deadline := box.Info().Deadline
	r.awaitStory(box.ID(), "created suspended:idle")
	assert.Equal(t, deadline, box.Info().Deadline)
	_, err := command(Quietly(t.Context()), box, "get")
	require.ErrorIs(t, err, api.ErrState)

	// No command is refused, wherever in a suspension it comes.
	for i := range 50 {
		r.run(box, "set", strconv.Itoa(i))
		time.Sleep(time.Duration(i) * time.Millisecond)
		require.True(t, strings.HasPrefix(r.run(box, "get"), strconv.Itoa(i)+"\n"))
	}
	assert.Equal(t, deadline, box.Info().Deadline)
}

func TestWorkKeepsASandboxFromBeingIdle(t *testing.T) {
	r := newRig(t, func(c *setup.Config) { c.Idle = time.Hour })
	idle, commanded, computing, used := r.create(), r.create(), r.create(), r.create()
	r.run(commanded, "sleep")
	done, err := used.Use(t.Context())
	require.NoError(t, err)
	defer done()
	for _, box := range r.Handles() {
		box.doWhatIsDue()
	}
	r.vmmOf(computing).Compute(time.Hour)
	for _, box := range r.Handles() {
		box.mu.Lock()
		box.activity.used = time.Now().Add(-2 * time.Hour)
		box.mu.Unlock()
		box.doWhatIsDue()
		assert.Equal(t, box == idle, box.State() == api.Suspended)
	}
}

func TestMemoryPressureSuspendsAndRefuses(t *testing.T) {
	r := newRig(t, func(c *setup.Config) { c.Idle = time.Hour })
	box := r.create()
	r.host.SetMemoryShare(0.9)
	r.awaitStory(box.ID(), "created suspended:memory pressure")
	require.ErrorIs(t, second(r.Create(t.Context(), fake.Spec(), Extras{})), api.ErrFull)
	require.ErrorIs(t, box.Resume(t.Context()), api.ErrFull)
	r.host.SetMemoryShare(0)
	r.run(box, "get")
}

func TestADrainStopsTheClockUntilTheNextEngine(t *testing.T) {
	r := newRig(t, durable)
	running, paused := r.create(withTimeout(time.Hour, false)), r.create()
	r.run(running, "set", "kept")
	require.NoError(t, paused.Pause(t.Context()))
	before := running.Info().Deadline
	require.NoError(t, r.Drain(t.Context()))
	assert.Zero(t, running.Info().Deadline)
	require.ErrorIs(t, second(r.Create(t.Context(), fake.Spec(), Extras{})), api.ErrDraining)
	require.ErrorIs(t, running.Resume(t.Context()), api.ErrDraining)

	require.NoError(t, r.Close())
	require.NoError(t, r.host.Reboot())
	require.NoError(t, r.open())
	require.NoError(t, second(r.Sandboxes(t.Context())))
	require.NoError(t, r.ResumeDrained(t.Context()))
	running = r.find(running.ID())
	assert.Equal(t, []api.State{api.Running, api.Suspended}, []api.State{running.State(), r.find(paused.ID()).State()})
	assert.Contains(t, r.run(running, "get"), "kept\nkept")
	assert.WithinRange(t, running.Info().Deadline, before.Add(1), before.Add(patience))
}

func TestAFailedIdleSuspensionDoesNotPutOffTheDeadline(t *testing.T) {
	r := newRig(t)
	box := r.create()
	box.takeTurn()
	box.suspendAfter = time.Now().Add(time.Hour)
	box.yield()
	r.grant(box, time.Nanosecond)
	r.awaitStory(box.ID(), "created closed removed:timeout")
}
