package erofs

import (
	"cmp"
	"maps"
	"os"
	"slices"

	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
)

// base is the disk under a delta, of which only the folders that are opened get read.
//
// An old inode keeps its place, since other folders name it by that. Its record is patched
// there, and a folder's new listing goes after the old disk's end, with all that is new.
type base struct {
	*Reader
	nodes map[Address]*Node
	old   map[*Node]*oldNode
	order []*Node // as they were read
	err   error   // the first

	patches map[int64][]byte // by block
	erased  []layer.Extent
}

// oldNode is what a Node was in the base.
type oldNode struct {
	*Inode
	parent  *Node
	listing map[string]*Node // of a folder, once it is opened
	listed  uint32           // how many of its links are in opened folders

	stale bool // a folder whose record and listing must be written again
	moved bool // it is written as a new inode
}

// NewDeltaWriter returns a Writer of a delta over disk, to the empty regular file f, and the
// disk's root. Call [Writer.Open] on each folder before any use of its Children, and pass the
// root to [Writer.Finish]. Old folders cannot be renamed, and other old nodes cannot change.
func NewDeltaWriter(f *os.File, disk *Reader) (*Writer, *Node, error) {
	w := NewWriter(f)
	w.base = &base{Reader: disk, nodes: map[Address]*Node{}, old: map[*Node]*oldNode{}, patches: map[int64][]byte{}}
	w.origin, w.flushed = disk.Size, disk.Size
	root, err := w.base.node(disk.Root, nil)
	if err == nil && !root.IsDir() {
		err = ErrCorrupt
	}
	return w, root, err
}

// Open fills in the Children of a folder of the old disk, once. It leaves any other node as
// it is. If it fails the folder stays empty, and [Writer.Err] and Finish say why.
func (w *Writer) Open(dir *Node) {
	if w.base != nil {
		w.base.open(dir)
	}
}

// Err returns the first failure of Open.
func (w *Writer) Err() error {
	if w.base == nil {
		return nil
	}
	return w.base.err
}

func (b *base) node(a Address, parent *Node) (*Node, error) {
	if n := b.nodes[a]; n != nil {
		if n.IsDir() {
			return nil, ErrCorrupt
		}
		return n, nil
	}
	in, err := b.Inode(a)
	if err != nil {
		return nil, err
	}
	n := in.Node
	b.nodes[a], b.old[&n], b.order = &n, &oldNode{Inode: in, parent: parent}, append(b.order, &n)
	return &n, nil
}

func (b *base) open(dir *Node) {
	old := b.old[dir]
	if old == nil || !old.IsDir() || old.listing != nil || b.err != nil {
		return
	}
	var entries []Entry
	if entries, b.err = b.List(old.Inode); b.err != nil {
		return
	}
	listing := make(map[string]*Node, len(entries))
	for _, e := range entries {
		if listing[e.Name], b.err = b.node(e.Address, dir); b.err != nil {
			return
		}
		b.old[listing[e.Name]].listed++
	}
	old.listing, dir.Children = listing, maps.Clone(listing)
}

// kept returns what n was, if it stays in its place. b may be nil.
func (b *base) kept(n *Node) *oldNode {
	if b == nil {
		return nil
	}
	if old := b.old[n]; old != nil && !old.moved {
		return old
	}
	return nil
}

// outgrown reports whether a folder's attributes no longer fit in its place.
func (o *oldNode) outgrown(n *Node) bool {
	return inodeSize+xattrsSize(n.Xattrs) > roundUp(o.record, slotSize)
}

// survey finds the old folders that changed, and opens those that it takes to write them.
func (b *base) survey(root *Node) error {
	// The superblock has only 16 bits for the root's place, so all must move if the root does.
	all := b.old[root].outgrown(root)
	for i := 0; i < len(b.order); i++ { // opening adds to it
		n := b.order[i]
		old := b.old[n]
		old.moved = all || n.IsDir() && old.outgrown(n)
		if !n.IsDir() {
			continue
		}
		changed := !n.SameAttributes(&old.Node) || !maps.Equal(n.Children, old.listing)
		parent := b.old[old.parent]
		if changed || old.moved || parent != nil && parent.moved {
			old.stale = true
			b.open(n)
		}
		if old.moved && parent != nil {
			parent.stale = true
		}
	}
	return b.err
}

// settle follows the layout's walk. It erases what the tree no longer holds, and returns how
// many inodes that is. A guest can read its raw disk, and must not find a deleted file there.
func (b *base) settle(l *layout) (gone int64, err error) {
	for i := 0; i < len(b.order); i++ { // opening adds to it
		if _, live := l.index[b.order[i]]; !live {
			b.open(b.order[i])
		}
	}
	for _, n := range b.order {
		old := b.old[n]
		i, live := l.index[n]
		var links uint32
		if live {
			links = l.inodes[i].nlink
		}
		if !n.IsDir() {
			links += old.Links - old.listed // which are in folders that nothing has touched
		}
		if links == 0 {
			b.erase(old.Data)
		}
		if links == 0 || old.moved {
			gone++
		}
		if links == 0 || old.moved || old.stale {
			b.erase(old.body)
			b.patch(int64(old.Address), make([]byte, old.record))
		} else if !n.IsDir() && links != old.Links {
			b.patch(int64(old.Address)+linksOffset, le.AppendUint32(nil, links))
		}
	}
	return gone, b.err
}

func (b *base) erase(e Extent) {
	if e.size > 0 {
		b.erased = append(b.erased, e.span())
	}
}

func (b *base) patch(offset int64, data []byte) {
	for len(data) > 0 && b.err == nil {
		index := offset / BlockSize
		if b.patches[index] == nil {
			var block []byte
			if block, b.err = b.read(index*BlockSize, BlockSize); b.err != nil {
				return
			}
			b.patches[index] = slices.Clone(block)
		}
		n := copy(b.patches[index][offset%BlockSize:], data)
		data, offset = data[n:], offset+int64(n)
	}
}

// finish writes the patched blocks and the table, after the blocks that take the disk to size.
func (b *base) finish(f *os.File, size int64) error {
	if b.err != nil {
		return b.err
	}
	var pieces []layer.Piece
	end := size - b.Size
	for _, index := range slices.Sorted(maps.Keys(b.patches)) {
		block, extent := b.patches[index], layer.Extent{Start: index * BlockSize, End: (index + 1) * BlockSize}
		if layer.IsZero(block) {
			b.erased = append(b.erased, extent)
			continue
		}
		if _, err := f.WriteAt(block, end); err != nil {
			return err
		}
		if last := len(pieces) - 1; last >= 0 && pieces[last].End == extent.Start {
			pieces[last].End = extent.End
		} else {
			pieces = append(pieces, layer.Piece{Extent: extent, Offset: end})
		}
		end += BlockSize
	}
	slices.SortFunc(b.erased, func(x, y layer.Extent) int { return cmp.Compare(x.Start, y.Start) })
	for _, e := range layer.Union(b.erased, nil) {
		pieces = append(pieces, layer.Piece{Extent: e, Offset: layer.Erased})
	}
	if size > b.Size {
		pieces = append(pieces, layer.Piece{Extent: layer.Extent{Start: b.Size, End: size}})
	}
	slices.SortFunc(pieces, func(x, y layer.Piece) int { return cmp.Compare(x.Start, y.Start) })
	return layer.FinishDelta(f, end, b.Size, size, pieces)
}
