package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

const (
	disksDir    = "disks"
	diskRecord  = "disk.json"
	keptRoot    = "root"
	marksSuffix = ".marks"
)

// A KeptDisk is a folder that gives names to the files of one running guest's disk, so
// that they outlive its VMM and a power cut. It is not safe for concurrent use.
type KeptDisk struct {
	store *Store
	// Name is what Store.KeptDisk takes.
	Name string
}

// keptChain is stored.
type keptChain struct {
	// Root is the path of a root outside the store. Any other is in the folder.
	Root       string `json:"root,omitempty"`
	RootDeltas int    `json:"root_deltas,omitempty"`
	// Layers are whole and synced. Tops lie over them, and have marks.
	Layers []string `json:"layers"`
	Tops   []string `json:"tops"`
}

func (c keptChain) RecordFormat() int { return formatWith(c.RootDeltas) }

// KeptDisk returns the disk of that name. Its folder is made with its first top.
func (s *Store) KeptDisk(name string) *KeptDisk { return &KeptDisk{s, name} }

// KeptDisks lists their names.
func (s *Store) KeptDisks() ([]string, error) {
	defer s.User().Act()()
	return s.names(disksDir)
}

func (k *KeptDisk) path(name ...string) string {
	return k.store.Path(append([]string{disksDir, k.Name}, name...)...)
}

// inodeName lets a file be found in the folder by its descriptor alone.
func inodeName(f *os.File) string {
	var stat unix.Stat_t
	_ = unix.Fstat(int(f.Fd()), &stat) // the descriptor is known to be good
	return strconv.FormatUint(stat.Ino, 10)
}

// Has reports whether top is in the folder. It is not once the state folder has been
// moved to another disk.
func (k *KeptDisk) Has(top *os.File) bool {
	defer k.store.User().Act()()
	return isAt(top, k.path(inodeName(top)))
}

func isAt(f *os.File, path string) bool {
	open, unknown := f.Stat()
	named, missing := os.Stat(path)
	return unknown == nil && missing == nil && os.SameFile(open, named)
}

// NewTop makes an empty top and its marks, for the next Keep.
func (k *KeptDisk) NewTop() (top, marks *os.File, err error) {
	defer k.store.User().Act()()
	if err := os.MkdirAll(k.path(), 0o700); err != nil {
		return nil, nil, err
	}
	if top, err = os.CreateTemp(k.path(), "new"); err != nil {
		return nil, nil, err
	}
	name := k.path(inodeName(top))
	if err = os.Rename(top.Name(), name); err == nil {
		marks, err = os.OpenFile(name+marksSuffix, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	}
	if err != nil {
		return nil, nil, errors.Join(err, top.Close())
	}
	return top, marks, nil
}

// Keep makes the folder hold n's root and disk under these tops, durably, and nothing else.
func (k *KeptDisk) Keep(n *Snapshot, top *File, next ...*os.File) (err error) {
	defer k.store.User().Act()()
	chain := keptChain{Tops: []string{inodeName(top.file)}, RootDeltas: len(n.RootDisk.Deltas)}
	for i, f := range n.RootDisk.Deltas {
		// They come from an image or a snapshot, and a sync of each would slow every create.
		f.assumeSynced()
		if err := k.add(f, deltaName(i)); err != nil {
			return err
		}
	}
	if n.RootDisk.Foreign != "" {
		// Copying it would cost each create its whole size.
		if chain.Root, err = os.Readlink(procPath(n.RootDisk.file)); err != nil {
			return err
		}
		chain.Root = strings.TrimSuffix(chain.Root, " (deleted)")
	} else if err := k.add(n.RootDisk, keptRoot); err != nil {
		return err
	}
	for _, f := range n.Disk {
		name := inodeName(f.file)
		if err := k.add(f, name); err != nil {
			return err
		}
		chain.Layers = append(chain.Layers, name)
	}
	for _, top := range next {
		chain.Tops = append(chain.Tops, inodeName(top))
	}
	_, first := os.Lstat(k.path(diskRecord))
	if err := k.store.WriteRecord(k.path(diskRecord), chain); err != nil {
		return err
	}
	if first != nil {
		return wholefile.SyncFolder(filepath.Dir(k.path()))
	}
	names, _ := k.store.names(disksDir, k.Name) // what stays goes with the folder
	for _, name := range names {
		top := strings.TrimSuffix(name, marksSuffix)
		if name != diskRecord && !strings.HasPrefix(name, keptRoot) && !slices.Contains(chain.Layers, name) && !slices.Contains(chain.Tops, top) {
			k.store.anchorIfHeld(k.path(name))
			k.store.removeIfLast(k.path(name))
			_ = os.Remove(k.path(name))
		}
	}
	return nil
}

func (f *File) assumeSynced() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.synced = true
}

func (k *KeptDisk) add(f *File, name string) (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	source := f.file
	if _, missing := os.Lstat(k.path(name)); missing != nil {
		if source, _, err = k.store.place(f, k.path(name)); err != nil {
			return err
		}
	} else if f.letGo == nil {
		k.store.hold(f, source) // it was a top
	}
	if !f.synced {
		err = source.Sync()
		f.synced = err == nil && !f.unsealed
	}
	return err
}

// Salvage opens the root and the disk as of the guest's last flush. Its VMM must have
// ended. reach gives the way to a root outside the store. The caller must release the result.
func (k *KeptDisk) Salvage(size int64, reach func(path string) string) (_ *Snapshot, err error) {
	defer k.store.User().Act()()
	var chain keptChain
	if err := readFolderRecord(k.path(), diskRecord, &chain); err != nil {
		return nil, fmt.Errorf("its disk: %w", err)
	}
	layers := chain.Layers
	for i, name := range slices.Backward(chain.Tops) {
		flushed, err := k.salvageTop(name, size)
		if err != nil {
			return nil, err
		}
		if flushed {
			layers = slices.Concat(layers, chain.Tops[:i+1])
			break
		}
	}
	n := &Snapshot{}
	defer func() {
		if err != nil {
			n.Release()
		}
	}()
	if chain.Root != "" {
		n.RootDisk, err = OpenForeign(reach(chain.Root))
	} else {
		n.RootDisk, err = k.open(keptRoot)
	}
	if err != nil {
		return nil, fmt.Errorf("its root: %w", err)
	}
	for i := range chain.RootDeltas {
		f, err := k.open(deltaName(i))
		if err != nil {
			return nil, fmt.Errorf("its root: %w", err)
		}
		n.RootDisk.Deltas = append(n.RootDisk.Deltas, f)
	}
	for _, name := range layers {
		f, err := k.open(name)
		if err != nil {
			return nil, err
		}
		n.Disk = append(n.Disk, f)
	}
	return n, nil
}

func (k *KeptDisk) salvageTop(name string, size int64) (flushed bool, err error) {
	top, err := os.OpenFile(k.path(name), os.O_RDWR, 0)
	if err != nil {
		return false, err
	}
	defer top.Close()
	marks, err := os.Open(k.path(name + marksSuffix))
	if err != nil {
		return false, err
	}
	defer marks.Close()
	return layer.Salvage(top, marks, size)
}

func (k *KeptDisk) open(name string) (*File, error) {
	raw, err := os.Open(k.path(name))
	if err != nil {
		return nil, err
	}
	f, err := NewFile(raw)
	if err == nil {
		k.store.hold(f, f.file)
	}
	return f, err
}

// Remove removes the folder, if it is there. A guest that runs on the files goes on.
func (k *KeptDisk) Remove() error {
	defer k.store.User().Act()()
	if _, err := os.Lstat(k.path()); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return k.store.removeFolder(k.path())
}
