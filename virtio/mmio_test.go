package virtio_test

import (
	"errors"
	"math"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/virtio"
	"github.com/bulkhead-vm/bulkhead/virtio/internal/driver"
)

func TestProbingFindsTheDevice(t *testing.T) {
	d := driver.New(t, &echo{})
	require.EqualValues(t, 0x74726976, d.Get(driver.RegMagic))
	require.EqualValues(t, 2, d.Get(driver.RegVersion))
	require.EqualValues(t, 42, d.Get(driver.RegDeviceID))
	require.EqualValues(t, math.MaxUint32, d.Get(driver.RegSHMLen), "it has no shared memory")
	require.EqualValues(t, 1|driver.FeatureVersion1|driver.FeatureEventIdx|driver.FeatureIndirect, d.Offered())
	d.Set(driver.RegDeviceFeaturesSel, 2)
	require.Zero(t, d.Get(driver.RegDeviceFeatures))

	for queue, size := range map[uint32]uint32{0: echoSize, 1: 2, 2: 0, math.MaxUint32: 0} {
		d.Set(driver.RegQueueSel, queue)
		require.Equal(t, size, d.Get(driver.RegQueueNumMax))
		require.Zero(t, d.Get(driver.RegQueueReady))
	}
}

func TestConfigurationIsReadAtAnyWidthAndNeverWritten(t *testing.T) {
	d := driver.New(t, &echo{})
	d.Set(driver.RegConfig, 0xffffffff)
	for offset, want := range map[uint64][]byte{
		0: {1}, 1: {2, 3}, 4: {5, 6, 0, 0}, 6: {0}, math.MaxUint64 - driver.RegConfig: {0, 0},
	} {
		got := slices.Repeat([]byte{0xff}, len(want))
		d.Transport.Read(driver.RegConfig+offset, got)
		require.Equal(t, want, got)
	}
}

func TestWritesToMemoryAreReportedOnceTheyAreDone(t *testing.T) {
	d := driver.Boot(t, &echo{}, driver.Options{})
	var reported [][]byte
	d.Memory.Written = func(part []byte) { reported = append(reported, slices.Clone(part)) }
	requireEcho(d)
	require.Contains(t, reported, []byte("hello"))
	require.True(t, slices.ContainsFunc(reported, func(ring []byte) bool { return len(ring) == 6+8*echoSize && ring[2] == 1 }), "the used ring, with its index")
}

func TestRegistersIgnoreOtherWidths(t *testing.T) {
	d := driver.Boot(t, &echo{}, driver.Options{})
	for _, width := range []int{0, 1, 2, 8} {
		got := slices.Repeat([]byte{0xff}, width)
		d.Transport.Read(driver.RegMagic, got)
		require.Equal(t, make([]byte, width), got)
		d.Transport.Write(driver.RegStatus, make([]byte, width))
	}
	requireEcho(d)
}

func TestOnlyOfferedFeaturesOfVersionOneAreAgreed(t *testing.T) {
	d := driver.New(t, &echo{})
	require.True(t, d.Negotiate(driver.FeatureVersion1))
	require.False(t, d.Negotiate(driver.FeatureVersion1|2))
	require.False(t, d.Negotiate(driver.FeatureEventIdx))
	d.Ready()
	d.RequireFailure(virtio.ErrMalformed)
}

func TestABadQueueFailsTheDeviceAsItStarts(t *testing.T) {
	for name, c := range map[string]struct {
		register uint64
		value    uint32
		cause    error
	}{
		"no size":            {driver.RegQueueNum, 0, virtio.ErrMalformed},
		"odd size":           {driver.RegQueueNum, 3, virtio.ErrMalformed},
		"large size":         {driver.RegQueueNum, 2 * echoSize, virtio.ErrMalformed},
		"misaligned table":   {driver.RegQueueDesc, 8, virtio.ErrMalformed},
		"misaligned avail":   {driver.RegQueueDriver, 1, virtio.ErrMalformed},
		"misaligned used":    {driver.RegQueueDevice, 2, virtio.ErrMalformed},
		"table past the end": {driver.RegQueueDesc, driver.LowSize - 16, virtio.ErrOutOfRange},
		"avail event cut":    {driver.RegQueueDriver, driver.LowSize - 4 - 2*echoSize, virtio.ErrOutOfRange},
		"used event cut":     {driver.RegQueueDevice, driver.LowSize - 4 - 8*echoSize, virtio.ErrOutOfRange},
	} {
		t.Run(name, func(t *testing.T) {
			d := driver.New(t, &echo{})
			d.Prepare(driver.Options{})
			d.Set(driver.RegQueueSel, 0)
			d.Set(c.register, c.value)
			d.Ready()
			d.RequireFailure(c.cause)
		})
	}
}

func TestARunningDeviceCannotBeReconfigured(t *testing.T) {
	d := driver.Boot(t, &echo{}, driver.Options{})
	d.Set(driver.RegQueueSel, 0)
	before := d.Transport.Save()
	for _, register := range []uint64{driver.RegDriverFeatures, driver.RegQueueNum, driver.RegQueueDesc, driver.RegQueueNotify} {
		d.Set(register, 0x1230)
	}
	d.Set(driver.RegStatus, driver.StatusNeedsReset)
	require.Equal(t, before, d.Transport.Save())
	requireEcho(d)
}

func TestChainsWaitUntilTheDriverIsReady(t *testing.T) {
	e := &echo{}
	d := driver.New(t, e)
	d.Prepare(driver.Options{})
	d.Queues[0].Add(ping("x"))
	d.Queues[0].Kick()
	d.Settle()
	require.Zero(t, e.served)
	d.Ready()
	d.Settle()
	require.Len(t, d.Queues[0].TakeAll(), 1)
}

