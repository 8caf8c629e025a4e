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
	doubtSuffix = ".doubt" // says that the disk with this ID may have no name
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
		doubts = doubts || strings.HasSuffix(path, doubtSuffix)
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

// doubt durably notes that a disk may be left with no name. The store is locked.
func (s *Store) doubt(id string) error {
	tmp := filepath.Join(s.dir, tmpDir)
	if err := os.WriteFile(filepath.Join(tmp, id+doubtSuffix), nil, 0o600); err != nil {
		return err
	}
	return wholefile.SyncFolder(tmp)
}

// doubtDiskOf comes before a record is replaced or removed. The store is locked.
func (s *Store) doubtDiskOf(recordPath string) error {
	info, err := readRecord(recordPath)
	switch {
	case err == nil:
		return s.doubt(info.DiskID)
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case !errors.Is(err, errDamagedRecord):
		return err
	}
	// It could have named any disk.
	disks, err := os.ReadDir(filepath.Join(s.dir, disksDir))
	for _, e := range disks {
		err = errors.Join(err, s.doubt(strings.TrimSuffix(e.Name(), diskSuffix)))
	}
	return err
}

// collect deletes the doubted disks that have no name and no user. A doubt that
// cannot be settled yet stays for the next time. The store is locked.
func (s *Store) collect() {
	entries, _ := os.ReadDir(filepath.Join(s.dir, tmpDir))
	for _, e := range entries {
		if id, ok := strings.CutSuffix(e.Name(), doubtSuffix); ok && s.settle(id) == nil {
			_ = os.Remove(filepath.Join(s.dir, tmpDir, e.Name()))
		}
	}
}

func (s *Store) settle(id string) error {
	if names, err := s.countNames(id); err != nil || names > 0 {
		return err
	}
	disk, err := tryLock(s.diskPath(id))
	if err == nil {
		// If a crash came between a record's removal and its sync, a power cut
		// could still bring that record back.
		if err = wholefile.SyncFolder(filepath.Join(s.dir, namesDir)); err == nil {
			err = os.Remove(disk.Name())
		}
		_ = unlock(disk)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return wholefile.SyncFolder(filepath.Join(s.dir, disksDir))
}
