package guest

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

const hardened = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

// ownFolder is in memory, and so in no snapshot of the user's files.
const (
	ownFolder = "/dev/.bulkhead"
	agentDisk = ownFolder + "/agent"
	// agentProgram does other jobs under other names. See Main.
	agentProgram = agentDisk + "/init"
)

// enterRoot leaves the agent's own disk for a writable view of the user's root,
// with what a container expects mounted in it.
func enterRoot(setup *protocol.Setup) error {
	unix.Umask(0o022)
	if err := mountOverlay(setup); err != nil {
		return err
	}
	// Container runtimes in the guest need a root that they can pivot away from in turn.
	if err := errors.Join(unix.Chdir("/root"), unix.PivotRoot(".", "."), unix.Unmount(".", unix.MNT_DETACH), unix.Chdir("/")); err != nil {
		return fmt.Errorf("enter the root: %w", err)
	}
	// As on a distribution's system. Every mount below inherits it.
	if err := mount("", "/", "", unix.MS_SHARED, ""); err != nil {
		return err
	}
	if err := mountKernel(); err != nil {
		return err
	}
	if err := furnishDevices(); err != nil {
		return err
	}
	return mountStorage()
}

func mountKernel() error {
	for _, m := range []struct {
		kind, path string
		flags      uintptr
		options    string
	}{
		{"proc", "/proc", hardened, ""},
		{"sysfs", "/sys", hardened, ""},
		{"devtmpfs", "/dev", unix.MS_NOSUID, ""},
		{"devpts", "/dev/pts", unix.MS_NOSUID | unix.MS_NOEXEC, "gid=5,mode=620,ptmxmode=666"},
		{"tmpfs", "/dev/shm", unix.MS_NOSUID | unix.MS_NODEV, "mode=1777"},
		{"mqueue", "/dev/mqueue", hardened, ""},
	} {
		if err := makeFolder(m.path); err != nil {
			return err
		}
		if err := mount(m.kind, m.path, m.kind, m.flags, m.options); err != nil {
			return err
		}
	}
	mountBinaryFormats()
	return nil
}

func mountBinaryFormats() {
	_ = mount("binfmt_misc", "/proc/sys/fs/binfmt_misc", "binfmt_misc", hardened, "") // a user's own kernel may lack it
}

// furnishDevices does what udev would.
func furnishDevices() error {
	for _, device := range []string{"/dev/fuse", "/dev/net/tun"} {
		_ = os.Chmod(device, 0o666) // a user's own kernel may lack it
	}
	return errors.Join(
		os.Symlink("/proc/self/fd", "/dev/fd"),
		os.Symlink("/proc/self/fd/0", "/dev/stdin"),
		os.Symlink("/proc/self/fd/1", "/dev/stdout"),
		os.Symlink("/proc/self/fd/2", "/dev/stderr"),
		// Its driver holds bytes in reserve, which every copy of the guest would share.
		os.Remove("/dev/hwrng"),
		os.Mkdir(ownFolder, 0o755),
		os.Mkdir(agentDisk, 0o755),
		mount("/dev/vda", agentDisk, "erofs", unix.MS_RDONLY, ""),
	)
}

// makeFolder replaces whatever else the root has at path.
func makeFolder(path string) error {
	info, err := os.Stat(path)
	if err == nil && info.IsDir() {
		return nil
	}
	_ = unix.Unlink(path) // if this matters, Mkdir fails
	return os.Mkdir(path, 0o755)
}

func mount(source, path, kind string, flags uintptr, options string) error {
	if err := unix.Mount(source, path, kind, flags, options); err != nil {
		return fmt.Errorf("mount %s on %s: %w", source, path, err)
	}
	return nil
}
