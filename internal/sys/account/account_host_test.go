//go:build host

package account

import (
	"errors"
	"io/fs"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func ownerAt(t *testing.T, path string) uint32 {
	info, err := os.Lstat(path)
	require.NoError(t, err)
	return ownerOf(info)
}

func TestHostRootFollowsNoLinkOfAFoldersUser(t *testing.T) {
	top := t.TempDir()
	dir, secret := top+"/state", top+"/secret"
	require.NoError(t, os.MkdirAll(dir+"/images/deep", 0o700))
	require.NoError(t, errors.Join(os.WriteFile(secret, nil, 0o600), os.WriteFile(dir+"/notes", nil, 0o600), os.Symlink(secret, dir+"/images/link")))
	require.NoError(t, HandOver(dir, Daemon, []string{"images", "absent"}))
	for path, want := range map[string]uint32{dir + "/images/deep": Daemon.UID, dir: 0, dir + "/notes": 0, secret: 0} {
		assert.Equal(t, want, ownerAt(t, path), path)
	}

	// The folders above are closed to it.
	folder, err := OpenFolder(dir)
	require.NoError(t, err)
	defer folder.Close()
	done := folder.User.Act()
	_, followed := os.ReadFile(folder.Join("images", "link"))
	written, unmarked := os.WriteFile(folder.Join("new"), nil, 0o600), os.Remove(folder.Join(markName))
	done()
	require.ErrorIs(t, followed, fs.ErrPermission)
	require.ErrorIs(t, unmarked, fs.ErrPermission)
	require.NoError(t, written)
	assert.Equal(t, Daemon.UID, ownerAt(t, dir+"/new"))
	_, err = os.ReadFile(secret)
	require.NoError(t, err, "root has its rights again")
}

func TestHostOnlyRootsMarkCounts(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, HandOver(dir, Daemon, nil))
	require.NoError(t, os.Chown(dir+"/"+markName, 1000, 1000))
	_, err := OpenFolder(dir)
	require.ErrorContains(t, err, "root's own file")
	for _, text := range []string{"0", "root", "", "4294967296"} {
		_, err := Lookup(text)
		require.Error(t, err, text)
	}
}
