// Package erofs writes read-only disks in the uncompressed EROFS format, whole or as a
// delta over another, and reads them back.
//
// File data goes to the output as it arrives and only the tree of [Node] values
// stays in memory. Equal calls give equal bytes. The tree may describe untrusted
// input: whatever the format cannot hold is refused, never cut to fit.
//
// Field offsets and constants follow Linux's fs/erofs/erofs_fs.h.
package erofs

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

const (
	// BlockSize is the unit in which file data is stored.
	BlockSize = 4096
	// MaxName is the longest name in a folder, in bytes.
	MaxName = 255
	// MaxTarget is the longest target of a symbolic link, in bytes.
	MaxTarget = 4095

	// Linux's device numbers have 12 and 20 bits.
	maxMajor = 1<<12 - 1
	maxMinor = 1<<20 - 1
)

// ErrInvalid marks a name or node that the format cannot hold.
var ErrInvalid = errors.New("not valid in a Linux file system")

// Node is an inode. A Node listed in several folders is a hard link.
type Node struct {
	Mode     uint32 // type and permissions, as in st_mode
	UID, GID uint32
	Major    uint32 // of a device
	Minor    uint32
	Mtime    time.Time        // the zero value is stored as the Unix epoch
	Xattrs   []Xattr          // in any order, each name once
	Data     Extent           // of a regular file
	Target   string           // of a symbolic link
	Children map[string]*Node // of a folder
}

// Extent says where [Writer.WriteData] put a file's content. The zero value is
// an empty file.
type Extent struct {
	size  int64
	block uint32
}

// span gives the blocks that e lies in.
func (e Extent) span() layer.Extent {
	start := int64(e.block) * BlockSize
	return layer.Extent{Start: start, End: start + roundUp(e.size, BlockSize)}
}

// SameAttributes reports whether n has other's mode, owner, time and extended attributes.
func (n *Node) SameAttributes(other *Node) bool {
	return n.Mode == other.Mode && n.UID == other.UID && n.GID == other.GID && n.Mtime.Equal(other.Mtime) &&
		slices.Equal(sortedXattrs(n.Xattrs), sortedXattrs(other.Xattrs))
}

// IsDir reports whether n is a folder.
func (n *Node) IsDir() bool { return n.Mode&unix.S_IFMT == unix.S_IFDIR }

// IsSymlink reports whether n is a symbolic link.
func (n *Node) IsSymlink() bool { return n.Mode&unix.S_IFMT == unix.S_IFLNK }

// Check reports whether n itself, leaving its children aside, can be stored.
func (n *Node) Check() error {
	switch {
	case n.Mode > 0xffff || fileType(n.Mode) == 0:
		return fmt.Errorf("mode %#o is %w", n.Mode, ErrInvalid)
	case n.Major > maxMajor || n.Minor > maxMinor:
		return fmt.Errorf("device number %d:%d is %w", n.Major, n.Minor, ErrInvalid)
	case n.IsSymlink() && (n.Target == "" || len(n.Target) > MaxTarget || strings.Contains(n.Target, "\x00")):
		return fmt.Errorf("a link target that is empty, holds NUL or passes %d bytes is %w", MaxTarget, ErrInvalid)
	}
	return checkXattrs(n.Xattrs)
}

// CheckName reports whether a folder can list name.
func CheckName(name string) error {
	switch {
	case len(name) > MaxName:
		return fmt.Errorf("a name of %d bytes (the limit is %d) is %w", len(name), MaxName, ErrInvalid)
	case name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00"):
		return fmt.Errorf("the name %q is %w", name, ErrInvalid)
	}
	return nil
}

// fileType gives the FT_* value of include/linux/fs_types.h, or 0.
func fileType(mode uint32) byte {
	switch mode & unix.S_IFMT {
	case unix.S_IFREG:
		return 1
	case unix.S_IFDIR:
		return 2
	case unix.S_IFCHR:
		return 3
	case unix.S_IFBLK:
		return 4
	case unix.S_IFIFO:
		return 5
	case unix.S_IFSOCK:
		return 6
	case unix.S_IFLNK:
		return 7
	}
	return 0
}

func roundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }

func blocksFor(size int64) int64 { return roundUp(size, BlockSize) / BlockSize }
