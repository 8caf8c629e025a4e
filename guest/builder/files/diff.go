package files

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const whiteoutPrefix = ".wh."

// Diff compares two trees. It reads an overlay only through its mount, which already accounts for
// whiteouts, opaque folders and borrowed content. The upper folder just says where to look.
type Diff struct {
	Old, New string
	// Upper, if set, is the upper folder of an overlay on Old that is mounted at New.
	Upper string
	// Indexed says that the overlay has copied up a hard link, whose other names Upper lacks.
	Indexed bool
	// Whole writes the unchanged files too, so that the layer needs none below it.
	Whole bool

	// The rest are paths in New.

	// Mounted are folders that show another file system than the overlay.
	Mounted []string
	// Hidden count as unchanged, whatever is there.
	Hidden []string
	// Scaffolding are folders that were made only to hold or mount something, as are those above
	// them and above the Hidden. A new one is left out unless it has since been put to use.
	Scaffolding []string
}

// differ is one comparison. Its names are absolute in the trees.
type differ struct {
	Diff
	out                          *archive
	mounted, hidden, scaffolding map[string]bool
	written                      map[string]bool // folders
	// twins are the unchanged names of inodes that have several.
	twins   []string
	equal   map[[2]inode]bool // of those, the contents that have been compared
	buffers [2][64 << 10]byte
}

// Write writes an OCI layer that turns Old into New. Sockets are left out.
func (d Diff) Write(w io.Writer) error {
	c := &differ{
		Diff: d, out: newArchive(w), written: map[string]bool{"/": true}, equal: map[[2]inode]bool{},
		mounted: map[string]bool{}, hidden: map[string]bool{}, scaffolding: map[string]bool{},
	}
	for _, name := range d.Mounted {
		c.mark(c.mounted, name)
	}
	for _, name := range d.Hidden {
		c.mark(c.hidden, name)
	}
	for _, name := range d.Scaffolding {
		c.mark(c.scaffolding, name)
	}
	if err := c.compareFolder("/", true, d.Upper != "" && !d.Whole); err != nil {
		return err
	}
	if err := c.linkTwins(); err != nil {
		return err
	}
	return c.out.Close()
}

func (c *differ) mark(set map[string]bool, name string) {
	name, err := resolveParent(c.New, name)
	if err != nil {
		return // nothing can have been put behind a loop
	}
	set[name] = true
	for name = path.Dir(name); name != "/"; name = path.Dir(name) {
		c.scaffolding[name] = true
	}
}

