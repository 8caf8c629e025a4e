package peer

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

func listenVsock() (*os.File, error) {
	fd, err := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("make a vsock socket: %w", err)
	}
	if err := errors.Join(unix.Bind(fd, &unix.SockaddrVM{CID: unix.VMADDR_CID_ANY, Port: protocol.SetupPort}), unix.Listen(fd, 1)); err != nil {
		return nil, errors.Join(fmt.Errorf("listen on the host's vsock port %d: %w", protocol.SetupPort, err), unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), "vsock"), nil
}

// acceptVsock turns away any other machine on the host.
func acceptVsock(listener *os.File, cid uint32) (stream *os.File, failure error) {
	raw, err := listener.SyscallConn()
	if err != nil {
		return nil, err
	}
	err = raw.Read(func(listening uintptr) bool {
		for {
			fd, from, err := unix.Accept4(int(listening), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			if err != nil {
				failure = err
				return !errors.Is(err, unix.EAGAIN)
			}
			if from, ok := from.(*unix.SockaddrVM); ok && from.CID == cid {
				stream, failure = os.NewFile(uintptr(fd), "vsock"), nil
				return true
			}
			_ = unix.Close(fd)
		}
	})
	return stream, errors.Join(err, failure)
}

// dialVsock gives up soon: a request that meets a reset is dropped with no answer.
func dialVsock(cid uint32) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("make a vsock socket: %w", err)
	}
	if err = unix.SetsockoptTimeval(fd, unix.AF_VSOCK, unix.SO_VM_SOCKETS_CONNECT_TIMEOUT, &unix.Timeval{Usec: 20_000}); err == nil {
		err = unix.Connect(fd, &unix.SockaddrVM{CID: cid, Port: protocol.AgentPort})
	}
	if err = errors.Join(err, unix.SetNonblock(fd, true)); err != nil {
		return nil, errors.Join(fmt.Errorf("connect to the agent: %w", err), unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), "vsock"), nil
}
