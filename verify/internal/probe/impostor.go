package main

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// impersonate stands for an agent that the guest's root has taken over. A file that
// the engine writes becomes, byte for byte, the answer to its next request. An empty
// one leaves that request unanswered.
func impersonate() error {
	host, err1 := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM, 0)
	listener, err2 := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM, 0)
	setup := protocol.NewConn(os.NewFile(uintptr(host), "vsock"))
	err := errors.Join(err1, err2,
		unix.Bind(listener, &unix.SockaddrVM{CID: unix.VMADDR_CID_ANY, Port: protocol.AgentPort}), unix.Listen(listener, 16),
		uninterrupted(func() error {
			return unix.Connect(host, &unix.SockaddrVM{CID: unix.VMADDR_CID_HOST, Port: protocol.SetupPort})
		}),
		setup.Receive(new(protocol.Setup)), setup.Send(protocol.Reply{Version: protocol.Version}))

	var answer []byte
	var unanswered []*os.File
	for scripted := false; err == nil; {
		var fd int
		if err = uninterrupted(func() (err error) { fd, _, err = unix.Accept(listener); return err }); err != nil {
			break
		}
		stream := os.NewFile(uintptr(fd), "vsock")
		conn := protocol.NewConn(stream)
		var r protocol.Request
		// The engine hangs up on much of this, so failures to write are expected.
		switch {
		case conn.Receive(&r) != nil:
		case r.Op == protocol.OpWrite:
			answer, err = io.ReadAll(conn.Body())
			scripted, _ = true, conn.Send(protocol.Reply{})
		case !scripted:
			_ = conn.Send(protocol.Reply{})
		case len(answer) == 0:
			scripted, unanswered = false, append(unanswered, stream)
			continue
		default:
			_, _ = stream.Write(answer)
			scripted = false
		}
		_ = stream.Close()
	}
	for _, stream := range unanswered {
		_ = stream.Close()
	}
	return err
}

func uninterrupted(f func() error) error {
	for {
		if err := f(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
