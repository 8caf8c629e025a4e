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
	"syscall"

	"golang.org/x/sys/unix"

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
	var system unix.Statfs_t
	if unix.Fstatfs(int(f.Fd()), &system) == nil && (system.Type == unix.PROC_SUPER_MAGIC || system.Type == unix.SYSFS_MAGIC) {
		return nil
	}
	children, err := f.Readdirnames(0)
	if _ = f.Close(); errors.Is(err, fs.ErrNotExist) {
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
	// The flags matter if the file has just been replaced by a link or a FIFO.
	if f, err = os.OpenFile(location, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0); err != nil {
		return nil, nil, err
	}
	if stat := info.Sys().(*syscall.Stat_t); info.Mode().IsRegular() && stat.Nlink > 1 {
		if entry.Target = p.links[[2]uint64{stat.Dev, stat.Ino}]; entry.Target == "" {
			p.links[[2]uint64{stat.Dev, stat.Ino}] = entry.Name
		}
	}
	return entry, f, nil
}
