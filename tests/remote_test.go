//go:build host

package tests

import (
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
)

// Two state folders stand for two hosts. internal/storage/remote tests the protocol step
// by step, on S3 too, and moves a guest between two emulated hosts.
func TestRemoteSandboxHasOneOwner(t *testing.T) {
	if durableChild(t) {
		return
	}
	ctx, remote := t.Context(), t.TempDir()
	here := newDurableHost(t, bulkhead.Config{Remote: remote})
	require.NoError(t, here.engine.CheckRemote(ctx))
	there := open(t, bulkhead.Config{StateDir: t.TempDir(), Remote: remote, RemoteKeyFile: filepath.Join(sharedState(), "remote.key")})
	secret := bulkhead.Secret{Name: "TOKEN", Value: "a value that stays here", Hosts: []string{"a.example.com"}}
	box := create(t, here.engine, bulkhead.Spec{Labels: here.labels(), Policy: new(labPolicy(t, "allow a.example.com", secret))})
	id, shell := box.ID(), snapStartShell(t, box)
	shell.ask(t, box, "kept=memory; echo disk >/file")
	const hasSecret = `if [ -n "$TOKEN" ]; then echo yes; fi`
	snapshot := snapTake(t, open(t, bulkhead.Config{}), box)

	// A store that cannot be written to leaves the sandbox suspended here.
	require.NoError(t, os.WriteFile(filepath.Join(remote, "layers"), nil, 0o600))
	require.ErrorContains(t, box.Suspend(ctx), "has not reached the remote store")
	require.Equal(t, bulkhead.Suspended, box.State())
	require.False(t, box.Info().Remote)
	_, err := there.Sandbox(id)
	require.ErrorIs(t, err, bulkhead.ErrNotFound)
	require.NoError(t, os.Remove(filepath.Join(remote, "layers")))
	require.NoError(t, box.Suspend(ctx))
	require.True(t, box.Info().Remote)
	require.NoDirExists(t, filepath.Join(sharedState(), "suspended", id))

	// The engine dies with the claim won, and the guest not yet running.
	require.NoError(t, os.MkdirAll(filepath.Join(remote, "logs", id), 0o700))
	here.kill(t, durableKill{Call: "resume", Folder: filepath.Join(remote, "logs", id), Event: unix.IN_CREATE, ID: id})
	_, err = there.Sandbox(id)
	require.ErrorIs(t, err, bulkhead.ErrNotFound)
	box = here.box(t, id, bulkhead.Suspended)
	require.NoError(t, box.Resume(ctx))
	require.Equal(t, "yes", sh(t, box, hasSecret))
	shell.ask(t, box, "kept=later")
	require.NoError(t, box.Suspend(ctx))

	// Changes through two handles add up, though neither has seen the other's.
	listed, err := there.Sandboxes()
	require.NoError(t, err)
	require.Len(t, listed, 1)
	far, policy, labels := listed[0], labPolicy(t, "allow b.example.com"), here.labels()
	labels["more"] = "labels"
	require.NoError(t, far.SetPolicy(ctx, policy))
	require.NoError(t, box.SetLabels(ctx, labels))

	var race sync.WaitGroup
	var errs [2]error
	race.Go(func() { errs[0] = box.Resume(ctx) })
	race.Go(func() { errs[1] = far.Resume(ctx) })
	race.Wait()
	winner, loser, won, lost := box, far, errs[0], errs[1]
	if won != nil {
		winner, loser, won, lost = far, box, lost, won
	}
	require.NoError(t, won)
	require.ErrorIs(t, lost, bulkhead.ErrNotFound)
	assert.Equal(t, bulkhead.Closed, loser.State())
	require.ErrorIs(t, loser.Remove(), bulkhead.ErrNotFound)
	assert.Equal(t, labels, winner.Info().Labels)
	assert.Equal(t, policy.Allow, winner.Policy().Allow)
	assert.Empty(t, sh(t, winner, hasSecret), "secrets go only with their policy")
	require.Equal(t, "later\ndisk", shell.ask(t, winner, "echo $kept; "+snapFromDisk+"; cat /file"))

	// A rollback takes the sandbox out of the store too.
	require.NoError(t, winner.Suspend(ctx))
	box = here.box(t, id, bulkhead.Suspended)
	require.NoError(t, box.Rollback(ctx, snapshot))
	require.Equal(t, "memory", shell.ask(t, box, "echo $kept"))
	listed, err = there.Sandboxes()
	require.NoError(t, err)
	require.Empty(t, listed)

	require.NoError(t, box.Suspend(ctx))
	far, err = there.Sandbox(id)
	require.NoError(t, err)
	require.NoError(t, far.Remove())
	_, err = here.engine.Sandbox(id)
	require.ErrorIs(t, err, bulkhead.ErrNotFound)
	pruned, err := there.PruneRemote(ctx)
	require.NoError(t, err)
	assert.Positive(t, pruned)
	assert.Empty(t, snapList(t, remote, "layers"))
	assert.Empty(t, snapList(t, remote, "sandboxes"))
}
