package engine

import (
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/api/setup"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
)

// newWarmRig has one spare, which has prepared for the snapshot "warm".
func newWarmRig(t *testing.T) (_ *rig, spare *fake.VMM) {
	r := newRig(t, func(c *setup.Config) { c.Spares = 1 })
	box := r.create(func(s *api.Spec) { s.Cold = true })
	for _, name := range []string{"earlier", "warm", "later"} {
		_, err := box.Snapshot(t.Context(), api.SnapshotOptions{Name: name})
		require.NoError(t, err)
	}
	require.NoError(t, box.Close())
	var prepared atomic.Bool
	r.host.Inject(func(step string) fake.Fault {
		prepared.CompareAndSwap(false, step == "vmm.prepare")
		return fake.None
	})
	require.NoError(t, r.Warm(t.Context(), api.Spec{Snapshot: "warm"}))
	require.True(t, prepared.Load())
	require.Len(t, r.host.VMMs(), 1)
	return r, r.host.VMMs()[0]
}

func TestASpareThatHasMappedASnapshotServesOnlyGuestsThatHaveIt(t *testing.T) {
	for name, served := range map[string]bool{"warm": true, "later": true, "earlier": false, "": false} {
		t.Run(name, func(t *testing.T) {
			r, spare := newWarmRig(t)
			box := r.create(func(s *api.Spec) {
				if name != "" {
					*s = api.Spec{Snapshot: name}
				}
			})
			assert.Equal(t, served, r.vmmOf(box) == spare)
		})
	}
}

func TestNoSpareKeepsASnapshotThatIsRemoved(t *testing.T) {
	r, spare := newWarmRig(t)
	require.NoError(t, r.RemoveSnapshot("warm"))
	assert.False(t, slices.Contains(r.host.VMMs(), spare))
	assert.Len(t, r.host.VMMs(), 1)
}

func TestEachOfTheLastEightGuestsHasASpare(t *testing.T) {
	r, spare := newWarmRig(t)
	warm := func(i int) {
		spec := fake.Spec()
		spec.Memory = int64(128+i) << 20
		require.NoError(t, r.Warm(t.Context(), spec))
	}
	for i := range 7 {
		warm(i)
	}
	assert.True(t, slices.Contains(r.host.VMMs(), spare))
	assert.Len(t, r.host.VMMs(), 8)

	warm(7)
	assert.False(t, slices.Contains(r.host.VMMs(), spare))
	assert.Len(t, r.host.VMMs(), 8)
}
