package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// Adopt makes a File of a descriptor that a VMM has handed back, and that the
// caller keeps. foreign is as the file was first opened with.
func (s *Store) Adopt(fd int, foreign string) (*File, error) {
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil, fmt.Errorf("a VMM's disk or layer is %w: it is not a regular file", ErrCorrupt)
	}
	reader, err := os.Open("/proc/self/fd/" + strconv.Itoa(fd))
	if errors.Is(err, fs.ErrPermission) && foreign != "" {
		// An engine that was root opened it, for reading only.
		if fd, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0); err == nil {
			reader = os.NewFile(uintptr(fd), "root")
		}
	}
	if err != nil {
		return nil, err
	}
	f, err := NewFile(reader)
	if err != nil {
		return nil, err
	}
	f.Foreign = foreign
	if foreign != "" {
		return f, nil
	}
	defer f.Release()
	sealed, err := s.Seal(f)
	if err == nil {
		_ = lock(sealed.file, unix.LOCK_SH) // which marks an image as in use
		s.hold(sealed, sealed.file)
	}
	return sealed, err
}
