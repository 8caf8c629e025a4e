package daemon

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

func TestACommandIsOneRequestBothWays(t *testing.T) {
	f := newFixture(t)
	c := f.client(f.url, f.key("slow", keys.Quota{Sandboxes: 1, CPUs: 1, Memory: 1 << 30, Disk: 1 << 30, Rate: 1}))
	id := f.create(c, client.Spec{}).ID
	stdin, typing := io.Pipe()
	echo, stdout := io.Pipe()
	p, err := c.Start(t.Context(), id, client.Command{Args: []string{"cat", "\xff"}, Stdin: stdin, Stdout: stdout})
	require.NoError(t, err)
	waited := make(chan error)
	go func() { waited <- p.Wait() }()
	for i := range 200 {
		sent := bytes.Repeat([]byte{byte(i)}, 1+i*1000)
		go func() { _, _ = typing.Write(sent) }()
		got := make([]byte, len(sent))
		_, err := io.ReadFull(echo, got)
		require.NoError(t, err)
		require.True(t, bytes.Equal(sent, got))
	}
	require.NoError(t, typing.Close())
	require.NoError(t, <-waited)
}

type failing struct{}

func (failing) Write([]byte) (int, error) { return 0, syscall.EPIPE }

func TestACommandFailsAsItDoesInTheLibrary(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	c := f.client(f.url, f.key("team", keys.DefaultQuota))
	id := f.create(c, client.Spec{}).ID
	unread, _ := io.Pipe()
	defer unread.Close()
	both := func(cmd client.Command, want error) {
		t.Helper()
		local := f.lookup(id).library.Command(ctx, "")
		local.Args, local.Env, local.Stdin, local.Stdout = cmd.Args, cmd.Env, cmd.Stdin, cmd.Stdout
		for _, err := range []error{local.Run(), c.Run(ctx, id, cmd)} {
			if exit, ok := errors.AsType[*api.ExitError](want); ok {
				assert.Equal(t, exit, err)
			} else {
				assert.ErrorIs(t, err, want)
			}
		}
	}
	both(client.Command{Args: []string{"exit", "0"}, Stdin: unread}, nil)
	both(client.Command{Args: []string{"exit", "7"}}, &api.ExitError{Code: 7})
	both(client.Command{}, api.ErrInvalid)
	both(client.Command{Args: []string{"get"}, Env: []string{"=x"}}, api.ErrInvalid)
	both(client.Command{Args: []string{strings.Repeat("x", 8<<20)}}, api.ErrInvalid)
	both(client.Command{Args: []string{"absent"}, Stdin: unread}, api.ErrCommandNotFound)
	both(client.Command{Args: []string{"absent"}}, fs.ErrNotExist)
	both(client.Command{Args: []string{"cat"}, Stdin: iotest.ErrReader(io.ErrNoProgress)}, io.ErrNoProgress)
	both(client.Command{Args: []string{"get"}, Stdout: failing{}}, syscall.EPIPE)
	require.NoError(t, c.Pause(ctx, id))
	both(client.Command{Args: []string{"get"}}, api.ErrState)
	require.ErrorIs(t, f.client(f.url, "wrong").Run(ctx, id, client.Command{Args: []string{"cat"}, Stdin: unread}), fs.ErrPermission)
}

func TestWhatEndsACommandThatIsFollowed(t *testing.T) {
	f := newFixture(t)
	c := f.client(f.socket, "")
	id := f.create(c, client.Spec{}).ID
	sleep := func(ctx context.Context, timeout time.Duration) *client.Process {
		p, err := c.Start(ctx, id, client.Command{Args: []string{"sleep"}, Timeout: timeout})
		require.NoError(t, err)
		return p
	}
	require.ErrorIs(t, sleep(t.Context(), time.Millisecond).Wait(), context.DeadlineExceeded)
	p := sleep(t.Context(), time.Hour)
	require.NoError(t, p.Signal(t.Context(), "SIGTERM"))
	assert.Equal(t, &api.ExitError{Code: 143, Signal: syscall.SIGTERM}, p.Wait())

	for _, paused := range []bool{false, true} {
		ctx, cancel := context.WithCancelCause(t.Context())
		p = sleep(ctx, 0)
		if paused {
			require.NoError(t, c.Pause(t.Context(), id))
		}
		cancel(io.ErrNoProgress)
		require.Equal(t, io.ErrNoProgress, p.Wait())
		require.NoError(t, c.Resume(t.Context(), id))
		f.await("its death", func() bool { return f.vmmOf(id).Sleeping() == 0 })
	}

	// One that was only attached to, or that is suspended, goes on.
	p = sleep(t.Context(), 0)
	ctx, cancel := context.WithCancel(t.Context())
	attached, err := c.Attach(ctx, id, p.PID, nil, nil)
	require.NoError(t, err)
	cancel()
	require.ErrorIs(t, attached.Wait(), context.Canceled)
	require.NoError(t, c.Suspend(t.Context(), id))
	require.ErrorIs(t, p.Wait(), api.ErrState)
	require.NoError(t, c.Resume(t.Context(), id))
	assert.Equal(t, 1, f.vmmOf(id).Sleeping())
}

func FuzzStreams(f *testing.F) {
	first, err := protocol.AppendMessage(nil, wire.Command{Args: []protocol.Text{"cat"}, Stdin: true})
	require.NoError(f, err)
	f.Add(first)
	f.Add(append(first, "\x02\x01\x00\x00\x00x\x04\x00\x00\x00\x00more"...))
	f.Add([]byte("\x01\x04\x00\x00\x00null"))
	s := newFixture(f)
	quota := keys.DefaultQuota
	quota.Rate = 1_000_000
	key := s.key("team", quota)
	id := s.create(s.client(s.url, key), client.Spec{}).ID
	f.Fuzz(func(t *testing.T, body []byte) {
		if bytes.Contains(body, []byte(base64.StdEncoding.EncodeToString([]byte("sleep")))) {
			return
		}
		for _, line := range []string{"POST " + own + "/sandboxes/" + id + "/commands", "PUT " + own + "/sandboxes/" + id + "/tree?path=/"} {
			status, reply := s.call(key, line, string(body))
			require.Less(t, status, http.StatusInternalServerError, reply)
		}
	})
}

func TestARequestThatIsLeftUnreadCostsNoPanic(t *testing.T) {
	var log bytes.Buffer
	f := newFixture(t, func(c *Config) { c.Engine.Logger = slog.New(slog.NewTextHandler(&log, nil)) })
	c := f.client(f.socket, "")
	for range 20 {
		require.ErrorIs(t, c.Run(t.Context(), "missing", client.Command{Args: []string{"get"}}), api.ErrNotFound)
	}
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		f.respond(w, r, "test", func(c *call) error {
			c.readWhileAnswering()
			return noContent(c, nil)
		})
	}))
	server.Config.ErrorLog = slog.NewLogLogger(f.log.Handler(), slog.LevelError)
	server.Start()
	for range 20 {
		response, err := server.Client().Post(server.URL, "", strings.NewReader("unread"))
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
	}
	server.Close()
	f.halt()
	assert.NotContains(t, log.String(), "panic")
}
