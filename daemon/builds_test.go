package daemon

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile"
	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/plan"
	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/planner"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

func init() {
	newJob = func(e *engine.Engine, b *api.Build) *dockerfile.Job {
		job := dockerfile.NewJob(e, b)
		job.Plan = func(_ context.Context, request plan.Request, host plan.Host) (*plan.Plan, error) {
			return planner.Plan(request, host)
		}
		return job
	}
}

func smallBuild(name, dockerfile string) client.Build {
	return client.Build{Names: []string{name}, Dockerfile: []byte(dockerfile), Memory: fake.Spec().Memory, Disk: fake.Spec().Disk}
}

func (f *fixture) claimed() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(f.claims)
}

// startEndlessBuild returns once its step's command has been asked for.
func (f *fixture) startEndlessBuild(ctx context.Context, c *client.Client) (wait func() error) {
	started, ended := make(chan bool, 1), make(chan error, 1)
	f.host.Inject(func(step string) fake.Fault {
		if step == "agent."+string(protocol.OpStart) && len(started) == 0 {
			started <- true
		}
		return fake.None
	})
	defer f.host.Inject(nil)
	go func() {
		_, err := c.Build(ctx, smallBuild("endless", "FROM scratch\nRUN sleep"))
		ended <- err
	}()
	select {
	case <-started:
	case err := <-ended:
		require.FailNow(f.t, "the build ended", "%v", err)
	}
	return func() error { return <-ended }
}

func TestAKeyBuildsOnlyWithinItsCeilingAndItsOwnNames(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	operator, team, other := f.client(f.socket, ""), f.client(f.url, f.key("team", keys.DefaultQuota)), f.client(f.url, f.key("other", keys.DefaultQuota))
	_, err := operator.Build(ctx, smallBuild("private", "FROM scratch\nENV OF=operator"))
	require.NoError(t, err)
	built, err := team.Build(ctx, smallBuild("mine", "FROM scratch\nENV OF=team"))
	require.NoError(t, err)
	assert.Equal(t, "mine:latest", built.Name)
	again := smallBuild("private", "FROM mine\nUSER $OF")
	again.Pull = true
	built, err = team.Build(ctx, again)
	require.NoError(t, err)
	assert.Equal(t, "team", built.User)
	listed, err := team.Images(ctx)
	require.NoError(t, err)
	assert.Contains(t, listed, built)
	kept, err := f.engine.Image("private")
	require.NoError(t, err)
	assert.Contains(t, kept.Env, "OF=operator")

	for _, line := range []string{
		"FROM mine", "FROM private", "COPY --from=private a b", "RUN --mount=from=private,target=/a exit 0", "FROM bulkhead.invalid/keys/team/mine:latest",
	} {
		for _, pull := range []bool{false, true} {
			b := smallBuild("stolen", "FROM scratch\n"+line)
			b.Pull = pull
			_, err := other.Build(ctx, b)
			assert.Contains(t, []int{http.StatusForbidden, http.StatusBadRequest}, statusOf(t, err), line)
			assert.ErrorContains(t, err, "Dockerfile:2: ", line)
		}
	}
	_, err = other.Build(ctx, smallBuild("bulkhead.invalid/keys/team/mine", "FROM scratch"))
	assert.ErrorIs(t, err, api.ErrImageName)

	wide := smallBuild("wide", "FROM scratch")
	wide.Policy = &api.Policy{Allow: []api.Rule{{Host: "example.org"}}}
	_, err = team.Build(ctx, wide)
	assert.ErrorIs(t, err, fs.ErrPermission)
	wide.Policy.Allow[0].Host = "www.example.com"
	_, err = team.Build(ctx, wide)
	assert.NoError(t, err)
	assert.Zero(t, f.claimed())
}

func TestAFailedBuildTellsAKeyWhatTheLibraryWould(t *testing.T) {
	f := newFixture(t)
	c := f.client(f.url, f.key("team", keys.DefaultQuota))
	_, err := c.Build(t.Context(), smallBuild("a", "FROM scratch\nRUN exit 3"))
	assert.EqualError(t, err, "Dockerfile:2: RUN exit 3: exit status 3")
	exit, _ := errors.AsType[*api.ExitError](err)
	assert.Equal(t, &api.ExitError{Code: 3}, exit)
	for line, want := range map[string]error{
		"RUN --network=host exit 0": errors.ErrUnsupported, "COPY absent /": fs.ErrNotExist, "RUN absent": fs.ErrNotExist,
	} {
		_, err := c.Build(t.Context(), smallBuild("a", "FROM scratch\n"+line))
		assert.ErrorIs(t, err, want, line)
		assert.ErrorAs(t, err, new(*api.BuildError), line)
		assert.Equal(t, http.StatusBadRequest, statusOf(t, err), line)
	}
	images, err := c.Images(t.Context())
	require.NoError(t, err)
	assert.Empty(t, images)
}

