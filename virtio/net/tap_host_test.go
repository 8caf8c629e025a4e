//go:build host

package net

import (
	"encoding/binary"
	"io"
	stdnet "net"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/virtio"
	"github.com/bulkhead-vm/bulkhead/virtio/internal/driver"
)

var (
	hostMAC         = stdnet.HardwareAddr{2, 0, 0, 0, 0, 1}
	hostIP, guestIP = stdnet.IP{192, 0, 2, 1}, stdnet.IP{192, 0, 2, 2}
)

const (
	hostPort, guestPort = 80, 4000
	segmentSize         = 1460
	tcpStart            = 14 + 20
	syn, ack            = 0x02, 0x10
)

// newTap moves the test to a new network namespace, and returns a device on a
// tap there with a listener behind it.
func newTap(t *testing.T) (virtio.Device, *stdnet.TCPListener) {
	runtime.LockOSThread() // for good, so that the thread ends with the test
	require.NoError(t, unix.Unshare(unix.CLONE_NEWNET))
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	require.NoError(t, err)
	tap := os.NewFile(uintptr(fd), "tap")
	t.Cleanup(func() { require.NoError(t, tap.Close()) })
	request, err := unix.NewIfreq("tap0")
	require.NoError(t, err)
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	require.NoError(t, unix.IoctlIfreq(fd, unix.TUNSETIFF, request))
	require.NoError(t, unix.IoctlSetPointerInt(fd, unix.TUNSETVNETHDRSZ, headerSize))

	link, err := netlink.LinkByName("tap0")
	require.NoError(t, err)
	require.NoError(t, netlink.LinkSetHardwareAddr(link, hostMAC))
	require.NoError(t, netlink.AddrAdd(link, &netlink.Addr{IPNet: &stdnet.IPNet{IP: hostIP, Mask: stdnet.CIDRMask(24, 32)}}))
	require.NoError(t, netlink.LinkSetUp(link))
	require.NoError(t, netlink.NeighAdd(&netlink.Neigh{
		LinkIndex: link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: guestIP, HardwareAddr: guestMAC[:],
	}))
	listener, err := stdnet.ListenTCP("tcp4", &stdnet.TCPAddr{IP: hostIP, Port: hostPort})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, listener.Close()) })
	require.NoError(t, listener.SetDeadline(time.Now().Add(time.Minute)))

	dev, err := New(Config{Tap: tap, MAC: guestMAC})
	require.NoError(t, err)
	return dev, listener
}

// client is just enough TCP for a link that loses nothing.
type client struct {
	guest
	seq, ack uint32
	inbox    [][]byte
}

// segment leaves the TCP checksum, and any segmentation, to the host.
func (c *client) segment(flags byte, options, data []byte) {
	be, le := binary.BigEndian, binary.LittleEndian
	tcp := be.AppendUint32(be.AppendUint32(be.AppendUint32(nil, guestPort<<16|hostPort), c.seq), c.ack)
	tcp = append(append(tcp, byte(20+len(options))<<2, flags, 0xff, 0xff, 0, 0, 0, 0), options...)
	ip := slices.Concat([]byte{0x45, 0, 0, 0, 0, 0, 0x40, 0, 64, unix.IPPROTO_TCP, 0, 0}, guestIP, hostIP)
	be.PutUint16(ip[2:], uint16(len(ip)+len(tcp)+len(data)))
	var sum uint32
	for word := range slices.Chunk(ip, 2) {
		sum += uint32(be.Uint16(word))
		sum = sum&0xffff + sum>>16
	}
	be.PutUint16(ip[10:], ^uint16(sum))

	h := frame(flagNeedsCsum, gsoNone, 0, 0)
	if len(data) > segmentSize {
		h = frame(flagNeedsCsum, gsoTCPv4, segmentSize, 0)
	}
	le.PutUint16(h[6:], tcpStart)
	le.PutUint16(h[8:], 16)
	c.send(h, slices.Concat[[]byte](hostMAC, guestMAC[:], []byte{8, 0}, ip, tcp), data)
	c.seq += uint32(len(data))
}

