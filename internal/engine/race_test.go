package engine

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
)

// anyCall makes one of all the calls that there are, on a sandbox that others are using too.
func anyCall(ctx context.Context, r *rig, box *Sandbox) {
	calls := []func() error{
		func() error { return box.Pause(ctx) },
		func() error { return box.Resume(ctx) },
		func() error { return box.Resume(ctx) },
		func() error { return box.Restart(ctx) },
		func() error { return box.Rollback(ctx, box.ID()) },
		func() error { return box.SetPolicy(ctx, *allowing("example.org")) },
		func() error { return box.SetLabels(ctx, map[string]string{"a": "b"}) },
		func() error {
			return box.Amend(ctx, func(l *Life, _ *json.RawMessage) { l.Grant(rand.N(time.Second)) })
		},
		func() error { return second(box.Suspend(ctx)) },
		func() error { return second(box.Snapshot(ctx, api.SnapshotOptions{Name: box.ID()})) },
		func() error { return second(box.Fork(ctx, 2, api.ForkOptions{}, Extras{})) },
		func() error { return second(command(ctx, box, "set", "x")) },
		func() error { return second(r.Sandboxes(ctx)) },
		func() error { return second(box.Devices()) },
		func() error { return second(fmt.Sprint(box.Info(), box.Totals()), nil) },
		func() error { return errors.Join(r.Drain(ctx), r.CancelDrain(ctx)) },
		func() error { return box.Remove(context.WithoutCancel(ctx)) },
	}
	_ = calls[rand.N(len(calls))]() // any may be refused
}

func second[T any](_ T, err error) error { return err }

func TestCallsThatRaceKeepToTheTableAndLeaveNothing(t *testing.T) {
	t.Parallel()
	const most = 5
	r := newRig(t, durable, func(c *setup.Config) { c.Spares, c.Idle, c.MaxSandboxes = 2, 200*time.Millisecond, most })
	r.host.Inject(func(string) fake.Fault {
		if rand.N(100) == 0 {
			return 1 + rand.N[fake.Fault](2)
		}
		return fake.None
	})
	spec := fake.Spec()
	spec.Policy, spec.SuspendOnTimeout = allowing("example.com"), true
	var callers sync.WaitGroup
	for range 6 {
		callers.Go(func() {
			for range rounds(400) {
				// A command in a paused guest waits, and some calls are given up half way.
				ctx, cancel := context.WithTimeout(t.Context(), rand.N(200*time.Millisecond))
				if boxes := r.Handles(); len(boxes) < 3 {
					_, _ = r.Create(ctx, spec, Extras{})
				} else {
					anyCall(ctx, r, boxes[rand.N(len(boxes))])
				}
				cancel()
			}
		})
	}
	callers.Wait()

	r.host.Inject(nil)
	boxes, err := r.Sandboxes(t.Context())
	require.NoError(t, err)
	for _, box := range boxes {
		require.NoError(t, box.Remove(t.Context()))
	}
	r.checkNothingIsLeft()
	require.Greater(t, len(r.notices), 10)
	for id := range r.notices {
		assert.Equal(t, []api.State{api.Closed}, stateAfter(t, r.heard(id)))
	}
}

func TestASandboxThatIsBeingRemovedCannotBeFoundAgain(t *testing.T) {
	var r *rig
	var stored error
	r = newRig(t, func(c *setup.Config) {
		c.Notices = func(n api.Notice) {
			// From this notice on, a lookup goes to the store.
			if n.Kind == api.NoticeClosed {
				stored = second(r.shelf.Find(t.Context(), n.Sandbox))
			}
		}
	})
	box := r.create()
	require.NoError(t, second(box.Suspend(t.Context())))
	require.NoError(t, box.Remove(t.Context()))
	require.ErrorIs(t, stored, api.ErrNotFound)
}

func TestEventsComeOneAtATimeFromForksToo(t *testing.T) {
	r := newRig(t)
	var inside, overlaps atomic.Int32
	heard := map[string]int{} // the race detector watches this too
	parent := r.create(online, func(spec *api.Spec) {
		spec.Events = func(e api.Event) {
			overlaps.Add(inside.Add(1) - 1)
			defer inside.Add(-1)
			heard[e.Sandbox]++
			runtime.Gosched()
		}
	})
	forks, err := parent.Fork(t.Context(), 4, api.ForkOptions{}, Extras{})
	require.NoError(t, err)
	var guests sync.WaitGroup
	want := map[string]int{}
	for _, box := range append(forks, parent) {
		want[box.ID()] = 200
		guests.Go(func() {
			for range 200 {
				assert.NoError(t, second(r.vmmOf(box).Lookup("example.com")))
			}
		})
	}
	guests.Wait()
	require.NoError(t, r.Close())
	assert.Zero(t, overlaps.Load())
	assert.Equal(t, want, heard)
}

func TestNoticesOfManySandboxesComeOneAtATime(t *testing.T) {
	var inside, overlaps, heard atomic.Int32
	r := newRig(t, func(c *setup.Config) {
		c.Notices = func(api.Notice) {
			overlaps.Add(inside.Add(1) - 1)
			defer inside.Add(-1)
			heard.Add(1)
			time.Sleep(time.Millisecond)
		}
	})
	var callers sync.WaitGroup
	for _, box := range []*Sandbox{r.create(), r.create(), r.create(), r.create()} {
		callers.Go(func() {
			for range 10 {
				assert.NoError(t, errors.Join(box.Pause(t.Context()), box.Resume(t.Context())))
			}
		})
	}
	callers.Wait()
	assert.Zero(t, overlaps.Load())
	assert.EqualValues(t, 4*(1+2*10), heard.Load())
}

func TestParallelCreatesFillTheHostExactly(t *testing.T) {
	r := newRig(t, func(c *setup.Config) { c.MaxSandboxes = 4 })
	parent := r.create()
	// One fork runs, and the other is held up, while room is asked for.
	var loads atomic.Int32
	held, release := make(chan struct{}), make(chan struct{})
	r.host.Inject(func(step string) fake.Fault {
		if step == "vmm.load" && loads.Add(1) == 2 {
			close(held)
			<-release
		}
		return fake.None
	})
	forked := make(chan error)
	go func() { forked <- second(parent.Fork(t.Context(), 2, api.ForkOptions{}, Extras{})) }()
	<-held
	eventually(t, "the first fork", func() bool { return len(r.Handles()) == 2 })
	_, fourth := r.Create(t.Context(), fake.Spec(), Extras{})
	_, fifth := r.Create(t.Context(), fake.Spec(), Extras{})
	close(release)
	require.NoError(t, <-forked)
	require.NoError(t, fourth)
	require.ErrorIs(t, fifth, api.ErrFull)
}
