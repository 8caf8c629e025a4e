package size

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSizes(t *testing.T) {
	for text, want := range map[string]int64{
		"1": 1, "512M": 512 << 20, "512mb": 512 << 20, "4GiB": 4 << 30, "1.5G": 3 << 29, "1 T": 1 << 40,
		"": 0, "0": 0, "-1M": 0, "1.5": 0, "1e3": 0, "0x10": 0, "InfG": 0, "1i": 0, "1MM": 0, "8192T": 0,
	} {
		size, err := Parse(text)
		require.Equal(t, want, size, text)
		require.Equal(t, want == 0, err != nil, text)
	}
}

func FuzzParseSize(f *testing.F) {
	f.Add("1.5GiB")
	f.Fuzz(func(t *testing.T, text string) {
		if size, err := Parse(text); err == nil {
			again, err := Parse(strconv.FormatInt(size, 10))
			require.NoError(t, err)
			require.Equal(t, size, again)
		}
	})
}