// next waits for a TCP segment.
func (c *client) next() (h header, seq uint32, data []byte) {
	for deadline := time.Now().Add(time.Minute); ; {
		for len(c.inbox) > 0 {
			h, f := header(c.inbox[0]), c.inbox[0][headerSize:]
			c.inbox = c.inbox[1:]
			if f[12] == 8 && f[13] == 0 && f[14+9] == unix.IPPROTO_TCP {
				return h, binary.BigEndian.Uint32(f[tcpStart+4:]), f[tcpStart+4*int(f[tcpStart+12]>>4):]
			}
		}
		require.True(c.T, time.Now().Before(deadline), "no segment came")
		c.refill()
		c.inbox = c.receive()
	}
}

// exchange sends data to the listener and back, and returns the headers that the guest got.
func exchange(t *testing.T, g guest, listener *stdnet.TCPListener) (headers []header) {
	c := &client{guest: g}
	c.segment(syn, []byte{2, 4, segmentSize >> 8, segmentSize & 0xff}, nil)
	_, seq, _ := c.next()
	c.seq, c.ack = 1, seq+1
	c.segment(ack, nil, nil)
	conn, err := listener.AcceptTCP()
	require.NoError(t, err)
	defer conn.Close()
	require.NoError(t, conn.SetLinger(0))
	require.NoError(t, conn.SetWriteBuffer(200_000))
	require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))

	data := driver.Noise(1, 50_000)
	c.segment(ack, nil, data)
	got := make([]byte, len(data))
	_, err = io.ReadFull(conn, got)
	require.NoError(t, err)
	require.Equal(t, data, got)

	_, err = conn.Write(data)
	require.NoError(t, err)
	for got = nil; len(got) < len(data); {
		if h, seq, payload := c.next(); seq == c.ack && len(payload) > 0 {
			got, headers, c.ack = append(got, payload...), append(headers, h), c.ack+uint32(len(payload))
			c.segment(ack, nil, nil)
		}
	}
	require.Equal(t, data, got)
	g.take() // so that no later exchange sees a retransmission
	return headers
}

func TestHostOffloadedTCPCrossesATapBeforeAndAfterARestore(t *testing.T) {
	dev, listener := newTap(t)
	g := guest{driver.Boot(t, dev, driver.Options{})}
	segmented := func(h header) bool { return h[0] == flagNeedsCsum && h[1] == gsoTCPv4 }
	require.True(t, slices.ContainsFunc(exchange(t, g, listener), segmented))

	dev, listener = newTap(t)
	g.Migrate(dev)
	require.True(t, slices.ContainsFunc(exchange(t, g, listener), segmented))
}

func TestHostADriverThatDeclinesOffloadsGetsFinishedFrames(t *testing.T) {
	dev, listener := newTap(t)
	g := guest{driver.Boot(t, dev, driver.Options{})} // turns the tap's offloads on
	g.Start(driver.Options{Decline: featureGuestCsum | featureMrgRxbuf})
	for _, h := range exchange(t, g, listener) {
		require.Zero(t, h)
	}
}

func TestHostFramesThatATapRefusesAreLostAndALostTapFailsTheDevice(t *testing.T) {
	dev, listener := newTap(t)
	g := guest{driver.Boot(t, dev, driver.Options{})}
	g.send(plain(5))
	g.send(frame(flagNeedsCsum, gsoTCPv4, 0, 100))
	require.NotEmpty(t, exchange(t, g, listener))
	require.Nil(t, dev.(*device).tx.joined, "frames go straight from guest memory")

	g.receive()
	g.refill()
	link, err := netlink.LinkByName("tap0")
	require.NoError(t, err)
	require.NoError(t, netlink.LinkDel(link))
	g.RequireFailure(unix.EBADFD)
}
