package engine

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

func TestRemoteSettingsAreChecked(t *testing.T) {
	for _, c := range []setup.Config{
		{Remote: "gs://bucket"},
		{Remote: "s3://bucket?endpoint=http://127.0.0.1:1", RemoteCredentials: setup.RemoteCredentials{AccessKey: "alone"}},
	} {
		c.StateDir = t.TempDir()
		_, err := Open(Options{Config: c})
		require.ErrorIs(t, err, api.ErrInvalid)
	}
	engine, err := Open(Options{Config: setup.Config{StateDir: t.TempDir()}})
	require.NoError(t, err)
	defer engine.Close()
	require.ErrorIs(t, engine.CheckRemote(t.Context()), api.ErrNoRemote)
	_, err = engine.PruneRemote(t.Context())
	require.ErrorIs(t, err, api.ErrNoRemote)
}

func TestWhatTravelledIsHeldToTheBoundsOfASpec(t *testing.T) {
	shape := shapeOf(&api.Spec{}, "")
	require.NoError(t, checkTravelled(&store.Manifest{Shape: shape, Settings: settings{}.encode()}))
	for _, saved := range []settings{
		{Checkpoints: api.Checkpoints{Every: time.Nanosecond}},
		{Checkpoints: api.Checkpoints{Every: time.Hour, Keep: -1}},
		{Labels: map[string]string{"long": strings.Repeat("x", maxLabels)}},
		{Limits: api.Limits{CPU: -1}},
		{Policy: &api.Policy{}},
	} {
		require.ErrorIs(t, checkTravelled(&store.Manifest{Shape: shape, Settings: saved.encode()}), api.ErrCorrupt)
	}
	shape.Memory = 1 << 60
	require.ErrorIs(t, checkTravelled(&store.Manifest{Shape: shape, Settings: settings{}.encode()}), api.ErrCorrupt)
}

func TestCallsToASilentRemoteStoreCanBeCancelled(t *testing.T) {
	asked := make(chan struct{})
	silent := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, request *http.Request) {
		_, _ = io.Copy(io.Discard, request.Body)
		select {
		case asked <- struct{}{}:
		case <-request.Context().Done():
		}
		<-request.Context().Done()
	}))
	defer silent.Close()
	r := newRig(t, func(c *setup.Config) { c.Remote, c.Timeout = "s3://bucket?region=r&endpoint="+silent.URL, time.Hour })
	box := r.create()
	for name, call := range map[string]func(context.Context) error{
		"check":   r.CheckRemote,
		"prune":   func(ctx context.Context) error { return second(r.PruneRemote(ctx)) },
		"find":    func(ctx context.Context) error { return second(r.Sandbox(ctx, store.NewID())) },
		"list":    func(ctx context.Context) error { return second(r.Sandboxes(ctx)) },
		"suspend": func(ctx context.Context) error { return second(box.Suspend(ctx)) },
	} {
		ctx, cancel := context.WithCancel(t.Context())
		go func() {
			<-asked
			cancel()
		}()
		require.ErrorIs(t, call(ctx), context.Canceled, name)
	}
	assert.Equal(t, api.Suspended, box.State())
}
