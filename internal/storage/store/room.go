package store

import (
	"os"

	"golang.org/x/sys/unix"
)

// Space returns the bytes that are free on the store's file system, and its size.
func (s *Store) Space() (free, size int64, err error) {
	var stat unix.Statfs_t
	if err := unix.Fstatfs(int(s.owner.Fd()), &stat); err != nil {
		return 0, 0, os.NewSyscallError("statfs", err)
	}
	return int64(stat.Bavail) * stat.Frsize, int64(stat.Blocks) * stat.Frsize, nil
}
