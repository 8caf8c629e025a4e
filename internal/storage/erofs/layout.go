package erofs

import (
	"bufio"
	"fmt"
	"io"
	"maps"
	"slices"

	"golang.org/x/sys/unix"
)

const (
	slotSize   = 32 // a nid counts these from the start of the inode area
	inodeSize  = 64 // struct erofs_inode_extended
	direntSize = 12

	linksOffset = 44 // of i_nlink

	formatExtended = 1
	formatInline   = 2 << 1 // EROFS_INODE_FLAT_INLINE
)

// inode is a Node and its place on the disk.
type inode struct {
	node   *Node
	parent *Node    // the first folder that lists it
	old    *oldNode // if it keeps a place in the base
	offset int64    // otherwise, from metaBlock
	nid    int64
	size   int64
	block  uint32
	nlink  uint32
	inline bool // the last, partial block follows the inode
}

// layout places a tree. It goes breadth first, so that a folder's entries are
// neighbours and the root's nid fits its 16-bit field.
type layout struct {
	base      *base // of a delta
	inodes    []inode
	index     map[*Node]int
	count     int64 // of the whole disk's inodes
	bodyBlock int64 // whole blocks of folders and long links start here
	metaBlock int64 // new inodes start here
	nidBlock  int64 // nids count from here
	endBlock  int64
}

func newLayout(root *Node, firstFree int64, b *base) (*layout, error) {
	if !root.IsDir() {
		return nil, fmt.Errorf("a root that is no folder is %w", ErrInvalid)
	}
	if b != nil {
		if err := b.survey(root); err != nil {
			return nil, err
		}
	}
	l := &layout{
		base:      b,
		inodes:    []inode{{node: root, parent: root, old: b.kept(root), nlink: 2}},
		index:     map[*Node]int{root: 0},
		bodyBlock: firstFree,
		metaBlock: firstFree,
	}
	// The nid is the inode number, and programs take 0 to mean a deleted entry.
	offset := int64(inodeSize)
	for i := 0; i < len(l.inodes); i++ {
		n := l.inodes[i].node
		if err := n.Check(); err != nil {
			return nil, err
		}
		size := int64(len(n.Target))
		if n.IsDir() {
			names := sortedNames(n)
			if err := l.addChildren(i, names); err != nil {
				return nil, err
			}
			size = dirSize(names)
		}
		if in := &l.inodes[i]; in.old == nil {
			offset = l.place(in, size, offset)
			l.count++
		} else if in.old.stale {
			l.placeBody(in, size, min(roundUp(in.old.record, slotSize), BlockSize-int64(in.old.Address)%BlockSize))
		}
	}
	// fsck.erofs 1.5 reads an attribute header after the last inode, even if it has none.
	l.endBlock = l.metaBlock + blocksFor(offset+xattrHeaderSize)
	if l.endBlock > maxBlocks {
		return nil, errTooLarge
	}
	l.assignNids()
	if b == nil {
		return l, nil
	}
	gone, err := b.settle(l)
	l.count += b.inodes - gone
	return l, err
}

func (l *layout) assignNids() {
	l.nidBlock = l.metaBlock
	if l.inodes[0].old != nil {
		l.nidBlock = l.base.metaBlock
	}
	for i := range l.inodes {
		in := &l.inodes[i]
		if in.old != nil {
			in.nid = l.base.nid(in.old.Address)
		} else {
			in.nid = ((l.metaBlock-l.nidBlock)*BlockSize + in.offset) / slotSize
		}
	}
}

func (l *layout) addChildren(dir int, names []string) error {
	parent := l.inodes[dir].node
	for name := range parent.Children {
		if err := CheckName(name); err != nil {
			return err
		}
	}
	for _, name := range names {
		if name == "." || name == ".." {
			continue
		}
		child := parent.Children[name]
		i, seen := l.index[child]
		if !seen {
			i = len(l.inodes)
			l.index[child] = i
			l.inodes = append(l.inodes, inode{node: child, parent: parent, old: l.base.kept(child)})
		}
		l.inodes[i].nlink++
		if child.IsDir() {
			if seen {
				return fmt.Errorf("the hard link %q to a folder is %w", name, ErrInvalid)
			}
			l.inodes[i].nlink++   // its "."
			l.inodes[dir].nlink++ // its ".."
		}
	}
	return nil
}

// place puts in at or after offset in the inode area and returns the next free
// offset. bodySize is the length of a folder's listing or a link's target.
func (l *layout) place(in *inode, bodySize, offset int64) int64 {
	record := l.placeBody(in, bodySize, BlockSize)
	// Inline data must not cross a block, and no record is better for doing so.
	if offset%BlockSize+record > BlockSize {
		offset = roundUp(offset, BlockSize)
	}
	in.offset = offset
	return roundUp(offset+record, slotSize)
}

