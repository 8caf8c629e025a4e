// Package files does a build's work on trees of files: it finds what a step has changed, chooses the
// sources of a copy, and places them. Each reads or writes a tar stream.
//
// It runs in a guest that is thrown away afterwards, with nothing else at work on the trees. Links
// resolve inside their tree because that is what a Dockerfile means, and not as a boundary.
package files

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	xattrPrefix = "SCHILY.xattr."
	// maxXattr is XATTR_SIZE_MAX and XATTR_LIST_MAX, from linux/limits.h.
	maxXattr = 64 << 10
	// maxLinks is the kernel's MAXSYMLINKS.
	maxLinks = 40
)

// entry is a file of any kind.
type entry struct {
	path string
	unix.Stat_t
}

type inode struct{ device, number uint64 }

// lookUp returns nil if there is nothing at name.
func lookUp(name string) (*entry, error) {
	e := &entry{path: name}
	err := unix.Lstat(name, &e.Stat_t)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) {
		return nil, nil
	}
	if err != nil {
		return nil, &fs.PathError{Op: "lstat", Path: name, Err: err}
	}
	return e, nil
}

func (e *entry) is(kind uint32) bool { return e != nil && e.Mode&unix.S_IFMT == kind }
func (e *entry) isFolder() bool      { return e.is(unix.S_IFDIR) }
func (e *entry) isLinked() bool      { return e != nil && !e.isFolder() && e.Nlink > 1 }
func (e *entry) inode() inode        { return inode{e.Dev, e.Ino} }

var tarKinds = map[uint32]byte{
	unix.S_IFREG: tar.TypeReg, unix.S_IFDIR: tar.TypeDir, unix.S_IFLNK: tar.TypeSymlink,
	unix.S_IFIFO: tar.TypeFifo, unix.S_IFCHR: tar.TypeChar, unix.S_IFBLK: tar.TypeBlock,
}

// header describes anything but a socket, and has no name yet.
func (e *entry) header() (h *tar.Header, err error) {
	h = &tar.Header{
		Format: tar.FormatPAX, Typeflag: tarKinds[e.Mode&unix.S_IFMT],
		Mode: int64(e.Mode & 0o7777), Uid: int(e.Uid), Gid: int(e.Gid), ModTime: time.Unix(e.Mtim.Unix()),
	}
	switch h.Typeflag {
	case tar.TypeReg:
		h.Size = e.Size
	case tar.TypeSymlink:
		if h.Linkname, err = os.Readlink(e.path); err != nil {
			return nil, err
		}
	case tar.TypeChar, tar.TypeBlock:
		h.Devmajor, h.Devminor = int64(unix.Major(e.Rdev)), int64(unix.Minor(e.Rdev))
	}
	if h.PAXRecords, err = readXattrs(e.path); err != nil {
		return nil, &fs.PathError{Op: "read the attributes of", Path: e.path, Err: err}
	}
	return h, nil
}

// isPortable reports whether an attribute belongs to the file, and not to where it lies.
func isPortable(xattr string) bool {
	return xattr != "security.selinux" && !strings.HasPrefix(xattr, "trusted.overlay.")
}

// readXattrs returns them as the records of a tar header.
func readXattrs(name string) (map[string]string, error) {
	if size, _ := unix.Llistxattr(name, nil); size <= 0 {
		return nil, nil // it has none, or its file system has none
	}
	buffer := make([]byte, maxXattr)
	n, err := unix.Llistxattr(name, buffer)
	if err != nil {
		return nil, err
	}
	records := map[string]string{}
	for xattr := range strings.SplitSeq(string(buffer[:n]), "\x00") {
		if xattr == "" || !isPortable(xattr) {
			continue
		}
		if n, err = unix.Lgetxattr(name, xattr, buffer); err != nil {
			return nil, err
		}
		records[xattrPrefix+xattr] = string(buffer[:n])
	}
	return records, nil
}

// archive writes entries, and the later names of an inode as hard links.
type archive struct {
	*tar.Writer
	names  map[inode]string
	buffer []byte
}

func newArchive(w io.Writer) *archive {
	return &archive{Writer: tar.NewWriter(w), names: map[inode]string{}, buffer: make([]byte, 256<<10)}
}

// add writes e under name, with h as its header.
func (a *archive) add(name string, e *entry, h *tar.Header) error {
	h.Name = name
	if e.isFolder() {
		h.Name = strings.TrimSuffix(name, "/") + "/"
	}
	if e.isLinked() {
		if first, ok := a.names[e.inode()]; ok {
			h.Typeflag, h.Linkname, h.Size = tar.TypeLink, first, 0
		} else {
			a.names[e.inode()] = name
		}
	}
	if err := a.WriteHeader(h); err != nil {
		return fmt.Errorf("%s: %w", e.path, err)
	}
	if h.Size == 0 {
		return nil
	}
	f, err := os.Open(e.path)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = io.CopyBuffer(a.Writer, io.LimitReader(f, h.Size), a.buffer)
	return err
}

// Resolve follows the links in name as a process confined to root would, and goes on through what
// is missing. The result is clean and absolute, and lacks root.
func Resolve(root, name string) (string, error) {
	done, rest := "/", name
	for links := 0; rest != ""; {
		var part string
		part, rest, _ = strings.Cut(rest, "/")
		next := path.Join(done, part)
		target, err := os.Readlink(root + next)
		if err != nil || next == "/" {
			done = next
			continue
		}
		links++
		if links > maxLinks {
			return "", &fs.PathError{Op: "resolve", Path: name, Err: unix.ELOOP}
		}
		if path.IsAbs(target) {
			done = "/"
		}
		rest = target + "/" + rest
	}
	return done, nil
}

// resolveParent is Resolve for all but the last part of name.
func resolveParent(root, name string) (string, error) {
	folder, base := path.Split(path.Join("/", name))
	folder, err := Resolve(root, folder)
	return path.Join(folder, base), err
}

// list returns the names in a folder, in order.
func list(folder string) ([]string, error) {
	entries, err := os.ReadDir(folder)
	names := make([]string, len(entries))
	for i, e := range entries {
		names[i] = e.Name()
	}
	return names, err
}
