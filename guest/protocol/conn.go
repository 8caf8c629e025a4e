// Package protocol is what the engine and a guest's agent say to each other over
// vsock. The engine does not trust the agent, so every frame has a limit.
//
// A connection carries one request. A frame is a kind byte, a 32-bit
// little-endian length and that many bytes. Snapshots hold old agents, so the
// meaning of a field never changes, and an engine sends only what the agent's
// [Version] has.
package protocol

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync"
)

const (
	// Version is the protocol's version, which the agent states when it boots.
	Version = 5
	// VersionSync is the first with OpSync.
	VersionSync = 2
	// VersionOptions is the first with [Options], OpPrepare, and marks in a watch.
	VersionOptions = 3
	// VersionLog is the first with OpLog.
	VersionLog = 5
	// SetupPort is the host's port that the agent calls once, at boot.
	SetupPort = 1
	// AgentPort is the guest's port for requests.
	AgentPort = 1

	// MaxMessage bounds a frame of JSON.
	MaxMessage = 4 << 20
	// MaxData bounds any other frame.
	MaxData = 64<<10 - headerSize

	headerSize = 5
)

// Kind says what a frame holds.
type Kind byte

// The kinds of frame.
const (
	Message Kind = 1 + iota // JSON
	Data                    // standard input or output, or a file's content
	Stderr
	End // of a run of Data
)

// ErrMalformed means that the other side broke the protocol.
var ErrMalformed = errors.New("malformed message")

// Conn frames a stream. One goroutine may receive while any number send.
type Conn struct {
	stream io.ReadWriteCloser
	reader *bufio.Reader
	sendMu sync.Mutex
}

// NewConn frames stream.
func NewConn(stream io.ReadWriteCloser) *Conn {
	return &Conn{stream: stream, reader: bufio.NewReaderSize(stream, 512)}
}

// Close closes the stream.
func (c *Conn) Close() error { return c.stream.Close() }

// Rest returns what follows the frames received so far.
func (c *Conn) Rest() io.Reader { return c.reader }

// AppendMessage appends the frame that Send would write.
func AppendMessage(frames []byte, message any) ([]byte, error) {
	text, err := json.Marshal(message)
	if err != nil {
		return nil, err
	}
	if len(text) > MaxMessage {
		return nil, fmt.Errorf("the message takes %d bytes, and the limit is %d", len(text), MaxMessage)
	}
	return appendFrame(frames, Message, text), nil
}

func appendFrame(frames []byte, kind Kind, data []byte) []byte {
	return append(binary.LittleEndian.AppendUint32(append(frames, byte(kind)), uint32(len(data))), data...)
}

func (c *Conn) write(frames []byte) error {
	c.sendMu.Lock()
	defer c.sendMu.Unlock()
	_, err := c.stream.Write(frames)
	return err
}

// Send sends a message.
func (c *Conn) Send(message any) error {
	frame, err := AppendMessage(nil, message)
	if err != nil {
		return err
	}
	return c.write(frame)
}

// SendData sends one frame of at most MaxData bytes.
func (c *Conn) SendData(kind Kind, data []byte) error { return c.write(appendFrame(nil, kind, data)) }

// Buffer holds a frame's data, with room to send it without a copy.
type Buffer [headerSize + MaxData]byte

var buffers = sync.Pool{New: func() any { return new(Buffer) }}

// NewBuffer returns a buffer of any content.
func NewBuffer() *Buffer { return buffers.Get().(*Buffer) }

// Free gives the buffer back for reuse.
func (b *Buffer) Free() { buffers.Put(b) }

// Data is where the data goes.
func (b *Buffer) Data() []byte { return b[headerSize:] }

// SendBuffer sends the first n bytes of b's Data.
func (c *Conn) SendBuffer(kind Kind, b *Buffer, n int) error {
	b[0] = byte(kind)
	binary.LittleEndian.PutUint32(b[1:], uint32(n))
	return c.write(b[:headerSize+n])
}

