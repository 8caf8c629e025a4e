package guest

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

func TestLateFreezeOrThawDoesNotUndoItsSuccessor(t *testing.T) {
	freezer, err := os.Create(filepath.Join(t.TempDir(), "cgroup.freeze"))
	require.NoError(t, err)
	defer freezer.Close()
	a := &agent{identity: &identity{}, workload: &workload{freezer: int(freezer.Fd()), events: -1}}
	freeze, thaw := &protocol.Request{Op: protocol.OpFreeze}, &protocol.Request{Op: protocol.OpThaw}
	require.NoError(t, a.freezeOrThaw(thaw, 2))
	require.Error(t, a.freezeOrThaw(freeze, 1))
	require.NoError(t, a.freezeOrThaw(freeze, 4))
	require.Error(t, a.freezeOrThaw(thaw, 3))
	written, err := os.ReadFile(freezer.Name())
	require.NoError(t, err)
	require.Equal(t, "01", string(written))
}
