package net

import (
	"os"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/bulkhead-vm/bulkhead/virtio"
	"github.com/bulkhead-vm/bulkhead/virtio/internal/driver"
)

const (
	largest     = maxFrame - headerSize
	allOffloads = unix.TUN_F_CSUM | unix.TUN_F_TSO4 | unix.TUN_F_TSO6 | unix.TUN_F_TSO_ECN
)

var frameSize = rapid.OneOf(rapid.IntRange(14, 1600), rapid.IntRange(1600, largest), rapid.Just(largest))

func TestTheGuestLearnsItsAddress(t *testing.T) {
	g, _ := boot(t, Config{}, driver.Options{})
	require.EqualValues(t, 1, g.Get(driver.RegDeviceID))
	var mac [6]byte
	g.Transport.Read(driver.RegConfig, mac[:])
	require.Equal(t, guestMAC, mac)
}

func TestSentFramesArriveWholeHoweverTheyAreSplit(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		g, w := boot(t, Config{}, driver.Options{Decline: driver.RingFeatures(t)})
		f := frame(flagNeedsCsum, gsoTCPv4, 1448, frameSize.Draw(t, "size"))
		g.send(driver.Split(t, f, queueSize)...)
		require.Equal(t, [][]byte{f}, w.receive())
	})
}

func TestReceivedFramesArriveWholeAndInOrderWhateverBuffersArePosted(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		g, w := boot(t, Config{}, driver.Options{Decline: driver.RingFeatures(t)})
		rx := g.Queues[queueRX]
		var owed [][]byte
		receive := func(t *rapid.T) {
			for _, f := range g.receive() {
				require.Equal(t, owed[0], f)
				owed = owed[1:]
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"send": func(t *rapid.T) {
				if f := plain(frameSize.Draw(t, "size")); w.offer(f) {
					owed = append(owed, f)
				}
			},
			"post": func(t *rapid.T) {
				shape := rapid.SampledFrom([][]int{{linuxBuffer}, {4096}, {5, 4091}, {70_000}}).Draw(t, "shape")
				g.post(min(rapid.IntRange(1, 50).Draw(t, "count"), rx.Free()/len(shape)), shape...)
			},
			"receive": receive,
		})
		for range len(owed) + 1 {
			g.refill()
			receive(t)
		}
		require.Empty(t, owed)
	})
}

func TestABatchOfFramesCostsOneInterruptEachWay(t *testing.T) {
	g, w := boot(t, Config{}, driver.Options{})
	g.refill()
	batch := slices.Repeat([][]byte{plain(100)}, 50)
	w.send(batch...)
	require.Equal(t, batch, g.receive())
	require.Equal(t, 1, g.Interrupts)

	tx := g.Queues[queueTX]
	for _, f := range batch {
		tx.Add(driver.Request{Read: [][]byte{f}})
		tx.Kick()
	}
	g.Settle()
	require.Equal(t, batch, w.receive())
	require.Equal(t, 1, tx.Kicks)
	require.Equal(t, 2, g.Interrupts)
}

func TestAFrameThatCanNeverFitIsDroppedAndTheNextArrives(t *testing.T) {
	for name, c := range map[string]struct {
		options      driver.Options
		buffer, size int
	}{
		"unmerged":     {driver.Options{Decline: featureMrgRxbuf}, linuxBuffer, 2000},
		"small ring":   {driver.Options{QueueSize: 4}, linuxBuffer, 10_000},
		"tiny buffers": {driver.Options{}, headerSize, 10_000},
		"over the top": {driver.Options{}, 4096, largest + 1},
		"cut short":    {driver.Options{}, linuxBuffer, 100_000},
	} {
		t.Run(name, func(t *testing.T) {
			g, w := boot(t, Config{}, c.options)
			g.post(g.Queues[queueRX].Size, c.buffer)
			w.send(plain(c.size), make([]byte, headerSize-1), plain(60))
			require.Equal(t, [][]byte{plain(60)}, g.receive())
		})
	}
}

func TestUnmergedBuffersTakeAFrameEach(t *testing.T) {
	g, w := boot(t, Config{}, driver.Options{Decline: featureMrgRxbuf})
	g.post(3, slices.Repeat([]int{4096}, 18)...)
	frames := [][]byte{plain(largest), plain(60), plain(5000)}
	w.send(frames...)
	require.Equal(t, frames, g.receive())
}

