package guest

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

const hardened = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

// enterRoot leaves the agent's own disk for a writable view of the user's root,
// with what a container expects mounted in it.
func enterRoot(rootType string) error {
	unix.Umask(0o022)
	options := ""
	if rootType == "ext4" {
		options = "noload" // replaying a journal would need to write
	}
	if err := unix.Mount("/dev/vdb", "/lower", rootType, unix.MS_RDONLY, options); err != nil {
		return fmt.Errorf("the root is not a sound %s file system: %w", rootType, err)
	}
	if err := mount("/dev/vdc", "/disk", "ext4", unix.MS_NOATIME, "discard,noinit_itable,no_prefetch_block_bitmaps"); err != nil {
		return err
	}
	if err := mount("overlay", "/root", "overlay", 0, "lowerdir=/lower,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on"); err != nil {
		return err
	}
	// Container runtimes in the guest need a root that they can pivot away from in turn.
	if err := errors.Join(unix.Chdir("/root"), unix.PivotRoot(".", "."), unix.Unmount(".", unix.MNT_DETACH), unix.Chdir("/")); err != nil {
		return fmt.Errorf("enter the root: %w", err)
	}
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
	return errors.Join(
		os.Symlink("/proc/self/fd", "/dev/fd"),
		os.Symlink("/proc/self/fd/0", "/dev/stdin"),
		os.Symlink("/proc/self/fd/1", "/dev/stdout"),
		os.Symlink("/proc/self/fd/2", "/dev/stderr"),
		// Its driver holds bytes in reserve, which every copy of the guest would share.
		os.Remove("/dev/hwrng"),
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

func volumeDevice(index int) string { return fmt.Sprintf("/dev/vd%c", 'd'+index) }

func mountVolumes(volumes []protocol.Volume) error {
	for i, v := range volumes {
		if err := os.MkdirAll(string(v.Path), 0o755); err != nil {
			return err
		}
		flags, options := uintptr(0), "discard"
		if v.ReadOnly {
			flags, options = unix.MS_RDONLY, ""
		}
		err := mount(volumeDevice(i), string(v.Path), "ext4", flags, options)
		if v.ReadOnly && errors.Is(err, unix.EROFS) {
			return fmt.Errorf("the volume for %s was left unclean; attach it for writing once, which repairs it", v.Path)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// freezeVolumes writes everything out and marks each volume clean. Unlike an
// unmount, it works whatever else still holds the file system.
func freezeVolumes(volumes []protocol.Volume) (err error) {
	const fiFreeze = 0xc0045877 // from linux/fs.h
	unix.Sync()
	for i, v := range volumes {
		var device, mounted unix.Stat_t
		if v.ReadOnly || unix.Stat(volumeDevice(i), &device) != nil || unix.Stat(string(v.Path), &mounted) != nil || mounted.Dev != device.Rdev {
			continue
		}
		f, failure := os.Open(string(v.Path))
		if failure == nil {
			failure = errors.Join(unix.IoctlSetInt(int(f.Fd()), fiFreeze, 0), f.Close())
		}
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("write out the volume at %s: %w", v.Path, failure))
		}
	}
	return err
}
