package daemon

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
)

// abandon starts a create, and gives it up once its pull is held.
func (f *imageFixture) abandon(c *client.Client, name string) {
	ctx, cancel := context.WithCancel(f.t.Context())
	defer cancel()
	ended := make(chan error)
	go func() {
		_, err := c.Create(ctx, client.Spec{Image: name})
		ended <- err
	}()
	f.awaitHeld(1)
	cancel()
	require.ErrorIs(f.t, <-ended, context.Canceled)
	f.await("the daemon has seen its client leave", func() bool { return f.changes.Load() == 0 })
}

func TestAPullOutlivesItsRequest(t *testing.T) {
	f := newImageFixture(t)
	ci, _ := f.as(keys.Key{Name: "ci"})
	name, open := f.publish("app:1"), f.shut()
	f.abandon(ci, name)
	open()
	f.await("the pull has ended", func() bool { return f.pulls() == 0 })
	require.Equal(t, []string{name}, f.listed(ci))
	require.Positive(t, f.storedBytes("ci"))
	f.create(ci, client.Spec{Image: name})
	require.EqualValues(t, 1, f.manifests.Load())
}

func TestARetryJoinsThePullAndSeesItsProgress(t *testing.T) {
	f := newImageFixture(t)
	ci, _ := f.as(keys.Key{Name: "ci"})
	name, open := f.publish("app:1"), f.shut()
	f.abandon(ci, name)
	info, err := ci.FollowPull(t.Context(), name, func(p client.ImageProgress) {
		require.Equal(t, 1, p.Layers)
		open()
	})
	require.NoError(t, err)
	require.Equal(t, name, info.Name)
	require.EqualValues(t, 1, f.manifests.Load())
}

func TestNoKeyRidesOnAnothersPull(t *testing.T) {
	f := newImageFixture(t)
	name, open := f.publish("private/app:1"), f.shut()
	granted, _ := f.as(keys.Key{Name: "granted", Images: []string{name}})
	other, _ := f.as(keys.Key{Name: "other"})
	f.abandon(granted, name)
	_, err := other.FollowPull(t.Context(), name, func(client.ImageProgress) { open() })
	require.ErrorIs(t, err, api.ErrImageNotFound)
}

func TestAKeyLearnsThatTheRegistryIsDownButNotHow(t *testing.T) {
	f := newImageFixture(t)
	ci, _ := f.as(keys.Key{Name: "ci"})
	name := f.publish("app:1")
	f.stop()

	_, err := ci.Create(t.Context(), client.Spec{Image: name})
	require.ErrorIs(t, err, api.ErrRegistry)
	require.ErrorContains(t, err, "the registry could not be reached")
	require.NotContains(t, err.Error(), "dial")
	_, err = f.operator.Create(t.Context(), client.Spec{Image: name})
	require.ErrorIs(t, err, api.ErrRegistry)
	require.ErrorContains(t, err, "dial")
}

func TestARegistryThatTimesOutIsDownToo(t *testing.T) {
	err := fmt.Errorf("%w: dial the proxy: %w", api.ErrRegistry, context.DeadlineExceeded)
	failure := new(Server).tell(&call{}, err)
	require.Equal(t, http.StatusBadGateway, failure.Status)
	require.NotContains(t, failure.Message, "proxy")
}

func TestAPullEndsWithItsKey(t *testing.T) {
	f := newImageFixture(t)
	name := f.publish("private/app:1")
	f.shut()
	ci, _ := f.as(keys.Key{Name: "ci", Images: []string{name}})
	f.abandon(ci, name)
	require.NoError(t, f.keys.Remove("ci"))
	f.await("the pull has ended", func() bool { return f.pulls() == 0 })
	require.Empty(t, f.listed(f.operator))
}

func TestALaterKeyOfThatNameDoesNotInheritAPull(t *testing.T) {
	f := newImageFixture(t)
	name, open := f.publish("private/app:1"), f.shut()
	ci, _ := f.as(keys.Key{Name: "ci", Images: []string{name}})
	f.abandon(ci, name)
	require.NoError(t, f.keys.Remove("ci"))
	later, _ := f.as(keys.Key{Name: "ci"})
	open()
	f.await("the pull has ended", func() bool { return f.pulls() == 0 })
	require.Empty(t, f.listed(later))
}

func TestAPullEndsWithTheDaemon(t *testing.T) {
	f := newImageFixture(t)
	name := f.publish("app:1")
	f.shut()
	ended := make(chan error)
	go func() {
		_, err := f.operator.PullImage(t.Context(), name)
		ended <- err
	}()
	f.awaitHeld(1)
	f.halt()
	require.Equal(t, http.StatusServiceUnavailable, statusOf(t, <-ended))
	work, err := os.ReadDir(f.engine.Store().Path("images", "tmp"))
	require.NoError(t, err)
	require.Empty(t, work)
}

func TestPullsAreBounded(t *testing.T) {
	f := newImageFixture(t)
	var running, finished, tooMany atomic.Int64
	release := make(chan struct{})
	start := func(who caller, callers *atomic.Int64, i int) error {
		_, err := f.joinPull(who, pullKey{caller: who.Name, image: fmt.Sprint(i)}, func(context.Context, progressFunc) (api.ImageInfo, error) {
			defer finished.Add(1)
			defer callers.Add(-1)
			defer running.Add(-1)
			if mine, all := callers.Add(1), running.Add(1); mine > maxCallersPulls || all > maxPulls {
				tooMany.Add(1)
			}
			<-release
			return api.ImageInfo{}, nil
		})
		return err
	}
	for _, name := range []string{"a", "b", "c"} {
		_, who := f.as(keys.Key{Name: name})
		callers := new(atomic.Int64)
		for i := range maxPendingPulls {
			require.NoError(t, start(who, callers, i))
		}
		require.ErrorIs(t, start(who, callers, maxPendingPulls), api.ErrLimit)
		require.NoError(t, start(who, callers, 0), "a retry still joins")
	}
	f.await("all turns are taken", func() bool { return running.Load() >= maxPulls })
	close(release)
	f.await("all have run", func() bool { return finished.Load() == 3*maxPendingPulls })
	require.Zero(t, tooMany.Load())
}
