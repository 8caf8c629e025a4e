package kernelconfig

import (
	"archive/tar"
	"bytes"
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// fakeMakefile's kernel is a real ELF file followed by the final configuration.
// Its Kconfig drops CONFIG_UNKNOWN and insists on CONFIG_SELECTED.
const fakeMakefile = `
tinyconfig:
	printf 'CONFIG_TINY=y\n# CONFIG_SMP is not set\n' >.config
olddefconfig:
	sed -i '/CONFIG_UNKNOWN/d; s/# CONFIG_SELECTED is not set/CONFIG_SELECTED=y/' .config
vmlinux:
	echo built >>../builds
	cat /bin/sh .config >$@
	cat $(filter-out -include,$(KCFLAGS)) fs/overlayfs/super.c >>$@
	echo "host=$(KBUILD_BUILD_HOST)" >>$@
`

const fakeOverlay = "ofs->xino_mode = ilog2(ofs->numfs - 1) + 2;\n"

func fakeSource(t *testing.T, makefile string) Options {
	t.Helper()
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, file := range [][2]string{{"linux/Makefile", makefile}, {"linux/arch/x86/Kconfig", ""}, {"linux/fs/overlayfs/super.c", fakeOverlay}} {
		require.NoError(t, w.WriteHeader(&tar.Header{Name: file[0], Mode: 0o644, Size: int64(len(file[1]))}))
		_, err := io.WriteString(w, file[1])
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	// To tar, a colon in a name would mean another machine.
	opts := Options{Source: filepath.Join(t.TempDir(), "-a $b:c.tar"), CacheDir: t.TempDir()}
	require.NoError(t, os.WriteFile(opts.Source, archive.Bytes(), 0o644))

	// The fake needs no compiler, so the tests need none either.
	stubs := t.TempDir()
	for _, name := range []string{"gcc", "ld", "flex", "bison", "bc", "perl"} {
		require.NoError(t, os.Symlink("/bin/true", filepath.Join(stubs, name)))
	}
	t.Setenv("PATH", stubs+":"+os.Getenv("PATH"))
	return opts
}

func read(t *testing.T, path ...string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	require.NoError(t, err)
	return string(data)
}

func builds(t *testing.T, opts Options) int {
	return strings.Count(read(t, opts.CacheDir, "builds"), "\n")
}

func requireNothingKept(t *testing.T, opts Options) {
	t.Helper()
	kernels, _ := filepath.Glob(filepath.Join(opts.CacheDir, "vmlinux*"))
	require.Empty(t, kernels)
	require.NoDirExists(t, filepath.Join(opts.CacheDir, "build"))
}

func TestBuildLaysTheConfigurationOverTinyconfig(t *testing.T) {
	opts := fakeSource(t, fakeMakefile)
	var progress strings.Builder
	opts.Progress = &progress
	t.Setenv("KCFLAGS", "-O0")
	t.Setenv("MAKEFLAGS", "n")
	path, err := Build(t.Context(), opts)
	require.NoError(t, err)
	kernel := read(t, path)[len(read(t, "/bin/sh")):]
	for _, line := range []string{"CONFIG_TINY=y", "CONFIG_SMP=y", "CONFIG_VIRTIO_BLK=y", "host=bulkhead", "#undef CONFIG_INLINE_SPIN_UNLOCK_IRQ", strings.Replace(strings.TrimSpace(fakeOverlay), "2;", "34;", 1)} {
		assert.Contains(t, kernel, line+"\n")
	}
	assert.NotContains(t, kernel, "CONFIG_SMP is not set")
	assert.True(t, strings.HasPrefix(kernel, "CONFIG_TINY=y\n"), "our options must come last, to win a choice")
	assert.Regexp(t, `^Unpacking .*\nConfiguring .*\nCompiling .*\n  4 files after`, progress.String())
	assert.NoDirExists(t, filepath.Join(opts.CacheDir, "build"))
}

func TestBuildReadsACompressedSource(t *testing.T) {
	opts := fakeSource(t, fakeMakefile)
	require.NoError(t, exec.Command("gzip", opts.Source).Run())
	opts.Source += ".gz"
	_, err := Build(t.Context(), opts)
	require.NoError(t, err)
}

func TestCacheGoesByContent(t *testing.T) {
	opts := fakeSource(t, fakeMakefile)
	get := func(source, config string) string {
		path, err := build(t.Context(), Options{Source: source, CacheDir: opts.CacheDir}, config)
		require.NoError(t, err)
		return path
	}
	first := get(opts.Source, "CONFIG_A=y")
	assert.Equal(t, first, get(fakeSource(t, fakeMakefile).Source, "CONFIG_A=y"))
	assert.Equal(t, 1, builds(t, opts))
	assert.NotEqual(t, first, get(opts.Source, "CONFIG_A=n"))
	assert.NotEqual(t, first, get(fakeSource(t, fakeMakefile+"\n").Source, "CONFIG_A=y"))

	require.NoError(t, os.Truncate(first, 4096))
	assert.Equal(t, first, get(opts.Source, "CONFIG_A=y"))
	assert.Equal(t, 4, builds(t, opts), "a kernel cut short is built again")

	t.Setenv("PATH", "")
	assert.Equal(t, first, get(opts.Source, "CONFIG_A=y"), "a cached kernel needs no tools")
}

func TestConcurrentBuildsCompileOnce(t *testing.T) {
	opts := fakeSource(t, fakeMakefile)
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() {
			_, err := Build(t.Context(), opts)
			assert.NoError(t, err)
		})
	}
	wg.Wait()
	assert.Equal(t, 1, builds(t, opts))
}

