// Package store keeps what outlives a sandbox's process in the state folder:
// snapshots, boot caches, suspended sandboxes and volumes. docs/snapshots.md gives
// the formats.
//
// A running sandbox's files have no names, unless its disk is kept, so a crash leaves none behind. A
// snapshot is a folder of hard links to them, and the kernel frees a layer with
// its last link and descriptor. Several processes may share a store. The folder
// is not trusted to be whole, and once it is the daemon's it is touched only as that user.
package store

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
	"github.com/bulkhead-vm/bulkhead/internal/sys/turns"
	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

// Errors that callers can test for.
var (
	ErrNotFound = api.ErrNotFound
	ErrExists   = api.ErrExists
	ErrBusy     = api.ErrInUse
	ErrName     = errors.New("a name is 1 to 128 letters, digits, dots, dashes and underscores, and starts with a letter or digit")
	ErrCorrupt  = layer.ErrCorrupt
	ErrVersion  = layer.ErrVersion
)

const (
	format = 1

	ownersDir  = "owners"
	scratchDir = "scratch"
	sumsDir    = "sums"
	copiesDir  = "copies"
	volumesDir = "volumes"
)

// Store is an open state folder. It is safe for concurrent use.
type Store struct {
	folder *account.Folder
	bootID string
	owner  *os.File
	holds  holds
	// receiving has a turn for each checksum.
	receiving turns.Turns
	// inherited names what a predecessor left in scratchDir.
	inherited []string
	// Owner names this use of the store. All that it makes outside the store
	// should start with the name, so that Reclaim can find it.
	Owner string
	// InMemory reports whether the folder's files take up memory.
	InMemory bool
}

// Open opens the store in dir, which it makes if need be. An owner that is not
// empty is a name that one process holds at a time, and only it reclaims.
func Open(dir, owner string) (_ *Store, err error) {
	folder, err := account.OpenFolder(dir)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = folder.Close() // the first failure is the one to report
		}
	}()
	defer folder.User.Act()()
	s := &Store{folder: folder, Owner: owner, holds: holds{counts: map[inode]int{}, anchor: map[inode]string{}}}
	if err := s.prepare(); err != nil {
		return nil, err
	}
	var stat unix.Statfs_t
	if err := unix.Statfs(folder.Path, &stat); err != nil {
		return nil, os.NewSyscallError("statfs", err)
	}
	s.InMemory = stat.Type == unix.TMPFS_MAGIC || stat.Type == unix.RAMFS_MAGIC
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return nil, err
	}
	s.bootID = strings.TrimSpace(string(boot))
	return s, s.claim()
}

func (s *Store) prepare() error {
	text, err := os.ReadFile(s.Path("format"))
	if err == nil {
		var found int
		if _, err := fmt.Sscanf(string(text), "%d\n", &found); err != nil || found < 1 {
			return fmt.Errorf("%s is %w", s.Path("format"), ErrCorrupt)
		}
		if found > format {
			return fmt.Errorf("%s has format %d: %w", s.Name(), found, ErrVersion)
		}
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	// Each time, since a backup may have left out those that were empty.
	for _, name := range []string{ownersDir, scratchDir, sumsDir, copiesDir, volumesDir, disksDir, string(Snapshots), string(BootCaches), string(Suspended)} {
		if err := os.MkdirAll(s.Path(name), 0o700); err != nil {
			return err
		}
	}
	if err == nil {
		return nil
	}
	return s.WriteFile(s.Path("format"), fmt.Appendf(nil, "%d\n", format))
}

// Path names something in the state folder.
func (s *Store) Path(names ...string) string { return s.folder.Join(names...) }

// Name returns the state folder's own path, which [Store.Path] need not start with.
func (s *Store) Name() string { return s.folder.Name }

// User returns whom the folder has been handed to, or nil. Act as that user to touch it.
func (s *Store) User() *account.User { return s.folder.User }

// NewID returns a name that nothing else has. It suits a host name too.
func NewID() string { return strings.ToLower(rand.Text()[:20]) }

// CheckName refuses what could not be one file's name.
func CheckName(name string) error {
	odd := func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && !strings.ContainsRune("._-", r)
	}
	if name == "" || len(name) > 128 || strings.ContainsFunc(name, odd) || strings.ContainsAny(name[:1], "._-") {
		return fmt.Errorf("%.140q: %w", name, ErrName)
	}
	return nil
}

// scratch returns a path for work in progress, which Reclaim removes after a crash.
func (s *Store) scratch() string { return s.Path(scratchDir, s.Owner+"-"+NewID()) }

// WriteFile replaces a file in the state folder, whole and durably. It makes the file's folder.
func (s *Store) WriteFile(path string, data []byte) error {
	defer s.User().Act()()
	file := wholefile.File{Path: path, Temporary: s.scratch()}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return file.Write(data)
}

// RemoveFile removes a file of the state folder durably, if it is there.
func (s *Store) RemoveFile(path string) error {
	defer s.User().Act()()
	if err := os.Remove(path); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return wholefile.SyncFolder(filepath.Dir(path))
}

func writeSynced(path string, data []byte) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if _, err = f.Write(data); err == nil {
		err = f.Sync()
	}
	return errors.Join(err, f.Close())
}

// publish has fill write a folder, and renames it to path if that is free.
func (s *Store) publish(path string, fill func(dir string) error) (err error) {
	temporary := s.scratch()
	if err := os.Mkdir(temporary, 0o700); err != nil {
		return err
	}
	defer func() {
		if err != nil {
			_ = s.removeFolder(temporary) // the first failure is the one to report
		}
	}()
	if err := fill(temporary); err != nil {
		return err
	}
	if err := wholefile.SyncFolder(temporary); err != nil {
		return err
	}
	// A folder that holds anything cannot be renamed over.
	if err := unix.Rename(temporary, path); errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("%q %w", filepath.Base(path), ErrExists)
	} else if err != nil {
		return os.NewSyscallError("rename", err)
	}
	if err = wholefile.SyncFolder(filepath.Dir(path)); err != nil {
		_ = unix.Rename(path, temporary) // so that a retry finds the name free
	}
	return err
}

// withdraw makes a published folder vanish at once, and then frees it.
func (s *Store) withdraw(path string) error {
	temporary := s.scratch()
	if err := unix.Rename(path, temporary); errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("%q %w", filepath.Base(path), ErrNotFound)
	} else if err != nil {
		return os.NewSyscallError("rename", err)
	}
	return errors.Join(wholefile.SyncFolder(filepath.Dir(path)), s.removeFolder(temporary))
}

// lock takes an flock without waiting.
func lock(f *os.File, how int) error {
	err := unix.Flock(int(f.Fd()), how|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return ErrBusy
	}
	return os.NewSyscallError("flock", err)
}

// Unlock closes a locked file. Closing alone would leave the lock to any child
// that is between its fork and its exec.
func Unlock(f *os.File) error {
	return errors.Join(os.NewSyscallError("flock", unix.Flock(int(f.Fd()), unix.LOCK_UN)), f.Close())
}

// names lists a folder of the store.
func (s *Store) names(folder ...string) ([]string, error) {
	dir, err := os.Open(s.Path(folder...))
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return dir.Readdirnames(0)
}
