package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/ext4"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

const (
	volumeRecord = "volume.json"
	volumeDisk   = "disk"
)

// Volume describes a disk that outlives its sandboxes.
type Volume struct {
	Name    string            `json:"-"`
	Size    int64             `json:"size"`
	Created time.Time         `json:"created"`
	Labels  map[string]string `json:"labels,omitempty"`
	// Generation changes whenever a guest mounts it for writing.
	Generation string `json:"generation"`
}

// CreateVolume makes an empty volume, whose top folder anyone may write to.
func (s *Store) CreateVolume(v *Volume) error {
	defer s.User().Act()()
	if err := CheckName(v.Name); err != nil {
		return err
	}
	v.Created, v.Generation = time.Now().UTC(), NewID()
	return s.publish(s.Path(volumesDir, v.Name), func(dir string) error {
		disk, err := os.OpenFile(filepath.Join(dir, volumeDisk), os.O_RDWR|os.O_CREATE, 0o600)
		if err != nil {
			return err
		}
		err = ext4.Format(disk, v.Size, ext4.Options{Journal: true, RootMode: fs.ModePerm | fs.ModeSticky})
		return errors.Join(err, disk.Sync(), disk.Close(), writeNewRecord(filepath.Join(dir, volumeRecord), v))
	})
}

func (s *Store) volume(name string) (*Volume, error) {
	if err := CheckName(name); err != nil {
		return nil, err
	}
	v := &Volume{Name: name}
	if err := readFolderRecord(s.Path(volumesDir, name), volumeRecord, v); err != nil {
		return nil, fmt.Errorf("volume %q: %w", name, err)
	}
	return v, nil
}

// VolumeSize returns the size of a volume's disk.
func (s *Store) VolumeSize(name string) (int64, error) {
	defer s.User().Act()()
	v, err := s.volume(name)
	if err != nil {
		return 0, err
	}
	return v.Size, nil
}

// Volumes lists the volumes by name. If some cannot be read, it returns the others too.
func (s *Store) Volumes() (volumes []*Volume, err error) {
	defer s.User().Act()()
	names, err := s.names(volumesDir)
	slices.Sort(names)
	for _, name := range names {
		if v, failure := s.volume(name); failure == nil {
			volumes = append(volumes, v)
		} else if !errors.Is(failure, ErrNotFound) {
			err = errors.Join(err, failure)
		}
	}
	return volumes, err
}

// OpenVolume opens m's disk for a sandbox, and holds it against writers, or for a
// writer against all, until Unlock or the end of every process that has it. If m has a
// Generation the volume must still be at it. Otherwise m gets one.
func (s *Store) OpenVolume(m *Mount, sandbox string) (_ *os.File, size int64, err error) {
	defer s.User().Act()()
	disk, err := s.lockVolume(m.Name, !m.ReadOnly, sandbox)
	if err != nil {
		return nil, 0, err
	}
	v, err := s.volume(m.Name)
	switch {
	case err != nil:
	case m.Generation != "" && m.Generation != v.Generation:
		err = fmt.Errorf("volume %q has been written to since the guest mounted it: %w", m.Name, ErrStale)
	case m.Generation == "" && !m.ReadOnly:
		v.Generation = NewID()
		err = s.WriteRecord(s.Path(volumesDir, m.Name, volumeRecord), v)
	}
	if err != nil {
		return nil, 0, errors.Join(err, Unlock(disk))
	}
	m.Generation = v.Generation
	return disk, v.Size, nil
}

// VolumeUse returns the space that a volume takes on the host, and when it was last written to.
func (s *Store) VolumeUse(name string) (bytes int64, written time.Time, err error) {
	defer s.User().Act()()
	if err := CheckName(name); err != nil {
		return 0, written, err
	}
	var stat unix.Stat_t
	if err := unix.Stat(s.Path(volumesDir, name, volumeDisk), &stat); err != nil {
		return 0, written, fmt.Errorf("volume %q: %w", name, err)
	}
	return stat.Blocks * 512, time.Unix(stat.Mtim.Unix()), nil
}

// CheckVolumeFree returns [ErrBusy] if a guest has the volume now.
func (s *Store) CheckVolumeFree(name string) error {
	defer s.User().Act()()
	disk, err := s.lockVolume(name, true, "")
	if err != nil {
		return err
	}
	return Unlock(disk)
}

// ErrStale means that a saved guest remembers an older state of a volume.
var ErrStale = api.ErrStale

// RemoveVolume removes a volume that no sandbox has, running or suspended.
func (s *Store) RemoveVolume(name string) error {
	defer s.User().Act()()
	disk, err := s.lockVolume(name, true, "")
	if err != nil {
		return err
	}
	return errors.Join(s.withdraw(s.Path(volumesDir, name)), disk.Close())
}

func (s *Store) lockVolume(name string, write bool, sandbox string) (*os.File, error) {
	if err := CheckName(name); err != nil {
		return nil, err
	}
	flag, how := os.O_RDONLY, unix.LOCK_SH
	if write {
		flag, how = os.O_RDWR, unix.LOCK_EX
	}
	disk, err := os.OpenFile(s.Path(volumesDir, name, volumeDisk), flag, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("volume %q: %w", name, ErrNotFound)
	} else if err != nil {
		return nil, err
	}
	if err = lock(disk, how); err == nil {
		err = s.checkSuspended(name, write, sandbox)
	}
	if err == nil && !isLinked(disk) {
		err = ErrNotFound
	}
	if errors.Is(err, ErrBusy) {
		err = fmt.Errorf("%w; a volume has one writer or many readers", err)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("volume %q: %w", name, err), Unlock(disk))
	}
	return disk, nil
}

// checkSuspended stands in for the locks of sandboxes that have no process.
func (s *Store) checkSuspended(name string, write bool, except string) error {
	ids, err := s.List(Suspended)
	for _, id := range ids {
		m, unreadable := s.Stat(Suspended, id)
		if id != except && unreadable == nil && slices.ContainsFunc(m.Shape.Volumes, func(v Mount) bool { return v.Name == name && (write || !v.ReadOnly) }) {
			return fmt.Errorf("%w by the suspended sandbox %s", ErrBusy, id)
		}
	}
	return err
}

// VolumeDisplaced reports whether disk, which a guest has as that volume, is no longer
// the store's file. So it is once the state folder has been moved to another disk.
func (s *Store) VolumeDisplaced(name string, disk *os.File) bool {
	defer s.User().Act()()
	return !isAt(disk, s.Path(volumesDir, name, volumeDisk))
}

// SyncVolume makes what a guest has written to a volume durable in the store.
func (s *Store) SyncVolume(m Mount, disk *os.File) error {
	defer s.User().Act()()
	if m.ReadOnly || !s.VolumeDisplaced(m.Name, disk) {
		return disk.Sync()
	}
	if v, err := s.volume(m.Name); err != nil {
		return err
	} else if v.Generation != m.Generation {
		return fmt.Errorf("volume %q was moved, and then given another writer: %w", m.Name, ErrStale)
	}
	copied := wholefile.File{Path: s.Path(volumesDir, m.Name, volumeDisk), Temporary: s.scratch()}
	return copied.Fill(func(out *os.File) error { return layer.CopySparse(out, disk) })
}