func TestLostOptionsStopTheBuild(t *testing.T) {
	opts := fakeSource(t, fakeMakefile)
	_, err := build(t.Context(), opts, "CONFIG_UNKNOWN=y\nCONFIG_UNKNOWN_OFF=n\nCONFIG_SELECTED=n\nCONFIG_FINE=3")
	require.ErrorIs(t, err, ErrOptionsLost)
	assert.ErrorContains(t, err, ": CONFIG_SELECTED=n became y, CONFIG_UNKNOWN=y is unknown or lacks a dependency;")
	requireNothingKept(t, opts)
}

func TestMissingToolsAreNamedTogether(t *testing.T) {
	opts := fakeSource(t, fakeMakefile)
	require.NoError(t, os.WriteFile(opts.Source, []byte("\xfd7zXZ"), 0o644))
	t.Setenv("PATH", "")
	_, err := Build(t.Context(), opts)
	require.ErrorIs(t, err, ErrMissingTools)
	assert.ErrorContains(t, err, "install tar make gcc binutils flex bison bc perl xz-utils libc6-dev libelf-dev")
}

func TestFailedBuildSaysWhy(t *testing.T) {
	for recipe, want := range map[string]string{
		"seq 99999 >&2; echo no room >&2; false": "no room",
		"echo text >vmlinux":                     "no usable vmlinux",
	} {
		opts := fakeSource(t, fakeMakefile+"\t@"+recipe+"\n")
		_, err := Build(t.Context(), opts)
		require.ErrorContains(t, err, want)
		assert.Less(t, len(err.Error()), 2*tailSize)
		requireNothingKept(t, opts)
	}
}

func TestCancellingEndsEveryProcess(t *testing.T) {
	opts := fakeSource(t, fakeMakefile+"\tsleep 600 >../fifo & wait\n")
	fifo := filepath.Join(opts.CacheDir, "fifo")
	require.NoError(t, syscall.Mkfifo(fifo, 0o600))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	result := make(chan error)
	go func() {
		_, err := Build(ctx, opts)
		result <- err
	}()
	held, err := os.Open(fifo) // returns once the recipe has the other end
	require.NoError(t, err)
	defer held.Close()
	cancel()
	require.ErrorIs(t, <-result, context.Canceled)
	_, err = io.ReadAll(held) // and this once it is gone
	require.NoError(t, err)
	requireNothingKept(t, opts)
}

func TestBadSourcesAreRefused(t *testing.T) {
	opts, dir := fakeSource(t, fakeMakefile), t.TempDir()
	require.NoError(t, syscall.Mkfifo(dir+"/fifo", 0o600))
	require.NoError(t, os.WriteFile(dir+"/text", []byte("hello"), 0o644))
	require.NoError(t, os.WriteFile(dir+"/huge", nil, 0o644))
	require.NoError(t, os.Truncate(dir+"/huge", maxSourceSize+1))
	require.NoError(t, exec.Command("tar", "-C", dir, "-cf", dir+"/other", "./text").Run())
	for name, want := range map[string]string{
		"none": "no such file", ".": "not a file", "fifo": "not a file", "text": "not a tarball",
		"huge": "limit of 8 GiB", "other": "no arch/x86/Kconfig",
	} {
		opts.Source = filepath.Join(dir, name)
		_, err := Build(t.Context(), opts)
		assert.ErrorIs(t, err, ErrNoSource, name)
		assert.ErrorContains(t, err, want)
	}
	requireNothingKept(t, opts)
}

func TestCacheFolderMustSuitMake(t *testing.T) {
	opts := fakeSource(t, fakeMakefile)
	opts.CacheDir += "/a b"
	_, err := Build(t.Context(), opts)
	assert.ErrorContains(t, err, "no spaces")
}

func TestFindSourcePrefersTheTestedReleaseAndThenTheNewest(t *testing.T) {
	dir := t.TempDir()
	_, err := findSource(dir)
	require.ErrorIs(t, err, ErrNoSource)
	for _, name := range []string{"5.15.0.tar.bz2", "6.8.0.tar.bz2", "6.14.0.tar.bz2", "6.12.tar.xz"} {
		path := filepath.Join(dir, "linux-source-"+name)
		require.NoError(t, os.WriteFile(path, nil, 0o644))
		found, err := findSource(dir)
		require.NoError(t, err)
		assert.Equal(t, path, found)
	}
}
