package guest

import (
	"errors"
	"io"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// copyTree copies as "cp -a" would. All of from is on one device.
func copyTree(from, to string) error {
	return (&copier{links: map[uint64]string{}}).copy(from, to)
}

type copier struct {
	links map[uint64]string // the first copy of each inode that has several names
}

func (c *copier) copy(from, to string) error {
	var stat unix.Stat_t
	if err := unix.Lstat(from, &stat); err != nil {
		return &os.PathError{Op: "lstat", Path: from, Err: err}
	}
	kind := stat.Mode & unix.S_IFMT
	if kind != unix.S_IFDIR && stat.Nlink > 1 {
		if first, ok := c.links[stat.Ino]; ok {
			return os.Link(first, to)
		}
		c.links[stat.Ino] = to
	}
	var err error
	switch kind {
	case unix.S_IFDIR:
		err = c.copyFolder(from, to)
	case unix.S_IFREG:
		err = copyContent(from, to)
	case unix.S_IFLNK:
		var target string
		if target, err = os.Readlink(from); err == nil {
			err = os.Symlink(target, to)
		}
	default:
		err = os.NewSyscallError("mknod", unix.Mknod(to, stat.Mode, int(stat.Rdev)))
	}
	if err != nil {
		return err
	}
	return copyMetadata(from, to, &stat)
}

func (c *copier) copyFolder(from, to string) error {
	if err := os.Mkdir(to, 0o700); err != nil {
		return err
	}
	entries, err := os.ReadDir(from)
	for i := 0; err == nil && i < len(entries); i++ {
		err = c.copy(from+"/"+entries[i].Name(), to+"/"+entries[i].Name())
	}
	return err
}

func copyContent(from, to string) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(target, source)
	return errors.Join(err, target.Close())
}

// The owner goes first: changing it clears the set-ID bits and the capabilities.
func copyMetadata(from, to string, stat *unix.Stat_t) error {
	if err := os.Lchown(to, int(stat.Uid), int(stat.Gid)); err != nil {
		return err
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFLNK {
		if err := unix.Chmod(to, stat.Mode&0o7777); err != nil {
			return os.NewSyscallError("chmod", err)
		}
	}
	if err := copyAttributes(from, to); err != nil {
		return &os.PathError{Op: "copy the attributes of", Path: from, Err: err}
	}
	return os.NewSyscallError("utimensat", unix.UtimesNanoAt(unix.AT_FDCWD, to, []unix.Timespec{stat.Atim, stat.Mtim}, unix.AT_SYMLINK_NOFOLLOW))
}

func copyAttributes(from, to string) error {
	if size, _ := unix.Llistxattr(from, nil); size <= 0 {
		return nil
	}
	buf := make([]byte, 64<<10) // XATTR_SIZE_MAX and XATTR_LIST_MAX, from linux/limits.h
	n, err := unix.Llistxattr(from, buf)
	if err != nil {
		return err
	}
	for name := range strings.FieldsFuncSeq(string(buf[:n]), func(r rune) bool { return r == 0 }) {
		if n, err = unix.Lgetxattr(from, name, buf); err != nil {
			return err
		}
		if err := unix.Lsetxattr(to, name, buf[:n], 0); err != nil {
			return err
		}
	}
	return nil
}
