package engine

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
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

// readLiveName returns the name that the state folder has recorded. The first release recorded
// none, and used the folder's identity.
func (e *Engine) readLiveName() (name string, recorded bool, err error) {
	err = e.store.ReadRecord(e.store.Path(liveNameFile), &name)
	if errors.Is(err, fs.ErrNotExist) {
		name, err = folderIdentity(e.store.Name())
		return name, false, err
	}
	if err == nil {
		err = store.CheckName(name)
	}
	return name, true, err
}

// claimLiveDir makes the live folder, for the state folder's user.
func (e *Engine) claimLiveDir() error {
	name, recorded, err := e.readLiveName()
	if err != nil {
		return err
	}
	here := home{Path: e.store.Name()}
	if here.Identity, err = folderIdentity(here.Path); err != nil {
		return err
	}
	if e.isCopy(name, here) {
		name, recorded = store.NewID(), false
	}
	if !recorded {
		if err := e.store.WriteRecord(e.store.Path(liveNameFile), name); err != nil {
			return err
		}
	}
	// The durable engines of other state folders make cgroups in the same parent.
	e.store.Owner, e.liveDir = durableOwner+"-"+name, filepath.Join(e.liveRoot, name)
	if err := os.MkdirAll(e.liveDir, 0o700); err != nil {
		return err
	}
	if err := writeVolatile(e.liveDir+homeSuffix, here); err != nil {
		return err
	}
	if user := e.store.User(); user != nil {
		return giveLiveDir(e.liveRoot, name, *user)
	}
	return nil
}

// isCopy reports whether the state folder that last had that name is still elsewhere.
func (e *Engine) isCopy(name string, here home) bool {
	var last home
	if store.ReadRecord(filepath.Join(e.liveRoot, name+homeSuffix), &last) != nil || last.Identity == here.Identity {
		return false
	}
	// A folder that was emptied, as a mount point is, has moved all the same.
	_, emptied := os.Lstat(filepath.Join(last.Path, liveNameFile))
	there, _ := folderIdentity(last.Path)
	return there == last.Identity && emptied == nil
}

func giveLiveDir(parent, name string, user account.User) error {
	root, err := os.OpenRoot(parent)
	if err != nil {
		return err
	}
	defer root.Close()
	return errors.Join(root.Chmod(".", 0o711), account.Give(root, name, user))
}

// liveName names a durable engine's state folder, across reboots and moves. It is empty for
// any other engine.
func (e *Engine) liveName() string {
	if e.liveDir == "" {
		return ""
	}
	return filepath.Base(e.liveDir)
}

// checkSettled refuses a stored sandbox that a durable engine was suspending or
// resuming when it died. Were the stored copy taken, the next would revive its VMM.
func (e *Engine) checkSettled(id string) error {
	if e.liveDir != "" {
		return nil
	}
	name, _, err := e.readLiveName()
	if err != nil {
		return err
	}
	var record liveRecord
	err = e.store.ReadRecord(filepath.Join(e.liveRoot, name, id+recordSuffix), &record)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return nil
	}
	if err == nil && record.Machine != nil {
		if _, stored := e.store.Stat(store.Suspended, id); stored == nil {
			return fmt.Errorf("sandbox %s is %w by a durable engine; if that has died, open it again", id, api.ErrInUse)
		}
	}
	return err
}