func TestFramesWaitWhileTheTapIsFull(t *testing.T) {
	g, w := boot(t, Config{}, driver.Options{})
	tx := g.Queues[queueTX]
	var sent, got [][]byte
	for i := range queueSize {
		sent = append(sent, plain(60_000+i))
		tx.Add(driver.Request{Read: [][]byte{sent[i]}})
	}
	tx.Kick()
	g.Settle()
	require.Less(t, int(tx.UsedIndex()), queueSize)
	for range queueSize {
		got = append(got, w.receive()...)
		g.Settle()
	}
	require.Equal(t, sent, got)
}

func TestOnlyAgreedOffloadsPassInEitherDirection(t *testing.T) {
	csum, tso4 := frame(flagNeedsCsum, gsoNone, 0, 100), frame(flagNeedsCsum, gsoTCPv4, 50, 100)
	tso6, ecn := frame(flagNeedsCsum, gsoTCPv6, 50, 100), frame(flagNeedsCsum, gsoTCPv4|gsoECN, 50, 100)
	const gsoUDP = 3
	all := [][]byte{plain(100), csum, tso4, tso6, ecn, frame(flagNeedsCsum, gsoUDP, 50, 100)}
	for name, c := range map[string]struct {
		decline uint64
		tap     offloads
		pass    [][]byte
	}{
		"all":         {0, allOffloads, all[:5]},
		"no checksum": {featureCsum | featureGuestCsum, 0, all[:1]},
		"no ECN":      {featureHostECN | featureGuestECN, allOffloads &^ unix.TUN_F_TSO_ECN, all[:4]},
		"no IPv6":     {featureHostTSO6 | featureGuestTSO6, allOffloads &^ unix.TUN_F_TSO6, [][]byte{all[0], csum, tso4, ecn}},
		"no segments": {featureHostTSO4 | featureGuestTSO4 | featureHostTSO6 | featureGuestTSO6, unix.TUN_F_CSUM, all[:2]},
	} {
		t.Run(name, func(t *testing.T) {
			g, w := boot(t, Config{}, driver.Options{Decline: c.decline})
			require.Equal(t, []offloads{c.tap}, w.offloads)
			for _, f := range all {
				g.send(f)
			}
			require.Equal(t, c.pass, w.receive())
			g.refill()
			w.send(all...)
			require.Equal(t, c.pass, g.receive())
		})
	}
}

func TestAClaimOfAValidChecksumReachesOnlyAGuestThatAskedForIt(t *testing.T) {
	valid := frame(flagDataValid, gsoNone, 0, 100)
	for decline, want := range map[uint64][]byte{0: valid, featureGuestCsum: plain(100)} {
		g, w := boot(t, Config{}, driver.Options{Decline: decline})
		g.refill()
		w.send(valid)
		require.Equal(t, [][]byte{want}, g.receive())
		g.send(valid)
		require.Equal(t, [][]byte{plain(100)}, w.receive())
	}
}

func TestAnOversizedFrameIsNotSent(t *testing.T) {
	g, w := boot(t, Config{}, driver.Options{})
	g.send(plain(largest + 1))
	require.Empty(t, w.receive())
}

func TestARestoredGuestUsesItsNewTapWithAllOfItsBuffers(t *testing.T) {
	g, old := boot(t, Config{}, driver.Options{Decline: featureGuestTSO6})
	g.post(10, linuxBuffer)
	old.send(plain(largest)) // it takes hold of the buffers, and waits for more
	require.Empty(t, g.receive())
	g.Queues[queueTX].Add(driver.Request{Read: [][]byte{plain(70)}})

	w := newWire(t, Config{})
	frames := slices.Repeat([][]byte{plain(60)}, 10)
	w.send(frames...)
	g.Migrate(w.device)
	require.Equal(t, frames, g.receive())
	require.Equal(t, [][]byte{plain(70)}, w.receive())
	require.Equal(t, []offloads{allOffloads &^ unix.TUN_F_TSO6}, w.offloads)
}

