package netfilter

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestIntervalsHoldExactlyTheRangesAndNeverOverlap(t *testing.T) {
	prefix := netip.MustParsePrefix("192.0.2.0/24")
	rapid.Check(t, func(t *rapid.T) {
		ranges := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) Range {
			first := rapid.Uint16Range(0, 30).Draw(t, "first")
			return Range{prefix, TCP, first, rapid.Uint16Range(first, 30).Draw(t, "last")}
		}), 0, 8).Draw(t, "ranges")
		intervals, err := intervalsOf([]Layer{{Ranges: ranges}})
		require.NoError(t, err)
		for port := range uint16(32) {
			require.Equal(t,
				slices.ContainsFunc(ranges, func(r Range) bool { return r.FirstPort <= port && port <= r.LastPort }),
				slices.ContainsFunc(intervals, func(i interval) bool { return i.first <= port && port <= i.last }))
		}
		var previous []byte
		for _, i := range intervals {
			for _, e := range i.elements() {
				require.Negative(t, bytes.Compare(previous, e.Key))
				previous = e.Key
			}
		}
	})
}

func TestBadLayersAreRefused(t *testing.T) {
	prefix := netip.MustParsePrefix("192.0.2.0/24")
	for name, layers := range map[string][]Layer{
		"no prefix":       {{Ranges: []Range{{Protocol: TCP}}}},
		"IPv6":            {{Ranges: []Range{{netip.MustParsePrefix("2001:db8::/32"), TCP, 1, 2}}}},
		"no protocol":     {{Ranges: []Range{{prefix, 0, 1, 2}}}},
		"ports backwards": {{Ranges: []Range{{prefix, UDP, 2, 1}}}},
		"too many layers": make([]Layer, MaxLayers+1),
		"too many ranges": {{Ranges: slices.Repeat([]Range{{prefix, TCP, 1, 2}}, MaxRanges+1)}},
	} {
		_, err := intervalsOf(layers)
		require.Error(t, err, name)
	}
}
