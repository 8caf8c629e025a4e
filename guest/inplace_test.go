package guest

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

func TestAWriteInPlaceReachesEveryNameOfARegularFile(t *testing.T) {
	dir := t.TempDir()
	me := user{Credential: syscall.Credential{Uid: uint32(os.Getuid()), Gid: uint32(os.Getgid())}}
	put := func(name, content string) error {
		return writeInPlace(filepath.Join(dir, name), strings.NewReader(content), &protocol.Request{Mode: 0o640}, me)
	}
	require.NoError(t, put("a", "the old content"))
	require.NoError(t, os.Link(filepath.Join(dir, "a"), filepath.Join(dir, "b")))
	require.NoError(t, put("a", "new"))
	content, err := os.ReadFile(filepath.Join(dir, "b"))
	require.NoError(t, err)
	require.Equal(t, "new", string(content))

	require.NoError(t, syscall.Mkfifo(filepath.Join(dir, "fifo"), 0o600))
	require.ErrorIs(t, put("fifo", ""), syscall.EINVAL)
	require.ErrorIs(t, put(".", ""), syscall.EISDIR)
}