func TestABuildIsWithinItsKeysQuota(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	quota := keys.DefaultQuota
	quota.Sandboxes, quota.Disk = 1, 2*fake.Spec().Disk
	c := f.client(f.url, f.key("team", quota))
	b := smallBuild("a", "FROM scratch")

	box := f.create(c, client.Spec{})
	_, err := c.Build(ctx, b)
	assert.ErrorContains(t, err, "2 sandboxes")
	_, err = c.Commit(ctx, box.ID, "a")
	assert.ErrorContains(t, err, "2 sandboxes")
	_, err = f.client(f.url, f.key("other", quota)).Commit(ctx, box.ID, "a")
	assert.ErrorIs(t, err, api.ErrNotFound)
	require.NoError(t, c.Remove(ctx, box.ID))

	running, cancel := context.WithCancel(ctx)
	wait := f.startEndlessBuild(running, c)
	_, err = c.Create(ctx, client.Spec{})
	assert.ErrorContains(t, err, "2 sandboxes")
	cancel()
	assert.ErrorIs(t, wait(), context.Canceled)
	f.await("a client that goes ends its build", func() bool { return f.claimed() == 0 })

	// The context counts, beside the step's disk, whose default fits the quota.
	b.Context, b.Disk = t.TempDir(), 0
	large := filepath.Join(b.Context, "large")
	require.NoError(t, os.WriteFile(large, make([]byte, fake.Spec().Disk+1), 0o644))
	_, err = c.Build(ctx, b)
	assert.ErrorContains(t, err, "bytes of disk")
	assert.Equal(t, http.StatusTooManyRequests, statusOf(t, err))
	require.NoError(t, os.WriteFile(filepath.Join(b.Context, ".dockerignore"), []byte("large"), 0o644))
	_, err = c.Build(ctx, b)
	assert.NoError(t, err)
	assert.Zero(t, f.claimed())
}

func TestABuildsCacheCountsAgainstItsKey(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	quota := keys.DefaultQuota
	// This is room for a step's disk, and not for a cache mount's new file system as well.
	quota.Disk = fake.Spec().Disk + 16
	c := f.client(f.url, f.key("team", quota))
	_, err := c.Build(ctx, smallBuild("a", "FROM scratch\nRUN --mount=type=cache,target=/c exit 0\nRUN exit 0"))
	assert.ErrorContains(t, err, "Dockerfile:3: ")
	assert.ErrorContains(t, err, "bytes of disk")

	freed, err := f.client(f.socket, "").PruneBuilds(ctx)
	require.NoError(t, err)
	assert.Zero(t, freed, "the operator has a cache of its own")
	freed, err = c.PruneBuilds(ctx)
	require.NoError(t, err)
	assert.Positive(t, freed)
	f.create(c, client.Spec{})
}

func TestABuildEndsWithItsKeyAndAtADrainOrAStop(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	operator := f.client(f.socket, "")
	wait := f.startEndlessBuild(ctx, operator)
	require.NoError(t, operator.Drain(ctx))
	assert.ErrorIs(t, wait(), api.ErrDraining)
	_, err := operator.Build(ctx, smallBuild("a", "FROM scratch"))
	assert.ErrorIs(t, err, api.ErrDraining)
	require.NoError(t, operator.CancelDrain(ctx))

	// One build has no request, as a template's has none.
	wait = f.startEndlessBuild(ctx, f.client(f.url, f.key("team", keys.DefaultQuota)))
	key, err := f.keys.Get("team")
	require.NoError(t, err)
	background, release, err := f.admitBuild(ctx, caller{Key: key}, fake.Spec(), nil)
	require.NoError(t, err)
	require.NoError(t, f.keys.Remove("team"))
	assert.Error(t, wait())
	<-background.ctx.Done()
	assert.ErrorIs(t, context.Cause(background.ctx), errStranger)
	release()
	f.await("the builds give their quota back", func() bool { return f.claimed() == 0 })

	wait = f.startEndlessBuild(ctx, operator)
	f.halt()
	assert.ErrorContains(t, wait(), "the daemon is stopping")
}

func TestADrainEndsAContextThatHasStalled(t *testing.T) {
	f := newFixture(t)
	body, pipe := io.Pipe()
	defer pipe.Close()
	go func() { _ = wire.Frames(nil, pipe).Send(wire.Build{Build: smallBuild("a", "FROM scratch")}) }()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, f.url+own+"/builds", body)
	require.NoError(t, err)
	request.Header.Set(headerKey, f.key("team", keys.DefaultQuota))
	go func() {
		f.await("the build is admitted", func() bool { return f.claimed() > 1 })
		assert.NoError(t, f.Drain(t.Context()))
	}()
	response, err := http.DefaultTransport.RoundTrip(request)
	require.NoError(t, err)
	defer response.Body.Close()
	assert.Equal(t, http.StatusServiceUnavailable, response.StatusCode)
	assert.Zero(t, f.claimed())
}
