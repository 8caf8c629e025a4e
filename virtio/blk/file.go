package blk

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/iov"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

type fileDisk struct {
	file *os.File // held so that fd stays open
	fd   int
}

// File returns a Disk that is a raw image file, which the caller keeps open.
func File(f *os.File) Disk { return &fileDisk{file: f, fd: int(f.Fd())} }

func (d *fileDisk) ReadAt(bufs [][]byte, offset int64) error {
	return iov.All(bufs).ReadAt(d.fd, offset)
}

func (d *fileDisk) WriteAt(bufs [][]byte, offset int64) error {
	return iov.All(bufs).WriteAt(d.fd, offset)
}

func (d *fileDisk) Flush() error { return layer.Sync(d.fd) }

func (d *fileDisk) Discard(offset, length int64) error {
	err := unix.Fallocate(d.fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length)
	if errors.Is(err, unix.EOPNOTSUPP) {
		return nil // a discard is only a hint
	}
	return err
}
