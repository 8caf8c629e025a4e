package guest

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// These attributes of the writable disk's top folder say what earlier boots did with it. They are stored.
const (
	// noteRoot is the Setup.RootVersion that the upper layer's references to the root are for.
	noteRoot = "trusted.bulkhead.root"
	// noteBorrows is there if files of the upper layer may still have their content in the root.
	noteBorrows = "trusted.bulkhead.borrows"
	// noteNamed is there once the root's files of names have been replaced.
	noteNamed = "trusted.bulkhead.named"
)

// disk is the top folder of the writable disk, which no path leads to once the root is entered.
var disk int

func readNote(name string) (value string, found bool) {
	var buf [128]byte
	n, err := unix.Fgetxattr(disk, name, buf[:])
	return string(buf[:max(n, 0)]), err == nil
}

func writeNote(name, value string) error {
	return unlessFull(os.NewSyscallError("setxattr "+name, unix.Fsetxattr(disk, name, []byte(value), 0)))
}

// unlessFull is for work that the next boot does again. A full disk must boot, so that its user can clear it.
func unlessFull(err error) error {
	if errors.Is(err, unix.ENOSPC) {
		return nil
	}
	return err
}

// mountOverlay puts a writable view of the user's root on /root.
func mountOverlay(setup *protocol.Setup) error {
	options := ""
	if setup.RootType == "ext4" {
		options = "noload" // replaying a journal would need to write
	}
	if err := unix.Mount("/dev/vdb", "/lower", setup.RootType, unix.MS_RDONLY, options); err != nil {
		return fmt.Errorf("the root is not a sound %s file system: %w", setup.RootType, err)
	}
	if err := mount("/dev/vdc", "/disk", "ext4", unix.MS_NOATIME, "discard,noinit_itable,no_prefetch_block_bitmaps"); err != nil {
		return err
	}
	if err := openAt(&disk, unix.AT_FDCWD, "/disk", unix.O_DIRECTORY); err != nil {
		return err
	}
	if err := adoptRoot(setup.RootVersion); err != nil {
		return fmt.Errorf("fit the writable disk to its root: %w", err)
	}
	// These hide the seam: the root's folders can be renamed, its hard links stay linked, and all
	// files have one device and keep their inode numbers.
	options = "lowerdir=/lower,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on,index=on,xino=on"
	if _, borrows := readNote(noteBorrows); borrows {
		options += ",metacopy=on" // chmod, chown and mv copy no content
	}
	return mount("overlay", "/root", "overlay", 0, options)
}

// adoptRoot readies the upper layer for a root that may not be the one of its last boot.
func adoptRoot(version string) error {
	if version == "" {
		return writeNote(noteBorrows, "")
	}
	if last, _ := readNote(noteRoot); last == version {
		return nil
	}
	if err := forgetRoot(); err != nil {
		return err
	}
	return writeNote(noteRoot, version)
}

// forgetRoot removes the upper layer's references to the root's inodes, which in another
// root would be those of other files.
func forgetRoot() error {
	if err := os.RemoveAll("/disk/work/index"); err != nil {
		return err
	}
	return filepath.WalkDir("/disk/upper", func(path string, _ fs.DirEntry, err error) error {
		if errors.Is(err, unix.ENAMETOOLONG) {
			return nil // no root has paths so long
		}
		if err == nil && unix.Lremovexattr(path, "trusted.overlay.origin") == nil {
			_ = unix.Lremovexattr(path, "trusted.overlay.nlink") // only a hard link has one
		}
		return err
	})
}
