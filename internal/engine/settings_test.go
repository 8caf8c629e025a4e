package engine

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

func TestVersion1SettingsAreUpgraded(t *testing.T) {
	stored := time.Date(2026, 1, 2, 0, 0, 0, 0, time.UTC)
	decode := func(text string) (settings, error) {
		return decodeSettings(&store.Manifest{Created: stored, Shape: shapeOf(&api.Spec{}, ""), Settings: []byte(text)})
	}
	const record = `{"version":1,"owner":"team","seed":"s","deadline":"2026-01-03T00:00:00Z","timeout":5,"suspend_on_timeout":true,"retention":7,"auto_resume":true}`
	got, err := decode(fmt.Sprintf(`{"labels":{"a":"b","bulkhead.daemon":%q}}`, record))
	require.NoError(t, err)
	assert.Equal(t, settings{
		Version: settingsVersion, Labels: map[string]string{"a": "b"}, Tenant: json.RawMessage(record),
		Life: Life{Deadline: stored.AddDate(0, 0, 1), Timeout: 5, SuspendOnTimeout: true, Retention: 7, AutoResume: true},
	}, got)
	again, err := decode(string(got.encode()))
	require.NoError(t, err)
	assert.Equal(t, got, again)

	got, err = decode(`{}`)
	require.NoError(t, err)
	assert.Equal(t, Life{Parked: stored}, got.Life, "an embedder suspends on purpose")

	_, err = decode(`{"version":3,"life":[]}`)
	require.ErrorIs(t, err, api.ErrVersion)
	_, err = decode(`{"labels":{"bulkhead.daemon":"{"}}`)
	require.ErrorIs(t, err, api.ErrCorrupt)
}

func TestASnapshotHasNoTenantAndNoClock(t *testing.T) {
	r := newRig(t)
	spec := fake.Spec()
	spec.Timeout = time.Hour
	box, err := r.Create(t.Context(), spec, Extras{Tenant: json.RawMessage(`"the seed of its tokens"`)})
	require.NoError(t, err)
	require.NoError(t, second(box.Snapshot(t.Context(), api.SnapshotOptions{Name: "saved"})))
	manifest, err := r.store.Stat(store.Snapshots, "saved")
	require.NoError(t, err)
	assert.NotRegexp(t, "tokens|deadline", string(manifest.Settings))
}
