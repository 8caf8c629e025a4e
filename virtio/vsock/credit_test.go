package vsock

import (
	"bytes"
	"fmt"
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/bulkhead-vm/bulkhead/virtio/internal/driver"
)

// flow is one direction of a stream, and checks what arrives against what was sent.
type flow struct {
	t         driver.T
	data      []byte
	sent, got int
	write     func([]byte) int
	read      func(int) []byte
}

func flows(host *end, s *sock, data []byte) (toGuest, toHost *flow) {
	hostRead := func(most int) []byte {
		b, err := host.read(most)
		require.NoError(host.t, err)
		return b
	}
	return &flow{t: host.t, data: data, write: host.write, read: s.read},
		&flow{t: host.t, data: data, write: s.write, read: hostRead}
}

func (f *flow) push(most int) int {
	n := f.write(f.data[f.sent:min(f.sent+most, len(f.data))])
	f.sent += n
	return n
}

func (f *flow) pull(most int) int {
	b := f.read(most)
	if !bytes.HasPrefix(f.data[f.got:f.sent], b) {
		require.FailNow(f.t, "wrong bytes", "at offset %d", f.got)
	}
	f.got += len(b)
	return len(b)
}

// finish moves the rest of each flow with reads of the given size.
func (g *guest) finish(readSize int, all ...*flow) {
	g.T.Helper()
	for moved := 1; moved > 0; {
		g.run()
		moved = 0
		for _, f := range all {
			moved += f.push(len(f.data)) + f.pull(readSize)
		}
	}
	for _, f := range all {
		require.Equal(g.T, len(f.data), f.got, "the stream stalled")
	}
}

// pass moves a synctest bubble's clock on, with the guest running.
func (g *guest) pass(d time.Duration) {
	for range 100 {
		time.Sleep(d / 100)
		synctest.Wait()
		g.run()
	}
}

func TestTransfersAroundTheWindowsFinishWithASlowReader(t *testing.T) {
	for _, size := range []int{window - 1, window, window + 1, linuxWindow - 1, linuxWindow, linuxWindow + 1, 2 << 20} {
		for _, terse := range []bool{false, true} {
			t.Run(fmt.Sprint(size, terse), func(t *testing.T) {
				g := newGuest(t, driver.Options{})
				g.terse = terse
				host, s := g.connect()
				toGuest, toHost := flows(host, s, driver.Noise(1, size))
				g.finish(9001, toGuest)
				g.finish(9001, toHost)
				require.Zero(t, g.heard[opCreditRequest], "full packets never crowd the guest")
			})
		}
	}
}

func TestAGuestWithASmallWindowGetsCreditInTime(t *testing.T) {
	for _, size := range []uint32{1024, 4096, window / 8} {
		g := newGuest(t, driver.Options{})
		g.window = size
		host, s := g.connect()
		toGuest, toHost := flows(host, s, driver.Noise(1, 200_000))
		g.finish(1<<16, toHost)
		g.finish(1<<16, toGuest)
	}
}

func TestCountersWrapAtFourGiB(t *testing.T) {
	for _, start := range []uint32{math.MaxUint32, math.MaxUint32 - 100_000, math.MaxUint32 - linuxWindow, math.MaxInt32 - 1000} {
		g := newGuest(t, driver.Options{})
		host, s := g.connect()
		inner := g.device.streams[s.ports]
		inner.credit.sent, inner.credit.retired, inner.retired, inner.retiredTold = start, start, start, start
		s.fwdCnt, s.toldFwdCnt, s.sent, s.peerDone = start, start, start, start
		toGuest, toHost := flows(host, s, driver.Noise(1, 1<<20))
		for range 600 { // enough small packets to crowd the guest, on both sides of the wrap
			toGuest.push(200)
			g.run()
		}
		g.finish(30_000, toGuest, toHost)
	}
}

