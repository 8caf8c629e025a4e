package guest

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

func TestProgramsAreFoundAsByAShell(t *testing.T) {
	dir := t.TempDir()
	for name, mode := range map[string]os.FileMode{"a/tool": 0o644, "b/tool": 0o755, "c/tool/folder": 0o755, "tool": 0o755} {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, mode))
	}
	for path, want := range map[string]string{"c:a:" + dir + "/b": "b/tool", "c:a": "a/tool", ":b": "tool"} {
		found, err := findProgram("tool", dir, path)
		require.NoError(t, err)
		require.Equal(t, filepath.Join(dir, want), filepath.Clean(found))
	}
	_, err := findProgram("tool", dir, "c")
	require.True(t, protocol.NewError(err).NotFound)
}
