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

// Placement says where a selection goes.
type Placement struct {
	Root string
	// Dest is a path in Root. It is a folder if it ends in a slash.
	Dest string
	// Owner and Mode, if set, replace those of the files, and of the folders that are made for them.
	Owner *Owner
	Mode  *Mode
	// Top gives Dest the owner, mode and time of a source that is a folder.
	Top bool
}

type placer struct {
	Placement
	// times are the folders', which go last because each new file changes them.
	times map[string]time.Time
	// ready maps the folders that are known to exist to where they are.
	ready  map[string]string
	buffer []byte
}

func (p Placement) start() *placer {
	return &placer{Placement: p, times: map[string]time.Time{}, ready: map[string]string{}, buffer: make([]byte, 256<<10)}
}

// Place reads what [Select] wrote.
func (p Placement) Place(r io.Reader) error {
	return p.start().placeAll(tar.NewReader(r), "")
}

// Extract unpacks a tar, which may be compressed, into a folder.
func Extract(r io.Reader, folder string) error {
	plain, err := decompress(r)
	if err != nil {
		return err
	}
	defer plain.Close()
	return Placement{Root: folder, Dest: "/"}.start().placeAll(tar.NewReader(plain), roleUnpacked)
}

// MakeFolder makes Dest and the folders above it, where they are missing.
func (p Placement) MakeFolder() error {
	_, err := p.start().makeFolders(p.Dest, true)
	return err
}

// placeAll takes the role of all entries, or nothing if each has its own.
func (p *placer) placeAll(in *tar.Reader, fixedRole string) error {
	for {
		h, err := next(in)
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return fmt.Errorf("read the files to copy: %w", err)
		}
		role := fixedRole
		if role == "" {
			role, h.Name, _ = strings.Cut(h.Name, "/")
			role += "/"
			if h.Typeflag == tar.TypeLink {
				h.Linkname = strings.TrimPrefix(h.Linkname, role)
			}
		}
		if err := p.place(role, h, in); err != nil {
			return err
		}
	}
	for folder, modified := range p.times {
		if err := setTime(folder, modified); err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ENOTDIR) {
			return err
		}
	}
	return nil
}

func (p *placer) place(role string, h *tar.Header, content io.Reader) error {
	name, err := p.destinationOf(role, h.Name)
	if err != nil {
		return err
	}
	if h.Name == "" {
		top, err := p.makeFolders(name, role != roleUnpacked)
		if err != nil || !p.Top {
			return err
		}
		return p.describe(top, role, h)
	}
	folder, err := p.makeFolders(path.Dir(name), role != roleUnpacked)
	if err != nil {
		return err
	}
	file := path.Join(folder, path.Base(name))
	old, err := lookUp(file)
	if err != nil {
		return err
	}
	if h.Typeflag == tar.TypeDir {
		return p.placeFolder(name, file, old, role, h)
	}
	if old.isFolder() && role != roleUnpacked {
		return fmt.Errorf("cannot replace the folder %q with a file", name)
	}
	if h.Typeflag == tar.TypeLink {
		return p.placeLink(file, old, h)
	}
	if err := p.remove(old); err != nil {
		return err
	}
	if err := p.create(file, h, content); err != nil {
		return err
	}
	return p.describe(file, role, h)
}

func (p *placer) destinationOf(role, name string) (string, error) {
	if role != roleLone || strings.HasSuffix(p.Dest, "/") {
		return path.Join(p.Dest, name), nil
	}
	dest, err := Resolve(p.Root, p.Dest)
	if err != nil {
		return "", err
	}
	e, err := lookUp(p.Root + dest)
	if e.isFolder() {
		dest = path.Join(dest, name)
	}
	return dest, err
}

// makeFolders returns where the folder is, with Root.
func (p *placer) makeFolders(name string, withMode bool) (string, error) {
	if folder, ok := p.ready[name]; ok {
		return folder, nil
	}
	resolved, err := Resolve(p.Root, name)
	if err != nil {
		return "", err
	}
	folder := p.Root + resolved
	e, err := lookUp(folder)
	switch {
	case err != nil:
	case e == nil && resolved != "/":
		if _, err = p.makeFolders(path.Dir(resolved), withMode); err == nil {
			err = p.makeImplied(folder, withMode)
		}
	case !e.isFolder():
		err = fmt.Errorf("%q is not a folder", resolved)
	}
	if err != nil {
		return "", err
	}
	p.ready[name] = folder
	return folder, nil
}

