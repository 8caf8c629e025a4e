package trust

import (
	"crypto/rand"
	"crypto/sha1"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheChecksumIsSHA1(t *testing.T) {
	data := make([]byte, 300)
	_, _ = rand.Read(data)
	for length := range len(data) {
		want := sha1.Sum(data[:length])
		require.Equal(t, want[:], checksum(data[:length/3], nil, data[length/3:length]), length)
	}
}
