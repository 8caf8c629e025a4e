package e2b

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

type tree struct {
	Root
	t     *testing.T
	given map[string]owner
}

func newTree(t *testing.T, files map[string]string) *tree {
	r := &tree{Root: Root{Dir: t.TempDir()}, t: t, given: map[string]owner{}}
	r.Lchown = func(name string, uid, gid int) error {
		r.given[strings.TrimPrefix(name, r.Dir)] = owner{uid, gid}
		return nil
	}
	for name, content := range files {
		require.NoError(t, r.create(name, content, 0o644))
	}
	return r
}

func (r *tree) read(name string) string {
	content, err := os.ReadFile(r.path(name))
	require.NoError(r.t, err)
	return string(content)
}

func TestTheAccountTakesFreeNumbersOnce(t *testing.T) {
	r := newTree(t, map[string]string{
		"etc/passwd": "a:x:1000:1000::/:/bin/sh\nb:x:61000:5::/:/bin/sh", "etc/group": "a:x:1000:\nusers:x:1001:\n", "etc/shadow": "",
		"etc/skel/.profile": "skeleton", "bin/bash": "",
	})
	for range 2 {
		require.NoError(t, r.Prepare())
		require.Equal(t, "a:x:1000:1000::/:/bin/sh\nb:x:61000:5::/:/bin/sh\nuser:x:1001:1002::/home/user:/bin/bash\n", r.read("etc/passwd"))
		require.Equal(t, "a:x:1000:\nusers:x:1001:\nuser:x:1002:\n", r.read("etc/group"))
		require.Equal(t, "user:*:::::::\n", r.read("etc/shadow"))
	}
	require.Equal(t, "skeleton", r.read("home/user/.profile"))
	require.Contains(t, r.read("etc/sudoers.d/user"), "NOPASSWD")
	if os.Getuid() != 1001 {
		require.Equal(t, map[string]owner{Home: {1001, 1002}, Home + "/.profile": {1001, 1002}}, r.given)
	}
}

func TestAnEmptyRootGetsTheAccount(t *testing.T) {
	r := newTree(t, nil)
	require.NoError(t, r.Prepare())
	require.Equal(t, "user:*:1000:1000::/home/user:/bin/sh\n", r.read("etc/passwd"))
	require.DirExists(t, r.path(Home))
	require.NoFileExists(t, r.path("etc/shadow"))
}

func TestAnImagesOwnAccountGainsRightsOnlyInATemplate(t *testing.T) {
	const passwd = "user:x:61000:7::/home/user:/bin/sh\n"
	r := newTree(t, map[string]string{"etc/passwd": passwd, "home/user/roots": "", "usr/local/lib/file": ""})
	require.NoError(t, r.Prepare())
	require.NoFileExists(t, r.path("etc/sudoers.d/user"))
	require.Empty(t, r.given)

	require.NoError(t, r.PrepareTemplate())
	require.Equal(t, passwd, r.read("etc/passwd"))
	require.FileExists(t, r.path("etc/sudoers.d/user"))
	require.Equal(t, owner{61000, 7}, r.given[Home+"/roots"])
	for name, open := range map[string]bool{"code": true, "usr/local/lib": true, "usr/local/lib/file": false, "usr": false} {
		info, err := os.Stat(r.path(name))
		require.NoError(t, err)
		require.Equal(t, open, info.Mode().Perm() == fs.ModePerm, name)
	}
}

func TestAFIFOForAccountsIsRefused(t *testing.T) {
	r := newTree(t, map[string]string{"etc/group": ""})
	require.NoError(t, syscall.Mkfifo(r.path("etc/passwd"), 0o644))
	require.ErrorContains(t, r.Prepare(), "/etc/passwd is not a regular file")
}

func TestALoginShellGetsItsPathBack(t *testing.T) {
	r := newTree(t, map[string]string{"etc/profile": ""})
	require.NoError(t, r.Prepare())
	scripts, err := filepath.Glob(r.path("etc/profile.d/*.sh"))
	require.NoError(t, err)
	for given, want := range map[string]string{"/my env/bin:/bin": "/my env/bin:/bin:/usr/bin:/games", "": "/usr/bin:/bin:/games"} {
		shell := exec.CommandContext(t.Context(), "/bin/sh", "-uc", `PATH=/usr/bin:/bin:/games; . "$0"; printf %s "$PATH"`, scripts[0])
		shell.Env = []string{PathVariable + "=" + given}
		got, err := shell.Output()
		require.NoError(t, err)
		require.Equal(t, want, string(got))
	}
}
