package image

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

// Each layer has a folder. Beside its disk and its note are empty files: one for each place
// that the layer is known to come from, and one for each name and each layer that may stand on it.
// A user's mark is made before it is true, so a layer with no true mark has no user.
const (
	diskName   = "disk"
	noteName   = "layer.json"
	originMark = "from-"
	nameMark   = "name-"
	childMark  = "child-"

	noteVersion = 1
)

// layerNote says what a layer lies on, and what it counts against an image's limits.
type layerNote struct {
	Version int    `json:"version"`
	Parent  string `json:"parent,omitempty"`
	Usage   usage  `json:"usage"`
}

func (s *Store) layerPath(id string, name ...string) string {
	return filepath.Join(s.dir, layersDir, id, filepath.Join(name...))
}

func (s *Store) diskPath(id string) string { return s.layerPath(id, diskName) }

func (s *Store) readNote(id string) (note layerNote, err error) {
	path := s.layerPath(id, noteName)
	data, err := readSmallFile(path)
	if err != nil {
		return note, err
	}
	err = json.Unmarshal(data, &note)
	if note.Version > noteVersion {
		return note, newerError(path, note.Version, noteVersion)
	}
	if err != nil || note.Version < 1 || note.Parent != "" && !validID(note.Parent) {
		return note, fmt.Errorf("%w %s; pull or import the image again", errDamagedRecord, path)
	}
	return note, nil
}

// mark leaves the syncing of the layer's folder to the caller.
func (s *Store) mark(id, mark string) error { return os.WriteFile(s.layerPath(id, mark), nil, 0o600) }

func (s *Store) markDurably(id, mark string) error {
	if err := s.mark(id, mark); err != nil {
		return err
	}
	return wholefile.SyncFolder(s.layerPath(id))
}

// publish makes the synced file at disk a layer, and returns that held. The caller holds its
// parent. Until it has a user, the layer goes with its last holder.
func (s *Store) publish(work *workDir, id, disk string, note layerNote) (held *os.File, err error) {
	note.Version = noteVersion
	draft := filepath.Join(work.path, noteName)
	if err := writeJSON(draft, note); err != nil {
		return nil, err
	}
	err = s.locked(func() error {
		err := inTurn(
			func() error { return s.doubt(id) },
			func() error { return os.MkdirAll(s.layerPath(id), 0o700) },
			func() error { return os.Rename(draft, s.layerPath(id, noteName)) },
			func() error { return wholefile.SyncFolder(s.layerPath(id)) },
			func() error { return wholefile.SyncFolder(filepath.Join(s.dir, layersDir)) },
		)
		if err == nil && note.Parent != "" {
			err = s.markDurably(note.Parent, childMark+id)
		}
		if err != nil {
			return err
		}
		// A disk that is already there has the same bytes, and may be locked.
		if err := os.Link(disk, s.diskPath(id)); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		if err := wholefile.SyncFolder(s.layerPath(id)); err != nil {
			return err
		}
		held, err = hold(s.diskPath(id))
		return err
	})
	return held, err
}

// inTurn stops at the first step that fails.
func inTurn(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// hasUser reports whether a name or a layer stands on a layer, apart from the one with the mark
// except. It stops at the first, and removes the false marks that it meets. The store is locked.
func (s *Store) hasUser(id, except string) (bool, error) {
	dir, err := os.Open(s.layerPath(id))
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	defer dir.Close()
	for {
		marks, err := dir.Readdirnames(16)
		if errors.Is(err, io.EOF) {
			return false, nil
		} else if err != nil {
			return false, err
		}
		for _, mark := range marks {
			if mark == except || !strings.HasPrefix(mark, nameMark) && !strings.HasPrefix(mark, childMark) {
				continue
			}
			if used, err := s.isTrue(id, mark); used || err != nil {
				return used, err
			}
			_ = os.Remove(s.layerPath(id, mark)) // at worst it is looked at again
		}
	}
}

// isTrue takes a damaged record for nothing, but one that a newer Bulkhead could read makes
// the answer unknown.
func (s *Store) isTrue(id, mark string) (used bool, err error) {
	if child, ok := strings.CutPrefix(mark, childMark); ok {
		_, err = os.Lstat(s.layerPath(child, noteName))
		used = err == nil
	} else {
		var info Info
		info, err = readRecord(filepath.Join(s.dir, namesDir, strings.TrimPrefix(mark, nameMark)))
		used = info.DiskID == id && !info.flat
	}
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, errDamagedRecord) {
		return false, nil
	}
	return used, err
}

// settle deletes a layer unless it has a user, and then doubts its parent. It returns errLocked
// for one that is only held. The store is locked.
func (s *Store) settle(id string) error {
	if used, err := s.hasUser(id, ""); used || err != nil {
		return err
	}
	disk, err := tryLock(s.diskPath(id))
	if err == nil {
		defer func() { _ = unlock(disk) }()
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	note, err := s.readNote(id)
	switch {
	case errors.Is(err, errDamagedRecord):
		err = s.doubtAll()
	case errors.Is(err, fs.ErrNotExist):
		err = nil
	case err == nil && note.Parent != "":
		err = s.doubt(note.Parent)
	}
	if err != nil {
		return err
	}
	err = inTurn(
		// If a crash came between a user's removal and its sync, a power cut could still bring it back.
		func() error { return wholefile.SyncFolder(filepath.Join(s.dir, namesDir)) },
		func() error { return wholefile.SyncFolder(filepath.Join(s.dir, layersDir)) },
		// The disk goes first, since a layer that has one is taken to be whole.
		func() error { return os.RemoveAll(s.diskPath(id)) },
		func() error { return os.RemoveAll(s.layerPath(id)) },
		func() error { return wholefile.SyncFolder(filepath.Join(s.dir, layersDir)) },
	)
	if err == nil && note.Parent != "" {
		_ = os.Remove(s.layerPath(note.Parent, childMark+id)) // or else hasUser does
	}
	return err
}