// compareFolder takes whether Old has this folder too, and whether it is that one which shows
// through wherever Upper has nothing.
func (c *differ) compareFolder(folder string, existed, guided bool) error {
	names, err := list(c.New + folder)
	if err != nil {
		return err
	}
	var oldNames, upperNames []string
	if existed {
		if oldNames, err = list(c.Old + folder); err != nil {
			return err
		}
	}
	if guided {
		upperNames, err = list(c.Upper + folder)
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return err
		}
	}
	all := slices.Concat(names, oldNames)
	slices.Sort(all)
	for _, base := range slices.Compact(all) {
		name := path.Join(folder, base)
		_, existed := slices.BinarySearch(oldNames, base)
		_, touched := slices.BinarySearch(upperNames, base)
		untouched := guided && !touched && !c.scaffolding[name] && !c.mounted[name]
		var err error
		switch {
		case c.hidden[name]:
			if existed && c.Whole {
				err = c.keepOld(name)
			}
		case !untouched || c.Indexed:
			err = c.compare(name, existed, guided, untouched)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *differ) compare(name string, existed, guided, untouched bool) error {
	now, err := lookUp(c.New + name)
	if err != nil {
		return err
	}
	if untouched && !now.isFolder() && !now.isLinked() && !c.wasLinked(name) {
		return nil
	}
	var old *entry
	if existed {
		if old, err = lookUp(c.Old + name); err != nil {
			return err
		}
	}
	if now == nil || now.is(unix.S_IFSOCK) {
		if old == nil || c.Whole {
			return nil
		}
		return c.whiteOut(name)
	}
	changed, err := c.differs(name, old, now)
	switch {
	case err != nil:
	case changed || c.Whole && old != nil:
		err = c.write(name, now)
	case now.isLinked():
		c.twins = append(c.twins, name)
	}
	if err != nil || !now.isFolder() {
		return err
	}
	return c.compareFolder(name, old.isFolder(), guided && old.isFolder() && !c.mounted[name] && !c.isRenamed(name))
}

// wasLinked finds a file that was changed under another name, which has since been removed.
func (c *differ) wasLinked(name string) bool {
	old, err := lookUp(c.Old + name)
	return err != nil || old.isLinked()
}

// isRenamed reports whether the overlay shows another of Old's folders here.
func (c *differ) isRenamed(name string) bool {
	_, err := unix.Lgetxattr(c.Upper+name, "trusted.overlay.redirect", nil)
	return err == nil
}

func (c *differ) differs(name string, old, now *entry) (bool, error) {
	if old == nil && (!c.scaffolding[name] || !now.isFolder()) {
		return true, nil
	}
	after, err := now.header()
	if err != nil {
		return false, err
	}
	if old == nil {
		return after.Mode != 0o755 || after.Uid != 0 || after.Gid != 0 || len(after.PAXRecords) > 0, nil
	}
	before, err := old.header()
	if err != nil {
		return false, err
	}
	switch {
	case !sameHeader(before, after):
		return true, nil
	case now.isFolder():
		return now.Mtim != old.Mtim && wasTimeSet(now), nil
	case now.Mtim != old.Mtim || now.Nlink > old.Nlink:
		return true, nil
	case after.Size == 0:
		return false, nil
	}
	same, err := c.sameContent(old, now)
	return !same, err
}

func sameHeader(a, b *tar.Header) bool {
	return a.Typeflag == b.Typeflag && a.Mode == b.Mode && a.Uid == b.Uid && a.Gid == b.Gid && a.Size == b.Size && a.Linkname == b.Linkname &&
		a.Devmajor == b.Devmajor && a.Devminor == b.Devminor && maps.Equal(a.PAXRecords, b.PAXRecords)
}

// wasTimeSet tells a time that was given to a folder from one that a passing file left on it, which
// lies between the folder's birth and its last change.
func wasTimeSet(folder *entry) bool {
	var s unix.Statx_t
	_ = unix.Statx(unix.AT_FDCWD, folder.path, 0, unix.STATX_BTIME, &s) // with no birth, only a future time shows
	modified := time.Unix(folder.Mtim.Unix())
	return modified.Before(time.Unix(s.Btime.Sec, int64(s.Btime.Nsec))) || modified.After(time.Unix(folder.Ctim.Unix()))
}

// sameContent takes files of one size.
func (c *differ) sameContent(old, now *entry) (same bool, err error) {
	pair := [2]inode{old.inode(), now.inode()}
	if same, known := c.equal[pair]; known {
		return same, nil
	}
	a, err := os.Open(old.path)
	if err != nil {
		return false, err
	}
	defer a.Close()
	b, err := os.Open(now.path)
	if err != nil {
		return false, err
	}
	defer b.Close()
	same = true
	for left := now.Size; left > 0 && same; {
		n := min(left, int64(len(c.buffers[0])))
		for i, f := range []*os.File{a, b} {
			if _, err := io.ReadFull(f, c.buffers[i][:n]); err != nil {
				return false, fmt.Errorf("read %s: %w", f.Name(), err)
			}
		}
		same = bytes.Equal(c.buffers[0][:n], c.buffers[1][:n])
		left -= n
	}
	if now.isLinked() {
		c.equal[pair] = same
	}
	return same, nil
}

// write writes an entry after the folders above it.
func (c *differ) write(name string, e *entry) error {
	if strings.HasPrefix(path.Base(name), whiteoutPrefix) {
		return fmt.Errorf("%q cannot be in an image, where a name that starts with %s marks a removal; remove or rename it", name, whiteoutPrefix)
	}
	if err := c.writeFolder(path.Dir(name)); err != nil {
		return err
	}
	h, err := e.header()
	if err != nil {
		return err
	}
	if e.isFolder() {
		c.written[name] = true
	}
	return c.out.add(name[1:], e, h)
}

func (c *differ) writeFolder(name string) error {
	if c.written[name] {
		return nil
	}
	return c.writeFrom(c.New, name)
}

func (c *differ) writeFrom(tree, name string) error {
	e, err := lookUp(tree + name)
	if err != nil {
		return err
	}
	if e == nil {
		return fmt.Errorf("%q vanished while it was being read", name)
	}
	if e.is(unix.S_IFSOCK) {
		return nil
	}
	return c.write(name, e)
}

func (c *differ) whiteOut(name string) error {
	folder := path.Dir(name)
	if err := c.writeFolder(folder); err != nil {
		return err
	}
	marker := path.Join(folder, whiteoutPrefix+path.Base(name))
	return c.out.WriteHeader(&tar.Header{Format: tar.FormatPAX, Typeflag: tar.TypeReg, Name: marker[1:], ModTime: time.Unix(0, 0)})
}

// keepOld writes what Old has at and below name.
func (c *differ) keepOld(name string) error {
	if err := c.writeFrom(c.Old, name); err != nil || !c.written[name] {
		return err
	}
	names, err := list(c.Old + name)
	for i := 0; err == nil && i < len(names); i++ {
		err = c.keepOld(name + "/" + names[i])
	}
	return err
}

// linkTwins keeps an unchanged name linked to one that the layer has.
func (c *differ) linkTwins() error {
	for _, name := range c.twins {
		e, err := lookUp(c.New + name)
		if err != nil {
			return err
		}
		if e == nil || c.out.names[e.inode()] == "" {
			continue
		}
		if err := c.write(name, e); err != nil {
			return err
		}
	}
	return nil
}
