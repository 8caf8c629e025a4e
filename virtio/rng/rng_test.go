package rng_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/bulkhead-vm/bulkhead/virtio/internal/driver"
	"github.com/bulkhead-vm/bulkhead/virtio/rng"
)

func TestBuffersAreFilledWithFreshBytesUpToALimit(t *testing.T) {
	seen := map[string]bool{string(make([]byte, 16)): true}
	rapid.Check(t, func(t *rapid.T) {
		d := driver.Boot(t, rng.New(), driver.Options{Decline: driver.RingFeatures(t)})
		require.EqualValues(t, 4, d.Get(driver.RegDeviceID))
		n := rapid.IntRange(0, 1000).Draw(t, "size")
		r := d.Queues[0].Do(driver.Request{Write: driver.Sizes(t, n, 4)})
		require.Equal(t, min(n, 256), r.Len)
		require.Equal(t, string(make([]byte, n-r.Len)), string(r.Data[r.Len:]))
		for i := 0; i+16 <= r.Len; i += 16 {
			block := string(r.Data[i : i+16])
			require.False(t, seen[block])
			seen[block] = true
		}
	})
}

func TestCopiesOfAGuestDrawDifferentBytes(t *testing.T) {
	var drawn [2][]byte
	for i := range drawn {
		d := driver.Boot(t, rng.New(), driver.Options{})
		d.Queues[0].Add(driver.Request{Write: []int{32}})
		d.Migrate(rng.New())
		d.Settle()
		drawn[i] = d.Queues[0].TakeAll()[0].Data
	}
	require.NotEqual(t, drawn[0], drawn[1])
}

func FuzzDevice(f *testing.F) {
	f.Add(driver.Seed(0, nil, 64))
	f.Add(driver.Seed(0, []byte("unwanted"), 0))
	f.Fuzz(func(t *testing.T, script []byte) {
		driver.Boot(t, rng.New(), driver.Options{}).Play(script)
	})
}
