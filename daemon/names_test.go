package daemon

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
)

func TestNamesAndPrefixesAreEachKeysOwnAndNeverAmbiguous(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	team, other := f.client(f.url, f.key("team", keys.DefaultQuota)), f.client(f.url, f.key("other", keys.DefaultQuota))
	web := f.create(team, client.Spec{Name: "web"})
	f.create(other, client.Spec{Name: "web"})
	_, err := team.Create(ctx, client.Spec{Name: "web"})
	require.ErrorIs(t, err, api.ErrExists)
	forks, err := team.Fork(ctx, "web", 32)
	require.NoError(t, err)
	f.restart()
	team = f.client(f.url, f.key("late", keys.DefaultQuota))
	require.ErrorIs(t, team.Remove(ctx, "web"), api.ErrNotFound)
	operator := f.client(f.socket, "")
	require.ErrorContains(t, operator.Remove(ctx, "web"), "several sandboxes")

	// Of 33, two start alike.
	starts := map[string]bool{web.ID[:1]: true}
	for _, fork := range forks {
		assert.Empty(t, fork.Name)
		if starts[fork.ID[:1]] {
			require.ErrorContains(t, operator.Remove(ctx, fork.ID[:1]), "give more of the ID")
		}
		starts[fork.ID[:1]] = true
	}
	require.NoError(t, operator.Remove(ctx, web.ID[:10]))
	for _, name := range []string{"-x", "a b", "a/b", web.ID} {
		_, err := team.Create(ctx, client.Spec{Name: name})
		require.ErrorIs(t, err, api.ErrInvalid, name)
	}
}

func TestEndingsOutliveTheDaemonForADay(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	key := f.key("team", keys.DefaultQuota)
	c := f.client(f.url, key)
	expired, crashed := f.create(c, client.Spec{Timeout: time.Hour}).ID, f.create(c, client.Spec{Name: "crashed"}).ID
	require.NoError(t, c.SetTimeout(ctx, expired, time.Millisecond))
	f.vmmOf(crashed).Crash()
	f.await("both end", func() bool { return f.lookup(expired) == nil && f.lookup(crashed).State() == api.Ended })
	require.NoError(t, f.client(f.socket, "").Remove(ctx, crashed))
	f.restart()

	c = f.client(f.url, key)
	require.ErrorContains(t, c.Pause(ctx, expired), "when its timeout passed")
	require.ErrorContains(t, c.Pause(ctx, "crashed"), "by the operator, after it had ended at")
	assert.NotContains(t, f.client(f.url, f.key("other", keys.DefaultQuota)).Pause(ctx, expired).Error(), "timeout")
	events, err := c.Events(ctx, crashed)
	require.NoError(t, err)
	var kinds []api.NoticeKind
	for event, err := range events {
		require.NoError(t, err)
		kinds = append(kinds, event.Kind)
	}
	assert.Equal(t, []api.NoticeKind{api.NoticeEnded, api.NoticeRemoved}, kinds)

	for id, age := range map[string]time.Duration{"aaaaaaaaaaaaaaaaaaaa": 24 * time.Hour, "bbbbbbbbbbbbbbbbbbbb": 26 * time.Hour} {
		require.NoError(t, f.endings.add(&ending{Ending: api.Ending{Sandbox: id, Time: time.Now().Add(-age)}}))
		f.endings.prune()
		assert.Equal(t, age == 24*time.Hour, f.endings.find(theOperator, id) != nil)
	}
}
