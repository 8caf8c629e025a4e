package driver

import (
	"math/rand/v2"
	"slices"

	"pgregory.net/rapid"
)

// Noise returns n bytes that depend only on seed.
func Noise(seed, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(b) // it cannot fail
	return b
}

// Sizes draws from one to most sizes, some perhaps zero, that add up to n.
func Sizes(t *rapid.T, n, most int) (sizes []int) {
	cuts := rapid.SliceOfN(rapid.IntRange(0, n), 0, most-1).Draw(t, "cuts")
	slices.Sort(cuts)
	last := 0
	for _, cut := range append(cuts, n) {
		sizes, last = append(sizes, cut-last), cut
	}
	return sizes
}

// Split draws a way to cut data into at most the given number of pieces.
func Split(t *rapid.T, data []byte, most int) (pieces [][]byte) {
	for _, n := range Sizes(t, len(data), most) {
		pieces, data = append(pieces, data[:n]), data[n:]
	}
	return pieces
}

// RingFeatures draws the ring features for a driver to decline.
func RingFeatures(t *rapid.T) uint64 {
	return rapid.SampledFrom([]uint64{0, FeatureEventIdx, FeatureIndirect, FeatureEventIdx | FeatureIndirect}).Draw(t, "declined")
}
