package virtio_test

import (
	"math"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/bulkhead-vm/bulkhead/virtio"
	"github.com/bulkhead-vm/bulkhead/virtio/internal/driver"
)

func TestEveryChainIsAnsweredOnceAndInOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.SampledFrom([]int{8, echoSize}).Draw(t, "size")
		d := driver.Boot(t, &echo{}, driver.Options{Decline: driver.RingFeatures(t), QueueSize: size})
		q := d.Queues[0]
		var owed [][]byte
		take := func(t *rapid.T) {
			for _, r := range q.TakeAll() {
				require.Equal(t, string(owed[0]), string(r.Data[:r.Len]))
				owed = owed[1:]
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"add": func(t *rapid.T) {
				data := rapid.SliceOfN(rapid.Byte(), 0, 40).Draw(t, "data")
				r := driver.Request{Read: driver.Split(t, data, 3), Write: driver.Sizes(t, len(data), 3)}
				if q.Free() >= len(r.Read)+len(r.Write) {
					q.Add(r)
					owed = append(owed, data)
				}
			},
			"kick":    func(*rapid.T) { q.Kick() },
			"step":    func(*rapid.T) { d.Step() },
			"migrate": func(*rapid.T) { d.Migrate(&echo{}) },
			"take":    take,
		})
		q.Kick()
		d.Settle()
		take(t)
		require.Empty(t, owed)
	})
}

// The driver and the device race here, so a missing fence or recheck is a hang.
func TestIndicesWrapWithNoLostWakeUp(t *testing.T) {
	for name, o := range map[string]driver.Options{
		"event index": {},
		"flags":       {Decline: driver.FeatureEventIdx},
	} {
		t.Run(name, func(t *testing.T) {
			const total = 1<<16 + 1000
			d := driver.Boot(t, &echo{}, o)
			d.Background()
			q := d.Queues[0]
			for sent, got := 0, 0; got < total; {
				for ; sent < total && q.Free() > 0; sent++ {
					q.Add(ping(strconv.Itoa(sent)))
					q.Kick()
				}
				replies := q.TakeAll()
				for _, r := range replies {
					if string(r.Data) != strconv.Itoa(got) {
						t.Fatalf("reply %d is %q", got, r.Data)
					}
					got++
				}
				if len(replies) == 0 {
					d.Wait()
				}
			}
		})
	}
}

func TestEventIndexSparesKicksAndInterrupts(t *testing.T) {
	d := driver.Boot(t, &echo{}, driver.Options{})
	q := d.Queues[0]
	q.InterruptAfter(5)
	for range 3 {
		q.Add(ping("x"))
		q.Kick()
	}
	require.Equal(t, 1, q.Kicks, "the device has yet to look at the first")

	for _, interrupts := range []int{0, 1, 1} { // after the fourth, fifth and sixth
		q.Add(ping("x"))
		q.Kick()
		d.Settle()
		require.Equal(t, interrupts, d.Interrupts)
	}
	require.Len(t, q.TakeAll(), 6)
}

func TestTheNoInterruptFlagIsHonoured(t *testing.T) {
	d := driver.Boot(t, &echo{}, driver.Options{Decline: driver.FeatureEventIdx})
	q := d.Queues[0]
	d.Bytes(q.Avail, 1)[0] = 1
	q.Add(ping("x"))
	q.Kick()
	d.Settle()
	require.EqualValues(t, 1, q.UsedIndex())
	require.Zero(t, d.Interrupts)
}

func TestAnIndirectTableMayFollowDirectDescriptors(t *testing.T) {
	d := driver.Boot(t, &echo{}, driver.Options{})
	q, in, out, table := d.Queues[0], d.Alloc(2), d.Alloc(2), d.Alloc(16)
	copy(d.Bytes(in, 2), "hi")
	d.Table(table, driver.Descriptor{Addr: out, Len: 2, Flags: driver.Write})
	d.Table(q.Desc,
		driver.Descriptor{Addr: in, Len: 2, Flags: driver.Next, Next: 1},
		driver.Descriptor{Addr: table, Len: 16, Flags: driver.Indirect})
	q.Publish(0)
	q.Kick()
	d.Settle()
	require.Equal(t, "hi", string(d.Bytes(out, 2)))
}

func TestADriverThatKeepsRefillingCannotHoldTheLoop(t *testing.T) {
	e := &echo{}
	d := driver.Boot(t, e, driver.Options{})
	q := d.Queues[0]
	e.after = func() {
		if e.served < 10*echoSize {
			q.Publish(0)
		}
	}
	q.Add(ping("x"))
	q.Kick()
	d.Step()
	require.Equal(t, echoSize, e.served)
	d.Settle()
	require.Equal(t, 10*echoSize, e.served, "the rest is served with no further kick")
}

