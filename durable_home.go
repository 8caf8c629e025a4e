package bulkhead

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
)

// A state folder records the name of its folder under liveRoot, so that its VMMs are found
// after it has been moved. A copy of it has that name too, and must not take them. So beside
// the live folder is a note of where the state folder was.
const (
	liveNameFile = "live.json"
	homeSuffix   = ".home"
)

type home struct {
	Path     string `json:"path"`
	Identity string `json:"identity"`
}

// folderIdentity is the same by any path to a folder, and differs for a copy of it
// or a new one in its place. It need not outlast a boot.
func folderIdentity(path string) (string, error) {
	var s unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_INO|unix.STATX_BTIME, &s); err != nil {
		return "", &os.PathError{Op: "statx", Path: path, Err: err}
	}
	return fmt.Sprintf("%.8x", sha256.Sum256(fmt.Append(nil, s.Dev_major, s.Dev_minor, s.Ino, s.Btime.Sec, s.Btime.Nsec))), nil
}

// liveName returns the name that the state folder has recorded. The first release recorded
// none, and used the folder's identity.
func (e *Engine) liveName() (name string, recorded bool, err error) {
	err = store.ReadRecord(e.store.Path(liveNameFile), &name)
	if errors.Is(err, fs.ErrNotExist) {
		name, err = folderIdentity(e.store.Path())
		return name, false, err
	}
	if err == nil {
		err = store.CheckName(name)
	}
	return name, true, err
}

// claimLiveName returns the name of the live folder, which it makes.
func (e *Engine) claimLiveName() (string, error) {
	name, recorded, err := e.liveName()
	if err != nil {
		return "", err
	}
	here := home{Path: e.store.Path()}
	if here.Identity, err = folderIdentity(here.Path); err != nil {
		return "", err
	}
	var last home
	if store.ReadRecord(filepath.Join(liveRoot, name+homeSuffix), &last) == nil && last.Identity != here.Identity {
		// A folder that was emptied, as a mount point is, has moved all the same.
		_, emptied := os.Lstat(filepath.Join(last.Path, liveNameFile))
		if there, _ := folderIdentity(last.Path); there == last.Identity && emptied == nil {
			name, recorded = store.NewID(), false // this is a copy
		}
	}
	if !recorded {
		if err := e.store.WriteRecord(e.store.Path(liveNameFile), name); err != nil {
			return "", err
		}
	}
	if err := os.MkdirAll(filepath.Join(liveRoot, name), 0o700); err != nil {
		return "", err
	}
	return name, writeLive(filepath.Join(liveRoot, name+homeSuffix), here)
}

// writeLive replaces a record under liveRoot, whole.
func writeLive(path string, record any) error {
	data, err := store.EncodeRecord(record)
	if err != nil {
		return err
	}
	if err := os.WriteFile(path+".new", data, 0o600); err != nil {
		return errors.Join(err, os.Remove(path+".new"))
	}
	return os.Rename(path+".new", path)
}

// DurableID names a durable engine's state folder, across reboots and moves. It is empty
// for any other engine.
func (e *Engine) DurableID() string {
	if e.liveDir == "" {
		return ""
	}
	return filepath.Base(e.liveDir)
}
