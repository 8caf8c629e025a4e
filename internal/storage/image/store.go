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
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/storage/login"
	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
	"github.com/bulkhead-vm/bulkhead/internal/sys/turns"
	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

const (
	namesDir  = "names"
	layersDir = "layers"
	tmpDir    = "tmp"
)

// Store is a folder of images. It holds nothing open, and is safe for concurrent use.
type Store struct {
	// Limits applies to pulls and imports. Set it before the first one.
	Limits Limits
	// Registries holds the mirrors.
	Registries Registries
	// Converter, if set, converts in another process.
	Converter *Converter
	// Login finds the credentials for a repository. The default is [login.Find].
	Login func(ctx context.Context, repository string) (login.Credentials, error)

	// Shared, if set, has the images, and this store only copies. Set it before any use.
	Shared Shared

	fetching     *turns.Turns // by name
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
	s := &Store{Login: login.Find, fetching: new(turns.Turns), user: user, dir: dir, retryDelay: 250 * time.Millisecond, stallTimeout: time.Minute}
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
	for _, sub := range []string{namesDir, layersDir, tmpDir} {
		if err := os.MkdirAll(filepath.Join(s.dir, sub), 0o700); err != nil {
			return err
		}
	}
	return nil
}

// Stat describes a stored image, and opens none of its layers.
func (s *Store) Stat(name string) (Info, error) {
	defer s.user.Act()()
	ref, err := parseReference(name)
	if err != nil {
		return Info{}, err
	}
	if s.shares(ref.String()) {
		p, err := s.findShared(ref.String())
		if err != nil {
			return Info{}, err
		}
		return p.Info, nil
	}
	info, err := readRecord(s.recordPath(ref.String()))
	if errors.Is(err, fs.ErrNotExist) {
		return Info{}, notStored(ref.String())
	}
	return info, err
}

func notStored(name string) error {
	return fmt.Errorf("%w: %s; pull or import it first", ErrNotFound, name)
}

// Acquire opens a stored image, and asks no registry. It returns
// [ErrNotFound] if the image has yet to be pulled.
func (s *Store) Acquire(name string) (*Image, error) {
	defer s.user.Act()()
	if ref, err := parseReference(name); err == nil && s.shares(ref.String()) {
		return s.acquireShared(ref)
	}
	var missing Info
	for {
		info, err := s.Stat(name)
		if err != nil {
			return nil, err
		}
		if info.DiskID == missing.DiskID && info.Added.Equal(missing.Added) {
			return nil, notStored(info.Name)
		}
		img, err := s.openLayers(info)
		if !errors.Is(err, fs.ErrNotExist) {
			return img, err
		}
		// The name has just been removed or moved, unless the same record is
		// there again: then someone deleted a layer, and a pull will mend it.
		missing = info
	}
}

func (s *Store) topPath(info Info) string {
	if info.flat {
		return s.flatPath(info.DiskID)
	}
	return s.diskPath(info.DiskID)
}

func (s *Store) openLayers(info Info) (*Image, error) {
	top, err := hold(s.topPath(info))
	if err != nil {
		return nil, err
	}
	var files []*os.File
	for _, l := range info.Layers[:len(info.Layers)-1] {
		f, err := openFile(s.diskPath(l.ID))
		if err != nil {
			calls.CloseAll(files)
			_ = unlock(top)
			return nil, err
		}
		files = append(files, f)
	}
	files = append(files, top)
	return &Image{Info: info, Disk: files[0], Deltas: files[1:]}, nil
}

// List returns all the images in order of name. If some records cannot be read, it
// returns the others along with the error.
func (s *Store) List() ([]Info, error) { return s.ListPrefix("") }

// ListVisible is List without the internal names.
func (s *Store) ListVisible() ([]Info, error) {
	return s.list(func(file string) bool { return !strings.HasPrefix(file, internalMark) })
}

