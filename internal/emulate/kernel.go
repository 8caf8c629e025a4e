package emulate

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sys/unix"
)

// hostKernel is the cache folder that holds an unpacked distribution kernel.
type hostKernel string

// kernelLayout names that folder, and changes whenever its contents would.
const kernelLayout = "kernel-v1"

func (k hostKernel) image() string   { return filepath.Join(string(k), "kernel") }
func (k hostKernel) modules() string { return filepath.Join(string(k), "lib", "modules") }

// early holds the modules that init loads, whose names sort in loading order.
func (k hostKernel) early() string { return filepath.Join(string(k), "early") }

// earlyModules mount the root, or have a device node that must exist before use.
var earlyModules = []string{
	"virtio_pci", "virtio_console", "virtio_blk", "9pnet_virtio", "9p", "overlay", "ext4", "kvm-amd", "tun",
}

// metapackages each depend on a current kernel. The first that apt knows is
// 6.7 or newer wherever the distribution has such a kernel.
var metapackages = []string{
	"linux-image-6.12-amd64",        // Debian 12
	"linux-image-amd64",             // later Debian
	"linux-image-generic-hwe-22.04", // Ubuntu 22.04
	"linux-image-generic",           // later Ubuntu
}

var (
	imageDependency = regexp.MustCompile(`(?m)^ *Depends: (linux-image-\d\S+)$`)
	partDependency  = regexp.MustCompile(`(?m)^ *Depends: (linux-(?:modules|binary)-\d\S+)$`)
)

// cachedKernel returns the kernel under cache, fetching it the first time.
func cachedKernel(ctx context.Context, cache string, progress io.Writer) (hostKernel, error) {
	kernel := hostKernel(filepath.Join(cache, kernelLayout))
	if _, err := os.Stat(kernel.image()); err == nil {
		return kernel, nil
	}
	lock, err := lockFile(ctx, filepath.Join(cache, "lock"))
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if _, err := os.Stat(kernel.image()); err == nil {
		return kernel, nil
	}

	// The name is fixed so that this run removes what a killed one left.
	stage := filepath.Join(cache, "stage")
	if err := errors.Join(os.RemoveAll(stage), os.RemoveAll(string(kernel)), os.Mkdir(stage, 0o755)); err != nil {
		return "", err
	}
	defer os.RemoveAll(stage)
	staged := hostKernel(filepath.Join(stage, "kernel"))
	if err := download(ctx, stage, progress); err != nil {
		return "", err
	}
	if err := arrange(ctx, filepath.Join(stage, "tree"), staged); err != nil {
		return "", err
	}
	if err := unix.Syncfs(int(lock.Fd())); err != nil {
		return "", os.NewSyscallError("syncfs", err)
	}
	return kernel, os.Rename(string(staged), string(kernel))
}

func lockFile(ctx context.Context, path string) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o644)
	if err != nil {
		return nil, err
	}
	// A blocking flock could not be interrupted.
	for err = unix.EWOULDBLOCK; errors.Is(err, unix.EWOULDBLOCK); {
		if err = unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); err == nil {
			return f, nil
		}
		select {
		case <-ctx.Done():
			err = ctx.Err()
		case <-time.After(100 * time.Millisecond):
		}
	}
	f.Close()
	return nil, fmt.Errorf("lock %s: %w", path, err)
}

// choosePackages names the packages that make up one kernel. depends gives what
// "apt-cache depends" prints, or nothing for an unknown package.
func choosePackages(depends func(string) string) ([]string, error) {
	for _, meta := range metapackages {
		image := imageDependency.FindStringSubmatch(depends(meta))
		if image == nil {
			continue
		}
		names := []string{image[1]}
		for _, part := range partDependency.FindAllStringSubmatch(depends(image[1]), -1) {
			names = append(names, part[1])
		}
		return names, nil
	}
	return nil, errors.New(`apt knows no Debian or Ubuntu kernel package; run "sudo apt-get update"`)
}

// download unpacks the kernel's packages into stage/tree.
func download(ctx context.Context, stage string, progress io.Writer) error {
	if _, err := command(ctx, "apt-cache"); err != nil {
		return errors.New("it comes from apt, so this machine must run Debian or Ubuntu")
	}
	names, err := choosePackages(func(name string) string {
		out, _ := run(ctx, stage, "apt-cache", "depends", name)
		return string(out)
	})
	if err != nil {
		return err
	}
	fmt.Fprintf(progress, "bulkhead-emulate: downloading %s into %s, once; nothing is installed\n",
		strings.Join(names, " and "), filepath.Dir(stage))
	if _, err := run(ctx, stage, "apt-get", append([]string{"-qq", "-o", "Acquire::Retries=3", "download"}, names...)...); err != nil {
		return fmt.Errorf("%w\nif the package lists are old, run \"sudo apt-get update\"", err)
	}
	debs, err := fs.Glob(os.DirFS(stage), "*.deb")
	if err != nil {
		return err
	}
	for _, deb := range debs {
		if _, err := run(ctx, stage, "dpkg-deb", "-x", deb, "tree"); err != nil {
			return err
		}
	}
	return nil
}