func TestAQueueThatIsNoLongerReadyIsLeftAlone(t *testing.T) {
	d := driver.Boot(t, &echo{}, driver.Options{})
	d.Set(driver.RegQueueSel, 1)
	d.Set(driver.RegQueueReady, 0)
	require.Zero(t, d.Get(driver.RegQueueReady))
	d.Queues[1].Add(ping("x"))
	d.Queues[1].Kick()
	requireEcho(d)
	require.Zero(t, d.Queues[1].UsedIndex())
}

func TestResetForgetsTheDriver(t *testing.T) {
	e := &echo{}
	d := driver.New(t, e)
	fresh := d.Transport.Save()
	d.Start(driver.Options{})
	d.Queues[0].Add(ping("x"))
	d.Queues[0].Kick()
	_, err := d.Loop.Step() // leaves the interrupt pending
	require.NoError(t, err)
	resets := e.resets
	d.Set(driver.RegStatus, 0)
	require.Equal(t, fresh, d.Transport.Save())
	require.Equal(t, resets+1, e.resets)
}

func TestANotifyDescriptorStandsForTheRegister(t *testing.T) {
	d := driver.Boot(t, &echo{}, driver.Options{})
	for range 3 {
		d.Queues[1].Add(ping("x"))
		_, err := unix.Write(d.Transport.NotifyFDs()[1], []byte{1, 0, 0, 0, 0, 0, 0, 0})
		require.NoError(t, err)
		d.Settle()
		require.Len(t, d.Queues[1].TakeAll(), 1)
	}
}

func TestAPausedLoopServesNothingAndLosesNothing(t *testing.T) {
	e := &echo{}
	d := driver.Boot(t, e, driver.Options{})
	d.Background()
	q := d.Queues[0]
	for round := range 200 {
		d.Loop.SetPaused(true)
		q.Add(ping("x"))
		q.Kick()
		for range 20 { // each takes the loop's lock, giving it a chance to go wrong
			require.EqualValues(t, round, d.Transport.Save().Queues[0].NextAvail)
		}
		d.Loop.SetPaused(false)
		for len(q.TakeAll()) == 0 {
			d.Wait()
		}
	}
	d.Loop.SetPaused(true) // Stop must end a paused loop too
	q.Add(ping("x"))
	q.Kick()
}

func TestClosingReleasesEveryDescriptorAndMayBeRepeated(t *testing.T) {
	open := func() int {
		entries, err := os.ReadDir("/proc/self/fd")
		require.NoError(t, err)
		return len(entries)
	}
	before := open()
	e := &echo{}
	d := driver.Boot(t, e, driver.Options{})
	require.NoError(t, errors.Join(d.Transport.Close(), d.Loop.Close()))
	require.Equal(t, before, open())

	// Another transport now has the same descriptor numbers.
	other := driver.Boot(t, &echo{}, driver.Options{})
	e.link.Kick(0)
	d.Set(driver.RegQueueNotify, 0)
	d.Ready()
	d.Loop.Stop()
	_, err := e.link.Watch(other.Transport.InterruptFD(), unix.EPOLLIN, nil)
	require.ErrorIs(t, err, os.ErrClosed)
	require.NoError(t, errors.Join(d.Transport.Close(), d.Loop.Close()))
	require.False(t, other.Step())
	require.Zero(t, other.Interrupts)
}

func FuzzRegisters(f *testing.F) {
	request := driver.Seed(0, []byte("hello"), 5)
	f.Add(request)
	f.Add(slices.Concat(driver.SeedPoke(0, 4096+3, 0xff), request))
	f.Add(slices.Concat(driver.SeedSet(driver.RegQueueSel, 0), driver.SeedSet(driver.RegQueueReady, 0), request))
	f.Add(slices.Concat(
		driver.SeedSet(driver.RegStatus, 0), driver.SeedSet(driver.RegDriverFeaturesSel, 1),
		driver.SeedSet(driver.RegDriverFeatures, 1), driver.SeedSet(driver.RegStatus, 11),
		driver.SeedSet(driver.RegQueueNum, 4), driver.SeedSet(driver.RegQueueReady, 1),
		driver.SeedSet(driver.RegStatus, 15), request))
	f.Fuzz(func(t *testing.T, script []byte) {
		d := driver.Boot(t, &echo{}, driver.Options{})
		d.Play(script)
		for offset := range uint64(driver.RegConfig + 8) {
			d.Get(offset)
		}
		d.Migrate(&echo{}) // whatever state a guest can reach can be restored
		d.Start(driver.Options{})
		requireEcho(d)
	})
}

func TestCountersOutlastAFailureAndAReset(t *testing.T) {
	d := driver.Boot(t, &echo{}, driver.Options{})
	alarms := 0
	d.Transport.OnFailure(func() { alarms++ })
	requireEcho(d)
	requireEcho(d)
	counted := d.Transport.Counters()
	require.Equal(t, virtio.Counters{Notifications: counted.Notifications, Requests: 2, Interrupts: 2}, counted)
	require.GreaterOrEqual(t, counted.Notifications, uint64(2))

	d.Set(driver.RegStatus, 0)
	d.Prepare(driver.Options{})
	d.Set(driver.RegQueueSel, 0)
	d.Set(driver.RegQueueNum, 3)
	d.Ready()
	d.RequireFailure(virtio.ErrMalformed)
	d.Set(driver.RegStatus, 0)
	counted = d.Transport.Counters()
	require.EqualValues(t, 1, counted.Failures)
	require.ErrorIs(t, counted.LastFailure, virtio.ErrMalformed)
	require.Equal(t, 1, alarms)
}
