package calls

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

func (c *Conn) send(f *frame) error {
	rights, err := rightsOf(f.files)
	if err != nil {
		return err
	}
	data := append(make([]byte, 0, headerSize+len(f.method)+len(f.body)), f.kind, byte(len(f.method)))
	data = binary.LittleEndian.AppendUint64(data, f.number)
	data = binary.LittleEndian.AppendUint32(data, uint32(len(f.body)))
	data = append(append(data, f.method...), f.body...)

	c.sending.Lock()
	defer c.sending.Unlock()
	n, _, err := c.socket.WriteMsgUnix(data, rights, nil)
	runtime.KeepAlive(f.files)
	if err == nil && n < len(data) {
		_, err = c.socket.Write(data[n:])
	}
	if err != nil {
		c.end(err)
		return context.Cause(c.ctx)
	}
	return nil
}

// rightsOf does without Fd, which would change the mode of a file that others share.
func rightsOf(files []*os.File) ([]byte, error) {
	if len(files) == 0 {
		return nil, nil
	}
	var fds []int
	for _, file := range files {
		raw, err := file.SyscallConn()
		if err != nil {
			return nil, err
		}
		if err := raw.Control(func(fd uintptr) { fds = append(fds, int(fd)) }); err != nil {
			return nil, err
		}
	}
	return unix.UnixRights(fds...), nil
}

func (c *Conn) receive() (_ *frame, err error) {
	var header [headerSize]byte
	rights := make([]byte, unix.CmsgSpace(4*maxFiles))
	n, size, flags, _, err := c.socket.ReadMsgUnix(header[:], rights)
	if err != nil {
		return nil, err
	}
	f := &frame{files: filesOf(rights[:size])}
	defer func() {
		if err != nil {
			CloseAll(f.files)
		}
	}()
	if flags&unix.MSG_CTRUNC != 0 {
		// There were too many, or this process has no room. Either fails only this call.
		CloseAll(f.files)
		f.files = nil
	}
	if _, err := io.ReadFull(c.socket, header[n:]); err != nil {
		return nil, err
	}

	f.kind, f.number = header[0], binary.LittleEndian.Uint64(header[2:])
	nameSize, bodySize := int(header[1]), binary.LittleEndian.Uint32(header[10:])
	if f.kind < kindCall || f.kind > kindFailure || bodySize > MaxMessage {
		return nil, fmt.Errorf("it sent a frame of kind %d and %d bytes", f.kind, bodySize)
	}
	rest := make([]byte, nameSize+int(bodySize))
	if _, err := io.ReadFull(c.socket, rest); err != nil {
		return nil, err
	}
	f.method, f.body = string(rest[:nameSize]), rest[nameSize:]
	return f, nil
}

func filesOf(rights []byte) (files []*os.File) {
	messages, _ := unix.ParseSocketControlMessage(rights) // the kernel wrote them
	for i := range messages {
		fds, _ := unix.ParseUnixRights(&messages[i]) // any other kind holds none
		for _, fd := range fds {
			files = append(files, os.NewFile(uintptr(fd), "passed"))
		}
	}
	return files
}
