package blk_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/bulkhead-vm/bulkhead/virtio"
	"github.com/bulkhead-vm/bulkhead/virtio/blk"
	"github.com/bulkhead-vm/bulkhead/virtio/internal/driver"
)

// From section 5.2 of the specification.
const (
	in, out, flush, getID, discard = 0, 1, 4, 8, 11
	ok, ioErr, unsupported         = 0, 1, 2

	featureRO, featureFlush, featureDiscard = 1 << 5, 1 << 9, 1 << 13
)

// logDisk stores nothing, and records what it is asked.
type logDisk struct {
	calls []string
	spans [][2]int64
	err   error
}

func (l *logDisk) note(what string, offset, length int64) error {
	l.calls, l.spans = append(l.calls, fmt.Sprint(what, " ", offset, " ", length)), append(l.spans, [2]int64{offset, length})
	return l.err
}

func (l *logDisk) ReadAt(b [][]byte, offset int64) error {
	return l.note("read", offset, int64(virtio.Buffers(b).Len()))
}

func (l *logDisk) WriteAt(b [][]byte, offset int64) error {
	return l.note("write", offset, int64(virtio.Buffers(b).Len()))
}
func (l *logDisk) Flush() error                       { return l.note("flush", 0, 0) }
func (l *logDisk) Discard(offset, length int64) error { return l.note("discard", offset, length) }

func device(t driver.T, c blk.Config) virtio.Device {
	dev, err := blk.New(c)
	require.NoError(t, err)
	return dev
}

func boot(t driver.T, c blk.Config) *driver.Driver {
	return driver.Boot(t, device(t, c), driver.Options{})
}

func header(kind uint32, sector uint64) []byte {
	return binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, uint64(kind)), sector)
}

func segment(sector uint64, sectors, flags uint32) []byte {
	le := binary.LittleEndian
	return le.AppendUint32(le.AppendUint32(le.AppendUint64(nil, sector), sectors), flags)
}

func read(sector uint64, n int) driver.Request {
	return driver.Request{Read: [][]byte{header(in, sector)}, Write: []int{n, 1}}
}

func send(kind uint32, sector uint64, data []byte) driver.Request {
	return driver.Request{Read: [][]byte{header(kind, sector), data}, Write: []int{1}}
}

func status(d *driver.Driver, r driver.Request) int {
	data := d.Queues[0].Do(r).Data
	return int(data[len(data)-1])
}

func tempFile(t *testing.T, content []byte) *os.File {
	f, err := os.Create(filepath.Join(t.TempDir(), "disk"))
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, f.Close()) })
	_, err = f.Write(content)
	require.NoError(t, err)
	return f
}

func TestAFileHoldsWhatWasWrittenHoweverRequestsAreSplit(t *testing.T) {
	const size = 64 << 10
	file := tempFile(t, nil)
	rapid.Check(t, func(t *rapid.T) {
		model := driver.Noise(0, size)
		_, err := file.WriteAt(model, 0)
		require.NoError(t, err)
		block := rapid.SampledFrom([]int{512, 4096}).Draw(t, "block")
		c := blk.Config{Disk: blk.File(file), Size: size, BlockSize: block}
		d := driver.Boot(t, device(t, c), driver.Options{Decline: driver.RingFeatures(t)})
		span := func(t *rapid.T) (offset, n int) {
			first := rapid.IntRange(0, size/block-1).Draw(t, "first")
			return first * block, block * rapid.IntRange(1, size/block-first).Draw(t, "blocks")
		}
		t.Repeat(map[string]func(*rapid.T){
			"write": func(t *rapid.T) {
				offset, n := span(t)
				data := driver.Noise(rapid.Int().Draw(t, "seed"), n)
				pieces := driver.Split(t, append(header(out, uint64(offset/512)), data...), 127)
				r := d.Queues[0].Do(driver.Request{Read: pieces, Write: []int{1}})
				require.Equal(t, []byte{ok}, r.Data[:r.Len])
				copy(model[offset:], data)
			},
			"read": func(t *rapid.T) {
				offset, n := span(t)
				r := d.Queues[0].Do(driver.Request{
					Read: driver.Split(t, header(in, uint64(offset/512)), 2), Write: driver.Sizes(t, n+1, 126),
				})
				require.True(t, bytes.Equal(append(slices.Clone(model[offset:offset+n]), ok), r.Data[:r.Len]))
			},
			"migrate": func(t *rapid.T) { d.Migrate(device(t, c)) },
		})
		require.Equal(t, ok, status(d, send(flush, 0, nil)))
		stored, err := os.ReadFile(file.Name())
		require.NoError(t, err)
		require.True(t, bytes.Equal(model, stored))
	})
}