// makeImplied makes a folder that the source says nothing of.
func (p *placer) makeImplied(folder string, withMode bool) error {
	mode := uint32(0o755)
	if withMode && p.Mode != nil && p.Mode.symbolic == nil {
		mode = p.Mode.octal
	}
	if err := os.Mkdir(folder, fs.FileMode(mode).Perm()); err != nil {
		return err
	}
	if p.Owner != nil {
		if err := os.Lchown(folder, p.Owner.UID, p.Owner.GID); err != nil {
			return err
		}
	}
	return setMode(folder, mode)
}

func (p *placer) placeFolder(name, file string, old *entry, role string, h *tar.Header) error {
	if old.is(unix.S_IFLNK) {
		// As with /bin in most roots. The link and its folder stay as they are.
		if target, err := Resolve(p.Root, name); err == nil {
			if e, _ := lookUp(p.Root + target); e.isFolder() {
				return nil
			}
		}
	}
	switch {
	case old.isFolder() && role == roleParent:
		return nil
	case old.isFolder():
	case old != nil && role != roleUnpacked:
		return fmt.Errorf("cannot copy a folder over %q, which is not one", name)
	default:
		if err := p.remove(old); err != nil {
			return err
		}
		if err := os.Mkdir(file, 0o700); err != nil {
			return err
		}
	}
	return p.describe(file, role, h)
}

func (p *placer) placeLink(file string, old *entry, h *tar.Header) error {
	first, err := resolveParent(p.Root, path.Join(p.Dest, h.Linkname))
	if err != nil || p.Root+first == file {
		return err
	}
	if err := p.remove(old); err != nil {
		return err
	}
	return os.Link(p.Root+first, file)
}

// remove does nothing for nil.
func (p *placer) remove(old *entry) error {
	if old == nil {
		return nil
	}
	if !old.is(unix.S_IFREG) {
		clear(p.ready)
	}
	delete(p.times, old.path)
	return os.RemoveAll(old.path)
}

func (p *placer) create(file string, h *tar.Header, content io.Reader) error {
	switch h.Typeflag {
	case tar.TypeSymlink:
		return os.Symlink(h.Linkname, file)
	case tar.TypeReg:
		f, err := os.OpenFile(file, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		// A bare writer makes the copy use this buffer.
		_, err = io.CopyBuffer(struct{ io.Writer }{f}, content, p.buffer)
		return errors.Join(err, f.Close())
	}
	for kind, flag := range tarKinds {
		if flag == h.Typeflag {
			return pathError("mknod", file, unix.Mknod(file, kind|0o600, int(unix.Mkdev(uint32(h.Devmajor), uint32(h.Devminor)))))
		}
	}
	return fmt.Errorf("%q has the unknown tar type %q", h.Name, h.Typeflag)
}

// describe sets the owner first, since changing it clears the set-ID bits and the capabilities.
func (p *placer) describe(file, role string, h *tar.Header) error {
	owner := Owner{h.Uid, h.Gid}
	if p.Owner != nil {
		owner = *p.Owner
	}
	if err := os.Lchown(file, owner.UID, owner.GID); err != nil {
		return err
	}
	for key, value := range h.PAXRecords {
		xattr, ok := strings.CutPrefix(key, xattrPrefix)
		if !ok || !isPortable(xattr) {
			continue
		}
		// An archive may come from a system with other kinds of attribute.
		err := unix.Lsetxattr(file, xattr, []byte(value), 0)
		if err != nil && !errors.Is(err, unix.EOPNOTSUPP) && !errors.Is(err, unix.EPERM) {
			return pathError("set "+xattr+" of", file, err)
		}
	}
	if h.Typeflag != tar.TypeSymlink {
		mode := uint32(h.Mode & 0o7777)
		if p.Mode != nil && role != roleUnpacked {
			mode = p.Mode.apply(h)
		}
		if err := setMode(file, mode); err != nil {
			return err
		}
	}
	if h.Typeflag == tar.TypeDir {
		p.times[file] = h.ModTime
		return nil
	}
	return setTime(file, h.ModTime)
}

func setMode(file string, mode uint32) error { return pathError("chmod", file, unix.Chmod(file, mode)) }

func setTime(file string, t time.Time) error {
	at := unix.Timespec{Sec: t.Unix(), Nsec: int64(t.Nanosecond())}
	return pathError("set the time of", file, unix.UtimesNanoAt(unix.AT_FDCWD, file, []unix.Timespec{at, at}, unix.AT_SYMLINK_NOFOLLOW))
}

func pathError(op, file string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: file, Err: err}
}
