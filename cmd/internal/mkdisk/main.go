// Command mkdisk packs a folder into a read-only EROFS disk, for the build.
//
// Usage:
//
//	mkdisk DIR OUT
//
// Everything on the disk belongs to root, dates from the Unix epoch and has no
// extended attributes, so equal content and modes give equal bytes.
package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/storage/erofs"
	"github.com/bulkhead-vm/bulkhead/internal/sys/wholefile"
)

func main() {
	if len(os.Args) != 3 {
		fmt.Fprintln(os.Stderr, "usage: mkdisk DIR OUT")
		os.Exit(2)
	}
	if err := makeDisk(os.Args[1], os.Args[2]); err != nil {
		fmt.Fprintln(os.Stderr, "mkdisk:", err)
		os.Exit(1)
	}
}

// makeDisk replaces out by renaming, since a sandbox may be running on the old disk.
func makeDisk(dir, out string) error {
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return err
	}
	return wholefile.File{Path: out, Mode: 0o644, Volatile: true}.Fill(func(f *os.File) error {
		self, err := f.Stat()
		if err != nil {
			return err
		}
		p := packer{w: erofs.NewWriter(f), self: self, seen: map[[2]uint64]*erofs.Node{}}
		root, err := p.pack(dir)
		if err != nil {
			return err
		}
		return p.w.Finish(root)
	})
}

type packer struct {
	w    *erofs.Writer
	self os.FileInfo
	seen map[[2]uint64]*erofs.Node // by device and inode, for hard links
}

func (p *packer) pack(path string) (*erofs.Node, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return nil, err
	}
	if os.SameFile(info, p.self) {
		return nil, errors.New("OUT lies inside DIR; put it elsewhere")
	}
	st := info.Sys().(*syscall.Stat_t)
	id := [2]uint64{st.Dev, st.Ino}
	if n := p.seen[id]; n != nil {
		return n, nil
	}
	n := &erofs.Node{Mode: st.Mode}
	if !n.IsDir() && st.Nlink > 1 {
		p.seen[id] = n
	}
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFDIR:
		n.Children, err = p.packChildren(path)
	case unix.S_IFREG:
		n.Data, err = p.packData(path, st.Size)
	case unix.S_IFLNK:
		n.Target, err = os.Readlink(path)
	case unix.S_IFCHR, unix.S_IFBLK:
		n.Major, n.Minor = unix.Major(st.Rdev), unix.Minor(st.Rdev)
	}
	return n, err
}

func (p *packer) packChildren(dir string) (map[string]*erofs.Node, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	children := make(map[string]*erofs.Node, len(entries))
	for _, e := range entries {
		if children[e.Name()], err = p.pack(filepath.Join(dir, e.Name())); err != nil {
			return nil, err
		}
	}
	return children, nil
}

func (p *packer) packData(path string, size int64) (erofs.Extent, error) {
	f, err := os.Open(path)
	if err != nil {
		return erofs.Extent{}, err
	}
	defer f.Close()
	data, err := p.w.WriteData(f, size)
	if err != nil {
		return erofs.Extent{}, fmt.Errorf("copy %s: %w", path, err)
	}
	return data, nil
}
