package ext4

const (
	blockSize      = 4096
	blocksPerGroup = 8 * blockSize // one block of bitmap
	inodeSize      = 256
	inodesPerBlock = blockSize / inodeSize
	descriptorSize = 32 // MaxSize needs no 64-bit block numbers

	// An inode for each 8 KiB is twice what mke2fs gives, for 3% of the disk.
	// Trees of packages are mostly files of one block.
	blocksPerInode = 2
	// A last group shorter than this is left out: its tables would fill it.
	minGroupBlocks = 1280

	bgInodeUninit = 0x1
	bgBlockUninit = 0x2
	bgInodeZeroed = 0x4
)

// geometry says where everything lies. Each group starts with its own bitmaps
// and inode table, because the kernel can then work out an untouched group's
// block bitmap and none need be written. Group 0 goes on with the folders and
// the journal.
type geometry struct {
	blocks           uint32
	groups           uint32
	inodesPerGroup   uint32
	descriptorBlocks uint32
	backupGroup      uint32 // has a spare superblock; 0 if none does
	dirs             uint32 // with the root and lost+found; each has one block
	journalBlocks    uint32
}

func newGeometry(size int64, opts Options) geometry {
	g := geometry{blocks: uint32(size / blockSize), dirs: 2 + uint32(len(opts.Dirs))}
	if tail := g.blocks % blocksPerGroup; tail < minGroupBlocks {
		g.blocks -= tail
	}
	g.groups = divideUp(g.blocks, blocksPerGroup)
	g.inodesPerGroup = divideUp(g.blocks/blocksPerInode, g.groups*inodesPerBlock) * inodesPerBlock
	g.descriptorBlocks = divideUp(g.groups*descriptorSize, blockSize)
	if opts.Journal {
		// From jbd2's least, 4 MiB, to 64 MiB, which group 0 can hold.
		g.journalBlocks = min(max(g.blocks/64, 1024), 16384)
		if g.groups > 1 {
			g.backupGroup = 1
		}
	}
	return g
}

func divideUp(n, d uint32) uint32 { return (n + d - 1) / d }

func (g geometry) groupBlocks(group uint32) uint32 {
	return min(g.blocks-group*blocksPerGroup, blocksPerGroup)
}

// superBlocks counts a group's superblock and descriptors.
func (g geometry) superBlocks(group uint32) uint32 {
	if group == 0 || group == g.backupGroup {
		return 1 + g.descriptorBlocks
	}
	return 0
}

// usedBlocks counts the blocks in use, which are the first in their group.
func (g geometry) usedBlocks(group uint32) uint32 {
	if group == 0 {
		return g.journalBlock() + g.journalBlocks
	}
	return g.tableBlocks(group)
}

func (g geometry) tableBlocks(group uint32) uint32 {
	return g.superBlocks(group) + 2 + g.inodesPerGroup/inodesPerBlock
}

func (g geometry) blockBitmapBlock(group uint32) uint32 {
	return group*blocksPerGroup + g.superBlocks(group)
}

func (g geometry) firstDirBlock() uint32 { return g.tableBlocks(0) }
func (g geometry) journalBlock() uint32  { return g.firstDirBlock() + g.dirs }

// usedInodes counts the reserved inodes, the root among them, and the other folders.
func (g geometry) usedInodes() uint32 { return firstInode - 1 + g.dirs - 1 }

// descriptors returns the blocks of struct ext4_group_desc.
func (v *volume) descriptors() []byte {
	table := make([]byte, v.descriptorBlocks*blockSize)
	seed := crc16(0xffff, v.uuid[:])
	for group := range v.groups {
		d := table[group*descriptorSize:][:descriptorSize]
		freeInodes, flags := v.inodesPerGroup, uint16(bgInodeZeroed)
		switch group {
		case 0:
			freeInodes -= v.usedInodes()
			le.PutUint16(d[0x10:], uint16(v.dirs))
		case v.groups - 1:
			flags |= bgInodeUninit // e2fsck wants the last block bitmap written
		default:
			flags |= bgInodeUninit | bgBlockUninit
		}
		bitmap := v.blockBitmapBlock(group)
		le.PutUint32(d[0x00:], bitmap)
		le.PutUint32(d[0x04:], bitmap+1) // inode bitmap
		le.PutUint32(d[0x08:], bitmap+2) // inode table
		le.PutUint16(d[0x0c:], uint16(v.groupBlocks(group)-v.usedBlocks(group)))
		le.PutUint16(d[0x0e:], uint16(freeInodes))
		le.PutUint16(d[0x12:], flags)
		le.PutUint16(d[0x1c:], uint16(freeInodes)) // bg_itable_unused
		var number [4]byte
		le.PutUint32(number[:], group)
		le.PutUint16(d[0x1e:], crc16(crc16(seed, number[:]), d[:0x1e]))
	}
	return table
}

func (g geometry) blockBitmap(group uint32) []byte {
	return bitmap(g.usedBlocks(group), g.groupBlocks(group))
}

func (g geometry) inodeBitmap() []byte { return bitmap(g.usedInodes(), g.inodesPerGroup) }

// bitmap returns a block whose only clear bits are those from used up to total.
func bitmap(used, total uint32) []byte {
	b := make([]byte, blockSize)
	for i := range uint32(blockSize) {
		first := i * 8
		if used > first {
			b[i] |= 0xff >> (8 - min(used-first, 8))
		}
		if total < first+8 {
			b[i] |= 0xff << (max(total, first) - first)
		}
	}
	return b
}

// crc16 is the CRC of lib/crc16.c, with the reflected polynomial 0xa001.
func crc16(crc uint16, data []byte) uint16 {
	for _, b := range data {
		crc ^= uint16(b)
		for range 8 {
			crc = crc>>1 ^ 0xa001&-(crc&1)
		}
	}
	return crc
}
