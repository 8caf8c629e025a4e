package erofs

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// cachedBlocks bounds a Reader's memory. A folder's inodes are neighbours, so few will do.
const cachedBlocks = 256

// ErrCorrupt marks a disk that a [Writer] cannot have made.
var ErrCorrupt = errors.New("the image's disk is damaged; remove the image, and pull or import it again")

// Address is the offset of an inode in its disk. A file keeps its address under a delta,
// and no other file ever takes it.
type Address int64

// Reader reads a disk that a [Writer] made. It is not safe for concurrent use.
type Reader struct {
	// Root is the root folder's address.
	Root Address
	// Size is the length of the disk.
	Size int64

	disk      io.ReaderAt
	metaBlock int64
	inodes    int64
	cache     map[int64][]byte
}

// Inode is a [Node] as a disk has it. It has no Children.
type Inode struct {
	Node
	Address Address
	Links   uint32

	number uint32
	record int64  // its length, with attributes and inline data
	body   Extent // the blocks of a folder or link
	inline int64  // the length of the rest, with which the record ends
}

// Entry is a name in a folder.
type Entry struct {
	Name    string
	Address Address
	IsDir   bool
}

// NewReader reads the superblock of a disk of size bytes.
func NewReader(disk io.ReaderAt, size int64) (*Reader, error) {
	r := &Reader{Size: size, disk: disk, cache: map[int64][]byte{}}
	super, err := r.read(superOffset, 128)
	if err != nil {
		return nil, err
	}
	if le.Uint32(super) != superMagic || int64(le.Uint32(super[36:]))*BlockSize != size {
		return nil, ErrCorrupt
	}
	r.inodes, r.metaBlock = int64(le.Uint64(super[16:])), int64(le.Uint32(super[40:]))
	r.Root = r.address(int64(le.Uint16(super[14:])))
	return r, nil
}

func (r *Reader) address(nid int64) Address { return Address(r.metaBlock*BlockSize + nid*slotSize) }

func (r *Reader) nid(a Address) int64 { return (int64(a) - r.metaBlock*BlockSize) / slotSize }

// read returns bytes that the caller must not change.
func (r *Reader) read(offset, n int64) ([]byte, error) {
	if offset < 0 || n < 0 || n > r.Size-offset {
		return nil, ErrCorrupt
	}
	index, within := offset/BlockSize, offset%BlockSize
	if n == 0 {
		return nil, nil
	}
	if within+n > BlockSize {
		data := make([]byte, n)
		_, err := r.disk.ReadAt(data, offset)
		return data, err
	}
	block := r.cache[index]
	if block == nil {
		block = make([]byte, BlockSize)
		if _, err := r.disk.ReadAt(block, index*BlockSize); err != nil {
			return nil, err
		}
		if len(r.cache) == cachedBlocks {
			clear(r.cache)
		}
		r.cache[index] = block
	}
	return block[within : within+n], nil
}

// Inode reads the inode at a.
func (r *Reader) Inode(a Address) (*Inode, error) {
	b, err := r.read(int64(a), inodeSize)
	if err != nil {
		return nil, err
	}
	format, size, union := le.Uint16(b), int64(le.Uint64(b[8:])), le.Uint32(b[16:])
	if format&^formatInline != formatExtended || size < 0 || size > r.Size {
		return nil, ErrCorrupt
	}
	in := &Inode{Address: a, Links: le.Uint32(b[44:]), number: le.Uint32(b[20:]), record: inodeSize}
	in.Mode, in.UID, in.GID = uint32(le.Uint16(b[4:])), le.Uint32(b[24:]), le.Uint32(b[28:])
	in.Mtime = time.Unix(int64(le.Uint64(b[32:])), int64(le.Uint32(b[40:])))
	if count := int64(le.Uint16(b[2:])); count > 0 {
		area, err := r.read(int64(a)+inodeSize+xattrHeaderSize, 4*(count-1))
		if err != nil {
			return nil, err
		}
		if in.Xattrs, err = parseXattrs(area); err != nil {
			return nil, err
		}
		in.record += xattrHeaderSize + int64(len(area))
	}

	switch in.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		in.Data = Extent{size: size, block: union}
	case unix.S_IFCHR, unix.S_IFBLK:
		in.Major, in.Minor = union>>8&maxMajor, union&0xff|union>>12&^0xff // new_decode_dev
	case unix.S_IFDIR, unix.S_IFLNK:
		if format&formatInline != 0 {
			in.inline = size % BlockSize
		}
		in.body = Extent{size: size - in.inline, block: union}
		in.record += in.inline
	}
	if in.Data.span().End > r.Size || in.body.span().End > r.Size || in.IsSymlink() && size > MaxTarget {
		return nil, ErrCorrupt
	}
	if in.IsSymlink() {
		err = r.eachBlock(in, func(block []byte) error {
			in.Target += string(block)
			return nil
		})
	}
	if err == nil && in.Check() != nil {
		err = ErrCorrupt
	}
	return in, err
}

