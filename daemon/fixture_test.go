package daemon

import (
	"context"
	"errors"
	"iter"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
	"github.com/bulkhead-vm/bulkhead/internal/testkit/apicheck"
)

// patience only ends a test that is failing.
const patience = time.Minute

// fixture is a daemon on a fake host.
type fixture struct {
	*Server
	t      testing.TB
	host   *fake.Host
	socket string
	url    string
	// halt stops it, and leaves its sandboxes.
	halt func()
}

func newFixture(t testing.TB, configure ...func(*Config)) *fixture {
	f := &fixture{t: t, host: fake.New(t)}
	config := Config{
		Engine: f.host.Config(), Templates: map[string]api.Spec{defaultTemplate: fake.Spec()},
		Ceiling: api.Policy{Allow: []api.Rule{{Host: "*.example.com"}}},
	}
	for _, change := range configure {
		change(&config)
	}
	f.socket = filepath.Join(f.host.Dir, "socket")
	f.start(config)
	t.Cleanup(func() { f.halt() })
	return f
}

func (f *fixture) start(config Config) {
	s, err := open(config, engine.Options{Jails: f.host, Network: f.host, LiveRoot: f.host.LiveRoot(), GatewayRetry: time.Millisecond})
	require.NoError(f.t, err)
	unix, err := ListenUnix(f.socket)
	require.NoError(f.t, err)
	tcp, err := ListenTCP("127.0.0.1:0", nil, false)
	require.NoError(f.t, err)
	f.Server, f.url = s, "http://"+tcp.Addr().String()
	ctx, stop := context.WithCancel(context.Background())
	served := make(chan error)
	go func() { served <- s.Serve(ctx, unix, tcp) }()
	f.halt = sync.OnceFunc(func() {
		stop()
		require.NoError(f.t, errors.Join(<-served, s.Close()))
	})
}

// restart has a new daemon adopt the sandboxes.
func (f *fixture) restart() {
	f.halt()
	f.start(f.config)
}

func (f *fixture) create(c *client.Client, spec client.Spec) client.Sandbox {
	f.t.Helper()
	box, err := c.Create(f.t.Context(), spec)
	require.NoError(f.t, err)
	return box
}

func (f *fixture) vmmOf(id string) *fake.VMM { return f.host.VMM(f.lookup(id).Info().PID) }

func (f *fixture) await(what string, done func() bool) {
	f.t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(time.Millisecond) {
		require.True(f.t, time.Now().Before(deadline), what)
	}
}

// follow returns a function that waits for the next event, as "kind" or "kind:detail".
func (f *fixture) follow(c *client.Client) func() string {
	ctx, cancel := context.WithTimeout(f.t.Context(), patience)
	events, err := c.Events(ctx, "")
	require.NoError(f.t, err)
	next, stop := iter.Pull2(events)
	f.t.Cleanup(func() {
		cancel()
		stop()
	})
	return func() string {
		event, err, _ := next()
		require.NoError(f.t, err)
		return strings.TrimSuffix(string(event.Kind)+":"+event.Detail, ":")
	}
}

func (f *fixture) key(name string, quota keys.Quota) string {
	secret, err := f.keys.Create(name, quota)
	require.NoError(f.t, err)
	return secret
}

func (f *fixture) client(address, key string) *client.Client {
	c, err := client.New(client.Config{Address: address, Key: key, Wrap: func(next http.RoundTripper) http.RoundTripper {
		return apicheck.Transport(f.t, document, next)
	}})
	require.NoError(f.t, err)
	f.t.Cleanup(c.Close)
	return c
}

// call sends "METHOD PATH", as if over TCP. header holds names and values in turn.
func (f *fixture) call(key, line, body string, header ...string) (status int, reply string) {
	method, path, _ := strings.Cut(line, " ")
	r, w := httptest.NewRequest(method, path, strings.NewReader(body)), httptest.NewRecorder()
	r.Header.Set(headerKey, key)
	for pair := range slices.Chunk(header, 2) {
		r.Header.Set(pair[0], pair[1])
	}
	f.ServeHTTP(w, r)
	return w.Code, w.Body.String()
}

func statusOf(t *testing.T, err error) int {
	t.Helper()
	var failure *client.Error
	require.ErrorAs(t, err, &failure)
	return failure.Status
}
