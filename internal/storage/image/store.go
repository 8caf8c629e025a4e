package image

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/storage/login"
	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

const (
	namesDir = "names"
	disksDir = "disks"
	tmpDir   = "tmp"

	diskSuffix = ".erofs"
)

// Store is a folder of images. It holds nothing open, and is safe for concurrent use.
type Store struct {
	// Limits applies to pulls and imports. Set it before the first one.
	Limits Limits
	// Converter, if set, converts in another process.
	Converter *Converter
	// Login finds the credentials for a repository. The default is [login.Find].
	Login func(ctx context.Context, repository string) (login.Credentials, error)

	user         *account.User
	dir          string
	retryDelay   time.Duration // before the first retry of a request; then doubled
	stallTimeout time.Duration // for a registry that sends nothing
}

// Open opens the store in dir, creating it if need be, and reclaims what
// interrupted work left behind. With nothing to reclaim, it lists one empty folder.
// The files are user's, or with nil the caller's.
func Open(dir string, user *account.User) (*Store, error) {
	defer user.Act()()
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	s := &Store{Login: login.Find, user: user, dir: dir, retryDelay: 250 * time.Millisecond, stallTimeout: time.Minute}
	leftovers, err := os.ReadDir(filepath.Join(dir, tmpDir))
	if errors.Is(err, fs.ErrNotExist) {
		err = s.create()
	}
	if err != nil {
		return nil, fmt.Errorf("open image store: %w", err)
	}
	if len(leftovers) > 0 {
		s.reclaim(leftovers)
	}
	return s, nil
}

// create makes tmp last, since Open takes it as the sign of a whole store. The
// folders become durable with the first commit.
func (s *Store) create() error {
	for _, sub := range []string{namesDir, disksDir, tmpDir} {
		if err := os.MkdirAll(filepath.Join(s.dir, sub), 0o700); err != nil {
			return err
		}
	}
	return nil
}

func (s *Store) diskPath(id string) string { return filepath.Join(s.dir, disksDir, id+diskSuffix) }

// Acquire opens a stored image, with no use of the network. It returns
// [ErrNotFound] if the image has yet to be pulled.
func (s *Store) Acquire(name string) (*Image, error) {
	defer s.user.Act()()
	ref, err := parseReference(name)
	if err != nil {
		return nil, err
	}
	var missing Info
	for {
		info, err := readRecord(s.recordPath(ref.String()))
		if errors.Is(err, fs.ErrNotExist) || err == nil && info.DiskID == missing.DiskID && info.Added.Equal(missing.Added) {
			return nil, fmt.Errorf("%w: %s; pull or import it first", ErrNotFound, ref)
		}
		if err != nil {
			return nil, err
		}
		path := s.diskPath(info.DiskID)
		disk, err := lockPath(path, unix.LOCK_SH)
		if err == nil {
			return &Image{Info: info, Disk: disk, Path: path}, nil
		}
		if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		// The name has just been removed or moved, unless the same record is
		// there again: then someone deleted the disk, and a pull will mend it.
		missing = info
	}
}

// List returns the images in order of name. If some records cannot be read, it
// returns the others along with the error.
func (s *Store) List() ([]Info, error) {
	defer s.user.Act()()
	infos, errs := s.records()
	slices.SortFunc(infos, func(a, b Info) int { return strings.Compare(a.Name, b.Name) })
	return infos, errors.Join(errs...)
}

// Remove removes a name, and with a disk's last name the disk. It returns
// [ErrInUse] rather than remove a disk that is acquired.
func (s *Store) Remove(name string) error {
	defer s.user.Act()()
	ref, err := parseReference(name)
	if err != nil {
		return err
	}
	lock, err := lockPath(s.dir, unix.LOCK_EX)
	if err != nil {
		return err
	}
	defer func() { _ = unlock(lock) }()
	defer s.collect()

	path := s.recordPath(ref.String())
	info, err := readRecord(path)
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: %s", ErrNotFound, ref)
	}
	if err == nil {
		names, err := s.countNames(info.DiskID)
		if err != nil {
			return err
		}
		if names == 1 {
			disk, err := tryLock(s.diskPath(info.DiskID))
			switch {
			case err == nil:
				defer func() { _ = unlock(disk) }()
				return s.removeRecord(path, disk.Name())
			case errors.Is(err, errLocked):
				return fmt.Errorf("%w: %s; remove the sandboxes that run it first", ErrInUse, ref)
			case !errors.Is(err, fs.ErrNotExist):
				return err
			}
		}
	}
	return s.removeRecord(path, "")
}

// removeRecord removes the record and then, unless it is empty, diskPath.
func (s *Store) removeRecord(path, diskPath string) error {
	if err := s.doubtDiskOf(path); err != nil {
		return err
	}
	if err := os.Remove(path); err != nil {
		return err
	}
	if err := wholefile.SyncFolder(filepath.Dir(path)); err != nil || diskPath == "" {
		return err
	}
	return os.Remove(diskPath)
}

// commit moves the synced disk in work into the store and points info.Name at it.
// The image exists once its record is renamed into place.
func (s *Store) commit(ctx context.Context, work *workDir, info Info) (Info, error) {
	defer s.user.Act()()
	stat, err := os.Stat(work.diskPath())
	if err != nil {
		return Info{}, err
	}
	info.Size = stat.Sys().(*syscall.Stat_t).Blocks * 512
	info.Added = time.Now().UTC()
	draft := filepath.Join(work.path, "record")
	if err := writeRecord(draft, info); err != nil {
		return Info{}, err
	}
	lock, err := lockPath(s.dir, unix.LOCK_EX)
	if err != nil {
		return Info{}, err
	}
	defer func() { _ = unlock(lock) }()
	defer s.collect()

	path := s.recordPath(info.Name)
	for _, step := range []func() error{
		ctx.Err,
		func() error { return errors.Join(wholefile.SyncFolder(filepath.Dir(s.dir)), lock.Sync()) },
		func() error { return s.doubtDiskOf(path) },
		func() error { return s.doubt(info.DiskID) },
		func() error {
			// A disk that is already there has the same bytes, and may be locked.
			if err := os.Link(work.diskPath(), s.diskPath(info.DiskID)); !errors.Is(err, fs.ErrExist) {
				return err
			}
			return nil
		},
		func() error { return wholefile.SyncFolder(filepath.Join(s.dir, disksDir)) },
		func() error { return os.Rename(draft, path) },
		func() error { return wholefile.SyncFolder(filepath.Dir(path)) },
	} {
		if err := step(); err != nil {
			return Info{}, err
		}
	}
	return info, nil
}
