package guest

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// mountStorage mounts protocol.EngineFolders.
func mountStorage() error {
	const top = ownFolder + "/disk"
	if err := errors.Join(os.Mkdir(top, 0o700), mount("/dev/vdc", top, "ext4", unix.MS_NOATIME, "")); err != nil {
		return err
	}
	for _, name := range protocol.EngineFolders {
		folder := "/var/lib/" + name
		if err := mountStorageFolder(top+"/"+name, folder); err != nil {
			// The sandbox is of use without it, and a restart is the way out of a full disk.
			fmt.Fprintf(os.Stderr, "bulkhead-guest: %s stays in the root, where overlays cannot use it: %v\n", folder, err)
		}
	}
	return errors.Join(unix.Unmount(top, unix.MNT_DETACH), os.Remove(top))
}

// mountStorageFolder first moves what the root has there, unless the disk's folder is in use already.
func mountStorageFolder(source, folder string) error {
	if info, err := os.Lstat(folder); err == nil && !info.IsDir() {
		return nil // the user has put the engine's files elsewhere
	}
	if err := errors.Join(os.MkdirAll(folder, 0o755), os.MkdirAll(source, 0o755)); err != nil {
		return err
	}
	if !isEmpty(folder) && isEmpty(source) {
		if err := moveStorage(folder, source); err != nil {
			return err
		}
	}
	return mount(source, folder, "", unix.MS_BIND, "")
}

// moveStorage loses nothing if a crash cuts it short.
func moveStorage(from, to string) error {
	draft := to + ".new"
	defer os.RemoveAll(draft)
	if err := os.RemoveAll(draft); err != nil {
		return err
	}
	if err := copyTree(from, draft); err != nil {
		return err
	}
	if err := unix.Syncfs(disk); err != nil {
		return err
	}
	if err := unix.Rename(draft, to); err != nil {
		return err
	}
	entries, _ := os.ReadDir(from)
	for _, entry := range entries {
		_ = os.RemoveAll(from + "/" + entry.Name()) // what stays only takes room
	}
	return nil
}

func isEmpty(folder string) bool {
	f, err := os.Open(folder)
	if err != nil {
		return false
	}
	defer f.Close()
	_, err = f.Readdirnames(1)
	return errors.Is(err, io.EOF)
}
