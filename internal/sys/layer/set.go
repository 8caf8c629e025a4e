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

// run says whether s has the block at offset, and for how many bytes that stays so, up to most.
func (s blockSet) run(offset int64, most int) (has bool, n int) {
	for block := offset / BlockSize; n < most; {
		var word uint64
		if chunk := s[block/chunkBlocks]; chunk != nil {
			word = chunk[block%chunkBlocks/64] >> (block % 64)
		}
		if n == 0 {
			has = word&1 != 0
		}
		if has {
			word = ^word
		}
		left := 64 - int(block%64)
		same := min(bits.TrailingZeros64(word), left)
		n, block = n+same*BlockSize, block+int64(same)
		if same < left {
			break
		}
	}
	return has, min(n, most)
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
