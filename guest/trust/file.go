package trust

import (
	"bytes"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

const (
	// maxFile is over ten times the size of the public roots.
	maxFile = 4 << 20
	// draftName has a dot, so sudo skips it.
	draftName = ".bulkhead-draft"
)

var (
	errNotRegular = errors.New("not a regular file")
	errTooLarge   = errors.New("larger than 4 MiB")
	errBusy       = errors.New("another program is writing it")
)

type attributes struct {
	mode     uint32
	uid, gid int
	modified *unix.Timespec // nil for now
}

func (a attributes) apply(fd int) error {
	if err := unix.Fchown(fd, a.uid, a.gid); err != nil {
		return err
	}
	return unix.Fchmod(fd, a.mode)
}

// openRegular follows no link at the end of name.
func (r root) openRegular(name string) (*os.File, unix.Stat_t, error) {
	// Merely opening a device or a FIFO has effects.
	info, err := r.lstat(name)
	if err != nil {
		return nil, info, err
	}
	if info.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil, info, r.failure("read", name, errNotRegular)
	}
	fd, err := r.open(name, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_NOCTTY)
	if err != nil {
		return nil, info, err
	}
	// Without the flag, package os keeps the file out of its poller.
	_ = unix.SetNonblock(fd, false)
	return os.NewFile(uintptr(fd), r.path+name), info, nil
}

func (r root) read(name string) ([]byte, error) {
	f, info, err := r.openRegular(r.follow(name))
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return readAll(f, info.Size, nil)
}

// readAll uses buffer if that is large enough.
func readAll(f *os.File, size int64, buffer []byte) ([]byte, error) {
	if size > maxFile {
		return nil, &os.PathError{Op: "read", Path: f.Name(), Err: errTooLarge}
	}
	if buffer == nil || int64(cap(buffer)) < size {
		// The spare room takes a certificate, or a somewhat larger store.
		buffer = make([]byte, size+size/2)
	}
	n, err := f.ReadAt(buffer[:size], 0)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return buffer[:n], err
}

// beingWritten asks for a read lease, which the kernel refuses while a file is open for writing.
func beingWritten(f *os.File) bool {
	_, err := unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	if err == nil {
		_, _ = unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_UNLCK) // closing it would too
	}
	return errors.Is(err, unix.EAGAIN)
}

// editBuffer is under changing. With a new one for each store, a boot would reach its first
// garbage collection, and from then on Go collects every two minutes in each idle copy.
var editBuffer []byte

// edit gives the file that name leads to the content that change returns, or removes it for nil.
// The file keeps its owner, mode and time. It is replaced by a rename, since package managers
// hard-link files to their caches. What change is given lasts only until the next edit.
func (r root) edit(name string, change func(old []byte) ([]byte, error)) error {
	name = r.follow(name)
	f, before, err := r.openRegular(name)
	if err != nil {
		return err
	}
	defer f.Close()
	busy := beingWritten(f)
	old, err := readAll(f, before.Size, editBuffer)
	if err != nil {
		return err
	}
	editBuffer = old
	data, err := change(old)
	switch {
	case err == nil && data != nil && bytes.Equal(data, old):
		return nil
	case busy:
		return r.failure("change", name, errBusy)
	case err != nil:
		return r.failure("change", name, err)
	case data == nil:
		return r.unlink(name)
	}
	kept := attributes{before.Mode & 0o777, int(before.Uid), int(before.Gid), &before.Mtim}
	return r.replace(name, data, kept, func() bool {
		now, err := r.lstat(name)
		now.Atim = before.Atim
		return err == nil && now == before && !beingWritten(f)
	})
}

// put writes a file of this package's own, with the folders above it. It leaves alone a path that
// leads into another mount.
func (r root) put(name string, data []byte, mode uint32) error {
	old, err := r.read(name)
	if errors.Is(err, unix.EXDEV) || err == nil && bytes.Equal(old, data) {
		return nil
	}
	if err := r.makeFolders(name, 0o755); err != nil {
		return err
	}
	return r.replace(name, data, attributes{mode: mode, uid: r.uid, gid: r.gid}, nil)
}

// replace renames a draft over name, unless unchanged is given and says no at the last moment.
func (r root) replace(name string, data []byte, a attributes, unchanged func() bool) error {
	return r.inFolder("write", name, func(folder int, base string) error {
		err := writeDraft(folder, data, a)
		if err == nil && unchanged != nil && !unchanged() {
			err = errBusy
		}
		if err == nil {
			err = unix.Renameat(folder, draftName, folder, base)
		}
		if err != nil {
			_ = unix.Unlinkat(folder, draftName, 0) // there may be none
		}
		return err
	})
}

func writeDraft(folder int, data []byte, a attributes) error {
	_ = unix.Unlinkat(folder, draftName, 0) // only a crash leaves one
	fd, err := unix.Openat(folder, draftName, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	f := os.NewFile(uintptr(fd), draftName)
	defer f.Close()
	if _, err := f.Write(data); err != nil {
		return err
	}
	if err := a.apply(fd); err != nil {
		return err
	}
	if a.modified == nil {
		return nil
	}
	return unix.UtimesNanoAt(folder, draftName, []unix.Timespec{*a.modified, *a.modified}, unix.AT_SYMLINK_NOFOLLOW)
}
