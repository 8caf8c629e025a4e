// Package tree moves a file or a folder between the host and a guest.
//
// A tree is a run of replies with an Entry each, then one with none. Names are
// relative, the first is ".", and a folder comes before what it holds. A regular
// file's content follows its entry. Devices, sockets and FIFOs are left out, and
// so is the content of a mounted proc or sysfs.
//
// Unpack does not trust the tree.
package tree

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// Describe returns the entry for the file at location.
func Describe(name, location string, info fs.FileInfo) (*protocol.Entry, error) {
	modified, node := info.ModTime(), inodeOf(info)
	e := &protocol.Entry{
		Name: protocol.Text(name), Mode: info.Mode(), Size: info.Size(),
		Seconds: modified.Unix(), Nano: int64(modified.Nanosecond()), UID: node.uid, GID: node.gid,
	}
	if info.Mode()&fs.ModeSymlink == 0 {
		return e, nil
	}
	target, err := os.Readlink(location)
	e.Target = protocol.Text(target)
	return e, err
}

// Pack sends the entries of the tree at root, which is followed if it is a
// link. The caller sends the last reply, with the error if there is one.
func Pack(conn *protocol.Conn, root string) error { return Upload{Root: root}.pack(conn) }

// Send is Pack, with the last reply if all went well.
func Send(conn *protocol.Conn, root string) error { return Upload{Root: root}.Send(conn) }

// Upload is a tree to send. Its functions may be nil.
type Upload struct {
	Root string
	// Skips is asked of each name below Root, from the top down, before that is opened.
	Skips func(name string, isDir bool) (bool, error)
	// Progress hears the totals so far.
	Progress func(files, bytes int64)
}

func (u Upload) pack(conn *protocol.Conn) error {
	root, err := filepath.EvalSymlinks(u.Root)
	if err != nil {
		return err
	}
	p := packer{Upload: u, conn: conn, links: map[[2]uint64]protocol.Text{}}
	return p.pack(".", root)
}

// Send sends the tree, and its last reply if all went well.
func (u Upload) Send(conn *protocol.Conn) error {
	if err := u.pack(conn); err != nil {
		return err
	}
	return conn.Send(protocol.Reply{})
}

// inode is what [fs.FileInfo] does not say. It is zero where the system does not either.
type inode struct {
	id       [2]uint64
	uid, gid uint32
	// shared means that it has several names.
	shared bool
}

type packer struct {
	Upload
	files, bytes int64
	conn         *protocol.Conn
	links        map[[2]uint64]protocol.Text // the first name of each file that has several
}

func (p *packer) pack(name, location string) error {
	entry, f, err := p.open(name, location)
	if name != "." && (errors.Is(err, fs.ErrNotExist) || errors.Is(err, errSpecial) || errors.Is(err, errSkipped)) {
		return nil // a process that is still running may remove files
	}
	if err != nil {
		return err
	}
	defer f.Close()
	if err := p.conn.Send(protocol.Reply{Entry: entry}); err != nil || entry.Target != "" {
		return err
	}
	if !entry.Mode.IsDir() {
		p.files++
		return cmp.Or(p.conn.SendAll(counted{f, p}))
	}
	if isKernelView(f) {
		return nil
	}
	children, err := f.Readdirnames(0)
	_ = f.Close() // so that a deep tree holds few
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	slices.Sort(children)
	for i := 0; err == nil && i < len(children); i++ {
		err = p.pack(path.Join(name, children[i]), filepath.Join(location, children[i]))
	}
	return err
}

type counted struct {
	file *os.File
	*packer
}

func (c counted) Read(data []byte) (int, error) {
	n, err := c.file.Read(data)
	if c.bytes += int64(n); c.Progress != nil {
		c.Progress(c.files, c.bytes)
	}
	return n, err
}

var (
	errSpecial = errors.New("neither a regular file nor a folder")
	errSkipped = errors.New("left out")
)

// open describes a file, and opens it unless it is a symbolic link.
func (p *packer) open(name, location string) (_ *protocol.Entry, f *os.File, err error) {
	info, err := os.Lstat(location)
	if err != nil {
		return nil, nil, err
	}
	if info.Mode().Type()&^(fs.ModeDir|fs.ModeSymlink) != 0 {
		return nil, nil, fmt.Errorf("%s is %w", location, errSpecial)
	}
	if p.Skips != nil && name != "." {
		if skips, err := p.Skips(name, info.IsDir()); skips || err != nil {
			return nil, nil, cmp.Or(err, errSkipped)
		}
	}
	entry, err := Describe(name, location, info)
	if err != nil || entry.Target != "" {
		return entry, nil, err
	}
	if f, err = os.OpenFile(location, readFlags, 0); err != nil {
		return nil, nil, err
	}
	if node := inodeOf(info); info.Mode().IsRegular() && node.shared {
		entry.Target = p.links[node.id]
		p.links[node.id] = cmp.Or(entry.Target, entry.Name)
	}
	return entry, f, nil
}
