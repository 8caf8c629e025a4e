package image

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

const recordVersion = 1

var errDamagedRecord = errors.New("damaged image record")

// record is the file that gives a disk a name and a config.
type record struct {
	Version int `json:"version"`
	Info
}

// recordPath hashes the name, which can be too long for a file's.
func (s *Store) recordPath(name string) string {
	return filepath.Join(s.dir, namesDir, strings.TrimPrefix(digestOf([]byte(name)), "sha256:")+".json")
}

func readRecord(path string) (Info, error) {
	data, err := readSmallFile(path)
	if err != nil {
		return Info{}, err
	}
	var r record
	// Unmarshal fills in the version even if another field has changed its type.
	err = json.Unmarshal(data, &r)
	if r.Version > recordVersion {
		return Info{}, fmt.Errorf("%w: %s has version %d and this Bulkhead reads up to %d; upgrade Bulkhead",
			ErrVersion, path, r.Version, recordVersion)
	}
	if err != nil || r.Version < 1 || !validID(r.DiskID) {
		return Info{}, fmt.Errorf("%w %s; remove the image, or pull or import it again", errDamagedRecord, path)
	}
	return r.Info, nil
}

// readSmallFile is os.ReadFile in three system calls rather than ten.
func readSmallFile(path string) ([]byte, error) {
	fd, err := retryEINTR(func() (int, error) { return unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0) })
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	defer unix.Close(fd)
	for size := 8 << 10; ; size *= 8 {
		data := make([]byte, size)
		n, err := retryEINTR(func() (int, error) { return unix.Pread(fd, data, 0) })
		if err != nil {
			return nil, &fs.PathError{Op: "read", Path: path, Err: err}
		}
		if n < size {
			return data[:n], nil
		}
	}
}

func writeRecord(path string, info Info) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(json.NewEncoder(f).Encode(record{recordVersion, info}), f.Sync(), f.Close())
}

// records returns the records that can be read, and an error for each other one.
func (s *Store) records() (infos []Info, errs []error) {
	entries, err := os.ReadDir(filepath.Join(s.dir, namesDir))
	if err != nil {
		return nil, []error{err}
	}
	for _, e := range entries {
		info, err := readRecord(filepath.Join(s.dir, namesDir, e.Name()))
		if err == nil {
			infos = append(infos, info)
		} else if !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	return infos, errs
}

// countNames says how many names a disk has. A damaged record counts for nothing,
// but one that a newer Bulkhead could read makes the answer unknown.
func (s *Store) countNames(id string) (int, error) {
	infos, errs := s.records()
	for _, err := range errs {
		if !errors.Is(err, errDamagedRecord) {
			return 0, err
		}
	}
	count := 0
	for _, info := range infos {
		if info.DiskID == id {
			count++
		}
	}
	return count, nil
}
