package engine

import (
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine/fake"
)

func TestAServiceStartsAgainWheneverACopyBootsAfresh(t *testing.T) {
	ctx, r := t.Context(), newRig(t, durable)
	service := &Service{Start: []protocol.Text{"set", "serving"}, Ready: []protocol.Text{"exit", "0"}}
	first, err := r.Create(ctx, fake.Spec(), Extras{Service: service})
	require.NoError(t, err)
	require.NoError(t, first.StartService(ctx, io.Discard))
	_, err = first.Snapshot(ctx, api.SnapshotOptions{Name: "ready"})
	require.NoError(t, err)
	box, err := r.Create(ctx, api.Spec{Snapshot: "ready"}, Extras{})
	require.NoError(t, err)

	r.run(box, "set", "changed")
	_, err = box.Suspend(ctx)
	require.NoError(t, err)
	require.NoError(t, box.Resume(ctx))
	require.Equal(t, "changed", r.kept(box)[0], "it is still running")

	require.NoError(t, box.Restart(ctx))
	require.Equal(t, "serving", r.kept(box)[0])

	r.run(box, "set", "changed")
	_, err = box.SuspendFiles(ctx)
	require.NoError(t, err)
	r.reopen()
	box = r.find(box.ID())
	require.NoError(t, box.Resume(ctx))
	require.Equal(t, "serving", r.kept(box)[0])
}

func TestAServiceThatFailsLeavesItsSandboxToBeMended(t *testing.T) {
	ctx, r := t.Context(), newRig(t, durable)
	box, err := r.Create(ctx, fake.Spec(), Extras{Service: &Service{Start: []protocol.Text{"exit", "3"}, Ready: []protocol.Text{"exit", "1"}}})
	require.NoError(t, err)
	require.ErrorContains(t, box.StartService(ctx, io.Discard), "start command: exit status 3")
	r.run(box, "set", "value")
	require.NoError(t, box.Restart(ctx))
	require.Equal(t, []string{"", "value"}, r.kept(box))
}
