package image

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

// Format 1 kept each image as one flat disk, with no marks. Those stay where they are, so a
// process of that release can go on using the folder. An image that is made from one links its
// disk into the layers.
const (
	flatDir         = "disks"
	flatSuffix      = ".erofs"
	flatDoubtSuffix = ".doubt"
)

func (s *Store) flatPath(id string) string { return filepath.Join(s.dir, flatDir, id+flatSuffix) }

// flatHasUser reports whether a flat disk has a name, apart from except. Only the records can
// tell. A damaged one counts for nothing, but one that a newer Bulkhead could read makes the
// answer unknown.
func (s *Store) flatHasUser(id, except string) (bool, error) {
	infos, errs := s.records(func(string) bool { return true })
	for _, err := range errs {
		if !errors.Is(err, errDamagedRecord) {
			return false, err
		}
	}
	for _, info := range infos {
		if info.flat && info.DiskID == id && info.Name != except {
			return true, nil
		}
	}
	return false, nil
}

// isLayer reports whether a flat disk is also among the layers, and so outlives its own name.
func (s *Store) isLayer(id string) bool {
	flat, noFlat := os.Stat(s.flatPath(id))
	layer, noLayer := os.Stat(s.diskPath(id))
	return noFlat == nil && noLayer == nil && os.SameFile(flat, layer)
}

// settleFlat is settle for a flat disk.
func (s *Store) settleFlat(id string) error {
	if used, err := s.flatHasUser(id, ""); used || err != nil {
		return err
	}
	disk, err := tryLock(s.flatPath(id))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer func() { _ = unlock(disk) }()
	return inTurn(
		func() error { return wholefile.SyncFolder(filepath.Join(s.dir, namesDir)) },
		func() error { return os.Remove(disk.Name()) },
		func() error { return wholefile.SyncFolder(filepath.Join(s.dir, flatDir)) },
	)
}
