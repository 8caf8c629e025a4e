package engine

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
)

// kept returns what a fake guest has in its memory and on its disk.
func (r *rig) kept(box *Sandbox) []string { return strings.Split(r.run(box, "get"), "\n")[:2] }

func TestASuspensionOfFilesStoresNoMemoryAndResumesWithABoot(t *testing.T) {
	r := newRig(t, durable, ownRemote)
	box := r.create(online, func(spec *api.Spec) { spec.AutoResume = true })
	r.run(box, "set", "value")
	require.NoError(t, box.Pause(t.Context()))
	for _, news := range []bool{true, false} {
		parked, err := box.SuspendFiles(t.Context())
		require.NoError(t, err)
		require.Equal(t, news, parked)
	}
	r.reopen()
	box = r.find(box.ID())
	_, err := command(t.Context(), box, "get")
	require.ErrorIs(t, err, api.ErrState, "no use wakes it")
	require.NoError(t, box.Resume(t.Context()))
	require.Equal(t, []string{"", "value"}, r.kept(box))

	r.run(box, "set", "again")
	_, err = box.Suspend(t.Context())
	require.NoError(t, err)
	require.Equal(t, []string{"again", "again"}, r.kept(box), "the next suspension is whole")
}

func TestADeadlineSuspendsOnlyFilesIfTheGuestWritesThemOut(t *testing.T) {
	for _, syncs := range []bool{true, false} {
		r := newRig(t)
		spec := fake.Spec()
		spec.SuspendOnTimeout = true
		box, err := r.Create(t.Context(), spec, Extras{FilesOnTimeout: true})
		require.NoError(t, err)
		r.run(box, "set", "value")
		if !syncs {
			r.host.Inject(func(step string) fake.Fault { return map[string]fake.Fault{"agent.sync": fake.Refuse}[step] })
			_, err = box.SuspendFiles(t.Context())
			require.ErrorContains(t, err, "did not write out its files")
		}
		r.grant(box, time.Nanosecond)
		r.awaitStory(box.ID(), "created suspended:timeout")
		stored, _, err := r.loadSuspended(box.ID())
		require.NoError(t, err)
		require.Equal(t, syncs, len(stored.Memory) == 1 && stored.Memory[0].Used <= 8<<10)
		stored.Release()

		r.grant(box, time.Hour)
		require.NoError(t, box.Resume(t.Context()))
		require.Equal(t, []string{map[bool]string{false: "value"}[syncs], "value"}, r.kept(box))
	}
}