// arrange builds k from the packages unpacked in tree.
func arrange(ctx context.Context, tree string, k hostKernel) error {
	modules, err := findFirst(tree, "usr/lib/modules/*/kernel", "lib/modules/*/kernel")
	if err != nil {
		return err
	}
	modules = filepath.Dir(modules)
	release := filepath.Base(modules)
	vmlinuz, err := findFirst(tree, "boot/vmlinuz-*", "usr/lib/modules/*/vmlinuz")
	if err != nil {
		return err
	}
	if err := errors.Join(os.MkdirAll(k.modules(), 0o755), os.MkdirAll(k.early(), 0o755)); err != nil {
		return err
	}
	image, err := os.ReadFile(vmlinuz)
	if err != nil {
		return err
	}
	if err := os.WriteFile(k.image(), fastestImage(ctx, image), 0o644); err != nil {
		return err
	}
	if err := os.Rename(modules, filepath.Join(k.modules(), release)); err != nil {
		return err
	}
	if _, err := run(ctx, "", "depmod", "-b", string(k), release); err != nil {
		return err
	}
	return unpackEarlyModules(ctx, k, release)
}

func findFirst(tree string, patterns ...string) (string, error) {
	for _, pattern := range patterns {
		if found, _ := fs.Glob(os.DirFS(tree), pattern); len(found) > 0 {
			return filepath.Join(tree, found[0]), nil
		}
	}
	return "", fmt.Errorf("the kernel package holds no %s", patterns[0])
}

func unpackEarlyModules(ctx context.Context, k hostKernel, release string) error {
	// This machine's own modprobe settings are for another kernel.
	args := []string{"-C", os.DevNull, "-d", string(k), "-S", release, "--show-depends", "-a"}
	plan, err := run(ctx, "", "modprobe", append(args, earlyModules...)...)
	if err != nil {
		return err
	}
	var done []string
	for line := range strings.Lines(string(plan)) {
		path, ok := strings.CutPrefix(strings.TrimSpace(line), "insmod ")
		if !ok || slices.Contains(done, path) {
			continue
		}
		module, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		if module, err = decompress(ctx, module); err != nil {
			return fmt.Errorf("unpack %s: %w", path, err)
		}
		name, _, _ := strings.Cut(filepath.Base(path), ".")
		if err := os.WriteFile(filepath.Join(k.early(), fmt.Sprintf("%02d-%s", len(done), name)), module, 0o644); err != nil {
			return err
		}
		done = append(done, path)
	}
	return nil
}

// fastestImage returns the ELF kernel inside a bzImage if QEMU can enter it
// directly, which saves decompressing it on the emulated CPU at every start.
// The offsets are from Documentation/arch/x86/boot.rst.
func fastestImage(ctx context.Context, bzImage []byte) []byte {
	const setupSects, payloadOffset, payloadLength, sizeTrailer = 0x1f1, 0x248, 0x24c, 4
	if len(bzImage) < payloadLength+4 {
		return bzImage
	}
	start := (int(bzImage[setupSects])+1)*512 + int(binary.LittleEndian.Uint32(bzImage[payloadOffset:]))
	end := start + int(binary.LittleEndian.Uint32(bzImage[payloadLength:])) - sizeTrailer
	if end < start || end > len(bzImage) {
		return bzImage
	}
	vmlinux, err := decompress(ctx, bzImage[start:end])
	// The type and owner of the note XEN_ELFNOTE_PHYS32_ENTRY, which QEMU needs.
	if err != nil || !bytes.Contains(vmlinux, []byte("\x12\x00\x00\x00Xen\x00")) {
		return bzImage
	}
	return vmlinux
}

// decompress returns an ELF file that may be compressed with xz or zstd.
func decompress(ctx context.Context, data []byte) ([]byte, error) {
	switch {
	case bytes.HasPrefix(data, []byte("\x7fELF")):
		return data, nil
	case bytes.HasPrefix(data, []byte("\xfd7zXZ")):
		cmd, err := command(ctx, "xz", "-dc")
		if err != nil {
			return nil, err
		}
		cmd.Stdin = bytes.NewReader(data)
		return output(cmd)
	case bytes.HasPrefix(data, []byte("\x28\xb5\x2f\xfd")):
		decoder, err := zstd.NewReader(nil)
		if err != nil {
			return nil, err
		}
		defer decoder.Close()
		return decoder.DecodeAll(data, nil)
	}
	return nil, errors.New("it is not ELF, xz or zstd")
}
