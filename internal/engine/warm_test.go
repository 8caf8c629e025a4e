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
	box := r.create()
	for _, name := range []string{"warm", "other"} {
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

func TestASpareThatHasMappedASnapshotServesOnlyThat(t *testing.T) {
	for name, spec := range map[string]api.Spec{"warm": {Snapshot: "warm"}, "other": {Snapshot: "other"}, "fresh": fake.Spec()} {
		t.Run(name, func(t *testing.T) {
			r, spare := newWarmRig(t)
			box := r.create(func(s *api.Spec) { *s = spec })
			assert.Equal(t, name == "warm", r.vmmOf(box) == spare)
		})
	}
}

func TestNoSpareKeepsASnapshotThatIsRemovedOrNoLongerExpected(t *testing.T) {
	for _, change := range []func(*rig) error{
		func(r *rig) error { return r.RemoveSnapshot("warm") },
		func(r *rig) error { return r.Warm(t.Context(), fake.Spec()) },
	} {
		r, spare := newWarmRig(t)
		require.NoError(t, change(r))
		assert.False(t, slices.Contains(r.host.VMMs(), spare))
		assert.Len(t, r.host.VMMs(), 1)
	}
}
