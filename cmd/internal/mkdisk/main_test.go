package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestEqualFoldersGiveEqualDisks(t *testing.T) {
	var disks [2][]byte
	out := filepath.Join(t.TempDir(), "disk")
	for i := range disks {
		dir := t.TempDir()
		require.NoError(t, os.WriteFile(dir+"/program", []byte("text"), 0o700))
		require.NoError(t, os.Symlink("program", dir+"/link"))
		require.NoError(t, os.Chtimes(dir+"/program", time.Time{}, time.Unix(int64(i), 0)))
		require.NoError(t, makeDisk(dir, out))
		var err error
		disks[i], err = os.ReadFile(out)
		require.NoError(t, err)
	}
	require.Equal(t, disks[0], disks[1])

	report, err := exec.Command("fsck.erofs", "--extract="+out+".root", out).CombinedOutput()
	require.NoError(t, err, "%s", report)
	content, err := os.ReadFile(out + ".root/link")
	require.NoError(t, err)
	require.Equal(t, "text", string(content))
}

func TestADiskInsideItsFolderIsRefused(t *testing.T) {
	dir := t.TempDir()
	require.ErrorContains(t, makeDisk(dir, dir+"/disk"), "inside DIR")
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	require.Empty(t, left)
}