// eachBlock visits the body of a folder or a link.
func (r *Reader) eachBlock(in *Inode, visit func([]byte) error) error {
	for done := int64(0); done < in.body.size+in.inline; done += BlockSize {
		offset, n := in.body.span().Start+done, min(in.body.size-done, BlockSize)
		if n <= 0 {
			offset, n = int64(in.Address)+in.record-in.inline, in.inline
		}
		block, err := r.read(offset, n)
		if err != nil {
			return err
		}
		if err := visit(block); err != nil {
			return err
		}
	}
	return nil
}

// List returns a folder's entries in order of name, without the dots.
func (r *Reader) List(dir *Inode) (entries []Entry, err error) {
	if !dir.IsDir() {
		return nil, ErrCorrupt
	}
	err = r.eachBlock(dir, func(block []byte) error {
		if len(block) < direntSize {
			return ErrCorrupt
		}
		table := int(le.Uint16(block[8:]))
		if table == 0 || table%direntSize != 0 || table > len(block) {
			return ErrCorrupt
		}
		block = bytes.TrimRight(block, "\x00")
		for i, start := 0, table; i < table; i += direntSize {
			end := len(block)
			if next := i + direntSize; next < table && table <= end {
				end = int(le.Uint16(block[next+8:]))
			}
			if end <= start || end > len(block) {
				return ErrCorrupt
			}
			e := Entry{string(block[start:end]), r.address(int64(le.Uint64(block[i:]))), block[i+10] == fileType(unix.S_IFDIR)}
			start = end
			if e.Name == "." || e.Name == ".." {
				continue
			}
			if CheckName(e.Name) != nil || len(entries) > 0 && entries[len(entries)-1].Name >= e.Name {
				return ErrCorrupt
			}
			entries = append(entries, e)
		}
		return nil
	})
	return entries, err
}

// Find looks name up in what List returned.
func Find(entries []Entry, name string) (Entry, bool) {
	i, found := slices.BinarySearchFunc(entries, name, func(e Entry, name string) int { return strings.Compare(e.Name, name) })
	if !found {
		return Entry{}, false
	}
	return entries[i], true
}

// Content returns a regular file's data.
func (r *Reader) Content(in *Inode) *io.SectionReader {
	return io.NewSectionReader(r.disk, in.Data.span().Start, in.Data.size)
}

// xattrPrefixes undoes splitXattr.
var xattrPrefixes = [...]string{1: "user.", 2: "system.posix_acl_access", 3: "system.posix_acl_default", 4: "trusted.", 6: "security."}

func parseXattrs(area []byte) (xattrs []Xattr, err error) {
	for len(area) > 0 {
		index, value := int(area[1]), xattrEntrySize+int(area[0])
		end := value + int(le.Uint16(area[2:]))
		if end > len(area) || index >= len(xattrPrefixes) {
			return nil, fmt.Errorf("attributes: %w", ErrCorrupt)
		}
		xattrs = append(xattrs, Xattr{xattrPrefixes[index] + string(area[xattrEntrySize:value]), string(area[value:end])})
		area = area[roundUp(int64(end), 4):]
	}
	return xattrs, nil
}
