package image

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

// Whatever a crash could leak has an entry in tmp first, so finding leaks never
// takes more than listing that folder.
const (
	workSuffix  = ".work"  // a folder, locked by the conversion that fills it
	doubtSuffix = ".check" // says that the layer with this ID may have no user
)

// workDir is a locked folder for the files of one conversion.
type workDir struct {
	path string
	lock *os.File
}

// claimWork makes the empty work folder for id. If another conversion has it,
// claimWork calls onWait once and waits.
func (s *Store) claimWork(ctx context.Context, id string, onWait func()) (*workDir, error) {
	path := filepath.Join(s.dir, tmpDir, id+workSuffix)
	for ctx.Err() == nil {
		err := os.Mkdir(path, 0o700)
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return nil, err
		}
		lock, err := tryLock(path)
		switch {
		case err == nil:
			work := &workDir{path, lock}
			// Its last owner may have died.
			if err := work.empty(); err != nil {
				work.release()
				return nil, err
			}
			return work, nil
		case errors.Is(err, errLocked):
			if onWait != nil {
				onWait()
				onWait = nil
			}
			_ = sleep(ctx, lockPollInterval)
		case !errors.Is(err, fs.ErrNotExist):
			return nil, err
		}
	}
	return nil, ctx.Err()
}

func (w *workDir) diskPath() string { return filepath.Join(w.path, "disk") }

func (w *workDir) createDisk() (*os.File, error) {
	return os.OpenFile(w.diskPath(), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o444)
}

func (w *workDir) empty() error {
	entries, err := os.ReadDir(w.path)
	for _, e := range entries {
		err = errors.Join(err, os.Remove(filepath.Join(w.path, e.Name())))
	}
	return err
}

// release leaves what it cannot delete to the next Open.
func (w *workDir) release() {
	_ = w.empty()
	_ = os.Remove(w.path)
	_ = unlock(w.lock)
}

// reclaim waits for no lock, and leaves what it cannot do to the next Open.
func (s *Store) reclaim(leftovers []fs.DirEntry) {
	doubts := false
	for _, e := range leftovers {
		path := filepath.Join(s.dir, tmpDir, e.Name())
		doubts = doubts || !strings.HasSuffix(path, workSuffix)
		if strings.HasSuffix(path, workSuffix) {
			if lock, err := tryLock(path); err == nil {
				(&workDir{path, lock}).release()
			}
		}
	}
	if !doubts {
		return
	}
	if lock, err := tryLock(s.dir); err == nil {
		s.collect()
		_ = unlock(lock)
	}
}

// Collect deletes the layers that have lost their last name, and since then their last holder. Each
// change to the store does so too. What it cannot do is left for the next.
func (s *Store) Collect() {
	defer s.user.Act()()
	_ = s.locked(func() error { return nil })
}

// doubt durably notes that a layer may be left with no user. The store is locked.
func (s *Store) doubt(id string) error { return s.note(id + doubtSuffix) }

func (s *Store) note(names ...string) error {
	tmp := filepath.Join(s.dir, tmpDir)
	for _, name := range names {
		if err := os.WriteFile(filepath.Join(tmp, name), nil, 0o600); err != nil {
			return err
		}
	}
	return wholefile.SyncFolder(tmp)
}

// doubtAll follows the loss of a record or a note, which could have stood on anything.
func (s *Store) doubtAll() error {
	var names []string
	for dir, suffix := range map[string]string{layersDir: doubtSuffix, flatDir: flatDoubtSuffix} {
		entries, err := os.ReadDir(filepath.Join(s.dir, dir))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		for _, e := range entries {
			names = append(names, strings.TrimSuffix(e.Name(), flatSuffix)+suffix)
		}
	}
	return s.note(names...)
}

// doubtDiskOf comes before a record is replaced or removed. The store is locked.
func (s *Store) doubtDiskOf(recordPath string) error {
	info, err := readRecord(recordPath)
	switch {
	case err == nil && info.flat:
		return s.note(info.DiskID + flatDoubtSuffix)
	case err == nil:
		return s.doubt(info.DiskID)
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case errors.Is(err, errDamagedRecord):
		return s.doubtAll()
	}
	return err
}

// collect deletes the doubted layers that have no user and no holder, from the top down. A doubt
// that cannot be settled yet stays for the next time. The store is locked.
func (s *Store) collect() {
	tmp := filepath.Join(s.dir, tmpDir)
	stuck := map[string]bool{}
	for again := true; again; {
		again = false
		entries, _ := os.ReadDir(tmp)
		for _, e := range entries {
			name, suffix := e.Name(), filepath.Ext(e.Name())
			id := strings.TrimSuffix(name, suffix)
			settle := s.settle
			if suffix == flatDoubtSuffix {
				settle = s.settleFlat
			} else if suffix != doubtSuffix {
				continue
			}
			if stuck[name] || !validID(id) {
				continue
			}
			stuck[name] = settle(id) != nil || os.Remove(filepath.Join(tmp, name)) != nil
			again = again || !stuck[name]
		}
	}
}
