package engine

import (
	"context"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
)

// patience only ends a test that is failing.
const patience = time.Minute

// rig is an engine on a fake host, with all that it has told of.
type rig struct {
	*Engine
	t      *testing.T
	host   *fake.Host
	config setup.Config

	mu      sync.Mutex
	notices map[string][]api.Notice // by sandbox
}

func newRig(t *testing.T, configure ...func(*setup.Config)) *rig {
	r := &rig{t: t, host: fake.New(t), notices: map[string][]api.Notice{}}
	r.config = r.host.Config()
	r.config.Notices = func(n api.Notice) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.notices[n.Sandbox] = append(r.notices[n.Sandbox], n)
	}
	for _, change := range configure {
		change(&r.config)
	}
	require.NoError(t, r.open())
	t.Cleanup(func() {
		r.host.Inject(nil)
		require.NoError(t, r.Close())
	})
	return r
}

func durable(c *setup.Config) { c.Durable = true }

// ownRemote is beside the state folder, and so in memory, where a sync costs nothing.
func ownRemote(c *setup.Config) { remoteAt(filepath.Dir(c.StateDir))(c) }

func remoteAt(dir string) func(*setup.Config) {
	return func(c *setup.Config) { c.Remote, c.RemoteKeyFile = dir+"/store", dir+"/key" }
}

func (r *rig) open() error {
	e, err := Open(Options{Config: r.config, Jails: r.host, Network: r.host, LiveRoot: r.host.LiveRoot(), GatewayRetry: time.Millisecond})
	if err == nil {
		r.Engine = e
	}
	return err
}

func (r *rig) reopen() {
	r.t.Helper()
	require.NoError(r.t, r.Close())
	require.NoError(r.t, r.open())
}

func (r *rig) create(change ...func(*api.Spec)) *Sandbox {
	r.t.Helper()
	spec := fake.Spec()
	for _, f := range change {
		f(&spec)
	}
	box, err := r.Create(r.t.Context(), spec, Extras{})
	require.NoError(r.t, err)
	return box
}

func allowing(name string) *api.Policy { return &api.Policy{Allow: []api.Rule{{Host: name}}} }

func online(spec *api.Spec) { spec.Policy = allowing("example.com") }

func (r *rig) find(id string) *Sandbox {
	r.t.Helper()
	box, err := r.Sandbox(r.t.Context(), id)
	require.NoError(r.t, err)
	return box
}

func (r *rig) vmmOf(box *Sandbox) *fake.VMM { return r.host.VMM(box.Info().PID) }

func (r *rig) heard(id string) []api.Notice {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.notices[id])
}

// story returns a sandbox's notices, as "kind" or "kind:detail".
func (r *rig) story(id string) string {
	var words []string
	for _, n := range r.heard(id) {
		words = append(words, strings.TrimSuffix(string(n.Kind)+":"+n.Detail, ":"))
	}
	return strings.Join(words, " ")
}

func (r *rig) awaitStory(id, want string) {
	r.t.Helper()
	require.EventuallyWithT(r.t, func(t *assert.CollectT) { assert.Equal(t, want, r.story(id)) }, patience, time.Millisecond)
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(time.Millisecond) {
		require.True(t, time.Now().Before(deadline), what)
	}
}

// resolves waits for the guest to have a gateway, and returns what that says of a name.
func (r *rig) resolves(box *Sandbox, name string) (address netip.Addr) {
	r.t.Helper()
	eventually(r.t, "a network", func() bool {
		var err error
		address, err = r.vmmOf(box).Lookup(name)
		return err == nil
	})
	return address
}

// command runs one of a fake guest's programs.
func command(ctx context.Context, box *Sandbox, args ...string) (output string, err error) {
	call, err := box.Open(ctx, &protocol.Request{Op: protocol.OpStart, Command: &protocol.Command{
		Args: protocol.Convert[protocol.Text](args), Detach: args[0] == "sleep",
	}})
	if err != nil {
		return "", err
	}
	defer call.Close()
	if _, err := call.Reply(); err != nil {
		return "", err
	}
	_, err = call.ReceiveOutput(func(_ protocol.Kind, data []byte) error {
		output += string(data)
		return nil
	})
	return output, call.Explain(err)
}

func (r *rig) run(box *Sandbox, args ...string) string {
	r.t.Helper()
	output, err := command(r.t.Context(), box, args...)
	require.NoError(r.t, err)
	return output
}

// checkNothingIsLeft is for an engine whose sandboxes and snapshots have all been removed.
func (r *rig) checkNothingIsLeft() {
	r.t.Helper()
	require.NoError(r.t, r.Close())
	assert.Empty(r.t, r.host.VMMs())
	assert.Zero(r.t, r.host.Links())
	assert.Empty(r.t, r.arrivals)
	for _, pattern := range []string{"run/*/*", "state/kept/*", "state/suspended/*"} {
		left, err := filepath.Glob(filepath.Join(r.host.Dir, pattern))
		require.NoError(r.t, err)
		assert.Empty(r.t, left)
	}
}

// stateAfter replays notices by the table of transitions, and fails at one that it does not allow.
func stateAfter(t *testing.T, notices []api.Notice) (possible []api.State) {
	t.Helper()
	for i, n := range notices {
		if n.Kind == api.NoticeRemoved {
			require.Equal(t, []api.State{api.Closed}, possible, "%v", notices)
			continue
		}
		table := []action{create, adopt, pause, suspend, resume, rollBack, restart, end, closeBox, snapshot, setPolicy}
		a := table[slices.IndexFunc(table, func(a action) bool { return a.notice == n.Kind })]
		if a.from == nil {
			require.True(t, i == 0 || possible[0] == api.Closed, "%v", notices)
			possible = anyOpen
		} else {
			possible = slices.DeleteFunc(slices.Clone(possible), func(s api.State) bool { return !slices.Contains(a.from, s) })
			require.NotEmpty(t, possible, "notice %d of %v", i, notices)
		}
		if a.to != "" {
			possible = []api.State{a.to}
		}
	}
	return possible
}