// pass moves a synctest bubble's clock on by a second, calling each now and then.
func pass(each func()) {
	for range 200 {
		each()
		time.Sleep(5 * time.Millisecond)
		synctest.Wait()
	}
}

func TestRateLimitsPaceEachDirectionOnItsOwn(t *testing.T) {
	for name, c := range map[string]struct {
		config Config
		frame  []byte
	}{
		"bytes":    {Config{BytesPerSecond: 20_000}, plain(1000)},
		"packets":  {Config{PacketsPerSecond: 20}, plain(60)},
		"segments": {Config{PacketsPerSecond: 200}, frame(flagNeedsCsum, gsoTCPv4, 100, 54+1000)},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				g, w := boot(t, c.config, driver.Options{})
				g.refill()
				for range 50 {
					w.send(c.frame)
					g.Queues[queueTX].Add(driver.Request{Read: [][]byte{c.frame}})
				}
				g.Queues[queueTX].Kick()
				pass(g.Settle)
				const want = 20 + 2 // a second and the burst
				require.InDelta(t, want, len(g.receive()), 1)
				require.InDelta(t, want, len(w.receive()), 1)
			})
		})
	}
}

func TestAGuestThatKeepsResettingCannotHammerTheHost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, w := boot(t, Config{}, driver.Options{})
		pass(func() { g.Start(driver.Options{}) })
		require.InDelta(t, changesPerSecond, len(w.offloads), 4)

		g.Start(driver.Options{})
		g.Start(driver.Options{Decline: featureGuestCsum})
		g.refill()
		w.send(plain(60))
		pass(g.Settle)
		require.Zero(t, w.offloads[len(w.offloads)-1])
		require.Equal(t, [][]byte{plain(60)}, g.receive())
	})
}

func TestMalformedBuffersFailTheDevice(t *testing.T) {
	for name, c := range map[string]struct {
		queue   int
		request driver.Request
	}{
		"no header":          {queueTX, driver.Request{Read: [][]byte{make([]byte, headerSize-1)}}},
		"no room for header": {queueRX, driver.Request{Write: []int{headerSize - 1}}},
		"too many pieces":    {queueRX, driver.Request{Write: slices.Repeat([]int{1}, maxParts+1)}},
	} {
		t.Run(name, func(t *testing.T) {
			g, w := boot(t, Config{}, driver.Options{})
			w.send(plain(60))
			g.Queues[c.queue].Add(c.request)
			g.Queues[c.queue].Kick()
			g.RequireFailure(virtio.ErrMalformed)
		})
	}
}

func TestAFileThatIsNotATapFailsTheDevice(t *testing.T) {
	file, err := os.Open(os.DevNull)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, file.Close()) })
	dev, err := New(Config{Tap: file, MAC: guestMAC})
	require.NoError(t, err)
	d := driver.New(t, dev)
	d.Prepare(driver.Options{})
	d.Ready()
	d.RequireFailure(unix.ENOTTY)

	for _, c := range []Config{
		{MAC: guestMAC}, {Tap: file}, {Tap: file, MAC: [6]byte{1}},
		{Tap: file, MAC: guestMAC, BytesPerSecond: -1}, {Tap: file, MAC: guestMAC, PacketsPerSecond: -1},
	} {
		_, err := New(c)
		require.Error(t, err, "%+v", c)
	}
}

func FuzzDevice(f *testing.F) {
	f.Add(driver.Seed(queueTX, frame(flagNeedsCsum, gsoTCPv4, 10, 100), 0), plain(60), uint16(0))
	f.Add(slices.Repeat(driver.Seed(queueRX, nil, 40), 5), plain(100), uint16(featureCsum))
	f.Add(driver.Seed(queueRX, nil, 3000), plain(2000), uint16(featureMrgRxbuf))
	f.Fuzz(func(t *testing.T, script, incoming []byte, decline uint16) {
		g, w := boot(t, Config{}, driver.Options{Decline: uint64(decline)})
		w.offer(incoming[:min(len(incoming), 100_000)])
		w.offer(plain(5000))
		g.Play(script)
		for _, f := range w.receive() {
			require.True(t, len(f) >= headerSize && len(f) <= maxFrame)
			require.Contains(t, []byte{gsoNone, gsoTCPv4, gsoTCPv6}, f[1]&^gsoECN)
		}
	})
}
