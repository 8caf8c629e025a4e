package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// Shelf is a folder of snapshots.
type Shelf string

// The shelves. A boot cache lacks the agent's disk and the root, which its name
// stands for.
const (
	Snapshots  Shelf = "snapshots"
	BootCaches Shelf = "templates" // as format 1 names the folder
	Suspended  Shelf = "suspended"
	// Cached holds a worker's copies of what its fleet's remote store has, or is about to have.
	Cached Shelf = "cached"
)

const maxBlob = 8 << 20

// Snapshot is a guest's whole state, as open files.
type Snapshot struct {
	Manifest
	// State is the VMM's, and Network the gateway's.
	State, Network      []byte
	AgentDisk, RootDisk *File
	Memory, Disk        []*File // oldest first
}

// Clone returns another hold on the same files.
func (n *Snapshot) Clone() *Snapshot {
	c := *n
	c.Memory, c.Disk = slices.Clone(n.Memory), slices.Clone(n.Disk)
	for _, f := range c.files() {
		(*f).Retain()
	}
	return &c
}

// Release lets go of the files.
func (n *Snapshot) Release() {
	for _, f := range n.files() {
		(*f).Release()
		*f = nil
	}
}

func (n *Snapshot) files() map[string]**File {
	files := map[string]**File{"agent": &n.AgentDisk, "root": &n.RootDisk}
	for i := range n.Memory {
		files["memory-"+strconv.Itoa(i)] = &n.Memory[i]
	}
	for i := range n.Disk {
		files["disk-"+strconv.Itoa(i)] = &n.Disk[i]
	}
	return files
}

// members is files, and the root's deltas.
func (n *Snapshot) members(deltas []*File) map[string]**File {
	files := n.files()
	for i := range deltas {
		files[deltaName(i)] = &deltas[i]
	}
	return files
}

func (n *Snapshot) blobs() map[string]*[]byte {
	return map[string]*[]byte{"state": &n.State, "network": &n.Network}
}

func (shelf Shelf) keeps(name string) bool {
	return shelf != BootCaches || name != "agent" && name != "root"
}

// Commit stores n under name, and fills in its Manifest. The snapshot exists,
// whole and durably, from the moment that its folder is renamed into place.
func (s *Store) Commit(shelf Shelf, name string, n *Snapshot) error {
	defer s.User().Act()()
	if err := CheckName(name); err != nil {
		return err
	}
	n.MemoryLayers, n.DiskLayers, n.Files = len(n.Memory), len(n.Disk), map[string]Member{}
	var deltas []*File
	if shelf.keeps("root") {
		deltas = n.RootDisk.Deltas
	}
	n.RootDeltas = len(deltas)
	return s.publish(s.Path(string(shelf), name), func(dir string) error {
		for name, f := range n.members(deltas) {
			if !shelf.keeps(name) {
				continue
			}
			sum, err := s.link(*f, filepath.Join(dir, name))
			if err != nil {
				return err
			}
			n.Files[name] = Member{Size: (*f).Size, Used: (*f).Used, Sum: sum}
		}
		for name, blob := range n.blobs() {
			if len(*blob) == 0 {
				continue
			}
			if err := writeSynced(filepath.Join(dir, name), *blob); err != nil {
				return err
			}
			n.Files[name] = Member{Size: int64(len(*blob)), Used: int64(len(*blob)), Sum: sumOf(*blob)}
		}
		return writeNewRecord(filepath.Join(dir, manifestName), &n.Manifest)
	})
}

// Stat reads a snapshot's manifest.
func (s *Store) Stat(shelf Shelf, name string) (*Manifest, error) {
	defer s.User().Act()()
	if err := CheckName(name); err != nil {
		return nil, err
	}
	m := &Manifest{}
	err := readFolderRecord(s.Path(string(shelf), name), manifestName, m)
	if err == nil {
		err = m.Check()
	}
	if err != nil {
		return nil, fmt.Errorf("%q: %w", name, err)
	}
	return m, nil
}

// Amend replaces the settings in a snapshot's manifest.
func (s *Store) Amend(shelf Shelf, name string, settings []byte) error {
	return s.Rewrite(shelf, name, func(m *Manifest) { m.Settings = settings })
}

// Rewrite changes a snapshot's manifest.
func (s *Store) Rewrite(shelf Shelf, name string, change func(*Manifest)) error {
	m, err := s.Stat(shelf, name)
	if err != nil {
		return err
	}
	change(m)
	return s.WriteRecord(s.Path(string(shelf), name, manifestName), m)
}