// ListPrefix is List of the names that start with prefix. For an internal prefix of up to two
// whole folders, it reads no other record.
func (s *Store) ListPrefix(prefix string) ([]Info, error) {
	group := recordGroup(prefix)
	infos, err := s.list(func(file string) bool { return strings.HasPrefix(file, group) })
	return slices.DeleteFunc(infos, func(info Info) bool { return !strings.HasPrefix(info.Name, prefix) }), err
}

func (s *Store) list(wanted func(file string) bool) ([]Info, error) {
	infos, err := s.listOwn(wanted)
	if s.Shared != nil {
		var unlisted error
		infos, unlisted = s.listShared(infos, wanted)
		err = errors.Join(err, unlisted)
	}
	slices.SortFunc(infos, func(a, b Info) int { return strings.Compare(a.Name, b.Name) })
	return infos, err
}

func (s *Store) listOwn(wanted func(file string) bool) ([]Info, error) {
	defer s.user.Act()()
	infos, errs := s.records(wanted)
	return infos, errors.Join(errs...)
}

// Remove removes a name, and the layers that nothing else stands on. It returns
// [ErrInUse] rather than take the last user from a disk that is acquired.
func (s *Store) Remove(name string) error { return s.remove(name, s.checkUnused) }

// Forget is Remove, also of an image that is acquired. Its layers then stay until the first
// [Store.Collect] after it is closed.
func (s *Store) Forget(name string) error {
	return s.remove(name, func(Info) error { return nil })
}

func (s *Store) remove(name string, check func(Info) error) error {
	if ref, err := parseReference(name); err == nil && s.shares(ref.String()) {
		return s.removeShared(ref.String())
	}
	return s.removeOwn(name, check)
}

func (s *Store) removeOwn(name string, check func(Info) error) error {
	defer s.user.Act()()
	ref, err := parseReference(name)
	if err != nil {
		return err
	}
	path := s.recordPath(ref.String())
	return s.locked(func() error {
		info, err := readRecord(path)
		if errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("%w: %s", ErrNotFound, ref)
		}
		if err == nil {
			if err := check(info); err != nil {
				return err
			}
		}
		return s.changeRecord(path, func() error { return os.Remove(path) })
	})
}

func (s *Store) checkUnused(info Info) (err error) {
	var stays bool
	if !info.flat {
		stays, err = s.hasUser(info.DiskID, nameMark+filepath.Base(s.recordPath(info.Name)))
	} else if stays = s.isLayer(info.DiskID); !stays {
		stays, err = s.flatHasUser(info.DiskID, info.Name)
	}
	if stays || err != nil {
		return err
	}
	disk, err := tryLock(s.topPath(info))
	switch {
	case err == nil:
		return unlock(disk)
	case errors.Is(err, errLocked):
		return fmt.Errorf("%w: %s; remove the sandboxes that run it first", ErrInUse, info.Name)
	case errors.Is(err, fs.ErrNotExist):
		return nil
	}
	return err
}

// changeRecord has change replace or remove a record, durably. The store is locked.
func (s *Store) changeRecord(path string, change func() error) error {
	old, unknown := readRecord(path)
	err := inTurn(
		func() error { return s.doubtDiskOf(path) },
		change,
		func() error { return wholefile.SyncFolder(filepath.Dir(path)) },
	)
	if err != nil || unknown != nil || old.flat {
		return err
	}
	mark := nameMark + filepath.Base(path)
	if used, err := s.isTrue(old.DiskID, mark); err == nil && !used {
		_ = os.Remove(s.layerPath(old.DiskID, mark)) // or else hasUser does
	}
	return nil
}

// commit points info.Name at its layers, which the caller holds. The image exists once the
// synced record at draft is renamed into place.
func (s *Store) commit(ctx context.Context, draft string, info Info) error {
	path := s.recordPath(info.Name)
	return s.locked(func() error {
		return inTurn(
			ctx.Err,
			func() error { return wholefile.SyncFolder(filepath.Dir(s.dir)) },
			func() error { return wholefile.SyncFolder(s.dir) },
			func() error { return s.markDurably(info.DiskID, nameMark+filepath.Base(path)) },
			func() error { return s.changeRecord(path, func() error { return os.Rename(draft, path) }) },
		)
	})
}