func TestAMalformedChainFailsTheDeviceUntilItIsReset(t *testing.T) {
	const buf, table = driver.HighAddr, driver.HighAddr + 4096
	type list = []driver.Descriptor
	pointer := func(n uint32, flags uint16) list {
		return list{{Addr: table, Len: n, Flags: driver.Indirect | flags}}
	}
	var long list
	for i := range uint16(echoSize + 1) {
		long = append(long, driver.Descriptor{Addr: buf, Len: 1, Flags: driver.Next, Next: i + 1})
	}
	long[echoSize].Flags = 0
	good := list{{Addr: buf, Len: 1}}

	for name, c := range map[string]struct {
		direct, indirect list
		head             uint16
		extra            int
		decline          uint64
		cause            error
	}{
		"head past the table":   {head: echoSize},
		"next past the table":   {direct: list{{Addr: buf, Flags: driver.Next, Next: echoSize}}},
		"loop":                  {direct: list{{Addr: buf, Flags: driver.Next}}},
		"read after write":      {direct: list{{Addr: buf, Flags: driver.Next | driver.Write, Next: 1}, {Addr: buf}}},
		"index too far ahead":   {direct: good, extra: echoSize},
		"buffer in the hole":    {direct: list{{Addr: driver.LowSize - 1, Len: 2}}, cause: virtio.ErrOutOfRange},
		"address that wraps":    {direct: list{{Addr: math.MaxUint64, Len: 2}}, cause: virtio.ErrOutOfRange},
		"table outside memory":  {direct: pointer(driver.HighSize, 0), cause: virtio.ErrOutOfRange},
		"indirect not accepted": {direct: pointer(16, 0), indirect: good, decline: driver.FeatureIndirect},
		"indirect with a next":  {direct: pointer(16, driver.Next), indirect: good},
		"empty table":           {direct: pointer(0, 0)},
		"ragged table":          {direct: pointer(17, 0), indirect: good},
		"nested table": {direct: pointer(16, 0), indirect: list{
			{Addr: table + 16, Len: 16, Flags: driver.Indirect}, good[0],
		}},
		"next past an indirect table": {direct: pointer(16, 0), indirect: long},
		"loop in an indirect table":   {direct: pointer(16, 0), indirect: list{{Addr: buf, Flags: driver.Next}}},
		"chain longer than the queue": {direct: pointer(16*(echoSize+1), 0), indirect: long},
	} {
		t.Run(name, func(t *testing.T) {
			e := &echo{}
			d := driver.Boot(t, e, driver.Options{Decline: c.decline})
			q := d.Queues[0]
			d.Table(q.Desc, c.direct...)
			d.Table(table, c.indirect...)
			for range 1 + c.extra {
				q.Publish(c.head)
			}
			q.Kick()
			if c.cause == nil {
				c.cause = virtio.ErrMalformed
			}
			d.RequireFailure(c.cause)
			require.Equal(t, 1, d.Interrupts, "the driver is told")

			d.Queues[1].Add(ping("x"))
			d.Queues[1].Kick()
			d.Ready()
			d.Settle()
			require.Zero(t, e.served, "no queue of a failed device runs")

			d.Start(driver.Options{})
			requireEcho(d)
		})
	}
}

func TestAChainOfFourGiBIsRefused(t *testing.T) {
	const half = 1 << 31
	huge, err := unix.Mmap(-1, 0, half, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(huge)) })
	d := driver.New(t, &echo{})
	d.Memory = virtio.NewMemory(virtio.Region{Data: d.Bytes(0, driver.LowSize)}, virtio.Region{Addr: half, Data: huge})
	d.Plug(&echo{})
	d.Start(driver.Options{})

	q := d.Queues[0]
	d.Table(q.Desc, driver.Descriptor{Addr: half, Len: half, Flags: driver.Next, Next: 1}, driver.Descriptor{Addr: half, Len: half})
	q.Publish(0)
	q.Kick()
	d.RequireFailure(virtio.ErrMalformed)
}

// FuzzRings takes its input as the descriptor table, the available ring and an indirect table.
func FuzzRings(f *testing.F) {
	direct := []byte{0, 0, 0, 0, 1, 0, 0, 0, 4, 0, 0, 0, driver.Next, 0, 1, 0, 0, 1, 0, 0, 1, 0, 0, 0, 4, 0, 0, 0, driver.Write}
	f.Add(direct, []byte{0, 0, 1, 0}, []byte{}, byte(0))
	f.Add([]byte{0, 0, 0, 0, 1, 0, 0, 0, 32, 0, 0, 0, driver.Indirect}, []byte{0, 0, 2, 0}, direct, byte(2))
	f.Fuzz(func(t *testing.T, desc, avail, indirect []byte, decline byte) {
		e := &echo{}
		d := driver.Boot(t, e, driver.Options{Decline: uint64(decline&3) * driver.FeatureIndirect})
		q := d.Queues[0]
		copy(d.Bytes(q.Desc, 4096), desc)
		copy(d.Bytes(q.Avail, 1024), avail)
		copy(d.Bytes(driver.HighAddr, 4096), indirect)
		d.Set(driver.RegQueueNotify, 0)
		d.Settle()
		if e.served > 0 {
			require.EqualValues(t, uint16(e.served), q.UsedIndex())
		}
		d.Start(driver.Options{})
		requireEcho(d)
	})
}
