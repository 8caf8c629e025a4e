package emulate

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	scratchDir   = "/scratch"
	scratchTmp   = scratchDir + "/tmp"
	scratchState = scratchDir + "/state"
)

type mountPoint struct {
	source, target, fstype string
	flags                  uintptr
	options                string
}

func mountAll(points ...mountPoint) error {
	for _, p := range points {
		if err := os.MkdirAll(p.target, 0o755); err != nil {
			return err
		}
		if err := unix.Mount(p.source, p.target, p.fstype, p.flags, p.options); err != nil {
			return fmt.Errorf("mount %s on %s: %w", p.source, p.target, err)
		}
	}
	return nil
}

// setUpHost turns the initial RAM disk into a host that looks like the caller's.
func setUpHost(j job, w *wiring) error {
	unix.Umask(0)
	for _, step := range []func(job) error{w.enterRoot, w.mountSystem, configure} {
		if err := step(j); err != nil {
			return fmt.Errorf("set up the emulated host: %w", err)
		}
	}
	unix.Umask(j.Umask)
	return nil
}

func (w *wiring) ninep(i int, target string, flags uintptr, cache string) mountPoint {
	source, options := w.transport(i)
	return mountPoint{source, target, "9p", flags, options + ",version=9p2000.L,cache=" + cache}
}

// enterRoot makes the root the caller's files under a throwaway overlay.
func (w *wiring) enterRoot(j job) error {
	err := mountAll(
		w.ninep(0, "/lower", unix.MS_RDONLY, "loose"),
		mountPoint{"tmpfs", "/changes", "tmpfs", 0, ""})
	if err != nil {
		return err
	}
	if err := errors.Join(os.Mkdir("/changes/upper", 0o755), os.Mkdir("/changes/work", 0o755)); err != nil {
		return err
	}
	err = mountAll(mountPoint{"overlay", "/root", "overlay", 0, "lowerdir=/lower,upperdir=/changes/upper,workdir=/changes/work"})
	if err != nil {
		return err
	}
	if err := os.Chdir("/root"); err != nil {
		return err
	}
	// A chroot alone would forbid user namespaces and pivot_root.
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return os.NewSyscallError("move the root", err)
	}
	if err := unix.Chroot("."); err != nil {
		return os.NewSyscallError("chroot", err)
	}
	// This comes first since the cache may lie in a folder that is then covered.
	return mountAll(mountPoint{j.Modules, "/lib/modules", "", unix.MS_BIND, ""})
}

func (w *wiring) mountSystem(j job) error {
	points := []mountPoint{
		{"proc", "/proc", "proc", 0, ""},
		{"sysfs", "/sys", "sysfs", 0, ""},
		{"cgroup2", "/sys/fs/cgroup", "cgroup2", 0, ""},
		{"devtmpfs", "/dev", "devtmpfs", 0, ""},
		{"devpts", "/dev/pts", "devpts", 0, "gid=5,mode=620,ptmxmode=666"},
		{"tmpfs", "/dev/shm", "tmpfs", 0, ""},
		{"tmpfs", "/run", "tmpfs", 0, "mode=755"},
		{w.disk, scratchDir, "ext4", 0, "noinit_itable,no_prefetch_block_bitmaps"},
	}
	for i, dir := range j.Shares {
		// Nothing is cached but mappings, so each side sees the other's changes.
		points = append(points, w.ninep(1+i, dir, 0, "mmap"))
	}
	if err := mountAll(points...); err != nil {
		return err
	}
	for name, target := range map[string]string{"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"} {
		if err := os.Symlink("/proc/self/fd"+target, filepath.Join("/dev", name)); err != nil {
			return err
		}
	}
	return errors.Join(os.MkdirAll(scratchTmp, os.ModeSticky|0o777), os.MkdirAll(scratchState, 0o700))
}

// configure does what systemd and udev would on a real host.
func configure(j job) error {
	if _, err := os.Stat("/dev/kvm"); err != nil {
		return fmt.Errorf("KVM did not start on this emulator's processor; use QEMU 7.2 or Bochs 2.7, or newer: %w", err)
	}
	return errors.Join(
		os.Chmod("/dev/net/tun", 0o666),
		os.NewSyscallError("sethostname", unix.Sethostname([]byte(j.Hostname))),
		os.NewSyscallError("settimeofday", unix.Settimeofday(new(unix.NsecToTimeval(j.Now.UnixNano())))),
		os.NewSyscallError("setrlimit", syscall.Setrlimit(unix.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 1024, Max: 512 << 10})),
		makeStaticNodes(),
		raiseLoopback())
}

// makeStaticNodes makes the devices, such as /dev/loop-control, whose first use
// loads their module. depmod lists them as "loop loop-control c10:237".
func makeStaticNodes() error {
	list, err := findFirst("/lib/modules", "*/modules.devname")
	if err != nil {
		return err
	}
	text, err := os.ReadFile(list)
	if err != nil {
		return err
	}
	for line := range strings.Lines(string(text)) {
		var module, name string
		var major, minor uint32
		if _, err := fmt.Sscanf(line, "%s %s c%d:%d", &module, &name, &major, &minor); err != nil {
			continue
		}
		path := filepath.Join("/dev", name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return err
		}
		if err := unix.Mknod(path, unix.S_IFCHR|0o600, int(unix.Mkdev(major, minor))); err != nil && !errors.Is(err, unix.EEXIST) {
			return os.NewSyscallError("mknod "+path, err)
		}
	}
	return nil
}

func raiseLoopback() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer unix.Close(fd)
	lo, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	lo.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK)
	return os.NewSyscallError("raise lo", unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, lo))
}