// placeBody returns the length of in's record, which has inline data only if that fits in room.
func (l *layout) placeBody(in *inode, bodySize, room int64) (record int64) {
	n := in.node
	record = inodeSize + xattrsSize(n.Xattrs)
	switch n.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		in.size, in.block = n.Data.size, n.Data.block
	case unix.S_IFDIR, unix.S_IFLNK:
		in.size = bodySize
		blocks := blocksFor(bodySize)
		if tail := bodySize % BlockSize; tail > 0 && record+tail <= room {
			in.inline = true
			record += tail
			blocks--
		}
		if blocks > 0 {
			in.block = uint32(l.metaBlock)
			l.metaBlock += blocks
		}
	}
	return record
}

// write writes to f, which starts with the disk's byte at origin.
func (l *layout) write(f io.WriterAt, origin int64) error {
	// A bufio.Writer keeps its first error for Flush.
	bodies := bufio.NewWriterSize(io.NewOffsetWriter(f, l.bodyBlock*BlockSize-origin), 16*BlockSize)
	meta := bufio.NewWriterSize(io.NewOffsetWriter(f, l.metaBlock*BlockSize-origin), 16*BlockSize)
	var record, body []byte
	var offset int64
	for i := range l.inodes {
		in := &l.inodes[i]
		number := uint32(i + 1) // Linux goes by the nid
		switch {
		case in.old != nil && !in.old.stale:
			continue
		case in.old != nil:
			number = in.old.number
		case l.base != nil:
			number += uint32(l.base.inodes)
		}
		record = appendXattrs(appendInode(record[:0], in, number), in.node.Xattrs)
		body = body[:0]
		if in.node.IsDir() {
			body = l.appendDir(body, in)
		} else if in.node.IsSymlink() {
			body = append(body, in.node.Target...)
		}
		if in.inline {
			whole := len(body) / BlockSize * BlockSize
			record, body = append(record, body[whole:]...), body[:whole]
		}
		_, _ = bodies.Write(padBlock(body))
		if in.old != nil {
			l.base.patch(int64(in.old.Address), record)
			continue
		}
		_, _ = meta.Write(zeros[:in.offset-offset])
		_, _ = meta.Write(record)
		offset = in.offset + int64(len(record))
	}
	if err := bodies.Flush(); err != nil {
		return err
	}
	return meta.Flush()
}

func appendInode(b []byte, in *inode, number uint32) []byte {
	n := in.node
	format := uint16(formatExtended)
	if in.inline {
		format |= formatInline
	}
	var xattrCount uint16
	if size := xattrsSize(n.Xattrs); size > 0 {
		xattrCount = uint16((size-xattrHeaderSize)/4 + 1)
	}
	union := in.block
	if kind := n.Mode & unix.S_IFMT; kind == unix.S_IFCHR || kind == unix.S_IFBLK {
		union = n.Minor&0xff | n.Major<<8 | n.Minor&^0xff<<12 // new_encode_dev
	}
	var seconds int64
	if !n.Mtime.IsZero() {
		seconds = n.Mtime.Unix()
	}
	b = le.AppendUint16(b, format)
	b = le.AppendUint16(b, xattrCount)
	b = le.AppendUint16(b, uint16(n.Mode))
	b = le.AppendUint16(b, 0)
	b = le.AppendUint64(b, uint64(in.size))
	b = le.AppendUint32(b, union)
	b = le.AppendUint32(b, number)
	b = le.AppendUint32(b, n.UID)
	b = le.AppendUint32(b, n.GID)
	b = le.AppendUint64(b, uint64(seconds))
	b = le.AppendUint32(b, uint32(n.Mtime.Nanosecond()))
	b = le.AppendUint32(b, in.nlink)
	return append(b, zeros[:16]...)
}

// sortedNames lists a folder in the order of the kernel's binary search, which
// gives the dot entries no special place.
func sortedNames(dir *Node) []string {
	names := append(make([]string, 0, len(dir.Children)+2), ".", "..")
	names = slices.AppendSeq(names, maps.Keys(dir.Children))
	slices.Sort(names)
	return names
}

// fitBlock says how many of names go in the next folder block, and their size.
func fitBlock(names []string) (count, size int) {
	for count < len(names) && size+direntSize+len(names[count]) <= BlockSize {
		size += direntSize + len(names[count])
		count++
	}
	return count, size
}

func dirSize(names []string) (total int64) {
	for len(names) > 0 {
		count, size := fitBlock(names)
		total = roundUp(total, BlockSize) + int64(size)
		names = names[count:]
	}
	return total
}

// appendDir appends a folder's blocks, the last one unpadded, to the empty b.
func (l *layout) appendDir(b []byte, dir *inode) []byte {
	for names := sortedNames(dir.node); len(names) > 0; {
		b = padBlock(b)
		count, _ := fitBlock(names)
		nameOffset := count * direntSize
		for _, name := range names[:count] {
			child := dir.node.Children[name]
			switch name {
			case ".":
				child = dir.node
			case "..":
				child = dir.parent
			}
			b = le.AppendUint64(b, uint64(l.inodes[l.index[child]].nid))
			b = le.AppendUint16(b, uint16(nameOffset))
			b = append(b, fileType(child.Mode), 0)
			nameOffset += len(name)
		}
		for _, name := range names[:count] {
			b = append(b, name...)
		}
		names = names[count:]
	}
	return b
}

func padBlock(b []byte) []byte { return append(b, zeros[:-len(b)&(BlockSize-1)]...) }