func TestTheLargestRequestThatTheConfigurationAllowsIsServed(t *testing.T) {
	d := boot(t, blk.Config{Disk: &logDisk{}, Size: 5 << 40, BlockSize: 4096})
	config := func(offset uint64) int { return int(d.Get(driver.RegConfig + offset)) }
	require.EqualValues(t, 2, d.Get(driver.RegDeviceID))
	require.Equal(t, 5<<40/512, config(0)|config(4)<<32)
	require.Equal(t, 4096, config(20))

	r := read(0, 0)
	r.Write = append(slices.Repeat([]int{config(8)}, config(12)), 1)
	require.Equal(t, ok, status(d, r))
	require.Equal(t, ok, status(d, send(discard, 0, segment(8, uint32(config(36)), 0))))
}

func TestDiscardFreesSpaceInTheFile(t *testing.T) {
	content := driver.Noise(1, 3<<20)
	file := tempFile(t, content)
	d := boot(t, blk.Config{Disk: blk.File(file), Size: 3 << 20})
	require.Equal(t, ok, status(d, send(discard, 0, segment(2048, 2048, 0))))

	hole, err := file.Seek(0, unix.SEEK_HOLE)
	require.NoError(t, err)
	require.EqualValues(t, 1<<20, hole)
	clear(content[1<<20 : 2<<20])
	stored, err := os.ReadFile(file.Name())
	require.NoError(t, err)
	require.True(t, bytes.Equal(content, stored))
}

func TestWritesAreFlushedWhenTheDriverExpectsIt(t *testing.T) {
	disk := &logDisk{}
	d := boot(t, blk.Config{Disk: disk, Size: 4096})
	require.Equal(t, ok, status(d, send(out, 1, make([]byte, 512))))
	require.Equal(t, ok, status(d, send(out, 2, make([]byte, 512))))
	require.Equal(t, ok, status(d, send(flush, 0, nil)))
	d.Start(driver.Options{Decline: featureFlush})
	require.Equal(t, ok, status(d, send(out, 3, make([]byte, 512))))
	require.Equal(t, []string{"write 512 512", "write 1024 512", "flush 0 0", "write 1536 512", "flush 0 0"}, disk.calls)
}

func TestAFailedReadClaimsNoByteThatItLeftAlone(t *testing.T) {
	r := boot(t, blk.Config{Disk: &logDisk{}, Size: 4096}).Queues[0].Do(read(8, 512))
	require.EqualValues(t, ioErr, r.Data[512])
	require.Zero(t, r.Len)
}

func TestAReadOnlyDiskIsNeverChanged(t *testing.T) {
	disk := &logDisk{}
	d := boot(t, blk.Config{Disk: disk, Size: 4096, ReadOnly: true})
	require.EqualValues(t, featureRO, d.Features&(featureRO|featureFlush|featureDiscard))
	d.Start(driver.Options{Decline: featureRO})
	require.Equal(t, ioErr, status(d, send(out, 0, make([]byte, 512))))
	require.Equal(t, ioErr, status(d, send(discard, 0, segment(0, 1, 0))))
	require.Equal(t, ok, status(d, send(flush, 0, nil)))
	require.Equal(t, ok, status(d, read(0, 512)))
	require.Equal(t, []string{"read 0 512"}, disk.calls)
}

func TestABadRequestIsRefusedWithoutReachingTheDisk(t *testing.T) {
	const sectors = 1 << 23
	for name, c := range map[string]struct {
		request driver.Request
		want    int
	}{
		"read over the end":    {read(sectors-8, 8192), ioErr},
		"write past the end":   {send(out, sectors, make([]byte, 4096)), ioErr},
		"offset that wraps":    {read(1<<55, 4096), ioErr},
		"negative offset":      {read(math.MaxUint64-7, 4096), ioErr},
		"part of a block":      {read(0, 512), ioErr},
		"misaligned":           {read(1, 4096), ioErr},
		"huge read":            {read(0, 32<<20+4096), ioErr},
		"discard over the end": {send(discard, 0, segment(sectors-8, 16, 0)), ioErr},
		"huge discard":         {send(discard, 0, segment(0, sectors, 0)), ioErr},
		"empty discard":        {send(discard, 0, segment(0, 0, 0)), ioErr},
		"two discards":         {send(discard, 0, slices.Repeat(segment(0, 8, 0), 2)), ioErr},
		"discard with a flag":  {send(discard, 0, segment(0, 8, 1)), unsupported},
		"unknown kind":         {send(getID, 0, nil), unsupported},
	} {
		t.Run(name, func(t *testing.T) {
			disk := &logDisk{}
			d := boot(t, blk.Config{Disk: disk, Size: sectors * 512, BlockSize: 4096})
			require.Equal(t, c.want, status(d, c.request))
			require.Empty(t, disk.calls)
		})
	}
}

func TestADiskErrorFailsOnlyItsRequest(t *testing.T) {
	disk := &logDisk{}
	d := boot(t, blk.Config{Disk: disk, Size: 4096})
	for _, r := range []driver.Request{read(0, 512), send(out, 0, make([]byte, 512)), send(flush, 0, nil), send(discard, 0, segment(0, 1, 0))} {
		disk.err = errors.New("no space")
		require.Equal(t, ioErr, status(d, r))
		disk.err = nil
		require.Equal(t, ok, status(d, r))
	}
}

