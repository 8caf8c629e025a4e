package guest

import (
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

const streamSocket = unix.SOCK_STREAM | unix.SOCK_CLOEXEC | unix.SOCK_NONBLOCK

func dialHost(port uint32) (*os.File, error) {
	return dial(unix.AF_VSOCK, &unix.SockaddrVM{CID: unix.VMADDR_CID_HOST, Port: port})
}

func dial(family int, address unix.Sockaddr) (*os.File, error) {
	fd, err := unix.Socket(family, streamSocket, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	err = unix.Connect(fd, address)
	socket := os.NewFile(uintptr(fd), "socket")
	if errors.Is(err, unix.EINPROGRESS) {
		err = awaitConnection(socket)
	}
	if err == nil && family != unix.AF_VSOCK && connectedToItself(fd) {
		err = unix.ECONNREFUSED
	}
	if err != nil {
		_ = socket.Close()
		return nil, os.NewSyscallError("connect", err)
	}
	if family != unix.AF_VSOCK {
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1) // only a matter of speed
	}
	return socket, nil
}

// connectedToItself detects TCP's simultaneous open: with nobody listening on a
// local port, the kernel may pick that very port as the source.
func connectedToItself(fd int) bool {
	local, _ := unix.Getsockname(fd)
	peer, err := unix.Getpeername(fd)
	return err == nil && reflect.DeepEqual(local, peer)
}

func awaitConnection(socket *os.File) (failure error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	err = raw.Write(func(fd uintptr) bool {
		if errno, _ := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_ERROR); errno != 0 {
			failure = unix.Errno(errno)
			return true
		}
		_, err := unix.Getpeername(int(fd))
		return err == nil
	})
	return errors.Join(err, failure)
}

func listen(port uint32) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_VSOCK, streamSocket, 0)
	if err == nil {
		err = errors.Join(unix.Bind(fd, &unix.SockaddrVM{CID: unix.VMADDR_CID_ANY, Port: port}), unix.Listen(fd, 1024))
	}
	if err != nil {
		return nil, fmt.Errorf("listen on vsock: %w", err)
	}
	return os.NewFile(uintptr(fd), "vsock"), nil
}

func accept(listener *os.File) (stream *os.File, err error) {
	raw, err := listener.SyscallConn()
	if err != nil {
		return nil, err
	}
	err = raw.Read(func(fd uintptr) bool {
		for {
			accepted, _, err := unix.Accept4(int(fd), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			switch {
			case err == nil:
				stream = os.NewFile(uintptr(accepted), "vsock")
				return true
			case errors.Is(err, unix.EAGAIN):
				return false
			case !errors.Is(err, unix.EINTR) && !errors.Is(err, unix.ECONNABORTED):
				time.Sleep(10 * time.Millisecond) // no event says that there is room again
			}
		}
	})
	return stream, err
}

// forward joins the host's stream to a TCP port. It fails only before it has replied.
func forward(conn *protocol.Conn, host *os.File, r *protocol.Request) error {
	var local *os.File
	var first error = unix.EINVAL
	for i, ip := range r.Addresses {
		var err error = unix.EINVAL
		switch len(ip) {
		case 4:
			local, err = dial(unix.AF_INET, &unix.SockaddrInet4{Addr: [4]byte(ip), Port: int(r.Port)})
		case 16:
			local, err = dial(unix.AF_INET6, &unix.SockaddrInet6{Addr: [16]byte(ip), Port: int(r.Port)})
		}
		if err == nil {
			break
		}
		if i == 0 {
			first = err
		}
	}
	if local == nil {
		return first
	}
	defer local.Close()
	if conn.Send(protocol.Reply{}) != nil {
		return nil
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		relay(host, local, local)
	}()
	relay(local, conn.Rest(), host)
	// A server may hold on to a connection long after its client has gone. An empty write
	// tells that from a client that has only finished sending.
	for {
		select {
		case <-done:
			return nil
		case <-time.After(time.Second):
		}
		if _, err := host.Write(nil); err != nil {
			return nil
		}
	}
}

// relay copies one direction, and passes its end on. from reads source.
func relay(to *os.File, from io.Reader, source *os.File) {
	b := protocol.NewBuffer()
	defer b.Free()
	for {
		n, readErr := from.Read(b[:])
		if readErr != nil {
			shutDown(to, unix.SHUT_WR)
			return
		}
		if _, err := to.Write(b[:n]); err != nil {
			shutDown(source, unix.SHUT_RD)
			return
		}
	}
}

func shutDown(socket *os.File, how int) {
	_ = control(socket, func(fd int) error { return unix.Shutdown(fd, how) }) // it may be gone already
}

// control uses f's descriptor without making it blocking, as Fd might.
func control(f *os.File, use func(fd int) error) (failure error) {
	raw, err := f.SyscallConn()
	if err != nil {
		return err
	}
	if err := raw.Control(func(fd uintptr) { failure = use(int(fd)) }); err != nil {
		return err
	}
	return failure
}
