package daemon

import (
	"context"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
)

const shortLease = 5 * time.Second

func TestARolloutMovesEverySandboxWhole(t *testing.T) {
	t.Parallel()
	f, ctx := newFleet(t, 2, longLease), t.Context()
	const secret = "a value that stays sealed"
	policy := &client.Policy{Allow: []api.Rule{{Host: "a.example.com"}}, Secrets: []client.Secret{{Name: "TOKEN", Value: secret, Hosts: []string{"a.example.com"}}}}
	before := map[string]client.Sandbox{}
	for range 8 {
		box := f.workers[0].create(f.c, client.Spec{Policy: policy, Timeout: time.Hour})
		f.set(box.ID, box.ID)
		before[box.ID] = box
	}
	sleeper, paused := f.create(client.Spec{Name: "sleeper"}), f.create(client.Spec{})
	pid, err := f.c.Background(ctx, sleeper, client.Command{Args: []string{"sleep"}})
	require.NoError(t, err)
	f.set(paused, "paused")
	require.NoError(t, f.c.Pause(ctx, paused))

	asking, stop := context.WithCancel(ctx)
	var askers sync.WaitGroup
	for id := range before {
		askers.Go(func() {
			for fleet.Sleep(asking, 20*time.Millisecond) {
				value, err := valueIn(ctx, f.c, id)
				if !assert.NoError(t, err) || !assert.Equal(t, id, value) {
					return
				}
			}
		})
	}
	for i, uid := range []string{"new", "newer"} {
		f.addWorker(uid)
		f.workers[i].evict()
	}
	stop()
	askers.Wait()

	for id, was := range before {
		require.True(t, slices.Contains(f.workers[2:], f.runner(id)), "it is on a new worker")
		now, err := f.c.Sandbox(ctx, id)
		require.NoError(t, err)
		assert.WithinRange(t, now.Deadline, was.Deadline, was.Deadline.Add(time.Since(was.Created)), "time in the bucket is not counted")
		assert.Empty(t, now.MissingSecrets)
		assert.Equal(t, was.PortToken, now.PortToken)
		assert.Zero(t, now.WentBack)
		rules, err := f.c.Policy(ctx, id)
		require.NoError(t, err)
		assert.Equal(t, policy.Allow, rules.Allow)
		address, err := f.runner(id).vmmOf(id).Lookup("b.example.com")
		require.NoError(t, err)
		assert.Equal(t, netip.Addr{}, address)
	}
	assert.Equal(t, 1, f.runner(sleeper).vmmOf(sleeper).Sleeping())
	require.NoError(t, f.c.Process("sleeper", pid).Kill(ctx))
	assert.Empty(t, f.runners(paused))
	require.NoError(t, f.c.Resume(ctx, paused))
	assert.Equal(t, "paused", f.get(paused))
	for _, name := range f.bucket() {
		data, _ := os.ReadFile(filepath.Join(f.dir, "bucket", name))
		require.NotContains(t, string(data), secret)
	}
}

func TestWorkersThatJoinDuringADrainShareItsSandboxes(t *testing.T) {
	t.Parallel()
	f := newFleet(t, 1, longLease)
	for range 24 {
		f.create(client.Spec{})
	}
	old, began, joined := f.workers[0], make(chan struct{}), make(chan struct{})
	begin := sync.OnceFunc(func() { close(began) })
	old.host.Inject(func(string) fake.Fault {
		begin()
		<-joined
		return fake.None
	})
	var leaving sync.WaitGroup
	leaving.Go(func() { assert.NoError(t, old.Leave(t.Context())) })
	<-began
	for _, uid := range []string{"new", "newer"} {
		name := f.addWorker(uid).member.Name
		old.await("it is known", func() bool { return old.worker.peers.Get(name).State().Ready })
	}
	close(joined)
	leaving.Wait()
	for _, p := range f.workers[1:] {
		assert.GreaterOrEqual(t, len(p.host.VMMs()), 4)
	}
}

func TestAWorkerThatCannotResumeSaysWhy(t *testing.T) {
	t.Parallel()
	f := newFleet(t, 2, longLease)
	p := f.workers[0]
	require.NoError(t, p.engine.StopStarting(t.Context()))
	peers := f.workers[1].worker.peers
	p.await("it is known", func() bool { return peers.Get(p.member.Name) != nil })
	err := peers.Get(p.member.Name).Call(t.Context(), http.MethodPost, fleet.ResumePath+f.create(client.Spec{}), nil)
	require.ErrorContains(t, err, "answered 503")
}

