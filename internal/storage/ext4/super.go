package ext4

import "encoding/binary"

const (
	compatHasJournal   = 0x004
	compatExtAttr      = 0x008
	compatDirIndex     = 0x020
	compatSparseSuper2 = 0x200

	incompatFiletype = 0x002
	incompatExtents  = 0x040
	incompatFlexBG   = 0x200

	roCompatSparseSuper = 0x01
	roCompatLargeFile   = 0x02
	roCompatHugeFile    = 0x08
	roCompatGDTCsum     = 0x10 // allows uninitialised groups
	roCompatDirNlink    = 0x20
	roCompatExtraIsize  = 0x40

	defmXattrUser = 0x4
	defmACL       = 0x8

	// Without this option each mount starts a thread that builds every group's
	// block bitmap in memory, even when no inode table needs zeroing.
	mountOptions = "no_prefetch_block_bitmaps"
)

// superblock returns the block that holds group's struct ext4_super_block.
func (v *volume) superblock(group uint32) []byte {
	block := make([]byte, blockSize)
	s := block
	if group == 0 {
		s = block[1024:]
	}
	var used uint32
	for g := range v.groups {
		used += v.usedBlocks(g)
	}
	inodes := v.groups * v.inodesPerGroup
	compat := uint32(compatExtAttr | compatDirIndex | compatSparseSuper2)
	if v.opts.Journal {
		compat |= compatHasJournal
		le.PutUint32(s[0xe0:], journalInode)
		// s_jnl_blocks is a spare copy of the journal's i_block and size.
		s[0xfd] = 1
		putExtent(s[0x10c:], v.journalBlock(), v.journalBlocks)
		le.PutUint32(s[0x10c+16*4:], v.journalBlocks*blockSize)
	}
	le.PutUint32(s[0x00:], inodes)
	le.PutUint32(s[0x04:], v.blocks)
	le.PutUint32(s[0x0c:], v.blocks-used)
	le.PutUint32(s[0x10:], inodes-v.usedInodes())
	le.PutUint32(s[0x18:], 2) // s_log_block_size
	le.PutUint32(s[0x1c:], 2) // s_log_cluster_size
	le.PutUint32(s[0x20:], blocksPerGroup)
	le.PutUint32(s[0x24:], blocksPerGroup) // s_clusters_per_group
	le.PutUint32(s[0x28:], v.inodesPerGroup)
	le.PutUint32(s[0x30:], uint32(v.now)) // s_wtime
	le.PutUint16(s[0x36:], 0xffff)        // s_max_mnt_count: never ask for a check
	le.PutUint16(s[0x38:], 0xef53)        // s_magic
	le.PutUint16(s[0x3a:], 1)             // EXT4_VALID_FS
	le.PutUint16(s[0x3c:], 2)             // EXT4_ERRORS_RO
	le.PutUint32(s[0x40:], uint32(v.now)) // s_lastcheck
	le.PutUint32(s[0x4c:], 1)             // EXT4_DYNAMIC_REV
	le.PutUint32(s[0x54:], firstInode)
	le.PutUint16(s[0x58:], inodeSize)
	le.PutUint16(s[0x5a:], uint16(group))
	le.PutUint32(s[0x5c:], compat)
	le.PutUint32(s[0x60:], incompatFiletype|incompatExtents|incompatFlexBG)
	le.PutUint32(s[0x64:], roCompatSparseSuper|roCompatLargeFile|roCompatHugeFile|
		roCompatGDTCsum|roCompatDirNlink|roCompatExtraIsize)
	copy(s[0x68:], v.uuid[:])
	copy(s[0xec:], v.hashSeed[:])
	s[0xfc] = 1 // DX_HASH_HALF_MD4
	le.PutUint32(s[0x100:], defmXattrUser|defmACL)
	le.PutUint32(s[0x108:], uint32(v.now)) // s_mkfs_time
	le.PutUint16(s[0x15c:], extraInodeSize)
	le.PutUint16(s[0x15e:], extraInodeSize)
	le.PutUint32(s[0x160:], 2) // EXT2_FLAGS_UNSIGNED_HASH
	s[0x174] = 4               // s_log_groups_per_flex
	copy(s[0x200:], mountOptions)
	// s_overhead_clusters: if it is not what the kernel works out, the mount
	// pays for one more synchronous write.
	le.PutUint32(s[0x248:], used-v.dirs)
	le.PutUint32(s[0x24c:], v.backupGroup)
	return block
}

// journalSuperblock returns the first block of an empty journal, if there is one.
func (v *volume) journalSuperblock() []byte {
	if !v.opts.Journal {
		return nil
	}
	b, be := make([]byte, blockSize), binary.BigEndian
	be.PutUint32(b[0x00:], 0xc03b3998) // JBD2_MAGIC_NUMBER
	be.PutUint32(b[0x04:], 4)          // JBD2_SUPERBLOCK_V2
	be.PutUint32(b[0x0c:], blockSize)
	be.PutUint32(b[0x10:], v.journalBlocks)
	be.PutUint32(b[0x14:], 1) // s_first
	be.PutUint32(b[0x18:], 1) // s_sequence
	copy(b[0x30:], v.uuid[:])
	be.PutUint32(b[0x40:], 1) // s_nr_users
	return b
}
