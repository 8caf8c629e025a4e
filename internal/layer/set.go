package layer

import (
	"maps"
	"math/bits"
	"slices"
)

const chunkBlocks = 2048

// blockSet is a sparse bitmap of blocks. However a guest scatters its writes,
// it takes little more than a bit for each block of the disk.
type blockSet map[int64]*[chunkBlocks / 64]uint64

func (s blockSet) has(offset int64) bool {
	block := offset / BlockSize
	chunk := s[block/chunkBlocks]
	return chunk != nil && chunk[block%chunkBlocks/64]&(1<<(block%64)) != 0
}

func (s blockSet) mark(e Extent, on bool) {
	for block, end := e.Start/BlockSize, e.End/BlockSize; block < end; {
		n := min(64-block%64, end-block)
		mask := ^uint64(0) >> (64 - n) << (block % 64)
		chunk := s[block/chunkBlocks]
		if chunk == nil && on {
			chunk = new([chunkBlocks / 64]uint64)
			s[block/chunkBlocks] = chunk
		}
		if on {
			chunk[block%chunkBlocks/64] |= mask
		} else if chunk != nil {
			chunk[block%chunkBlocks/64] &^= mask
		}
		block += n
	}
}

func (s blockSet) extents() (list []Extent) {
	for _, index := range slices.Sorted(maps.Keys(s)) {
		for i, word := range s[index] {
			for word != 0 {
				first := bits.TrailingZeros64(word)
				n := bits.TrailingZeros64(^(word >> first))
				start := (index*chunkBlocks + int64(i*64+first)) * BlockSize
				list = Append(list, Extent{start, start + int64(n)*BlockSize})
				word &= ^uint64(0) << (first + n)
			}
		}
	}
	return list
}