// Load opens a snapshot, and checks every file against its checksum.
func (s *Store) Load(shelf Shelf, name string) (*Snapshot, error) {
	defer s.User().Act()()
	m, err := s.Stat(shelf, name)
	if err != nil {
		return nil, err
	}
	dir := s.Path(string(shelf), name)
	n, err := s.load(shelf, m, func(name string) (*os.File, error) { return os.Open(filepath.Join(dir, name)) })
	if err != nil {
		if _, gone := os.Lstat(dir); gone != nil {
			err = ErrNotFound
		}
		return nil, fmt.Errorf("%q: %w", name, err)
	}
	if shelf == BootCaches {
		_ = os.Chtimes(dir, time.Time{}, time.Now()) // only PruneBootCaches looks
	}
	return n, nil
}

func (s *Store) load(shelf Shelf, m *Manifest, open func(name string) (*os.File, error)) (_ *Snapshot, err error) {
	n := &Snapshot{Manifest: *m, Memory: make([]*File, m.MemoryLayers), Disk: make([]*File, m.DiskLayers)}
	deltas := make([]*File, m.RootDeltas)
	defer func() {
		if err != nil {
			n.Release()
			releaseAll(deltas)
		}
	}()
	member := func(name string) (*File, error) {
		raw, err := open(name)
		if errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf("%w: its file %s is missing", ErrCorrupt, name)
		} else if err != nil {
			return nil, err
		}
		f, err := NewFile(raw)
		if err == nil && f.Size != m.Files[name].Size {
			err = fmt.Errorf("%w: its file %s has %d bytes, not %d", ErrCorrupt, name, f.Size, m.Files[name].Size)
		}
		return f, err
	}
	mismatch := func(name string) error { return fmt.Errorf("%w: its file %s fails its checksum", ErrCorrupt, name) }

	for name, slot := range n.members(deltas) {
		if !shelf.keeps(name) {
			continue
		}
		if *slot, err = member(name); err != nil {
			return nil, err
		}
		f := *slot
		if f.sum, err = s.checksum(f.file); err != nil {
			return nil, err
		}
		if f.sum != m.Files[name].Sum {
			return nil, mismatch(name)
		}
		s.hold(f, f.file)
	}
	for name, blob := range n.blobs() {
		if _, listed := m.Files[name]; !listed && name != "state" {
			continue
		}
		f, err := member(name)
		if err == nil {
			*blob = make([]byte, min(f.Size, maxBlob))
			_, err = f.ReadAt(*blob, 0)
		}
		f.Release()
		if err != nil {
			return nil, err
		}
		if len(*blob) == 0 || sumOf(*blob) != m.Files[name].Sum {
			return nil, mismatch(name)
		}
	}
	if shelf.keeps("root") {
		n.RootDisk.Deltas = deltas
	}
	return n, nil
}

// List returns the names on a shelf, in order.
func (s *Store) List(shelf Shelf) ([]string, error) {
	defer s.User().Act()()
	names, err := s.names(string(shelf))
	slices.Sort(names)
	return names, err
}

// Remove removes a snapshot. Sandboxes and other snapshots keep what they share with it.
func (s *Store) Remove(shelf Shelf, name string) error {
	defer s.User().Act()()
	if err := CheckName(name); err != nil {
		return err
	}
	return s.withdraw(s.Path(string(shelf), name))
}

// Claim keeps other processes from claiming a snapshot, until Unlock.
func (s *Store) Claim(shelf Shelf, name string) (*os.File, error) {
	defer s.User().Act()()
	if err := CheckName(name); err != nil {
		return nil, err
	}
	dir, err := os.Open(s.Path(string(shelf), name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%q: %w", name, ErrNotFound)
	} else if err != nil {
		return nil, err
	}
	if err := lock(dir, unix.LOCK_EX); err != nil {
		return nil, errors.Join(fmt.Errorf("%q: %w", name, err), dir.Close())
	}
	if !isLinked(dir) {
		return nil, errors.Join(fmt.Errorf("%q: %w", name, ErrNotFound), dir.Close())
	}
	return dir, nil
}

// PruneBootCaches removes all but the keep that were loaded most lately.
func (s *Store) PruneBootCaches(keep int) error {
	defer s.User().Act()()
	names, err := s.List(BootCaches)
	used := map[string]time.Time{}
	for _, name := range names {
		if info, err := os.Lstat(s.Path(string(BootCaches), name)); err == nil {
			used[name] = info.ModTime()
		}
	}
	slices.SortFunc(names, func(a, b string) int { return used[b].Compare(used[a]) })
	for _, name := range names[min(keep, len(names)):] {
		if failure := s.Remove(BootCaches, name); !errors.Is(failure, ErrNotFound) {
			err = errors.Join(err, failure)
		}
	}
	return err
}