func TestManySmallWritesNeverOverflowAGuestThatIsNotReading(t *testing.T) {
	for _, size := range []uint32{4096, linuxWindow, 16 << 20} {
		for _, terse := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				g := newGuest(t, driver.Options{})
				g.window, g.terse = size, terse
				host, s := g.connect()
				toGuest, _ := flows(host, s, driver.Noise(1, 1000*130))
				for range 1000 {
					toGuest.push(130)
					g.run()
				}
				require.LessOrEqual(t, len(s.queue), maxInFlight)

				g.pass(time.Minute)
				require.Less(t, g.heard[opCreditRequest], 150, "a stalled stream is nearly quiet")

				// A terse guest does not report this progress unless it is asked.
				toGuest.pull(len(toGuest.data))
				g.pass(slowestPoll)
				g.finish(1<<16, toGuest)

				asked := g.heard[opCreditRequest]
				g.pass(time.Minute)
				require.Equal(t, asked, g.heard[opCreditRequest], "the asking stops")
			})
		}
	}
}

func TestASmallRoundTripTakesOnePacketFromTheDevice(t *testing.T) {
	g := newGuest(t, driver.Options{})
	g.terse = true
	host, s := g.connect()
	for range 4 * maxInFlight {
		g.requireRoundTrip(host, s)
	}
	require.Equal(t, [8]int{opRequest: 1, opRW: 4 * maxInFlight}, g.heard)
}

func TestACreditRequestIsAnswered(t *testing.T) {
	g := newGuest(t, driver.Options{})
	_, s := g.connect()
	s.write([]byte("abc"))
	s.send(opCreditRequest, 0, nil)
	g.run()
	require.EqualValues(t, 3, s.peerDone)
}

func TestAGuestThatIgnoresItsCreditIsReset(t *testing.T) {
	g := newGuest(t, driver.Options{})
	_, s := g.connect()
	for range 200 {
		s.send(opRW, 0, make([]byte, maxPayload))
	}
	g.run()
	require.True(t, s.reset)
	require.LessOrEqual(t, len(g.device.streams[s.ports].backlog), window)
}

func TestAStalledStreamHoldsUpNoOther(t *testing.T) {
	g := newGuest(t, driver.Options{})
	host, s := g.connect()
	toGuest, toHost := flows(host, s, driver.Noise(1, 4<<20))
	for toGuest.push(1<<20)+toHost.push(1<<20) > 0 {
		g.run()
	}
	require.Less(t, toHost.sent, len(toHost.data))
	g.requireRoundTrip(g.connect())
	g.finish(1<<20, toGuest, toHost)
}

func TestStreamsCarryTheirOwnBytesInAnyOrderOfEvents(t *testing.T) {
	data := driver.Noise(1, 400_000)
	rapid.Check(t, func(t *rapid.T) {
		g := newGuest(t, driver.Options{Decline: driver.RingFeatures(t), QueueSize: rapid.SampledFrom([]int{2, 128}).Draw(t, "ring")})
		g.window = rapid.SampledFrom([]uint32{8192, linuxWindow}).Draw(t, "window")
		var all []*flow
		for i := range rapid.IntRange(1, 3).Draw(t, "streams") {
			host, s := g.connect()
			toGuest, toHost := flows(host, s, data[i:])
			all = append(all, toGuest, toHost)
		}
		some, size := rapid.SampledFrom(all), rapid.SampledFrom([]int{1, 200, 4000, 70_000, 300_000})
		t.Repeat(map[string]func(*rapid.T){
			"write": func(t *rapid.T) { some.Draw(t, "flow").push(size.Draw(t, "size")) },
			"read":  func(t *rapid.T) { some.Draw(t, "flow").pull(size.Draw(t, "size")) },
			"run":   func(*rapid.T) { g.run() },
		})
		for _, f := range all {
			f.data = f.data[:min(f.sent+1000, len(f.data))]
		}
		g.finish(1<<17, all...)
	})
}
