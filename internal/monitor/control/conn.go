package control

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// A frame is three 32-bit lengths, then a role for each descriptor, the JSON and
// the blob. The descriptors ride on its first byte.
const (
	headerSize = 12
	maxFiles   = 192 // the deepest root, with the most layers and volumes, takes 159
	maxJSON    = 16 << 10
	// MaxBlob is far above the state of the largest machine.
	MaxBlob = 4 << 20
)

// ErrMalformed means that the other side broke the protocol.
var ErrMalformed = errors.New("malformed control message")

// Files holds descriptors by role.
type Files map[Role][]int

// Take removes and returns the descriptors of a role.
func (f Files) Take(r Role) []int {
	defer delete(f, r)
	return f[r]
}

// One returns the descriptor of a role, or -1 unless there is exactly one.
func (f Files) One(r Role) int {
	if len(f[r]) != 1 {
		return -1
	}
	return f[r][0]
}

// Close closes those that have not been taken.
func (f Files) Close() {
	for r := range f {
		CloseAll(f.Take(r))
	}
}

// CloseAll closes descriptors, whose writes have all been checked already.
func CloseAll(fds []int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}

// Conn frames a socket. One goroutine may receive while any number send.
type Conn struct {
	// File is the socket. Its deadlines apply if it is non-blocking.
	File   *os.File
	sendMu sync.Mutex
}

// Send sends m. The caller keeps its descriptors.
func (c *Conn) Send(m *Message) error {
	text, err := json.Marshal(m)
	if err != nil {
		return err
	}
	frame := make([]byte, headerSize, headerSize+maxFiles+len(text)+len(m.Blob))
	var fds []int
	for role, list := range m.Files {
		for _, fd := range list {
			frame, fds = append(frame, byte(role)), append(fds, fd)
		}
	}
	for i, n := range [...]int{len(fds), len(text), len(m.Blob)} {
		binary.LittleEndian.PutUint32(frame[4*i:], uint32(n))
	}
	frame = append(append(frame, text...), m.Blob...)
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}

	raw, err := c.File.SyscallConn()
	if err != nil {
		return err
	}
	c.sendMu.Lock()
	defer c.sendMu.Unlock()
	waitErr := raw.Write(func(fd uintptr) bool {
		for err = nil; len(frame) > 0 && (err == nil || errors.Is(err, unix.EINTR)); {
			var n int
			if n, err = unix.SendmsgN(int(fd), frame, rights, nil, unix.MSG_NOSIGNAL); err == nil {
				frame, rights = frame[n:], nil
			}
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	if waitErr != nil {
		return waitErr
	}
	return os.NewSyscallError("sendmsg", err)
}

// Receive waits for a message. The caller must close or take its Files.
func (c *Conn) Receive() (_ *Message, err error) {
	var header [headerSize]byte
	n, fds, err := c.receiveFirst(header[:])
	defer func() {
		if err != nil {
			CloseAll(fds)
		}
	}()
	if err != nil {
		return nil, err
	}
	if _, err := io.ReadFull(c.File, header[n:]); err != nil {
		return nil, err
	}
	files, text, blob := binary.LittleEndian.Uint32(header[:]), binary.LittleEndian.Uint32(header[4:]), binary.LittleEndian.Uint32(header[8:])
	if files != uint32(len(fds)) || text > maxJSON || blob > MaxBlob {
		return nil, fmt.Errorf("%w: %d of %d descriptors, %d and %d bytes", ErrMalformed, len(fds), files, text, blob)
	}
	body := make([]byte, files+text+blob)
	if _, err := io.ReadFull(c.File, body); err != nil {
		return nil, err
	}
	m := &Message{Blob: body[files+text:], Files: Files{}}
	if err := json.Unmarshal(body[files:files+text], m); err != nil {
		return nil, fmt.Errorf("%w: %.100q", ErrMalformed, err.Error())
	}
	for i, fd := range fds {
		m.Files[Role(body[i])] = append(m.Files[Role(body[i])], fd)
	}
	return m, nil
}

func (c *Conn) receiveFirst(p []byte) (n int, fds []int, err error) {
	raw, err := c.File.SyscallConn()
	if err != nil {
		return 0, nil, err
	}
	var rights [unix.SizeofCmsghdr + 4*maxFiles]byte
	var size int
	waitErr := raw.Read(func(fd uintptr) bool {
		for err = unix.EINTR; errors.Is(err, unix.EINTR); {
			n, size, _, _, err = unix.Recvmsg(int(fd), p, rights[:], unix.MSG_CMSG_CLOEXEC)
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	switch {
	case waitErr != nil:
		return 0, nil, waitErr
	case err != nil:
		return 0, nil, os.NewSyscallError("recvmsg", err)
	case n == 0:
		return 0, nil, io.EOF
	case size == 0:
		return n, nil, nil
	}
	messages, err := unix.ParseSocketControlMessage(rights[:size])
	if err == nil {
		fds, err = unix.ParseUnixRights(&messages[0])
	}
	return n, fds, err
}
