package daemon

import (
	"encoding/json"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

func TestADeadlineIsToldToItsOwner(t *testing.T) {
	f := newFixture(t)
	key := f.key("team", keys.DefaultQuota)
	c := f.client(f.url, key)
	next := f.follow(c)
	f.create(c, client.Spec{Timeout: time.Nanosecond})
	assert.Equal(t, []string{"created", "removed:timeout"}, []string{next(), next()})
	assert.Empty(t, f.all())

	id := f.create(c, client.Spec{Timeout: time.Nanosecond, SuspendOnTimeout: true}).ID
	assert.Equal(t, []string{"created", "suspended:timeout"}, []string{next(), next()})
	// The timeout that a resume grants must not pass before the connect has replaced it.
	status, reply := f.call(key, "POST /sandboxes/"+id+"/connect", `{"timeout":3600}`)
	require.Equal(t, http.StatusOK, status, reply)
	f.call(key, "POST /sandboxes/"+id+"/connect", `{"timeout":1}`)
	box, err := c.Sandbox(t.Context(), id)
	require.NoError(t, err)
	assert.Equal(t, api.Running, box.State)
	assert.WithinDuration(t, time.Now().Add(time.Hour), box.Deadline, patience)

	for _, want := range []int{http.StatusNoContent, http.StatusConflict} {
		status, _ = f.call(key, "POST /sandboxes/"+id+"/pause", "")
		assert.Equal(t, want, status)
	}
	f.call(key, "PUT /sandboxes/"+id+"/paused-retention", `{"pausedRetentionSeconds":0}`)
	assert.Equal(t, []string{"resumed", "suspended:asked", "removed:timeout"}, []string{next(), next(), next()})
}

func TestAVisitorWakesAnIdleSandboxAndNoOther(t *testing.T) {
	f := newFixture(t, func(c *Config) { c.Engine.Idle = 50 * time.Millisecond })
	c := f.client(f.socket, "")
	next := f.follow(c)
	id := f.create(c, client.Spec{PublicPorts: true}).ID
	assert.Equal(t, []string{"created", "suspended:idle"}, []string{next(), next()})
	status, reply := f.visit(id, "")
	require.Equal(t, http.StatusOK, status, reply)
	assert.Equal(t, []string{"resumed", "suspended:idle"}, []string{next(), next()})

	require.NoError(t, c.Suspend(t.Context(), id))
	status, reply = f.visit(id, "")
	assert.Equal(t, http.StatusBadGateway, status)
	assert.Contains(t, reply, "is suspended")
}

// visit asks for a guest's port 80.
func (f *fixture) visit(id, token string) (status int, reply string) {
	return f.call("", "GET /page", "", headerSandbox, id, headerPort, "80", headerPortToken, token)
}

func TestACommandsTimeoutFollowsItIntoAForkAndAcrossARestart(t *testing.T) {
	f := newFixture(t)
	c := f.client(f.socket, "")
	id := f.create(c, client.Spec{}).ID
	for _, timeout := range []time.Duration{0, 2 * time.Second} {
		p, err := c.Start(t.Context(), id, client.Command{Args: []string{"sleep"}, Timeout: timeout})
		require.NoError(t, err)
		p.Detach()
	}
	forks, err := c.Fork(t.Context(), id, 1)
	require.NoError(t, err)
	require.NoError(t, c.Pause(t.Context(), id))
	f.await("a kill in the fork", func() bool { return f.vmmOf(forks[0].ID).Sleeping() == 1 })
	f.restart()
	require.NoError(t, f.client(f.socket, "").Resume(t.Context(), id))
	f.await("a kill at the resume", func() bool { return f.vmmOf(id).Sleeping() == 1 })
}

func TestASandboxOfTheFirstReleaseKeepsItsOwnerAndTokens(t *testing.T) {
	f := newFixture(t)
	key := f.key("team", keys.DefaultQuota)
	box := f.create(f.client(f.url, key), client.Spec{Timeout: time.Hour, Labels: map[string]string{"a": "b"}})
	label, err := json.Marshal(map[string]any{"version": 1, "owner": "team", "template": "base", "seed": f.lookup(box.ID).seed(), "deadline": box.Deadline})
	require.NoError(t, err)
	f.halt()

	paths, err := filepath.Glob(f.host.LiveRoot() + "/*/" + box.ID + ".json")
	require.NoError(t, err)
	var live map[string]json.RawMessage
	require.NoError(t, store.ReadRecord(paths[0], &live))
	live["settings"], err = json.Marshal(map[string]any{"created": box.Created, "labels": map[string]string{"a": "b", "bulkhead.daemon": string(label)}})
	require.NoError(t, err)
	old, err := store.EncodeRecord(live)
	require.NoError(t, errors.Join(err, os.WriteFile(paths[0], old, 0o600)))

	f.restart()
	adopted, err := f.client(f.url, key).Sandbox(t.Context(), box.ID)
	require.NoError(t, err)
	assert.Equal(t, box, adopted)
}
