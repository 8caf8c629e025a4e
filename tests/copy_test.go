//go:build host

package tests

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

// copyDescribe says all of a tree that a copy should keep.
func copyDescribe(t *testing.T, root string) (lines []string) {
	t.Helper()
	require.NoError(t, filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		require.NoError(t, err)
		line := fmt.Sprintf("%q %v %d", strings.TrimPrefix(path, root), info.Mode(), info.ModTime().UnixNano())
		if target, err := os.Readlink(path); err == nil {
			line += fmt.Sprintf(" -> %q", target)
		} else if !info.IsDir() {
			data, err := os.ReadFile(path)
			require.NoError(t, err)
			line += fmt.Sprintf(" %x %d", sha256.Sum256(data), info.Sys().(*syscall.Stat_t).Nlink)
		}
		lines = append(lines, line)
		return nil
	}))
	return lines
}

func copySample(t *testing.T) string {
	root := filepath.Join(t.TempDir(), "sample")
	at := func(name string) string { return filepath.Join(root, name) }
	require.NoError(t, os.MkdirAll(at("sub/empty"), 0o750))
	for _, name := range []string{"sub/plain", "-rf", "a b:c", "line\nbreak", "\xff\xfe", "$(x)`y`'\"\\", "日本語", strings.Repeat("n", 255)} {
		require.NoError(t, os.WriteFile(at(name), []byte(name), 0o644))
	}
	require.NoError(t, os.WriteFile(at("large"), fsNoise(300_000), 0o755))
	require.NoError(t, os.WriteFile(at("nothing"), nil, 0o400))
	require.NoError(t, os.Link(at("large"), at("sub/hard")))
	require.NoError(t, os.Symlink("../large", at("sub/relative")))
	require.NoError(t, os.Symlink("no/such/file", at("dangling")))
	require.NoError(t, os.Chtimes(at("sub/plain"), time.Time{}, time.Unix(1234567890, 123456789)))
	require.NoError(t, os.Chmod(at("sub"), 0o555))
	return root
}

func TestCopy(t *testing.T) {
	spec := debian()
	spec.User, spec.Dir = "nobody", "/tmp"
	box := create(t, open(t, bulkhead.Config{}), spec)
	sample := copySample(t)
	out := func(t *testing.T, guestPath, hostPath string) error {
		return box.CopyOut(t.Context(), guestPath, hostPath, bulkhead.CopyLimits{})
	}
	require.NoError(t, box.CopyIn(t.Context(), sample, "in/tree"))

	t.Run("a tree comes back the same", func(t *testing.T) {
		assert.Equal(t, "644 65534 1234567890.123456789", output(t, box, "stat", "-c", "%a %u %.9Y", "/tmp/in/tree/sub/plain"))
		assert.Empty(t, output(t, box, "find", "in", "!", "-user", "nobody"))
		back := filepath.Join(t.TempDir(), "back")
		require.NoError(t, out(t, "in/tree", back))
		assert.Equal(t, copyDescribe(t, sample), copyDescribe(t, back))
		require.NoError(t, out(t, "in/tree", back))
		assert.Equal(t, copyDescribe(t, sample)[1:], copyDescribe(t, back)[1:], "a destination that exists keeps its own mode and time")
	})

	t.Run("a lone file is renamed or put in a folder", func(t *testing.T) {
		dir := t.TempDir()
		for guestPath, want := range map[string]string{"named": "tmp/named", "made/": "tmp/made/plain", "/var": "var/plain"} {
			require.NoError(t, box.CopyIn(t.Context(), sample+"/sub/plain", guestPath))
			assert.Equal(t, "sub/plain", fsGet(t, box.FS(), want))
		}
		for hostPath, want := range map[string]string{"/other": "other", "/made/": "made/named", "": "named"} {
			require.NoError(t, out(t, "named", dir+hostPath))
			assert.Equal(t, "sub/plain", fsGet(t, os.DirFS(dir), want))
		}
	})

	t.Run("devices and special bits stay behind", func(t *testing.T) {
		cmd := box.Command(t.Context(), "sh", "-ec", `mkdir /odd; cd /odd; mknod device c 1 3; mkfifo fifo
			mkdir -m 3777 shared; : >setuid; chmod 6755 setuid; mkdir proc; mount -t proc proc proc`)
		cmd.User = "root"
		require.NoError(t, cmd.Run())
		dir := t.TempDir()
		require.NoError(t, out(t, "/odd", dir))
		assert.Equal(t, []string{"proc", "setuid", "shared"}, fsNames(t, os.DirFS(dir), "."))
		assert.Empty(t, fsNames(t, os.DirFS(dir), "proc"))
		for name, want := range map[string]fs.FileMode{"setuid": 0o755, "shared": fs.ModeDir | 0o777} {
			info, err := os.Lstat(filepath.Join(dir, name))
			require.NoError(t, err)
			assert.Equal(t, want, info.Mode())
		}
	})

	t.Run("limits and refusals", func(t *testing.T) {
		for _, limits := range []bulkhead.CopyLimits{{Bytes: 100_000}, {Entries: 3}} {
			dir := t.TempDir()
			assert.ErrorIs(t, box.CopyOut(t.Context(), "in/tree", dir, limits), bulkhead.ErrLimit)
			assert.NoFileExists(t, dir+"/large")
		}
		dir := t.TempDir()
		assert.ErrorIs(t, out(t, "/absent", dir+"/x"), fs.ErrNotExist)
		assert.ErrorContains(t, out(t, "/dev/zero", dir+"/x"), "neither a regular file nor a folder")
		assert.Empty(t, fsNames(t, os.DirFS(dir), "."))
		require.NoError(t, syscall.Mkfifo(dir+"/fifo", 0o600))
		assert.ErrorIs(t, out(t, "/etc/passwd", dir+"/fifo"), bulkhead.ErrInvalid)
		assert.ErrorIs(t, box.CopyIn(t.Context(), dir+"/absent", "x"), fs.ErrNotExist)
		assert.ErrorIs(t, box.CopyIn(t.Context(), sample, "/etc/passwd/x"), syscall.ENOTDIR)
	})
}

