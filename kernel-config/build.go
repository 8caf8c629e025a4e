// Package kernelconfig holds the guest kernel's configuration and builds it.
//
// It trusts the kernel's source, whose makefiles run as the caller.
package kernelconfig

import (
	"cmp"
	"context"
	"crypto/sha256"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// The errors of Build that a user can mend.
var (
	ErrNoSource     = errors.New("no kernel source")
	ErrMissingTools = errors.New("tools to build the kernel are missing")
	ErrOptionsLost  = errors.New("this kernel source does not take every option")
)

// recipe is part of the cache's key. It changes when the same source and options
// would give a different kernel, or the cache is laid out differently.
const recipe = "v3"

// Options say what to build, and where. The zero value works.
type Options struct {
	// Source is a tarball of Linux with one top folder, plain or compressed with
	// gzip, bzip2, xz or zstd. The default is the distribution's, in /usr/src.
	Source string
	// CacheDir keeps finished kernels, and needs about 2 GiB during a build. The
	// default is bulkhead/kernel in the user's cache folder.
	CacheDir string
	// Progress gets a line at each step. The default is silence.
	Progress io.Writer
}

// Build returns the path of the guest kernel, an ELF file in the cache. It builds
// one only if the cache has none for this source and configuration. Concurrent
// builds in one cache take turns.
func Build(ctx context.Context, opts Options) (string, error) {
	return build(ctx, opts, guestConfig)
}

func build(ctx context.Context, opts Options, config string) (string, error) {
	progress := cmp.Or(opts.Progress, io.Discard)
	src, err := openSource(opts.Source)
	if err != nil {
		return "", err
	}
	defer src.Close()
	cache, err := cacheDir(opts.CacheDir)
	if err != nil {
		return "", err
	}
	hash := sha256.New()
	fmt.Fprintf(hash, "%d\n%s", len(config), config)
	hash.Write(sharedText)
	if _, err := io.Copy(hash, src); err != nil {
		return "", err
	}
	kernel := filepath.Join(cache, fmt.Sprintf("vmlinux-%s-%x", recipe, hash.Sum(nil)[:16]))
	if checkKernel(kernel) == nil {
		return kernel, nil
	}
	if err := checkTools(ctx, src.decompressor); err != nil {
		return "", err
	}
	lock, err := lockCache(ctx, cache, progress)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if checkKernel(kernel) == nil {
		return kernel, nil
	}

	// The name is fixed so that this build removes what a killed one left.
	t := &tree{dir: filepath.Join(cache, "build"), progress: progress}
	if err := errors.Join(os.RemoveAll(t.dir), os.Mkdir(t.dir, 0o755)); err != nil {
		return "", err
	}
	defer os.RemoveAll(t.dir)
	if t.log, err = os.Create(filepath.Join(cache, "build.log")); err != nil {
		return "", err
	}
	defer t.log.Close()
	if err := t.unpack(ctx, src); err != nil {
		return "", err
	}
	if err := t.narrowInodes(); err != nil {
		return "", err
	}
	if err := t.configure(ctx, config); err != nil {
		return "", err
	}
	if err := t.compile(ctx); err != nil {
		return "", err
	}
	if err := keep(filepath.Join(t.dir, "vmlinux"), kernel); err != nil {
		return "", err
	}
	return kernel, nil
}

func cacheDir(dir string) (string, error) {
	if dir == "" {
		base, err := os.UserCacheDir()
		if err != nil {
			return "", fmt.Errorf("find a cache folder: %w", err)
		}
		dir = filepath.Join(base, "bulkhead", "kernel")
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", fmt.Errorf("make the kernel's cache folder: %w", err)
	}
	if dir, err = filepath.EvalSymlinks(dir); err != nil {
		return "", err
	}
	if strings.ContainsAny(dir, " \t\n:#$%&;|<>()*?[]'\"`\\") {
		return "", fmt.Errorf("the kernel's makefiles cannot work in %q; choose a cache folder with no spaces or special characters", dir)
	}
	return dir, nil
}

func lockCache(ctx context.Context, cache string, progress io.Writer) (*os.File, error) {
	f, err := os.OpenFile(filepath.Join(cache, "lock"), os.O_RDWR|os.O_CREATE, 0o644)
	if err != nil {
		return nil, err
	}
	// A blocking flock could not be cancelled.
	for first := true; ctx.Err() == nil; first = false {
		if err = unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); err == nil {
			return f, nil
		} else if !errors.Is(err, unix.EWOULDBLOCK) {
			break
		}
		if first {
			fmt.Fprintln(progress, "Waiting for another build in", cache)
		}
		time.Sleep(100 * time.Millisecond)
	}
	f.Close()
	return nil, fmt.Errorf("lock %s: %w", f.Name(), cmp.Or(ctx.Err(), err))
}

// checkKernel also catches a file cut short, since the section headers come last.
func checkKernel(path string) error {
	f, err := elf.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	if f.Machine != elf.EM_X86_64 {
		return fmt.Errorf("it is for %v, and this %s machine must build for x86-64", f.Machine, runtime.GOARCH)
	}
	return nil
}

// keep moves a kernel into the cache, whole or not at all.
func keep(built, cached string) error {
	if err := checkKernel(built); err != nil {
		return fmt.Errorf("the build left no usable vmlinux: %w", err)
	}
	f, err := os.Open(built)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := errors.Join(f.Chmod(0o644), f.Sync()); err != nil {
		return err
	}
	return os.Rename(built, cached)
}
