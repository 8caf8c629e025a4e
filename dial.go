package bulkhead

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// DialContext connects to a TCP port from inside the guest, with or without a
// network. network is "tcp", "tcp4" or "tcp6", and the host is "localhost", empty
// or an IP address. The connection has a CloseWrite method. It suits
// [net/http.Transport].
func (s *Sandbox) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := s.dial(ctx, network, address)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Addr: guestAddr(address), Err: err}
	}
	return conn, nil
}

func (s *Sandbox) dial(ctx context.Context, network, address string) (net.Conn, error) {
	host, portText, err := net.SplitHostPort(address)
	port, badPort := strconv.ParseUint(portText, 10, 16)
	if err != nil || badPort != nil || port == 0 || !slices.Contains([]string{"tcp", "tcp4", "tcp6"}, network) {
		return nil, fmt.Errorf("%w address: use TCP and HOST:PORT", ErrInvalid)
	}
	candidates := []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}
	if host != "" && !strings.EqualFold(host, "localhost") {
		ip, _ := netip.ParseAddr(host)
		candidates = []netip.Addr{ip.Unmap()}
	}
	request := &protocol.Request{Op: protocol.OpDial, Port: uint16(port)}
	for _, ip := range candidates {
		if ip.Is4() && network != "tcp6" || ip.Is6() && network != "tcp4" {
			request.Addresses = append(request.Addresses, ip.AsSlice())
		}
	}
	if request.Addresses == nil {
		return nil, fmt.Errorf("%w host: use localhost or an IP address", ErrInvalid)
	}
	call, _, err := s.stream(ctx, request)
	if err != nil {
		return nil, err
	}
	if err := call.Release(); err != nil {
		_ = call.Close()
		return nil, err
	}
	return &guestConn{reader: call.Rest(), socket: call.Stream.File, call: call, remote: guestAddr(address)}, nil
}

type guestAddr string

func (guestAddr) Network() string  { return "tcp" }
func (a guestAddr) String() string { return string(a) }

type guestConn struct {
	socket *os.File
	call   io.Closer
	remote guestAddr

	mu     sync.Mutex
	reader io.Reader // the socket, behind a buffer
}

func (c *guestConn) Read(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	n, err := c.reader.Read(p)
	return n, c.wrap("read", err)
}

func (c *guestConn) Write(p []byte) (int, error) {
	n, err := c.socket.Write(p)
	return n, c.wrap("write", err)
}

// wrap gives errors the shape that users of a net.Conn test for.
func (c *guestConn) wrap(op string, err error) error {
	pathErr, ok := err.(*os.PathError) //nolint:errorlint // os.File returns it bare
	if !ok {
		return err
	}
	if err = pathErr.Err; err == os.ErrClosed { //nolint:errorlint // likewise
		err = net.ErrClosed
	}
	return &net.OpError{Op: op, Net: "tcp", Addr: c.remote, Err: err}
}

// CloseWrite tells the guest that nothing more is coming.
func (c *guestConn) CloseWrite() error {
	raw, err := c.socket.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = unix.Shutdown(int(fd), unix.SHUT_WR) }); closed != nil {
		return net.ErrClosed
	}
	return os.NewSyscallError("shutdown", err)
}

func (c *guestConn) Close() error                       { return c.wrap("close", c.call.Close()) }
func (c *guestConn) LocalAddr() net.Addr                { return guestAddr("localhost:0") }
func (c *guestConn) RemoteAddr() net.Addr               { return c.remote }
func (c *guestConn) SetDeadline(t time.Time) error      { return c.socket.SetDeadline(t) }
func (c *guestConn) SetReadDeadline(t time.Time) error  { return c.socket.SetReadDeadline(t) }
func (c *guestConn) SetWriteDeadline(t time.Time) error { return c.socket.SetWriteDeadline(t) }
