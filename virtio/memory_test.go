package virtio_test

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/bulkhead-vm/bulkhead/virtio"
	"github.com/bulkhead-vm/bulkhead/virtio/internal/driver"
)

func TestMemoryGivesOnlyWhatLiesInOneRegion(t *testing.T) {
	ram := driver.Noise(1, 200)
	mem := virtio.NewMemory(virtio.Region{Addr: 100, Data: ram[:100]}, virtio.Region{Addr: 1 << 32, Data: ram[100:]})

	b, err := mem.Slice(1<<32+10, 90)
	require.NoError(t, err)
	require.Equal(t, ram[110:], b)
	b, err = mem.Slice(100, 10)
	require.NoError(t, err)
	require.Equal(t, 10, cap(b))

	for addr, n := range map[virtio.Addr]uint32{
		99: 2, 199: 2, 201: 0, 150: math.MaxUint32, 1<<32 - 1: 2, math.MaxUint64: 102,
	} {
		_, err := mem.Slice(addr, n)
		require.ErrorIs(t, err, virtio.ErrOutOfRange, "%d bytes at %#x", n, addr)
	}
}

func TestBuffersBehaveAsOneSliceHoweverTheyAreSplit(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		store := driver.Noise(1, rapid.IntRange(0, 60).Draw(t, "size"))
		want := slices.Clone(store)
		b, model := virtio.Buffers(driver.Split(t, store, 8)), want
		count := rapid.IntRange(0, 20)
		t.Repeat(map[string]func(*rapid.T){
			"take": func(t *rapid.T) {
				p := make([]byte, count.Draw(t, "n"))
				n := min(len(p), len(model))
				require.Equal(t, n == len(p), b.Take(p))
				require.Equal(t, string(model[:n]), string(p[:n]))
				model = model[n:]
			},
			"put": func(t *rapid.T) {
				p := driver.Noise(2, count.Draw(t, "n"))
				require.Equal(t, len(p) <= len(model), b.Put(p))
				model = model[copy(model, p):]
			},
			"skip": func(t *rapid.T) {
				n := count.Draw(t, "n")
				b.Skip(n)
				model = model[min(n, len(model)):]
			},
			"truncate": func(t *rapid.T) {
				n := rapid.IntRange(0, 70).Draw(t, "n")
				b.Truncate(n)
				model = model[:min(n, len(model))]
			},
			"": func(t *rapid.T) {
				require.Equal(t, len(model), b.Len())
				require.Equal(t, string(model), string(join(b)))
				require.Equal(t, want, store)
			},
		})
	})
}
