//go:build host

package tests

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

func fsPut(t *testing.T, files *bulkhead.FS, name, content string) {
	t.Helper()
	require.NoError(t, files.WriteFile(name, strings.NewReader(content), 0o644))
}

func fsGet(t *testing.T, files fs.FS, name string) string {
	t.Helper()
	data, err := fs.ReadFile(files, name)
	require.NoError(t, err)
	return string(data)
}

func fsNames(t *testing.T, files fs.FS, folder string) (names []string) {
	t.Helper()
	entries, err := fs.ReadDir(files, folder)
	require.NoError(t, err)
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

func fsNoise(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.Read(data)
	return data
}

func TestFS(t *testing.T) {
	box := create(t, open(t, bulkhead.Config{}), debian())
	files := box.FS()

	t.Run("passes fstest", func(t *testing.T) {
		sh(t, box, `mkdir -p /std/sub/empty && cd /std && echo hi >a && : >'sub/é b' && ln -s ../a sub/link`)
		sub, err := fs.Sub(files, "std")
		require.NoError(t, err)
		require.NoError(t, fstest.TestFS(sub, "a", "sub/é b", "sub/link", "sub/empty"))
	})

	t.Run("names that io/fs forbids are refused", func(t *testing.T) {
		for _, name := range []string{"", "/etc", "etc/", "etc/../etc", "./etc", "a\x00b", strings.Repeat("a/", 2048) + "a"} {
			_, err := files.Open(name)
			assert.ErrorIs(t, err, fs.ErrInvalid, name)
			assert.ErrorIs(t, files.RemoveAll(name), fs.ErrInvalid, name)
			assert.ErrorIs(t, files.Rename("etc", name), fs.ErrInvalid, name)
		}
		assert.ErrorIs(t, files.RemoveAll("."), fs.ErrInvalid)
		assert.Contains(t, fsNames(t, files, "."), "etc")
	})

	t.Run("a large file goes in and out", func(t *testing.T) {
		data := fsNoise(rounds(1, 16)*mib + 7)
		require.NoError(t, files.WriteFile("big\xff\n", bytes.NewReader(data), 0o640))
		require.True(t, string(data) == fsGet(t, files, "big\xff\n"))

		f, err := files.Open("big\xff\n")
		require.NoError(t, err)
		_, err = f.(io.Seeker).Seek(-5, io.SeekEnd)
		require.NoError(t, err)
		tail, err := io.ReadAll(f)
		require.NoError(t, err)
		assert.Equal(t, data[len(data)-5:], tail)
		require.NoError(t, f.Close())
		_, err = f.Read(tail)
		assert.ErrorIs(t, err, fs.ErrClosed)
	})

	t.Run("a write is whole or absent", func(t *testing.T) {
		require.NoError(t, files.Mkdir("atomic", 0o755))
		fsPut(t, files, "atomic/f", "old")
		watcher, err := files.Watch("atomic", false)
		require.NoError(t, err)
		defer watcher.Close()
		await := func(kind string) {
			for {
				change, err := watcher.Next()
				require.NoError(t, err)
				if change.Kind == kind {
					return
				}
			}
		}
		source, feed := io.Pipe()
		written := make(chan error, 1)
		go func() { written <- files.WriteFile("atomic/f", source, 0o644) }()
		_, err = feed.Write([]byte("half of the new"))
		require.NoError(t, err)
		await("write")
		assert.Equal(t, "old", fsGet(t, files, "atomic/f"))
		// The source's own error must not pass for one of the guest's connection.
		feed.CloseWithError(syscall.ECONNRESET)
		require.ErrorIs(t, <-written, syscall.ECONNRESET)
		await("remove")
		assert.Equal(t, "old", fsGet(t, files, "atomic/f"))
		assert.Equal(t, []string{"f"}, fsNames(t, files, "atomic"))
	})

	t.Run("a write follows a link and sets owner and mode", func(t *testing.T) {
		fsPut(t, files, "target", "old")
		require.NoError(t, files.Symlink("target", "link"))
		require.NoError(t, files.WithOwner("nobody").WriteFile("link", strings.NewReader("new"), 0o750|fs.ModeSetuid))
		target, err := files.ReadLink("link")
		require.NoError(t, err)
		assert.Equal(t, "target", target)
		assert.Equal(t, "4750 65534 3", output(t, box, "stat", "-c", "%a %u %s", "/target"))
		info, err := files.Stat("link")
		require.NoError(t, err)
		assert.Equal(t, bulkhead.FileOwner{UID: 65534, GID: 65534}, info.Sys())
	})

	t.Run("mkdir, rename and remove", func(t *testing.T) {
		require.NoError(t, files.MkdirAll("m/n/o", 0o777))
		require.NoError(t, files.MkdirAll("m/n/o", 0o700))
		info, err := files.Stat("m/n/o")
		require.NoError(t, err)
		assert.Equal(t, fs.ModeDir|0o777, info.Mode())
		fsPut(t, files, "m/n/f", "f")
		require.NoError(t, files.Rename("m/n", "m/p"))
		assert.Equal(t, []string{"f", "o"}, fsNames(t, files, "m/p"))
		require.NoError(t, files.Remove("m/p/o"))
		assert.ErrorIs(t, files.Remove("m"), syscall.ENOTEMPTY)
		require.NoError(t, files.RemoveAll("m"))
		require.NoError(t, files.RemoveAll("m"))
		_, err = files.Lstat("m")
		assert.ErrorIs(t, err, fs.ErrNotExist)

		require.NoError(t, files.Rename("etc/apt", "etc/moved"), "a folder of the read-only root")
		assert.Contains(t, fsNames(t, files, "etc/moved"), "sources.list")
	})

	t.Run("errors name their cause", func(t *testing.T) {
		sh(t, box, "mkfifo /fifo && mkdir /small && mount -t tmpfs -o size=64k none /small")
		read := func(name string) error { _, err := files.ReadFile(name); return err }
		// It never ends, so only the guest's refusal can end the write.
		write := func(name string) error { return files.WriteFile(name, rand.Reader, 0o644) }
		assert.ErrorIs(t, read("absent"), fs.ErrNotExist)
		assert.ErrorIs(t, read("etc"), syscall.EISDIR)
		assert.ErrorIs(t, read("fifo"), syscall.EINVAL)
		assert.ErrorIs(t, read("dev/zero"), syscall.EINVAL)
		assert.ErrorIs(t, write("absent/f"), fs.ErrNotExist)
		assert.ErrorIs(t, write("etc"), syscall.EISDIR)
		assert.ErrorIs(t, files.WriteFile("dev/null", strings.NewReader(""), 0o644), syscall.EINVAL)
		assert.ErrorIs(t, write("small/f"), syscall.ENOSPC)
		assert.Empty(t, fsNames(t, files, "small"))
		assert.ErrorIs(t, files.Mkdir("etc", 0o755), fs.ErrExist)
		assert.ErrorIs(t, files.WriteFile("f", iotest.ErrReader(io.ErrUnexpectedEOF), 0o644), io.ErrUnexpectedEOF)
		assert.Contains(t, fsGet(t, files, "proc/version"), "Linux", "a file that claims to be empty")

		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		_, err := files.WithContext(ctx).Stat("etc")
		assert.ErrorIs(t, err, context.Canceled)
	})

	t.Run("watch", func(t *testing.T) { fsTestWatch(t, box) })
}

func fsTestWatch(t *testing.T, box *bulkhead.Sandbox) {
	files := box.FS()
	require.NoError(t, files.MkdirAll("w/old", 0o755))
	deep, err := files.Watch("w", true)
	require.NoError(t, err)
	defer deep.Close()
	stopped := errors.New("stopped")
	ctx, cancel := context.WithCancelCause(t.Context())
	defer cancel(nil)
	flat, err := files.WithContext(ctx).Watch("w", false)
	require.NoError(t, err)
	defer flat.Close()
	expect := func(w *bulkhead.Watcher, changes ...string) {
		t.Helper()
		for _, want := range changes {
			got, err := w.Next()
			require.NoError(t, err)
			require.Equal(t, want, got.Kind+" "+got.Name)
		}
	}

	sh(t, box, "cd /w && echo x >>old/f && chmod 600 old/f && mv old/f g && rm g")
	expect(deep, "create old/f", "write old/f", "chmod old/f", "rename old/f", "create g", "remove g")
	expect(flat, "create g", "remove g")
	cancel(stopped)
	_, err = flat.Next()
	assert.ErrorIs(t, err, stopped)

	sh(t, box, "mkdir -p /outside/a && : >/outside/a/f && mv /outside /w/new")
	expect(deep, "create new", "create new/a", "create new/a/f")
	sh(t, box, "rm /w/new/a/f && mv /w/new /outside && : >/outside/a/unseen && rmdir /w/old")
	expect(deep, "remove new/a/f", "rename new", "remove old")

	require.NoError(t, files.Remove("w"))
	_, err = deep.Next()
	assert.ErrorIs(t, err, fs.ErrNotExist)
	_, err = files.Watch("w", false)
	assert.ErrorIs(t, err, fs.ErrNotExist)

	ofRoot, err := files.Watch("usr/share/misc", false)
	require.NoError(t, err, "a folder that is only in the read-only root so far")
	defer ofRoot.Close()
	sh(t, box, ": >>/usr/share/misc/added")
	expect(ofRoot, "create added")
}
