package vsock

import (
	"errors"
	"io"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/virtio"
	"github.com/bulkhead-vm/bulkhead/virtio/internal/driver"
)

func TestTheHostReachesOnlyAPortThatTheGuestListensOn(t *testing.T) {
	g := newGuest(t, driver.Options{})
	require.EqualValues(t, 19, g.Get(driver.RegDeviceID))
	require.EqualValues(t, 3, g.Get(driver.RegConfig))

	host, socket := pair(t)
	require.NoError(t, g.device.Connect(listenPort+1, socket))
	g.run()
	host.requireEOF()

	host, socket = pair(t)
	host.write([]byte("early"))
	require.NoError(t, g.device.Connect(listenPort, socket))
	g.run()
	require.Equal(t, "early", string(g.accepted[0].read(10)))
	g.requireRoundTrip(host, g.accepted[0])
}

func TestTheGuestReachesAnOfferOnceAndNothingElse(t *testing.T) {
	g := newGuest(t, driver.Options{})
	host, socket := pair(t)
	require.NoError(t, g.device.Offer(7, socket))
	second, socket := pair(t)
	require.Error(t, g.device.Offer(7, socket))
	second.requireEOF()

	g.Start(driver.Options{}) // an offer outlasts the reset at boot
	require.True(t, g.dial(Ports{Host: 8, Guest: 1}).reset)
	g.requireRoundTrip(host, g.dial(Ports{Host: 7, Guest: 2}))
	require.True(t, g.dial(Ports{Host: 7, Guest: 3}).reset)

	unused, socket := pair(t)
	require.NoError(t, errors.Join(g.device.Offer(9, socket), g.device.Close()))
	unused.requireEOF()
}

func TestTheHostHalfCloses(t *testing.T) {
	g := newGuest(t, driver.Options{})
	host, s := g.connect()
	host.write([]byte("question"))
	require.NoError(t, unix.Shutdown(host.fd, unix.SHUT_WR))
	g.run()
	require.Equal(t, "question", string(s.read(100)))
	require.EqualValues(t, shutdownSend, s.peerShut)

	s.write([]byte("answer"))
	s.shutdown(shutdownBoth)
	host.requireRead("answer")
	host.requireEOF()
	require.True(t, s.reset, "or Linux keeps the socket for eight seconds")
	require.Zero(t, g.openStreams())
}

func TestTheGuestHalfCloses(t *testing.T) {
	g := newGuest(t, driver.Options{})
	host, s := g.connect()
	s.write([]byte("question"))
	s.shutdown(shutdownSend)
	host.requireRead("question")
	host.requireEOF()

	host.write([]byte("answer"))
	host.close()
	g.run()
	require.Equal(t, "answer", string(s.read(100)))
	require.EqualValues(t, shutdownBoth, s.peerShut)
	require.Zero(t, g.openStreams())
}

// fill writes until f takes no more, and makes that the whole of it.
func (g *guest) fill(f *flow) {
	for f.push(1<<20) > 0 {
		g.run()
	}
	require.Less(g.T, f.sent, len(f.data))
	f.data, f.write = f.data[:f.sent], func([]byte) int { return 0 }
}

func TestWhatTheGuestWroteOutlivesItsClose(t *testing.T) {
	for name, finish := range map[string]func(*sock){
		"shutdown": func(s *sock) { s.shutdown(shutdownSend) },
		"close":    func(s *sock) { s.shutdown(shutdownBoth) },
		"reset":    func(s *sock) { s.send(opRST, 0, nil) },
	} {
		t.Run(name, func(t *testing.T) {
			g := newGuest(t, driver.Options{})
			host, s := g.connect()
			_, toHost := flows(host, s, driver.Noise(1, 8<<20))
			g.fill(toHost)
			finish(s)
			for g.run(); toHost.got < toHost.sent; g.run() {
				require.NotZero(t, toHost.pull(50_000))
			}
			host.requireEOF()
		})
	}
}

func TestWhatTheHostWroteOutlivesItsClose(t *testing.T) {
	g := newGuest(t, driver.Options{})
	host, s := g.connect()
	toGuest, _ := flows(host, s, driver.Noise(1, 8<<20))
	g.fill(toGuest)
	host.close()
	g.run()
	require.EqualValues(t, shutdownRcv, s.peerShut, "the guest's writes fail at once")
	g.finish(50_000, toGuest)
	require.EqualValues(t, shutdownBoth, s.peerShut)
	require.Zero(t, g.openStreams())
}

