package bench

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPercentilesAreSamplesByNearestRank(t *testing.T) {
	r := Series{Samples: []float64{9, 1, 8, 2, 7, 3, 6, 4, 10, 5}}
	assert.Equal(t, []float64{1, 5, 9, 10}, []float64{r.Percentile(0), r.Percentile(50), r.Percentile(90), r.Percentile(99)})
}

func TestEveryFormatNamesTheClock(t *testing.T) {
	r := &Report{Clock: "a sundial"}
	r.add("boot/cold", "ms", 1.5)
	r.add("boot/cold", "ms", 2.5)
	var table, benchstat strings.Builder
	require.NoError(t, r.WriteTable(&table))
	require.NoError(t, r.WriteBenchstat(&benchstat))
	assert.Regexp(t, `(?s)Clock: a sundial.*boot/cold +1.50 +2.50 +2.50 +ms +2\n`, table.String())
	assert.Regexp(t, `(?s)clock: a sundial.*\nBenchmarkBoot/cold 1 1500000.000 ns/op\n`, benchstat.String())
}

func TestGuestMemoryIsLeftOutOfTheVMMsOwn(t *testing.T) {
	const smaps = "0-1 rw-p\nSize: 8192 kB\nPss: 3072 kB\nAnonymous: 2048 kB\nVmFlags: rd wr nr\n" +
		"1-2 rw-p\nSize: 4096 kB\nPss: 1024 kB\nAnonymous: 512 kB\nVmFlags: rd wr ac\n"
	use, err := parseSmaps(smaps, 8*mib)
	require.NoError(t, err)
	assert.Equal(t, memoryUse{pss: 4, private: 0.5}, use)
	_, err = parseSmaps(smaps, 16*mib)
	assert.ErrorContains(t, err, "guest memory")
}

func TestAFilterThatSelectsNothingIsRefused(t *testing.T) {
	_, err := Run(t.Context(), Options{Only: regexp.MustCompile("bot")})
	assert.ErrorContains(t, err, "matches none")
}
