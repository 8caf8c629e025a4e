package image

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const recordVersion = 2

// internalMark starts the file names of internal records, and ends each tag in them.
const internalMark = "_"

var errDamagedRecord = errors.New("damaged image record")

// record is the file that gives layers a name and a config.
type record struct {
	Version int `json:"version"`
	Info
}

// recordPath hashes the name, which can be too long for a file's.
func (s *Store) recordPath(name string) string {
	return filepath.Join(s.dir, namesDir, recordGroup(name)+hashID(name)+".json")
}

// recordGroup starts the file name of every record whose name starts with prefix. It tags the first
// two folders of an internal name, so that listing some need not read all.
func recordGroup(prefix string) string {
	rest, internal := strings.CutPrefix(prefix, InternalPrefix)
	if !internal {
		return ""
	}
	group, parts := internalMark, strings.SplitN(rest, "/", 3)
	for _, folder := range parts[:len(parts)-1] {
		group += hashID(folder)[:8] + internalMark
	}
	return group
}

func newerError(path string, found, known int) error {
	return fmt.Errorf("%w: %s has version %d and this Bulkhead reads up to %d; upgrade Bulkhead", ErrVersion, path, found, known)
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
		return Info{}, newerError(path, r.Version, recordVersion)
	}
	if r.Version == 1 {
		r.flat, r.Layers, r.History = true, []Layer{{r.DiskID, r.Size}}, []History{{}}
	}
	if err != nil || r.Version < 1 || !r.hasLayers() {
		return Info{}, fmt.Errorf("%w %s; remove the image, or pull or import it again", errDamagedRecord, path)
	}
	return r.Info, nil
}

func (r *record) hasLayers() bool {
	return len(r.Layers) > 0 && len(r.Layers) <= MaxLayers && r.Layers[len(r.Layers)-1].ID == r.DiskID &&
		!slices.ContainsFunc(r.Layers, func(l Layer) bool { return !validID(l.ID) })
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

func writeJSON(path string, body any) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(json.NewEncoder(f).Encode(body), f.Sync(), f.Close())
}

// records reads the files that are wanted. It returns the records that can be read, and an error
// for each other one.
func (s *Store) records(wanted func(file string) bool) (infos []Info, errs []error) {
	entries, err := os.ReadDir(filepath.Join(s.dir, namesDir))
	if err != nil {
		return nil, []error{err}
	}
	for _, e := range entries {
		if !wanted(e.Name()) {
			continue
		}
		info, err := readRecord(filepath.Join(s.dir, namesDir, e.Name()))
		if err == nil {
			infos = append(infos, info)
		} else if !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	return infos, errs
}
