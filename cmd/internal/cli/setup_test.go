package cli

import (
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSetupRefusesBeforeItBuilds(t *testing.T) {
	for _, c := range []struct{ assets, flag, want string }{
		{t.TempDir(), "--kernel-source=", "needs the path"},
		{t.TempDir(), "--kernel-source=setup.go", "not a tarball"},
		{"/dev/null/assets", "--kernel-source=setup.go", "cannot install in"},
	} {
		t.Setenv("BULKHEAD_ASSETS", c.assets)
		cmd := newSetupCommand()
		cmd.SetArgs([]string{c.flag})
		cmd.SetOut(io.Discard)
		cmd.SetErr(io.Discard)
		assert.ErrorContains(t, cmd.Execute(), c.want)
	}
}

func TestInstallingAKernelSparesTheOneInUse(t *testing.T) {
	from, to := filepath.Join(t.TempDir(), "built"), filepath.Join(t.TempDir(), "vmlinux")
	install := func(content string) os.FileInfo {
		require.NoError(t, os.WriteFile(from, []byte(content), 0o600))
		require.NoError(t, installKernel(from, to))
		info, err := os.Stat(to)
		require.NoError(t, err)
		return info
	}
	first := install("old")
	inUse, err := os.Open(to)
	require.NoError(t, err)
	defer inUse.Close()
	assert.True(t, os.SameFile(first, install("old")))
	assert.EqualValues(t, len("newer"), install("newer").Size())
	content, err := io.ReadAll(inUse)
	require.NoError(t, err)
	assert.Equal(t, "old", string(content))
}
