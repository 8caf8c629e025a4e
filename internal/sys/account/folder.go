package account

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

// markName is the file that says whom a folder has been handed to. The folder itself stays
// root's and is sticky, so that user can neither change the mark nor replace root's files.
const markName = "user"

// Folder is a folder that may have been handed to a user.
type Folder struct {
	// Name is its absolute path, and Path is one by which its user can reach it.
	Name, Path string
	// User is nil unless it has been handed over.
	User *User

	held *os.File
}

// OpenFolder finds out whose a folder is. It need not exist.
func OpenFolder(name string) (*Folder, error) {
	name, err := filepath.Abs(name)
	if err != nil {
		return nil, err
	}
	user, err := readMark(name)
	if err != nil {
		return nil, err
	}
	return Reach(name, user)
}

// Reach is for a folder that u may read, though perhaps not by its path: one above it may
// be closed, as a home folder is.
func Reach(name string, u *User) (*Folder, error) {
	f := &Folder{Name: name, Path: name, User: u}
	if u == nil {
		return f, nil
	}
	done := u.Act()
	_, err := os.Stat(name)
	done()
	if !errors.Is(err, fs.ErrPermission) {
		return f, nil
	}
	if f.held, err = os.OpenFile(name, unix.O_PATH|unix.O_DIRECTORY, 0); err != nil {
		return nil, err
	}
	f.Path = "/proc/self/fd/" + strconv.Itoa(int(f.held.Fd()))
	return f, nil
}

// Join returns the path of something in the folder.
func (f *Folder) Join(names ...string) string {
	return filepath.Join(append([]string{f.Path}, names...)...)
}

// Close ends the use of Path.
func (f *Folder) Close() error {
	if f.held == nil {
		return nil
	}
	return f.held.Close()
}

func readMark(folder string) (*User, error) {
	path := filepath.Join(folder, markName)
	info, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() || ownerOf(info) != 0 || info.Size() > 64 {
		return nil, fmt.Errorf("%s must be root's own file, since it says whose the folder is; remove it", path)
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	u, err := parse(strings.TrimSpace(string(text)))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return &u, nil
}

func ownerOf(info fs.FileInfo) uint32 { return info.Sys().(*syscall.Stat_t).Uid }

// HandOver gives u those entries of a folder, and the right to add more. Whatever else is
// there stays as it is. It costs little when it has been done, and can be cut off and run again.
func HandOver(folder string, u User, entries []string) error {
	if err := handOver(folder, u, entries); err != nil {
		return fmt.Errorf("hand %s to user %d: %w", folder, u.UID, err)
	}
	return nil
}

func handOver(folder string, u User, entries []string) error {
	root, err := os.OpenRoot(folder)
	if err != nil {
		return err
	}
	defer root.Close()
	before, err := readMark(folder)
	if err != nil {
		return err
	}
	if before == nil || *before != u {
		// The mark comes first. Without it, root would follow that user's links.
		mark := wholefile.File{Path: filepath.Join(folder, markName), Mode: 0o644}
		if err := mark.Write(fmt.Appendf(nil, "%d:%d\n", u.UID, u.GID)); err != nil {
			return err
		}
	}
	for _, name := range entries {
		if err := Give(root, name, u); err != nil {
			return err
		}
	}
	info, err := root.Stat(".")
	if err != nil {
		return err
	}
	if err := root.Chmod(".", info.Mode()|fs.ModeSticky|0o070); err != nil {
		return err
	}
	return root.Chown(".", -1, int(u.GID))
}

// Give makes u the owner of an entry, if it is there, and of what its owner has below it.
// The entry itself comes last, so one that u owns has been done.
func Give(root *os.Root, name string, u User) error {
	info, err := root.Lstat(name)
	if errors.Is(err, fs.ErrNotExist) || err == nil && ownerOf(info) == u.UID {
		return nil
	}
	if err != nil {
		return err
	}
	return give(root, name, ownerOf(info), u)
}

func give(root *os.Root, name string, from uint32, to User) error {
	info, err := root.Lstat(name)
	if errors.Is(err, fs.ErrNotExist) || err == nil && ownerOf(info) != from {
		return nil
	}
	if err != nil {
		return err
	}
	if info.IsDir() {
		children, err := fs.ReadDir(root.FS(), name)
		if err != nil {
			return err
		}
		for _, child := range children {
			if err := give(root, name+"/"+child.Name(), from, to); err != nil {
				return err
			}
		}
	}
	return root.Lchown(name, int(to.UID), int(to.GID))
}
