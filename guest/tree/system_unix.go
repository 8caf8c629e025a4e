//go:build unix

package tree

import (
	"io/fs"
	"os"
	"syscall"
)

// readFlags matter if a file has just been replaced by a link or a FIFO.
const readFlags = os.O_RDONLY | syscall.O_NOFOLLOW | syscall.O_NONBLOCK

func inodeOf(info fs.FileInfo) inode {
	stat := info.Sys().(*syscall.Stat_t)
	return inode{[2]uint64{uint64(stat.Dev), stat.Ino}, stat.Uid, stat.Gid, stat.Nlink > 1} //nolint:unconvert // its type varies
}