func TestTheLastWorkersSandboxesWaitForTheNext(t *testing.T) {
	t.Parallel()
	f := newFleet(t, 1, shortLease)
	asked, unasked := f.create(client.Spec{}), f.create(client.Spec{})
	f.set(asked, "kept")
	f.workers[0].evict()
	var asking sync.WaitGroup
	asking.Go(func() {
		value, err := valueIn(t.Context(), f.c, asked)
		assert.NoError(t, err)
		assert.Equal(t, "kept", value)
	})
	next := f.addWorker("next")
	asking.Wait()
	next.await("it runs again with no request", func() bool { return len(f.runners(unasked)) == 1 })
}

func TestADaemonsRestartLosesNothingOfItsWorker(t *testing.T) {
	t.Parallel()
	f := newFleet(t, 2, longLease)
	id := f.create(client.Spec{Recover: time.Hour})
	f.set(id, "since the checkpoint")
	p := f.runner(id)
	p.halt()
	var asking sync.WaitGroup
	asking.Go(func() {
		// This waits for it. A change could have been sent just as the connection closed, and would not be repeated.
		_, err := f.c.Sandbox(t.Context(), id)
		assert.NoError(t, err)
		value, err := valueIn(t.Context(), f.c, id)
		assert.NoError(t, err)
		assert.Equal(t, "since the checkpoint", value)
	})
	p.start(p.config)
	asking.Wait()
	assert.Same(t, p, f.runner(id))
}

func TestALostWorkersSandboxesComeBackOnceOrAreReportedLost(t *testing.T) {
	for how, lose := range map[string]func(*pod){
		"cut off from the API server": func(p *pod) { p.cluster.CutOff.Store(true) },
		// Its guests go on, as under a daemon that is frozen.
		"with no daemon": func(p *pod) { p.halt() },
		"with its node": func(p *pod) {
			p.halt()
			p.host.KillAll()
			require.NoError(p.t, p.fleet.cluster().Set(fleet.Member{Name: p.member.Name}))
		},
	} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			f, ctx := newFleet(t, 1, shortLease), t.Context()
			first, id, plain := f.workers[0], f.create(client.Spec{Recover: time.Second}), f.create(client.Spec{})
			f.set(id, "checkpointed")
			since := time.Now()
			first.await("a checkpoint", func() bool {
				box, err := f.c.Sandbox(ctx, id)
				return err == nil && box.Checkpointed.After(since)
			})
			second := f.addWorker("second")

			watching, stop := context.WithCancel(ctx)
			var watcher sync.WaitGroup
			defer watcher.Wait()
			defer stop()
			watcher.Go(func() {
				for succeeded := false; fleet.Sleep(watching, time.Millisecond); {
					running := f.runners(id)
					if succeeded && !assert.False(t, slices.Contains(running, first), "it runs beside its successor") {
						return
					}
					succeeded = succeeded || slices.Contains(running, second)
				}
			})
			lose(first)
			first.await("it is recovered", func() bool { return slices.Contains(f.runners(id), second) })

			var told atomic.Bool
			c, err := client.New(client.Config{Address: f.url, Key: f.key, WentBack: func(to time.Time) { told.Store(to.After(since)) }})
			require.NoError(t, err)
			defer c.Close()
			value, err := valueIn(ctx, c, id)
			require.NoError(t, err)
			assert.Equal(t, "checkpointed", value)
			assert.True(t, told.Load())
			f.set(id, "the successor's")

			switch how {
			case "with its node":
				_, err = f.c.Sandbox(ctx, plain)
				require.ErrorIs(t, err, api.ErrLost)
				require.ErrorIs(t, err, api.ErrNotFound)
				return
			case "with no daemon":
				first.start(first.config)
			default:
				first.cluster.CutOff.Store(false)
			}
			first.await("the old guest is killed", func() bool { return len(first.host.VMMs()) == 1 })
			assert.Equal(t, "the successor's", f.get(id))
			assert.Same(t, first, f.runner(plain))
			f.set(plain, "never lost")
		})
	}
}
