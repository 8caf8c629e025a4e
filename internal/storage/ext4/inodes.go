package ext4

import (
	"io/fs"

	"golang.org/x/sys/unix"
)

const (
	rootInode    = 2
	journalInode = 8
	firstInode   = 11 // lost+found; the folders of Options.Dirs follow it

	extraInodeSize = 32
	extentsFlag    = 0x80000
	fileTypeDir    = 2
)

// inodeTable returns the blocks of group 0's inode table that are in use.
func (v *volume) inodeTable() []byte {
	table := make([]byte, divideUp(v.usedInodes(), inodesPerBlock)*blockSize)
	put := func(number uint32, mode uint16, links, block, blocks uint32) {
		b := table[(number-1)*inodeSize:]
		le.PutUint16(b[0x00:], mode)
		le.PutUint32(b[0x04:], blocks*blockSize)
		for _, offset := range []int{0x08, 0x0c, 0x10, 0x90} { // atime, ctime, mtime, crtime
			le.PutUint32(b[offset:], uint32(v.now))
		}
		for _, offset := range []int{0x84, 0x88, 0x8c, 0x94} { // their epochs, from 2038 on
			le.PutUint32(b[offset:], uint32((v.now-int64(int32(v.now)))>>32)&3)
		}
		le.PutUint16(b[0x1a:], uint16(links))
		le.PutUint32(b[0x1c:], blocks*(blockSize/512))
		le.PutUint32(b[0x20:], extentsFlag)
		putExtent(b[0x28:], block, blocks)
		le.PutUint16(b[0x80:], extraInodeSize)
	}
	put(rootInode, unix.S_IFDIR|rootMode(v.opts.RootMode), v.dirs+1, v.firstDirBlock(), 1)
	put(firstInode, unix.S_IFDIR|0o700, 2, v.firstDirBlock()+1, 1)
	for i := range uint32(len(v.opts.Dirs)) {
		put(firstInode+1+i, unix.S_IFDIR|0o755, 2, v.firstDirBlock()+2+i, 1)
	}
	if v.opts.Journal {
		put(journalInode, unix.S_IFREG|0o600, 1, v.journalBlock(), v.journalBlocks)
	}
	return table
}

func rootMode(m fs.FileMode) uint16 {
	if m == 0 {
		return 0o755
	}
	mode := uint16(m.Perm())
	if m&fs.ModeSetgid != 0 {
		mode |= unix.S_ISGID
	}
	if m&fs.ModeSticky != 0 {
		mode |= unix.S_ISVTX
	}
	return mode
}

// putExtent fills an i_block with a tree of one extent (fs/ext4/ext4_extents.h).
func putExtent(b []byte, block, blocks uint32) {
	le.PutUint16(b[0:], 0xf30a) // EXT4_EXT_MAGIC
	le.PutUint16(b[2:], 1)      // eh_entries
	le.PutUint16(b[4:], 4)      // eh_max
	le.PutUint16(b[16:], uint16(blocks))
	le.PutUint32(b[20:], block)
}

type dirent struct {
	inode uint32
	name  string
}

// dirBlocks returns the root's block and then one for each folder in it.
func (v *volume) dirBlocks() []byte {
	blocks := make([]byte, v.dirs*blockSize)
	root := []dirent{{rootInode, "."}, {rootInode, ".."}}
	for i, name := range append([]string{lostAndFound}, v.opts.Dirs...) {
		inode := firstInode + uint32(i)
		root = append(root, dirent{inode, name})
		putDir(blocks[(i+1)*blockSize:][:blockSize], []dirent{{inode, "."}, {rootInode, ".."}})
	}
	putDir(blocks[:blockSize], root)
	return blocks
}

// putDir fills b with struct ext4_dir_entry_2 records. The last takes what is left.
func putDir(b []byte, entries []dirent) {
	for i, e := range entries {
		length := (8 + len(e.name) + 3) &^ 3
		if i == len(entries)-1 {
			length = len(b)
		}
		le.PutUint32(b[0:], e.inode)
		le.PutUint16(b[4:], uint16(length))
		b[6], b[7] = byte(len(e.name)), fileTypeDir
		copy(b[8:], e.name)
		b = b[length:]
	}
}
