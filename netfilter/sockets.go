package netfilter

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	proxyPort     = 1 // where the sockets are bound; the guest never sees it
	backlog       = 1024
	udpHeaderSize = 8
	maxPayload    = 65535 - 20 - udpHeaderSize
)

// SocketFiles is how many files [Namespace.OpenSockets] returns.
const SocketFiles = 3

// OpenSockets makes the sockets that take what is allowed, for [NewSockets]. They need no
// privilege from then on. While they are closed, everything is refused. Close them before
// asking again.
func (n *Namespace) OpenSockets() ([]*os.File, error) {
	var s sockets
	if err := n.inside("open the sockets", s.open); err != nil {
		s.close()
		return nil, err
	}
	return []*os.File{s.tcp, s.udp, s.raw}, nil
}

// NewSockets takes what [Namespace.OpenSockets] returned, which the caller keeps. The
// listener gets every allowed TCP connection, whose LocalAddr is the destination that the
// guest dialled.
func NewSockets(files []*os.File) (net.Listener, *PacketConn, error) {
	if len(files) != SocketFiles {
		return nil, nil, fmt.Errorf("netfilter: %d sockets, not %d", len(files), SocketFiles)
	}
	s := sockets{files[0], files[1], files[2]}
	tcp, err := net.FileListener(s.tcp)
	if err != nil {
		return nil, nil, fmt.Errorf("netfilter: take the TCP listener: %w", err)
	}
	udp, err := s.packetConn()
	if err != nil {
		return nil, nil, errors.Join(fmt.Errorf("netfilter: take the UDP sockets: %w", err), tcp.Close())
	}
	return tcp, udp, nil
}

type sockets struct{ tcp, udp, raw *os.File }

func (s *sockets) open() (err error) {
	local := &unix.SockaddrInet4{Addr: netip.MustParseAddr(GatewayAddr).As4(), Port: proxyPort}
	s.tcp, err = transparentSocket("TCP", unix.SOCK_STREAM, unix.IPPROTO_TCP, func(fd int) error {
		// An earlier owner's connections may linger. A second listener is still refused.
		return errors.Join(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1), unix.Bind(fd, local), unix.Listen(fd, backlog))
	})
	if err != nil {
		return err
	}
	s.udp, err = transparentSocket("UDP", unix.SOCK_DGRAM, unix.IPPROTO_UDP, func(fd int) error {
		return errors.Join(unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_RECVORIGDSTADDR, 1), unix.Bind(fd, local))
	})
	if err != nil {
		return err
	}
	// A reply must come from the port that the guest wrote to. A raw socket
	// can send from any, where UDP would need a socket for each. Its filter
	// turns away the copy that it would get of every datagram.
	s.raw, err = transparentSocket("raw", unix.SOCK_RAW, unix.IPPROTO_UDP, func(fd int) error {
		none := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}
		return unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: 1, Filter: &none})
	})
	return err
}

func transparentSocket(name string, kind, protocol int, setUp func(fd int) error) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_INET, kind|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return nil, fmt.Errorf("make the %s socket: %w", name, err)
	}
	if err := errors.Join(unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_TRANSPARENT, 1), setUp(fd)); err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("set up the %s socket: %w", name, err)
	}
	return os.NewFile(uintptr(fd), name), nil
}

func (s *sockets) close() {
	for _, f := range []*os.File{s.tcp, s.udp, s.raw} {
		_ = f.Close() // A nil file reports an error and no more.
	}
}

func (s *sockets) packetConn() (*PacketConn, error) {
	in, err := net.FilePacketConn(s.udp)
	if err != nil {
		return nil, err
	}
	out, err := net.FilePacketConn(s.raw)
	if err != nil {
		_ = in.Close()
		return nil, err
	}
	c := &PacketConn{in: in.(*net.UDPConn), out: out.(*net.IPConn)}
	if c.reader, err = c.in.SyscallConn(); err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}

// Datagram is a UDP datagram between the guest and a remote address.
type Datagram struct {
	Guest   netip.AddrPort
	Remote  netip.AddrPort // as the guest sees it
	Payload []byte
}

// PacketConn carries the guest's UDP traffic, for every destination.
type PacketConn struct {
	in     *net.UDPConn
	reader syscall.RawConn
	out    *net.IPConn
}

// receiveBuffers are borrowed only once a datagram is waiting, so that an idle
// guest holds none.
var receiveBuffers = sync.Pool{New: func() any { return new([maxPayload]byte) }}

// Receive waits for a datagram from the guest. The payload is the caller's to
// keep. After Close the error is net.ErrClosed.
func (c *PacketConn) Receive() (d Datagram, err error) {
	waitErr := c.reader.Read(func(fd uintptr) bool {
		// Peeking at nothing is the test for a waiting datagram.
		if _, _, err = unix.Recvfrom(int(fd), nil, unix.MSG_PEEK); err == nil {
			d, err = receive(int(fd))
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	if err != nil && waitErr == nil {
		return d, fmt.Errorf("netfilter: receive: %w", err)
	}
	return d, waitErr
}

func receive(fd int) (d Datagram, err error) {
	buffer := receiveBuffers.Get().(*[maxPayload]byte)
	defer receiveBuffers.Put(buffer)
	var control [64]byte
	n, controlSize, _, from, err := unix.Recvmsg(fd, buffer[:], control[:], 0)
	if err != nil {
		return d, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:controlSize])
	if err != nil || len(messages) != 1 {
		return d, errors.New("the kernel gave no original destination")
	}
	to, err := unix.ParseOrigDstAddr(&messages[0])
	if err != nil {
		return d, err
	}
	return Datagram{Guest: addrPort(from), Remote: addrPort(to), Payload: slices.Clone(buffer[:n])}, nil
}

func addrPort(sa unix.Sockaddr) netip.AddrPort {
	if v4, ok := sa.(*unix.SockaddrInet4); ok {
		return netip.AddrPortFrom(netip.AddrFrom4(v4.Addr), uint16(v4.Port))
	}
	return netip.AddrPort{}
}

// Send sends d to the guest, as if from d.Remote.
func (c *PacketConn) Send(d Datagram) error {
	if !d.Guest.Addr().Is4() || !d.Remote.Addr().Is4() || len(d.Payload) > maxPayload {
		return fmt.Errorf("netfilter: a datagram needs IPv4 addresses and at most %d bytes", maxPayload)
	}
	// The checksum stays zero, for none, as IPv4 permits: the link is memory.
	packet := make([]byte, udpHeaderSize, udpHeaderSize+len(d.Payload))
	binary.BigEndian.PutUint16(packet[0:], d.Remote.Port())
	binary.BigEndian.PutUint16(packet[2:], d.Guest.Port())
	binary.BigEndian.PutUint16(packet[4:], uint16(udpHeaderSize+len(d.Payload)))
	source := unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: d.Remote.Addr().As4()})
	_, _, err := c.out.WriteMsgIP(append(packet, d.Payload...), source, &net.IPAddr{IP: d.Guest.Addr().AsSlice()})
	return err
}

// Close ends any Receive. Datagrams are refused from then on.
func (c *PacketConn) Close() error { return errors.Join(c.in.Close(), c.out.Close()) }
