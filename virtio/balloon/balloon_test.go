package balloon_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/bulkhead-vm/bulkhead/virtio"
	"github.com/bulkhead-vm/bulkhead/virtio/balloon"
	"github.com/bulkhead-vm/bulkhead/virtio/internal/driver"
)

const (
	reporting = 2
	// capacity is PAGE_REPORTING_CAPACITY, the most stretches that Linux reports at once.
	capacity = 32
)

// Linux's balloon driver declines indirect descriptors.
var linux = driver.Options{Decline: driver.FeatureIndirect}

func TestTheGuestIsNeverAskedForPages(t *testing.T) {
	d := driver.Boot(t, balloon.New(nil), linux)
	require.EqualValues(t, 5, d.Get(driver.RegDeviceID))
	require.EqualValues(t, 1<<5, d.Features&0xffffff)
	require.Zero(t, d.Get(driver.RegConfig), "num_pages")
}

func TestReportedPagesAreReleasedBeforeTheGuestMayReuseThem(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var d *driver.Driver
		var released []int
		release := func(free []byte) {
			require.Zero(t, d.Queues[reporting].UsedIndex())
			released = append(released, len(free))
			free[0] = 1
		}
		d = driver.Boot(t, balloon.New(release), linux)
		if rapid.Bool().Draw(t, "restored") {
			d.Migrate(balloon.New(release))
		}
		n := rapid.SampledFrom([]int{1, 7, capacity}).Draw(t, "stretches")
		sizes := rapid.SliceOfN(rapid.SampledFrom([]int{4096, 16384}), n, n).Draw(t, "sizes")
		r := d.Queues[reporting].Do(driver.Request{Write: sizes})
		require.Equal(t, sizes, released)
		for _, size := range sizes {
			require.EqualValues(t, 1, r.Data[0], "release gets the guest's own memory")
			r.Data = r.Data[size:]
		}
	})
}

func TestNothingElseIsReleased(t *testing.T) {
	d := driver.Boot(t, balloon.New(func([]byte) { t.Error("memory was released") }), linux)
	d.Queues[0].Do(driver.Request{Write: []int{4096}})
	d.Queues[1].Do(driver.Request{Write: []int{4096}})
	q := d.Queues[reporting]
	q.Do(driver.Request{Read: [][]byte{make([]byte, 4096)}})

	d.Table(q.Desc, driver.Descriptor{Addr: driver.LowSize - 4096, Len: 8192, Flags: driver.Write})
	q.Publish(0)
	q.Kick()
	d.RequireFailure(virtio.ErrOutOfRange)
}

func FuzzDevice(f *testing.F) {
	f.Add(driver.Seed(reporting, nil, 4096))
	f.Add(slices.Concat(driver.Seed(0, []byte{1, 0, 0, 0}, 0), driver.SeedPoke(reporting, 4096+2, 1)))
	f.Fuzz(func(t *testing.T, script []byte) {
		release := func(free []byte) { clear(free[:min(len(free), 1<<16)]) }
		driver.Boot(t, balloon.New(release), driver.Options{}).Play(script)
	})
}
