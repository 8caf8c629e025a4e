package daemon

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// bearer is a client's transport. Once it is gone it sends nothing, not even a goodbye.
type bearer struct {
	key  string
	life context.Context
}

func (b bearer) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(b.life)
	r.Header.Set("Authorization", "Bearer "+b.key)
	return (&http.Transport{DisableKeepAlives: true}).RoundTrip(r)
}

type model struct {
	*mcp.ClientSession
	t      *testing.T
	vanish func()
}

func connectModel(t *testing.T, url, key string) (*model, error) {
	life, vanish := context.WithCancel(t.Context())
	t.Cleanup(vanish)
	transport := &mcp.StreamableClientTransport{Endpoint: url, HTTPClient: &http.Client{Transport: bearer{key, life}}, MaxRetries: -1}
	session, err := mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).Connect(t.Context(), transport, nil)
	return &model{session, t, vanish}, err
}

func newModel(t *testing.T, url, key string) *model {
	m, err := connectModel(t, url, key)
	require.NoError(t, err)
	return m
}

// try takes names and values in turn.
func (m *model) try(tool string, fields ...any) (text string, failed bool) {
	m.t.Helper()
	input := map[string]any{}
	for pair := range slices.Chunk(fields, 2) {
		input[pair[0].(string)] = pair[1]
	}
	result, err := m.CallTool(m.t.Context(), &mcp.CallToolParams{Name: tool, Arguments: input})
	require.NoError(m.t, err)
	return result.Content[0].(*mcp.TextContent).Text, result.IsError
}

func (m *model) use(tool string, fields ...any) string {
	m.t.Helper()
	text, failed := m.try(tool, fields...)
	require.False(m.t, failed, text)
	return text
}

func (m *model) refusal(tool string, fields ...any) string {
	m.t.Helper()
	text, failed := m.try(tool, fields...)
	require.True(m.t, failed, text)
	return text
}

func TestAModelReachesOnlyWhatItsSessionMade(t *testing.T) {
	f := newFixture(t)
	key := f.key("team", keys.DefaultQuota)
	c := f.client(f.url, key)
	others := f.create(c, client.Spec{}).ID
	_, err := c.Snapshot(t.Context(), others, "others")
	require.NoError(t, err)
	m := newModel(t, f.url+"/mcp?allow=a.example.com", key)
	id := m.use("create_sandbox")

	assert.Contains(t, m.refusal("run_command", "sandbox", others, "command", "get"), "this session has no sandbox")
	assert.Contains(t, m.refusal("rollback_sandbox", "sandbox", id, "snapshot", "others"), "this session has no snapshot")
	for _, field := range []string{"policy", "allow", "rootfs", "image"} {
		assert.Contains(t, m.refusal("create_sandbox", field, "/"), field)
	}
	assert.Contains(t, m.refusal("fork_sandbox", "sandbox", id, "count", 32), "32")
	assert.Contains(t, m.refusal("run_command", "sandbox", id, "command", "exit 3"), "[exit status 3]")

	_, err = f.vmmOf(id).Lookup("b.example.com")
	require.NoError(t, err)
	assert.Contains(t, m.use("run_command", "sandbox", id, "command", "set first"), "the network denied b.example.com")
	assert.Equal(t, "[exit status 0]", m.use("run_command", "sandbox", id, "command", "set first"))
	saved := m.use("snapshot_sandbox", "sandbox", id)
	m.use("run_command", "sandbox", id, "command", "set second")
	fork := m.use("fork_sandbox", "sandbox", id)
	m.use("rollback_sandbox", "sandbox", id, "snapshot", saved)
	assert.Regexp(t, "^first\n", m.use("run_command", "sandbox", id, "command", "get"))
	assert.Regexp(t, "^second\n", m.use("run_command", "sandbox", fork, "command", "get"))
	assert.Contains(t, m.use("expose_port", "sandbox", id, "port", 80), f.url+" with these headers:\n"+headerSandbox+": "+id)

	status, _ := f.call(f.key("other", keys.DefaultQuota), "DELETE /mcp", "", wire.HeaderSession, m.ID())
	assert.Equal(t, http.StatusNotFound, status)
	_, err = connectModel(t, f.url+"/mcp", "")
	require.ErrorContains(t, err, "Unauthorized")
	assert.Contains(t, newModel(t, f.url+"/mcp?allow=example.org", key).refusal("create_sandbox"), "example.org", "over the ceiling")

	require.NoError(t, m.Close())
	f.await("only the others are left", func() bool {
		snapshots, err := c.Snapshots(t.Context())
		return err == nil && len(snapshots) == 1 && len(f.host.VMMs()) == 1
	})
}

func TestAClientThatVanishesLeavesNothingRunning(t *testing.T) {
	f := newFixture(t)
	f.sessions.hangUp = time.Millisecond
	m := newModel(t, f.url+"/mcp", f.key("team", keys.DefaultQuota))
	id := m.use("create_sandbox")
	for _, box := range []string{id, m.use("fork_sandbox", "sandbox", id)} {
		assert.WithinDuration(t, time.Now(), f.lookup(box).Info().Deadline, 2*time.Minute, "should the daemon be killed")
	}
	go func() {
		_, _ = m.CallTool(t.Context(), &mcp.CallToolParams{Name: "run_command", Arguments: map[string]any{"sandbox": id, "command": "sleep"}})
	}()
	f.await("the command runs", func() bool { return f.vmmOf(id).Sleeping() == 1 })
	m.vanish()
	f.await("all are removed", func() bool { return len(f.host.VMMs()) == 0 })
}

func TestAModelUsesAFleet(t *testing.T) {
	t.Parallel()
	f := newFleet(t, 3, longLease)
	quota := keys.DefaultQuota
	quota.Sandboxes = 3
	key, err := f.keys.Create("small", quota)
	require.NoError(t, err)
	for range quota.Sandboxes {
		m := newModel(t, f.url+"/mcp", key)
		id := m.use("create_sandbox")
		assert.Contains(t, m.use("run_command", "sandbox", id, "command", "get"), id)
	}
	// A router hears of them when it next asks the workers.
	f.workers[0].await("the quota holds", func() bool {
		m := newModel(t, f.url+"/mcp", key)
		text, failed := m.try("create_sandbox")
		if !failed {
			m.use("remove_sandbox", "sandbox", text)
		}
		require.NoError(t, m.Close())
		return strings.Contains(text, "quota")
	})
}
