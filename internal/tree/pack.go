// Package tree moves a file or a folder between the host and a guest.
//
// A tree is a run of replies with an Entry each, then one with none. Names are
// relative, the first is ".", and a folder comes before what it holds. A regular
// file's content follows its entry. Devices, sockets and FIFOs are left out.
//
// Unpack does not trust the tree.
package tree

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"syscall"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// Describe returns the entry for the file at location.
func Describe(name, location string, info fs.FileInfo) (*protocol.Entry, error) {
	stat := info.Sys().(*syscall.Stat_t)
	e := &protocol.Entry{
		Name: protocol.Text(name), Mode: info.Mode(), Size: info.Size(),
		Seconds: stat.Mtim.Sec, Nano: stat.Mtim.Nsec, UID: stat.Uid, GID: stat.Gid,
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

type packer struct {
	conn  *protocol.Conn
	links map[[2]uint64]protocol.Text // the first name of each file that has several
}

func (p *packer) pack(name, location string) error {
	info, err := os.Lstat(location)
	if err != nil {
		return err
	}
	if info.Mode().Type()&^(fs.ModeDir|fs.ModeSymlink) != 0 {
		if name == "." {
			return fmt.Errorf("%s is neither a regular file nor a folder", location)
		}
		return nil
	}
	entry, err := Describe(name, location, info)
	if err != nil {
		return err
	}
	if stat := info.Sys().(*syscall.Stat_t); info.Mode().IsRegular() && stat.Nlink > 1 {
		if entry.Target = p.links[[2]uint64{stat.Dev, stat.Ino}]; entry.Target == "" {
			p.links[[2]uint64{stat.Dev, stat.Ino}] = entry.Name
		}
	}
	if err := p.conn.Send(protocol.Reply{Entry: entry}); err != nil || entry.Target != "" {
		return err
	}
	if !info.IsDir() {
		return p.content(location)
	}
	children, err := os.ReadDir(location)
	for i := 0; err == nil && i < len(children); i++ {
		err = p.pack(path.Join(name, children[i].Name()), filepath.Join(location, children[i].Name()))
	}
	return err
}

func (p *packer) content(location string) error {
	// The flags matter if the file has just been replaced by a link or a FIFO.
	f, err := os.OpenFile(location, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	readErr, sendErr := p.conn.SendAll(f)
	if readErr != nil {
		return readErr
	}
	return sendErr
}
