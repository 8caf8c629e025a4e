package image

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// folderWalk writes a folder as a tar stream, so that it passes the same checks
// as any tarball. It follows no link.
type folderWalk struct {
	out   *tar.Writer
	store fs.FileInfo
	links map[[2]uint64]string // the first path of each device and inode
	buf   []byte               // XATTR_SIZE_MAX and XATTR_LIST_MAX
}

// TarFolder writes a folder as Import reads it. It refuses one that holds store, which may be nil.
func TarFolder(w io.Writer, root *os.Root, store fs.FileInfo) error {
	dir, err := root.Open(".")
	if err != nil {
		return err
	}
	defer dir.Close()
	buffered := bufio.NewWriterSize(w, readBufferSize)
	walk := folderWalk{out: tar.NewWriter(buffered), store: store, links: map[[2]uint64]string{}, buf: make([]byte, 64<<10)}
	if err := walk.add(root, dir, ".", "."); err != nil {
		return err
	}
	return errors.Join(walk.out.Close(), buffered.Flush())
}

// add writes the entry name of dir, which is open as dirFile too, under tarPath.
func (w *folderWalk) add(dir *os.Root, dirFile *os.File, name, tarPath string) error {
	info, err := dir.Lstat(name)
	if err != nil {
		return fmt.Errorf("%q: %w", tarPath, err)
	}
	if os.SameFile(info, w.store) {
		return errors.New("the folder holds the image store itself; import a folder that does not")
	}
	if info.Mode()&fs.ModeSocket != 0 {
		return nil // tar has no type for it, and it is dead without its server
	}
	h, err := w.header(dir, dirFile, info, name, tarPath)
	if err == nil {
		err = w.out.WriteHeader(h)
	}
	if err == nil && h.Typeflag == tar.TypeReg {
		err = w.addContent(dir, name)
	}
	if err != nil {
		return fmt.Errorf("%q: %w", tarPath, err)
	}
	if info.IsDir() {
		return w.addChildren(dir, name, tarPath)
	}
	return nil
}

func (w *folderWalk) header(dir *os.Root, dirFile *os.File, info fs.FileInfo, name, tarPath string) (h *tar.Header, err error) {
	st := info.Sys().(*syscall.Stat_t)
	h = &tar.Header{
		Format: tar.FormatPAX, Name: tarPath, ModTime: info.ModTime(),
		Mode: int64(st.Mode & 0o7777), Uid: int(st.Uid), Gid: int(st.Gid),
	}
	if id := [2]uint64{st.Dev, st.Ino}; !info.IsDir() && st.Nlink > 1 {
		if first, ok := w.links[id]; ok {
			h.Typeflag, h.Linkname = tar.TypeLink, first
			return h, nil
		}
		w.links[id] = tarPath
	}
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		h.Typeflag, h.Size = tar.TypeReg, st.Size
	case unix.S_IFDIR:
		h.Typeflag = tar.TypeDir
	case unix.S_IFIFO:
		h.Typeflag = tar.TypeFifo
	case unix.S_IFCHR:
		h.Typeflag = tar.TypeChar
	case unix.S_IFBLK:
		h.Typeflag = tar.TypeBlock
	case unix.S_IFLNK:
		h.Typeflag = tar.TypeSymlink
		if h.Linkname, err = dir.Readlink(name); err != nil {
			return nil, err
		}
	}
	h.Devmajor, h.Devminor = int64(unix.Major(st.Rdev)), int64(unix.Minor(st.Rdev))
	// Before Linux 6.13 no xattr call takes a folder's descriptor and a name.
	h.PAXRecords, err = w.xattrs(fmt.Sprintf("/proc/self/fd/%d/%s", dirFile.Fd(), name))
	return h, err
}

func (w *folderWalk) xattrs(path string) (map[string]string, error) {
	n, err := unix.Llistxattr(path, w.buf)
	if errors.Is(err, unix.ENOTSUP) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("list attributes: %w", err)
	}
	records := map[string]string{}
	for name := range strings.FieldsFuncSeq(string(w.buf[:n]), func(r rune) bool { return r == 0 }) {
		size, err := unix.Lgetxattr(path, name, w.buf)
		if err != nil {
			return nil, fmt.Errorf("read attribute %q: %w", name, err)
		}
		records[paxXattrPrefix+name] = string(w.buf[:size])
	}
	return records, nil
}

func (w *folderWalk) addContent(dir *os.Root, name string) error {
	f, err := dir.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	// The wrapper hides WriteTo, which would allocate a buffer for each file.
	_, err = io.CopyBuffer(w.out, struct{ io.Reader }{f}, w.buf)
	if errors.Is(err, tar.ErrWriteTooLong) || err == nil && w.out.Flush() != nil {
		return errors.New("the file changed while it was read; import the folder when it is at rest")
	}
	return err
}

func (w *folderWalk) addChildren(parent *os.Root, name, tarPath string) error {
	dir, err := parent.OpenRoot(name)
	if err != nil {
		return fmt.Errorf("%q: %w", tarPath, err)
	}
	defer dir.Close()
	f, err := dir.Open(".")
	if err != nil {
		return fmt.Errorf("%q: %w", tarPath, err)
	}
	defer f.Close()
	// A chroot often has these mounted. They describe the host, not the image.
	var mount unix.Statfs_t
	if unix.Fstatfs(int(f.Fd()), &mount) == nil && (mount.Type == unix.PROC_SUPER_MAGIC || mount.Type == unix.SYSFS_MAGIC) {
		return nil
	}
	names, err := f.Readdirnames(0)
	if err != nil {
		return fmt.Errorf("%q: %w", tarPath, err)
	}
	slices.Sort(names)
	for _, child := range names {
		if err := w.add(dir, f, child, path.Join(tarPath, child)); err != nil {
			return err
		}
	}
	return nil
}