func TestAWaitingHostWriterFailsWhenTheGuestStopsReading(t *testing.T) {
	for _, flags := range []uint32{shutdownRcv, shutdownBoth} {
		g := newGuest(t, driver.Options{})
		host, s := g.connect()
		toGuest, toHost := flows(host, s, driver.Noise(1, 8<<20))
		g.fill(toGuest)
		g.fill(toHost) // the backlog keeps the socket open
		s.shutdown(flags)

		writable, err := unix.Poll([]unix.PollFd{{Fd: int32(host.fd), Events: unix.POLLOUT}}, 0)
		require.NoError(t, err)
		require.Equal(t, 1, writable)
		require.ErrorIs(t, unix.Send(host.fd, []byte("x"), unix.MSG_NOSIGNAL), unix.EPIPE)
	}
}

func TestTheGuestIsToldWhenTheHostStopsReading(t *testing.T) {
	g := newGuest(t, driver.Options{})
	host, s := g.connect()
	require.NoError(t, unix.Shutdown(host.fd, unix.SHUT_RD))
	s.write([]byte("unwanted"))
	g.run()
	require.EqualValues(t, shutdownRcv, s.peerShut)
	host.write([]byte("more"))
	g.run()
	require.Equal(t, "more", string(s.read(10)))
}

func TestAStreamThatTheHostHasLeftMakesWayForANewOne(t *testing.T) {
	g := newGuest(t, driver.Options{})
	host, unread := g.connect()
	toGuest, _ := flows(host, unread, driver.Noise(1, 8<<20))
	g.fill(toGuest)
	host.close()
	for range MaxStreams - 1 {
		_, socket := pair(t)
		require.NoError(t, g.device.Connect(listenPort, socket))
	}
	g.run()
	require.False(t, unread.reset, "while there is room, the guest may still read it")
	g.requireRoundTrip(g.connect())
	require.True(t, unread.reset)
}

func TestTheMostStreamsAllWorkAndOneMoreIsRefused(t *testing.T) {
	g := newGuest(t, driver.Options{})
	hosts := make([]*end, MaxStreams)
	for i := range hosts {
		var socket int
		hosts[i], socket = pair(t)
		require.NoError(t, g.device.Connect(listenPort, socket))
		hosts[i].write([]byte(strconv.Itoa(i)))
	}
	extra, socket := pair(t)
	require.ErrorIs(t, g.device.Connect(listenPort, socket), ErrTooManyStreams)
	extra.requireEOF()

	g.run()
	for _, s := range g.accepted {
		s.write(s.read(10))
		s.send(opShutdown, shutdownBoth, nil)
	}
	g.run()
	for i, host := range hosts {
		host.requireRead(strconv.Itoa(i))
	}
	require.Empty(t, g.socks)
	g.requireRoundTrip(g.connect())
}

func TestStreamsMayBeOpenedWhileTheLoopRuns(t *testing.T) {
	g := newGuest(t, driver.Options{})
	g.Background()
	const streams = 20 // fewer than the buffers already posted
	failures := make(chan error, streams)
	for range streams {
		_, socket := pair(t)
		go func() { failures <- g.device.Connect(listenPort, socket) }()
	}
	for len(g.accepted) < streams {
		g.Wait()
		for _, r := range g.Queues[queueRX].TakeAll() {
			g.receive(r.Data[:r.Len])
			require.NoError(t, <-failures)
		}
	}
}

func TestARestoredGuestLosesItsOldStreamsAndKeepsItsNewOnes(t *testing.T) {
	g := newGuest(t, driver.Options{})
	var old []*sock
	for range 100 { // more than the receive queue holds
		_, s := g.connect()
		old = append(old, s)
	}
	old[0].write([]byte("on its way"))
	for range 2 { // the second copy is made before the first has run
		state := g.device.Save()
		g.device = New()
		g.Migrate(g.device)
		require.NoError(t, g.device.Restore(state))
	}
	host, s := g.connect()
	for _, o := range old {
		require.True(t, o.reset)
		require.NotEqual(t, o.ports, s.ports)
	}
	g.requireRoundTrip(host, s)
}

func TestRestoreResetsStreamsWithNoOtherEvent(t *testing.T) {
	g := newGuest(t, driver.Options{})
	_, s := g.connect()
	state := g.device.Save()
	g.device = New()
	g.Migrate(g.device)
	g.run()
	require.NoError(t, g.device.Restore(state))
	g.run()
	require.True(t, s.reset)
}

func TestAnySavedStateCanBeRestoredButNoLargerOne(t *testing.T) {
	g := newGuest(t, driver.Options{})
	require.ErrorIs(t, g.device.Restore(State{Streams: make([]Ports, maxSaved+1)}), ErrTooManyStreams)
	require.NoError(t, g.device.Restore(State{Streams: make([]Ports, maxSaved)}))
	_, socket := pair(t)
	require.NoError(t, g.device.Connect(listenPort, socket))
	require.NoError(t, g.device.Restore(g.device.Save()))
}

