package trust

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

const maxLinks = 16

// root is a folder that paths cannot lead out of, by a symbolic link or into another mount.
type root struct {
	fd int
	// path is where it lies in the outermost root, and is empty for that one.
	path string
	// uid and gid own what is made in it. With -1, the process does.
	uid, gid   int
	madeFolder func(path string)
}

// entry is a name in a folder. Its kind is one of the DT_ constants.
type entry struct {
	name string
	kind byte
}

func openRoot(top string) (root, error) {
	fd, err := unix.Open(top, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return root{}, &fs.PathError{Op: "open", Path: top, Err: err}
	}
	return root{fd: fd, uid: -1, gid: -1}, nil
}

func (r root) close() { _ = unix.Close(r.fd) }

// enter returns a folder as a root, whose owner gets what is made in it.
func (r root) enter(folder string) (root, error) {
	fd, err := r.open(folder, unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return root{}, err
	}
	var info unix.Stat_t
	if err := unix.Fstat(fd, &info); err != nil {
		_ = unix.Close(fd)
		return root{}, r.failure("stat", folder, err)
	}
	return root{fd, r.path + folder, int(info.Uid), int(info.Gid), r.madeFolder}, nil
}

func (r root) failure(op, name string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: r.path + name, Err: err}
}

// absent reports whether an error means that the root itself has nothing at a path.
func absent(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.EXDEV)
}

func unlessAbsent(err error) error {
	if absent(err) {
		return nil
	}
	return err
}

func (r root) open(name string, flags int) (fd int, err error) {
	how := unix.OpenHow{
		Flags:   uint64(flags | unix.O_CLOEXEC),
		Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_XDEV | unix.RESOLVE_NO_MAGICLINKS,
	}
	// The kernel gives up on ".." if anything at all is renamed meanwhile.
	for range 16 {
		fd, err = unix.Openat2(r.fd, "./"+name, &how)
		if !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
			break
		}
	}
	return fd, r.failure("open", name, err)
}

// inFolder calls do with the folder that holds name, and the last part of name.
func (r root) inFolder(op, name string, do func(folder int, base string) error) error {
	folder, base := path.Split(name)
	fd, err := r.open(folder, unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return r.failure(op, name, do(fd, base))
}

func (r root) exists(name string) bool {
	fd, err := r.open(name, unix.O_PATH)
	if err != nil {
		return false
	}
	_ = unix.Close(fd)
	return true
}

func (r root) lstat(name string) (info unix.Stat_t, err error) {
	fd, err := r.open(name, unix.O_PATH|unix.O_NOFOLLOW)
	if err != nil {
		return info, err
	}
	defer unix.Close(fd)
	err = unix.Fstat(fd, &info)
	return info, r.failure("stat", name, err)
}

// target returns what a symbolic link holds, or "" for anything else.
func (r root) target(name string) string {
	fd, err := r.open(name, unix.O_PATH|unix.O_NOFOLLOW)
	if err != nil {
		return ""
	}
	defer unix.Close(fd)
	var text [unix.PathMax]byte
	n, err := unix.Readlinkat(fd, "", text[:])
	if err != nil {
		return ""
	}
	return string(text[:n])
}

// follow returns where the links at name end, whether or not anything is there. The result is
// not cleaned, since ".." after a link to a folder does not undo it.
func (r root) follow(name string) string {
	for range maxLinks {
		target := r.target(name)
		if target == "" {
			break
		}
		if !path.IsAbs(target) {
			folder, _ := path.Split(name)
			target = folder + target
		}
		name = target
	}
	return name
}

// list returns those of a folder's first 20,000 entries whose kind keep accepts. A folder that
// cannot be read has none.
func (r root) list(folder string, keep func(kind byte, name []byte) bool) (entries []entry) {
	fd, err := r.open(folder, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil
	}
	defer unix.Close(fd)
	buffer := listBuffer[:]
	for seen := 0; seen < 20_000; {
		n, err := unix.Getdents(fd, buffer)
		if err != nil || n == 0 {
			break
		}
		// struct linux_dirent64, from getdents(2).
		for rest := buffer[:n]; len(rest) > 0; seen++ {
			length, kind := binary.NativeEndian.Uint16(rest[16:]), rest[18]
			name, _, _ := bytes.Cut(rest[19:length], []byte{0})
			if string(name) != "." && string(name) != ".." && keep(kind, name) {
				entries = append(entries, entry{string(name), kind})
			}
			rest = rest[length:]
		}
	}
	return entries
}

// listBuffer is under changing. A search lists thousands of folders, and the agent's garbage
// would be part of every copy of the guest.
var listBuffer [16 << 10]byte

func isFolder(kind byte, _ []byte) bool { return kind == unix.DT_DIR }

// makeFolders makes the folders above name.
func (r root) makeFolders(name string, mode uint32) error {
	folder, _ := path.Split(name)
	folder = strings.TrimSuffix(folder, "/")
	if folder == "" || r.exists(folder) {
		return nil
	}
	if err := r.makeFolders(folder, mode); err != nil {
		return err
	}
	err := r.inFolder("make", folder, func(parent int, base string) error {
		if err := unix.Mkdirat(parent, base, mode); err != nil {
			return err
		}
		r.madeFolder(r.path + folder)
		fd, err := unix.Openat(parent, base, unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		return attributes{mode: mode, uid: r.uid, gid: r.gid}.apply(fd)
	})
	if errors.Is(err, unix.EEXIST) {
		// It is a mount or a broken link, and opening it says which.
		return nil
	}
	return err
}

// link makes name a symbolic link, in place of any file.
func (r root) link(name, target string) error {
	if r.target(name) == target {
		return nil
	}
	return r.inFolder("link", name, func(folder int, base string) error {
		_ = unix.Unlinkat(folder, base, 0) // if this matters, the next call fails
		return unix.Symlinkat(target, folder, base)
	})
}

func (r root) unlink(name string) error {
	// A read-only file system refuses even to remove what it lacks.
	if _, err := r.lstat(name); err != nil {
		return unlessAbsent(err)
	}
	return r.inFolder("remove", name, func(folder int, base string) error { return unix.Unlinkat(folder, base, 0) })
}

func (r root) removeIfEmpty(folder string) {
	_ = r.inFolder("remove", folder, func(parent int, base string) error { return unix.Unlinkat(parent, base, unix.AT_REMOVEDIR) })
}