func TestAFileThatIsTooShortGivesErrors(t *testing.T) {
	d := boot(t, blk.Config{Disk: blk.File(tempFile(t, make([]byte, 700))), Size: 4096})
	require.Equal(t, ioErr, status(d, read(0, 1024)))
}

func TestARequestWithNoHeaderOrStatusFailsTheDevice(t *testing.T) {
	for _, r := range []driver.Request{{Read: [][]byte{header(in, 0)}}, {Read: [][]byte{make([]byte, 15)}, Write: []int{1}}} {
		d := boot(t, blk.Config{Disk: &logDisk{}, Size: 4096})
		d.Queues[0].Add(r)
		d.Queues[0].Kick()
		d.RequireFailure(virtio.ErrMalformed)
	}
}

func TestSlowRequestsAreAnsweredATurnAtATime(t *testing.T) {
	for _, r := range []driver.Request{read(0, 4<<20), send(flush, 0, nil)} {
		d := boot(t, blk.Config{Disk: &logDisk{}, Size: 1 << 30})
		q := d.Queues[0]
		for range 3 {
			q.Add(r)
		}
		q.Kick()
		for range 3 {
			d.Step()
			require.Len(t, q.TakeAll(), 1)
		}
	}
}

func TestRateLimitsPaceTheGuestEvenAcrossResets(t *testing.T) {
	for name, c := range map[string]blk.Config{"bytes": {BytesPerSecond: 40960}, "operations": {OpsPerSecond: 10}} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				disk := &logDisk{}
				c.Disk, c.Size = disk, 4096
				d := boot(t, c)
				for second := 1; second <= 5; second++ {
					for range 20 {
						d.Queues[0].Add(read(0, 4096))
						d.Queues[0].Add(send(out, 0, make([]byte, 4096)))
					}
					d.Queues[0].Kick()
					for range 100 {
						d.Settle()
						time.Sleep(10 * time.Millisecond) // on the test's own clock
						synctest.Wait()
					}
					require.InDelta(t, 10*second, len(disk.calls), 2)
					d.Start(driver.Options{})
				}
			})
		})
	}
}

func TestAWriteToAFullHostWaitsForRoom(t *testing.T) {
	for _, full := range []error{unix.ENOSPC, unix.EDQUOT} {
		synctest.Test(t, func(t *testing.T) {
			var held []bool
			disk := &logDisk{err: full}
			d := boot(t, blk.Config{Disk: disk, Size: 4096, Held: func(now bool) { held = append(held, now) }})
			pass := func() []driver.Reply {
				for range 10 {
					time.Sleep(100 * time.Millisecond) // on the test's own clock
					synctest.Wait()
					d.Settle()
				}
				return d.Queues[0].TakeAll()
			}
			d.Queues[0].Add(send(out, 0, make([]byte, 4096)))
			d.Queues[0].Add(send(flush, 0, nil))
			d.Queues[0].Kick()
			require.Empty(t, pass())
			require.Equal(t, []bool{true}, held)
			require.LessOrEqual(t, len(disk.calls), 5, "it does not spin")

			disk.err, disk.calls = nil, nil
			replies := pass()
			require.Len(t, replies, 2)
			require.Equal(t, []byte{ok, ok}, slices.Concat(replies[0].Data, replies[1].Data))
			require.Equal(t, []string{"write 0 4096", "flush 0 0"}, disk.calls)
			require.Equal(t, []bool{true, false}, held)
		})
	}
}

func TestAnImpossibleConfigurationIsRefused(t *testing.T) {
	disk := &logDisk{}
	for _, c := range []blk.Config{
		{Size: 512}, {Disk: disk}, {Disk: disk, Size: 513}, {Disk: disk, Size: 512, BlockSize: 4096},
		{Disk: disk, Size: 1024, BlockSize: 1024}, {Disk: disk, Size: 512, OpsPerSecond: -1}, {Disk: disk, Size: 512, BytesPerSecond: -1},
	} {
		_, err := blk.New(c)
		require.Error(t, err, "%+v", c)
	}
}

func FuzzDevice(f *testing.F) {
	f.Add(driver.Seed(0, header(in, 1), 513), false)
	f.Add(driver.Seed(0, append(header(out, 2), make([]byte, 512)...), 1), true)
	f.Add(slices.Concat(driver.Seed(0, append(header(discard, 0), segment(1, 2, 0)...), 1), driver.Seed(0, header(flush, 0), 1)), false)
	f.Fuzz(func(t *testing.T, script []byte, readOnly bool) {
		const size = 8192
		disk := &logDisk{}
		boot(t, blk.Config{Disk: disk, Size: size, ReadOnly: readOnly}).Play(script)
		for i, span := range disk.spans {
			offset, length := span[0], span[1]
			require.True(t, offset >= 0 && length >= 0 && length <= size-offset && (offset|length)%512 == 0, disk.calls[i])
			if readOnly {
				require.Contains(t, disk.calls[i], "read")
			}
		}
	})
}
