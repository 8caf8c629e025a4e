package engine

import (
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
)

func (r *rig) createTransient() *Sandbox {
	r.t.Helper()
	box, err := r.Create(r.t.Context(), fake.Spec(), Extras{Transient: true})
	require.NoError(r.t, err)
	return box
}

func TestATransientSandboxIsUnknownAndEndsWithADurableEngine(t *testing.T) {
	r := newRig(t, durable)
	box := r.createTransient()
	_, err := box.Snapshot(t.Context(), api.SnapshotOptions{Name: "kept"})
	require.NoError(t, err)
	_, err = box.Suspend(t.Context())
	require.ErrorIs(t, err, api.ErrState)
	require.NoError(t, r.Drain(t.Context()))

	assert.Equal(t, api.Running, box.State())
	assert.Empty(t, r.Handles())
	assert.Empty(t, r.heard(box.ID()))
	for _, pattern := range []string{"run/*/*", "state/kept/*", "state/disks/*"} {
		records, err := filepath.Glob(filepath.Join(r.host.Dir, pattern))
		require.NoError(t, err)
		assert.Empty(t, records)
	}

	r.reopen()
	assert.Equal(t, api.Closed, box.State())
	assert.Empty(t, r.Handles())
	require.NoError(t, r.create(func(spec *api.Spec) { *spec = api.Spec{Snapshot: "kept"} }).Remove(t.Context()))
	require.NoError(t, r.RemoveSnapshot("kept"))
	r.checkNothingIsLeft()
}

func TestATransientSandboxTakesRoomAndIsNeverIdle(t *testing.T) {
	r := newRig(t, func(c *setup.Config) { c.MaxSandboxes, c.Idle = 1, time.Hour })
	box := r.createTransient()
	assert.Nil(t, box.timer)
	_, err := r.Create(t.Context(), fake.Spec(), Extras{})
	require.ErrorIs(t, err, api.ErrFull)
	require.NoError(t, box.Close())
	r.create()
}

func TestOnlyABuildHasItsCacheVolumes(t *testing.T) {
	r := newRig(t)
	const name = CachePrefix + "a"
	_, err := r.CreateVolume(api.Volume{Name: name})
	require.ErrorIs(t, err, api.ErrInvalid)
	require.NoError(t, r.CreateCache(name, 16<<20))

	listed, err := r.Volumes()
	require.NoError(t, err)
	assert.Empty(t, listed)
	spec, mounts := fake.Spec(), []api.Mount{{Volume: name, Path: "/cache"}}
	_, err = r.Create(t.Context(), spec, Extras{Transient: true, Caches: mounts})
	require.NoError(t, err)
	spec.Volumes = mounts
	_, err = r.Create(t.Context(), spec, Extras{})
	require.ErrorIs(t, err, api.ErrInvalid)
}