func TestCopyAndOutputFlags(t *testing.T) {
	sample := copySample(t)

	t.Run("after a failed command", func(t *testing.T) {
		dir := t.TempDir()
		got := run(t, "--copy", sample+":/src", "--copy", sample+`/a b\:c:/one`,
			"--output", "/absent:"+dir+"/absent", "--output", "/src:"+dir+"/back", "--output", "/one:"+dir+`/x\:y`, "--", "false")
		assert.Equal(t, 1, got.status)
		assert.Contains(t, got.stderr, "/absent")
		assert.Equal(t, copyDescribe(t, sample), copyDescribe(t, dir+"/back"))
		assert.Equal(t, "a b:c", fsGet(t, os.DirFS(dir), "x:y"))
	})

	t.Run("after a timeout", func(t *testing.T) {
		dir := t.TempDir()
		got := run(t, "--timeout=500ms", "--copy", sample+"/sub/plain:/f", "--output", "/f:"+dir, "--", "sleep", "1000")
		assert.Equal(t, 124, got.status, got.stderr)
		assert.Equal(t, "sub/plain", fsGet(t, os.DirFS(dir), "f"))
	})

	t.Run("one output does not follow another's link", func(t *testing.T) {
		dir, outside := t.TempDir(), t.TempDir()
		got := run(t, "--keep-links", "--output", "/tmp:"+dir, "--output", "/etc/passwd:"+dir+"/sub/f", "--", "ln", "-s", outside, "/tmp/sub")
		assert.Empty(t, fsNames(t, os.DirFS(outside), "."))
		assert.FileExists(t, dir+"/sub/f")
		assert.Contains(t, got.stderr, `"sub": is a directory`, "the link came second")
	})

	t.Run("a guest neither leaves a link to the host nor merges over a folder", func(t *testing.T) {
		dir := t.TempDir()
		got := run(t, "--output", "/result.json:"+dir+"/.", "--", "sh", "-c", "mkdir /result.json; cd /result.json; echo >Makefile; ln -s /etc/hostname report.txt")
		assert.Zero(t, got.status)
		assert.Contains(t, got.stderr, `left out the link "report.txt"`)
		assert.Equal(t, []string{"result.json"}, fsNames(t, os.DirFS(dir), "."))
		assert.Equal(t, []string{"Makefile"}, fsNames(t, os.DirFS(dir), "result.json"))
	})

	t.Run("an output over its limit fails the run", func(t *testing.T) {
		dir := t.TempDir()
		got := run(t, "--output-size=1K", "--output", "/usr/lib/busybox:"+dir, "--", "true")
		assert.Equal(t, 125, got.status)
		assert.Contains(t, got.stderr, "more than 1024 bytes")
		assert.Empty(t, fsNames(t, os.DirFS(dir), "."))
	})
}
