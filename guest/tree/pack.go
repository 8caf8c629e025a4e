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
func Pack(conn *protocol.Conn, root string) error {
	root, err := filepath.EvalSymlinks(root)
	if err != nil {
		return err
	}
	p := packer{conn: conn, links: map[[2]uint64]protocol.Text{}}
	return p.pack(".", root)
}

// Send is Pack, with the last reply if all went well.
func Send(conn *protocol.Conn, root string) error {
	if err := Pack(conn, root); err != nil {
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
	conn  *protocol.Conn
	links map[[2]uint64]protocol.Text // the first name of each file that has several
}

func (p *packer) pack(name, location string) error {
	entry, f, err := p.open(name, location)
	if name != "." && (errors.Is(err, fs.ErrNotExist) || errors.Is(err, errSpecial)) {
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
		return cmp.Or(p.conn.SendAll(f))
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

var errSpecial = errors.New("neither a regular file nor a folder")

// open describes a file, and opens it unless it is a symbolic link.
func (p *packer) open(name, location string) (_ *protocol.Entry, f *os.File, err error) {
	info, err := os.Lstat(location)
	if err != nil {
		return nil, nil, err
	}
	if info.Mode().Type()&^(fs.ModeDir|fs.ModeSymlink) != 0 {
		return nil, nil, fmt.Errorf("%s is %w", location, errSpecial)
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
