package store

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/storage/ext4"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// File is an open file that never changes, shared by counting.
type File struct {
	file *os.File
	refs atomic.Int32
	// Size is its length, and Used the space that it takes.
	Size, Used int64
	// Foreign, if not empty, marks a file outside the store and says which
	// version of it this is. Such a file is copied, never linked.
	Foreign string
	// Deltas lie over a root, oldest first, as in a [layer.Stack]. They belong to it. Set them
	// before it is shared.
	Deltas []*File

	unsealed bool

	mu     sync.Mutex
	sum    string
	synced bool
	twin   *os.File // a copy in the store, if file cannot be linked
	letGo  func()   // ends the hold on whichever of the two has names
}

// NewFile takes over f, which must be open for reading only.
func NewFile(f *os.File) (*File, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(int(f.Fd()), &stat); err != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG {
		_ = f.Close()
		return nil, errors.Join(fmt.Errorf("%s is not a regular file", f.Name()), err)
	}
	file := &File{file: f, Size: stat.Size, Used: stat.Blocks * 512}
	file.refs.Store(1)
	return file, nil
}

// Unsealed returns a view of f, which a VMM may still write to, until Seal.
func Unsealed(f *os.File) (*File, error) {
	file, err := view(f)
	if err == nil {
		file.unsealed = true
	}
	return file, err
}

// Sealed reports whether f is safe to share.
func (f *File) Sealed() bool { return !f.unsealed }

// OpenForeign opens a file outside the store.
func OpenForeign(path string) (*File, error) {
	// The flag keeps a FIFO from hanging this.
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETFL, 0) // it means nothing to a regular file
	f, err := NewFile(os.NewFile(uintptr(fd), path))
	if err == nil {
		f.Foreign = version(fd)
	}
	return f, err
}

// version tells apart every content that a file has had.
func version(fd int) string {
	var s unix.Stat_t
	_ = unix.Fstat(fd, &s) // the descriptor is known to be good
	return fmt.Sprintf("%x-%x-%x-%x-%x", s.Dev, s.Ino, s.Size, s.Mtim.Nano(), s.Ctim.Nano())
}

// Edition is empty for a file of the store, which never changes. For a foreign one it changes
// with the content, and unlike Foreign it stays the same when the host reboots.
func (f *File) Edition() string {
	_, edition, _ := strings.Cut(withoutCtime(f.Foreign), "-")
	return edition
}

// Changed reports whether a foreign file has been written to since it was opened, and
// if so where it is. A new mode, owner or name is no change.
func (f *File) Changed() (path string, changed bool) {
	if withoutCtime(version(f.FD())) == withoutCtime(f.Foreign) {
		return "", false
	}
	path, _ = os.Readlink(procPath(f.file)) // it is only for a message
	return path, true
}

// FD returns the descriptor, which is good until the last Release.
func (f *File) FD() int { return int(f.file.Fd()) }

// ReadAt implements io.ReaderAt.
func (f *File) ReadAt(p []byte, offset int64) (int, error) { return f.file.ReadAt(p, offset) }

// Retain adds a user, and returns f. A nil file stays nil.
func (f *File) Retain() *File {
	if f != nil {
		f.refs.Add(1)
	}
	return f
}

// Release drops a user, and closes the file after the last.
func (f *File) Release() {
	if f != nil && f.refs.Add(-1) == 0 {
		if f.letGo != nil {
			f.letGo()
		}
		_, _ = Unlock(f.file), f.twin.Close() // nothing was written
		releaseAll(f.Deltas)
	}
}

func releaseAll(files []*File) {
	for _, f := range files {
		f.Release()
	}
}

// NewRoot is NewFile of a root and its deltas. It takes over all, even if it fails.
func NewRoot(base *os.File, deltas []*os.File) (*File, error) {
	root, err := NewFile(base)
	files := make([]*File, len(deltas))
	for i, f := range deltas {
		var failure error
		files[i], failure = NewFile(f)
		err = errors.Join(err, failure)
	}
	if err != nil {
		releaseAll(append(files, root))
		return nil, err
	}
	root.Deltas = files
	return root, nil
}

// deltaName is the name of a root's delta in a folder, beside "root".
func deltaName(i int) string { return "root-" + strconv.Itoa(i+1) }

// NewScratch returns an empty file with no name.
func (s *Store) NewScratch() (*os.File, error) {
	defer s.User().Act()()
	fd, err := unix.Open(s.Path(scratchDir), unix.O_TMPFILE|unix.O_RDWR|unix.O_CLOEXEC, 0o600)
	if err == nil {
		return os.NewFile(uintptr(fd), s.Name()), nil
	}
	if !errors.Is(err, unix.EOPNOTSUPP) {
		return nil, &os.PathError{Op: "create a file in", Path: s.Name(), Err: err}
	}
	f, err := os.OpenFile(s.scratch(), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	if err := os.Remove(f.Name()); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

func procPath(f *os.File) string { return "/proc/self/fd/" + strconv.Itoa(int(f.Fd())) }

// Reader opens f again, for reading only.
func Reader(f *os.File) (*os.File, error) {
	fd, err := unix.Open(procPath(f), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "reopen a file in", Path: f.Name(), Err: err}
	}
	return os.NewFile(uintptr(fd), f.Name()), nil
}

func view(f *os.File) (*File, error) {
	reader, err := Reader(f)
	if err != nil {
		return nil, err
	}
	return NewFile(reader)
}

// Seal makes sure that nothing can change f, which a VMM has had open for
// writing. The kernel grants a read lease only on a file with no writer. Failing
// that, the result is a copy. The caller keeps f.
func (s *Store) Seal(f *File) (*File, error) {
	// A child that another goroutine is starting may hold a descriptor until its exec.
	for delay := time.Millisecond; delay < 100*time.Millisecond; delay *= 2 {
		_, err := unix.FcntlInt(f.file.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
		if err == nil {
			_, err = unix.FcntlInt(f.file.Fd(), unix.F_SETLEASE, unix.F_UNLCK)
		}
		if err == nil {
			return view(f.file) // for its size as it is now
		}
		if !errors.Is(err, unix.EAGAIN) {
			break
		}
		time.Sleep(delay)
	}
	return s.Make(func(out *os.File) error { return layer.CopySparse(out, f.file) })
}

// Make returns a nameless file of what write puts in it.
func (s *Store) Make(write func(*os.File) error) (*File, error) {
	out, err := s.NewScratch()
	if err != nil {
		return nil, err
	}
	defer out.Close()
	if err := write(out); err != nil {
		return nil, err
	}
	return view(out)
}

// BlankDisk returns a layer that holds an empty file system for a guest's overlay.
func (s *Store) BlankDisk(size int64) (*File, error) {
	return s.Make(func(f *os.File) error {
		// The agent could make the engines' folders, but each would cost a boot half a millisecond.
		folders := append([]string{"upper", "work"}, protocol.EngineFolders...)
		if err := ext4.Format(f, size, ext4.Options{Journal: true, Dirs: folders}); err != nil {
			return err
		}
		var extents []layer.Extent
		err := layer.EachBlock(f, func(offset int64, _ []byte) error {
			extents = layer.Append(extents, layer.Extent{Start: offset, End: offset + layer.BlockSize})
			return nil
		})
		if err != nil {
			return err
		}
		return layer.WriteTable(int(f.Fd()), size, extents)
	})
}
