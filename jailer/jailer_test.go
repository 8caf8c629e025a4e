package jailer

import (
	"math"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestBadConfigurationsAreRefused(t *testing.T) {
	closed, err := os.Open(os.DevNull)
	require.NoError(t, err)
	require.NoError(t, closed.Close())
	for want, change := range map[string]func(*Config){
		"no program is named":           func(c *Config) { c.Program = "" },
		"user 0 and group 7":            func(c *Config) { c.UID = 0 },
		"user 7 and group 0":            func(c *Config) { c.GID = 0 },
		"user 4294967295":               func(c *Config) { c.UID = math.MaxUint32 }, // "unchanged", to the kernel
		"group 4294967295":              func(c *Config) { c.GID = math.MaxUint32 },
		"raise Limits.OpenFiles":        func(c *Config) { c.Limits.OpenFiles = 2 },
		"file 0 is nil":                 func(c *Config) { c.Files = []*os.File{nil} },
		"descriptor 3: file already":    func(c *Config) { c.Files = []*os.File{closed} },
		"no such file or directory":     func(c *Config) { c.Program = filepath.Join(t.TempDir(), "absent") },
		"pass the cgroup: file already": func(c *Config) { c.Cgroup = closed },
	} {
		c := Config{Program: os.Args[0], UID: 7, GID: 7}
		change(&c)
		_, err := Start(c)
		assert.ErrorContains(t, err, want)
		assert.ErrorAs(t, err, new(*StepError))
	}
}

func TestEnterRefusesAProgramRunByHand(t *testing.T) {
	assert.ErrorIs(t, Enter([]Rule{{Number: unix.SYS_EXIT_GROUP}}), ErrNotStarted)
}

func TestLocateFollowsLinksAndStopsAtALoop(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.Mkdir(dir+"/sub", 0o755))
	require.NoError(t, os.WriteFile(dir+"/sub/program", nil, 0o755))
	for link, target := range map[string]string{"absolute": dir + "/relative", "relative": "sub/program", "loop": "loop"} {
		require.NoError(t, os.Symlink(target, filepath.Join(dir, link)))
	}
	found, err := locate(dir + "/absolute")
	require.NoError(t, err)
	defer unix.Close(found.dir)
	assert.Equal(t, "program", found.name)
	assert.NoError(t, unix.Faccessat(found.dir, found.name, unix.F_OK, 0))

	_, err = locate(dir + "/loop")
	assert.ErrorIs(t, err, unix.ELOOP)
}
