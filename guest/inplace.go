package guest

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"syscall"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// writeInPlace writes as a shell's ">" does, so that watches, hard links, open files and mounts
// all see the new content.
func writeInPlace(path string, content io.Reader, r *protocol.Request, u user) error {
	// Opening a device can be an action in itself.
	if err := checkWritable(path); err != nil {
		return err
	}
	mode := r.Mode.Perm()
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC|syscall.O_NONBLOCK|syscall.O_NOCTTY, mode)
	if errors.Is(err, syscall.ETXTBSY) {
		// A program that is running can only be replaced.
		if err := write(path, content, mode, u); err != nil {
			return err
		}
		return setAttributes(path, r.Options)
	}
	if err != nil {
		return err
	}
	err = fill(f, content, mode, u)
	if err := errors.Join(err, f.Close()); err != nil {
		return err
	}
	return setAttributes(path, r.Options)
}

func fill(f *os.File, content io.Reader, mode fs.FileMode, u user) error {
	// The kernel's own files, as in /proc/sys, keep their owner.
	if err := f.Chown(int(u.Uid), int(u.Gid)); err != nil && !errors.Is(err, syscall.EPERM) {
		return err
	}
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if info.Mode().Perm() != mode {
		if err := f.Chmod(mode); err != nil {
			return err
		}
	}
	_, err = io.Copy(f, content)
	return err
}

// checkWritable refuses all but a regular file, or none.
func checkWritable(path string) error {
	info, err := os.Stat(path)
	switch {
	case err != nil || info.Mode().IsRegular():
		return nil
	case info.IsDir():
		return syscall.EISDIR
	}
	return syscall.EINVAL
}