// SendAll sends r as Data frames and an End. If r fails, there is no End.
func (c *Conn) SendAll(r io.Reader) (readErr, sendErr error) {
	b := NewBuffer()
	defer b.Free()
	for {
		n, err := r.Read(b.Data())
		if n > 0 {
			if err := c.SendBuffer(Data, b, n); err != nil {
				return nil, err
			}
		}
		if err == io.EOF {
			return nil, c.SendData(End, nil)
		}
		if err != nil {
			return err, nil
		}
	}
}

// Next waits for a frame and returns its kind and length. The caller must
// consume it with one of the Read methods.
func (c *Conn) Next() (Kind, int, error) {
	header, err := c.reader.Peek(headerSize)
	if err != nil {
		return 0, 0, unexpected(err)
	}
	kind, n, limit := Kind(header[0]), binary.LittleEndian.Uint32(header[1:]), uint32(0)
	switch kind {
	case Message:
		limit = MaxMessage
	case Data, Stderr:
		limit = MaxData
	}
	if kind < Message || kind > End || n > limit || n == 0 && kind != End {
		return 0, 0, fmt.Errorf("%w: a frame of kind %d and %d bytes", ErrMalformed, kind, n)
	}
	_, err = c.reader.Discard(headerSize)
	return kind, int(n), err
}

// ReadMessage consumes a Message frame of n bytes.
func (c *Conn) ReadMessage(n int, message any) error {
	text := make([]byte, n)
	if _, err := io.ReadFull(c.reader, text); err != nil {
		return unexpected(err)
	}
	if err := json.Unmarshal(text, message); err != nil {
		return fmt.Errorf("%w: %.100q", ErrMalformed, err.Error())
	}
	return nil
}

// ReadData consumes a frame of n bytes and passes it to use, which must not keep it.
func (c *Conn) ReadData(n int, use func([]byte)) error {
	b := NewBuffer()
	defer b.Free()
	if _, err := io.ReadFull(c.reader, b[:n]); err != nil {
		return unexpected(err)
	}
	use(b[:n])
	return nil
}

// Receive receives a message.
func (c *Conn) Receive(message any) error {
	kind, n, err := c.Next()
	if err != nil {
		return err
	}
	if kind != Message {
		return fmt.Errorf("%w: data where a message was due", ErrMalformed)
	}
	return c.ReadMessage(n, message)
}

// ReceiveOutput passes a process's output to use, until it exits or use fails.
func (c *Conn) ReceiveOutput(use func(Kind, []byte) error) (*Exit, error) {
	for {
		var reply Reply
		var useErr error
		kind, n, err := c.Next()
		switch {
		case err != nil:
		case kind == Data || kind == Stderr:
			err = c.ReadData(n, func(data []byte) { useErr = use(kind, data) })
		case kind == Message:
			err = c.ReadMessage(n, &reply)
		}
		if err = cmp.Or(err, useErr); err != nil || reply.Exit != nil {
			return reply.Exit, err
		}
		if kind == Message || kind == End {
			return nil, fmt.Errorf("%w: a frame of kind %d among a process's output", ErrMalformed, kind)
		}
	}
}

// Body reads Data frames up to an End. A Reply in their place gives its error.
func (c *Conn) Body() io.Reader { return &body{conn: c} }

type body struct {
	conn *Conn
	left int
	err  error
}

func (b *body) Read(p []byte) (n int, err error) {
	if b.left == 0 && b.err == nil {
		b.left, b.err = b.next()
	}
	if b.err != nil {
		return 0, b.err
	}
	n, err = b.conn.reader.Read(p[:min(len(p), b.left)])
	b.left, b.err = b.left-n, unexpected(err)
	return n, b.err
}

func (b *body) next() (int, error) {
	kind, n, err := b.conn.Next()
	var reply Reply
	switch {
	case err != nil || kind == Data:
		return n, err
	case kind == End:
		return 0, io.EOF
	case kind == Message && b.conn.ReadMessage(n, &reply) == nil && reply.Error != nil:
		return 0, reply.Error
	}
	return 0, fmt.Errorf("%w: a frame of kind %d among data", ErrMalformed, kind)
}

// unexpected keeps a lost connection from passing for the end of some data.
func unexpected(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}
