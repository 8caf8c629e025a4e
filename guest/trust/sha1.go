package trust

import (
	"encoding/binary"
	"math/bits"
	"slices"
)

const checksumSize = 20

// checksum is the SHA-1 of its parts in a row, from FIPS 180-4. The stores' formats call for it,
// and nothing here relies on its strength. Package crypto/sha1 would link Go's whole FIPS module
// into the agent, whose initialisers would run in every boot, with or without a network.
func checksum(parts ...[]byte) (sum []byte) {
	state := [5]uint32{0x67452301, 0xefcdab89, 0x98badcfe, 0x10325476, 0xc3d2e1f0}
	length := 0
	for _, part := range parts {
		length += len(part)
	}
	padding := make([]byte, 1+(55-length)&63)
	padding[0] = 0x80
	padding = binary.BigEndian.AppendUint64(padding, 8*uint64(length))

	var block [64]byte
	filled := 0
	for _, part := range append(slices.Clip(parts), padding) {
		for len(part) > 0 {
			n := copy(block[filled:], part)
			part, filled = part[n:], (filled+n)%len(block)
			if filled == 0 {
				state = compress(state, &block)
			}
		}
	}
	for _, word := range state {
		sum = binary.BigEndian.AppendUint32(sum, word)
	}
	return sum
}

func compress(state [5]uint32, block *[64]byte) [5]uint32 {
	var words [80]uint32
	for i := range 16 {
		words[i] = binary.BigEndian.Uint32(block[4*i:])
	}
	for i := 16; i < len(words); i++ {
		words[i] = bits.RotateLeft32(words[i-3]^words[i-8]^words[i-14]^words[i-16], 1)
	}
	a, b, c, d, e := state[0], state[1], state[2], state[3], state[4]
	for i, word := range &words {
		var mixed uint32
		switch {
		case i < 20:
			mixed = (b&c | ^b&d) + 0x5a827999
		case i < 40:
			mixed = (b ^ c ^ d) + 0x6ed9eba1
		case i < 60:
			mixed = (b&c | b&d | c&d) + 0x8f1bbcdc
		default:
			mixed = (b ^ c ^ d) + 0xca62c1d6
		}
		a, b, c, d, e = bits.RotateLeft32(a, 5)+mixed+e+word, a, bits.RotateLeft32(b, 30), c, d
	}
	return [5]uint32{state[0] + a, state[1] + b, state[2] + c, state[3] + d, state[4] + e}
}