func TestRefusalsOwedToAGuestWithNoBuffersAreBounded(t *testing.T) {
	device := New()
	d := driver.Boot(t, device, driver.Options{})
	for port := range uint32(maxResets + 10) {
		d.Queues[queueTX].Do(driver.Request{Read: [][]byte{packet{SrcCID: 3, DstCID: 2, SrcPort: port, Type: 1, Op: opRequest}.bytes()}})
	}
	require.Len(t, device.resets, maxResets)
}

func TestAPacketOutOfPlaceResetsOnlyItsStream(t *testing.T) {
	for name, offend := range map[string]func(*sock){
		"unknown operation":   func(s *sock) { s.send(99, 0, nil) },
		"second request":      func(s *sock) { s.send(opRequest, 0, nil) },
		"second response":     func(s *sock) { s.send(opResponse, 0, nil) },
		"data after shutdown": func(s *sock) { s.shutdown(shutdownSend); s.write([]byte("x")) },
	} {
		t.Run(name, func(t *testing.T) {
			g := newGuest(t, driver.Options{})
			bystander, other := g.connect()
			host, s := g.connect()
			offend(s)
			g.run()
			require.True(t, s.reset)
			host.requireEOF()
			g.requireRoundTrip(bystander, other)
		})
	}
}

func TestDataForAnotherAddressOrKindOfSocketGoesNowhere(t *testing.T) {
	for _, change := range []func(*packet){
		func(p *packet) { p.SrcCID = 4 }, func(p *packet) { p.DstCID = 1 }, func(p *packet) { p.Type = 2 },
	} {
		g := newGuest(t, driver.Options{})
		host, s := g.connect()
		p := s.header(opRW)
		p.Len = 1
		change(&p)
		g.post(p, []byte("x"))
		g.run()
		host.requireRead("")
	}
}

func TestAMalformedPacketFailsTheDeviceAndEndsItsStreams(t *testing.T) {
	for _, raw := range [][]byte{make([]byte, headerSize-1), packet{Len: 1}.bytes()} {
		g := newGuest(t, driver.Options{})
		host, _ := g.connect()
		g.Queues[queueTX].Add(driver.Request{Read: [][]byte{raw}})
		g.Queues[queueTX].Kick()
		g.RequireFailure(virtio.ErrMalformed)
		host.requireEOF()

		host, socket := pair(t)
		require.ErrorIs(t, g.device.Connect(listenPort, socket), virtio.ErrMalformed)
		host.requireEOF()
	}
}

func TestAReceiveBufferWithNoRoomForDataFailsTheDevice(t *testing.T) {
	device := New()
	d := driver.Boot(t, device, driver.Options{})
	d.Queues[queueRX].Add(driver.Request{Write: []int{headerSize}})
	_, socket := pair(t)
	require.NoError(t, device.Connect(listenPort, socket))
	d.RequireFailure(virtio.ErrMalformed)
}

func FuzzDevice(f *testing.F) {
	to := func(hostPort uint32, op uint16, flags uint32, data string) []byte {
		p := packet{3, 2, listenPort, hostPort, uint32(len(data)), 1, op, flags, 2048, 0}
		return slices.Concat(driver.Seed(queueRX, nil, 100), driver.Seed(queueTX, append(p.bytes(), data...), 0))
	}
	f.Add(slices.Concat(to(7, opRequest, 0, ""), to(7, opRW, 0, "hello"), to(7, opShutdown, shutdownSend, "")))
	f.Add(slices.Concat(to(firstHostPort+1, opResponse, 0, ""), to(firstHostPort+1, opCreditRequest, 0, ""), to(firstHostPort+1, opRST, 0, "")))
	f.Fuzz(func(t *testing.T, script []byte) {
		device := New()
		d := driver.Boot(t, device, driver.Options{})
		caller, first := pair(t)
		listener, second := pair(t)
		require.NoError(t, errors.Join(device.Connect(listenPort, first), device.Offer(7, second)))
		caller.write(make([]byte, 5000))
		listener.write([]byte("greeting"))
		d.Play(script)

		require.NoError(t, errors.Join(device.Restore(device.Save()), d.Transport.Close(), device.Close()))
		for _, host := range []*end{caller, listener} {
			data, err := host.read(1 << 16)
			for len(data) > 0 {
				data, err = host.read(1 << 16)
			}
			require.True(t, errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET), "a socket leaked")
		}
	})
}

func FuzzState(f *testing.F) {
	f.Add(uint32(firstHostPort), uint32(firstHostPort+1), uint32(listenPort))
	f.Add(uint32(1<<32-1), uint32(0), uint32(0))
	f.Fuzz(func(t *testing.T, last, hostPort, guestPort uint32) {
		g := newGuest(t, driver.Options{})
		require.NoError(t, g.device.Restore(State{LastHostPort: last, Streams: []Ports{{hostPort, guestPort}}}))
		g.requireRoundTrip(g.connect())
	})
}
