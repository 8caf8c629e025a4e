package emulate

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sys/unix"
)

// hostKernel is the cache folder that holds an unpacked distribution kernel.
type hostKernel string

// kernelLayout starts that folder's name, and changes whenever its contents would.
const kernelLayout = "kernel-v2"

func (k hostKernel) image() string   { return filepath.Join(string(k), "kernel") }
func (k hostKernel) modules() string { return filepath.Join(string(k), "lib", "modules") }

// early holds the modules that init loads, whose names sort in loading order.
func (k hostKernel) early(v vendor) string { return filepath.Join(string(k), "early-"+string(v)) }

// earlyModules mount the root, or have a device node that must exist before use.
var earlyModules = map[vendor][]string{
	vendorAMD:   {"virtio_pci", "virtio_console", "virtio_blk", "9pnet_virtio", "9p", "overlay", "ext4", "kvm-amd", "tun"},
	vendorIntel: {"sd_mod", "ata_piix", "9pnet_fd", "9p", "overlay", "ext4", "kvm-intel", "tun"},
}

// cachedKernel returns a kernel under cache, fetching it the first time. linux is as in Options.
func cachedKernel(ctx context.Context, cache, linux string, progress io.Writer) (hostKernel, error) {
	kernel := hostKernel(filepath.Join(cache, kernelLayout+"-"+cmp.Or(linux, "default")))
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
	if err := download(ctx, stage, linux, progress); err != nil {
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
	if err := os.MkdirAll(k.modules(), 0o755); err != nil {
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
	for v := range earlyModules {
		if err := unpackEarlyModules(ctx, k, v, release); err != nil {
			return err
		}
	}
	return nil
}

func findFirst(tree string, patterns ...string) (string, error) {
	for _, pattern := range patterns {
		if found, _ := fs.Glob(os.DirFS(tree), pattern); len(found) > 0 {
			return filepath.Join(tree, found[0]), nil
		}
	}
	return "", fmt.Errorf("the kernel package holds no %s", patterns[0])
}

func unpackEarlyModules(ctx context.Context, k hostKernel, v vendor, release string) error {
	if err := os.Mkdir(k.early(v), 0o755); err != nil {
		return err
	}
	// This machine's own modprobe settings are for another kernel.
	args := []string{"-C", os.DevNull, "-d", string(k), "-S", release, "--show-depends", "-a"}
	plan, err := run(ctx, "", "modprobe", append(args, earlyModules[v]...)...)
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
		if err := os.WriteFile(filepath.Join(k.early(v), fmt.Sprintf("%02d-%s", len(done), name)), module, 0o644); err != nil {
			return err
		}
		done = append(done, path)
	}
	return nil
}

// fastestImage returns the ELF kernel inside a bzImage if an emulator can enter it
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
	if err != nil || pvhEntry(vmlinux) == 0 {
		return bzImage
	}
	return vmlinux
}

// pvhEntry returns a kernel's 32-bit entry point, or 0 if its notes give none.
func pvhEntry(notes []byte) uint32 {
	// The type and owner of the note XEN_ELFNOTE_PHYS32_ENTRY.
	if _, rest, _ := bytes.Cut(notes, []byte("\x12\x00\x00\x00Xen\x00")); len(rest) >= 4 {
		return binary.LittleEndian.Uint32(rest)
	}
	return 0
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
