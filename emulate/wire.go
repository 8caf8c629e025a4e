package emulate

import (
	"encoding/binary"
	"fmt"
	"io"
	"syscall"
	"time"
)

// Each stream has a virtio-serial port to itself, so a slow reader holds back
// that stream alone. A stream's port is numbered like its descriptor.
const (
	portStdin = iota
	portStdout
	portStderr
	portControl
	portCount
)

// The control port carries gob: one job and then requests inwards, reports
// outwards. Both ends are the same binary, so it has no version.
type job struct {
	Args, Env      []string
	Dir, Hostname  string
	Umask          int
	Now            time.Time
	Shares         []string
	Modules        string // the folder to show as /lib/modules
	Terminal       bool   // standard input and output are a pty
	TerminalStderr bool   // and so is standard error
	Window         window
}

type window struct{ Rows, Cols uint16 }

// A request has one field set, or none if it is only to raise an interrupt.
type request struct {
	Signal syscall.Signal
	Resize *window
	Broken int // the output port that nobody reads any more
}

type report struct {
	Event   event
	Status  int    // for eventExited
	Problem string // for eventExited, if the command did not run
}

type event int

const (
	eventBooted event = iota
	eventStarted
	eventSignalled
	eventExited
)

const (
	chunkHeader = 4
	// The Linux driver takes at most 32 KiB in one write.
	maxChunk = 32<<10 - chunkHeader
)

// sendStream copies src to port in chunks, each after its length, and ends with
// an empty one. Closing the port could not mark the end: QEMU drops what is in
// flight. A read error is an end like any other, as it is for a pty.
func sendStream(port io.Writer, src io.Reader) error {
	buf := make([]byte, chunkHeader+maxChunk)
	for {
		n, readErr := src.Read(buf[chunkHeader:])
		if n > 0 {
			binary.LittleEndian.PutUint32(buf, uint32(n))
			if _, err := port.Write(buf[:chunkHeader+n]); err != nil {
				return err
			}
		}
		if readErr != nil {
			return endStream(port)
		}
	}
}

func endStream(port io.Writer) error {
	_, err := port.Write(make([]byte, chunkHeader))
	return err
}

// receiveStream copies one stream from port to dst. If dst fails it calls
// broken, once, and discards the rest.
func receiveStream(dst io.Writer, port io.Reader, broken func(error)) error {
	buf := make([]byte, maxChunk)
	for {
		if _, err := io.ReadFull(port, buf[:chunkHeader]); err != nil {
			return err
		}
		n := binary.LittleEndian.Uint32(buf)
		if n == 0 {
			return nil
		}
		if n > maxChunk {
			return fmt.Errorf("a chunk of %d bytes is over the limit of %d", n, maxChunk)
		}
		if _, err := io.ReadFull(port, buf[:n]); err != nil {
			return err
		}
		if _, err := dst.Write(buf[:n]); err != nil {
			dst = io.Discard
			broken(err)
		}
	}
}
