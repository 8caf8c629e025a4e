package engine

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
)

func TestAVMMRunsOnUntilItsAdoptionSucceeds(t *testing.T) {
	r := newRig(t, durable)
	box := r.create()
	pid := box.Info().PID
	r.host.Inject(func(step string) fake.Fault {
		if step == "jail.adopt" {
			return fake.Refuse
		}
		return fake.None
	})
	r.reopen()
	require.ErrorIs(t, second(r.Sandbox(t.Context(), box.ID())), api.ErrInUse)
	require.NotNil(t, r.host.VMM(pid))

	r.host.Inject(nil)
	r.awaitStory(box.ID(), "created closed adopted")
	require.Equal(t, pid, r.find(box.ID()).Info().PID)
}
