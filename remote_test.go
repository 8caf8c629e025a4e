package bulkhead

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

func TestRemoteSettingsAreChecked(t *testing.T) {
	for _, c := range []Config{
		{Remote: "gs://bucket"},
		{Remote: "s3://bucket?endpoint=http://127.0.0.1:1", RemoteCredentials: RemoteCredentials{AccessKey: "alone"}},
	} {
		c.StateDir = t.TempDir()
		_, err := Open(c)
		require.ErrorIs(t, err, ErrInvalid)
	}
	engine, err := Open(Config{StateDir: t.TempDir()})
	require.NoError(t, err)
	defer engine.Close()
	require.ErrorIs(t, engine.CheckRemote(t.Context()), ErrNoRemote)
	_, err = engine.PruneRemote(t.Context())
	require.ErrorIs(t, err, ErrNoRemote)
}

func TestWhatTravelledIsHeldToTheBoundsOfASpec(t *testing.T) {
	shape := (&Spec{}).shape("")
	require.NoError(t, checkTravelled(&store.Manifest{Shape: shape, Settings: settings{}.encode()}))
	for _, saved := range []settings{
		{Checkpoints: Checkpoints{Every: time.Nanosecond}},
		{Checkpoints: Checkpoints{Every: time.Hour, Keep: -1}},
		{Labels: map[string]string{"long": strings.Repeat("x", maxLabels)}},
		{Limits: Limits{CPU: -1}},
		{Policy: &storedPolicy{}},
	} {
		require.ErrorIs(t, checkTravelled(&store.Manifest{Shape: shape, Settings: saved.encode()}), ErrCorrupt)
	}
	shape.Memory = 1 << 60
	require.ErrorIs(t, checkTravelled(&store.Manifest{Shape: shape, Settings: settings{}.encode()}), ErrCorrupt)
}
