package gateway

import (
	"encoding/binary"
	"io"
	"slices"
)

// A message is passed on whole as soon as it ends, so these follow the framing of the
// protocols that have messages.

// frame is the one that is being read.
type frame struct {
	left  uint64
	first byte // of a WebSocket frame's header
}

// payload reads the next piece of the frame.
func (b *scrubbed) payload() ([]byte, error) {
	piece := b.buffer[:min(b.frame.left, uint64(len(b.buffer)))]
	b.frame.left -= uint64(len(piece))
	_, err := io.ReadFull(b.source, piece)
	if err == io.EOF {
		err = io.ErrUnexpectedEOF
	}
	return piece, err
}

// envelopes follows gRPC and Connect, whose messages come after flags and a length.
func (b *scrubbed) envelopes() error {
	const compressed = 1
	var header []byte
	if b.frame.left == 0 {
		header = make([]byte, 5)
		if _, err := io.ReadFull(b.source, header); err != nil {
			return err
		}
		// No text starts with valid flags, so a wrong content type hides nothing here.
		if header[0]&compressed != 0 || header[0]&0x7c != 0 {
			return unscrubbable("has a message that is compressed or malformed")
		}
		b.frame.left = uint64(binary.BigEndian.Uint32(header[1:]))
	}
	piece, err := b.payload()
	if err == nil {
		b.ready = slices.Concat(header, b.next(piece, b.frame.left == 0))
	}
	return err
}

// The first two bytes of a WebSocket frame, from RFC 6455, section 5.2.
const (
	wsFinal    = 0x80
	wsReserved = 0x70
	wsOpcode   = 0x0f
	wsControl  = 0x08

	wsMasked     = 0x80
	wsMaxControl = 125
	wsLength16   = 126
	wsLength64   = 127
)

// webSocket cuts messages into fragments of its own, as the RFC lets an intermediary do.
func (b *scrubbed) webSocket() error {
	if b.frame.left == 0 {
		if err := b.readFrameHeader(); err != nil {
			return err
		}
	}
	piece, err := b.payload()
	if err != nil {
		return err
	}
	first := b.frame.first
	if first&wsControl != 0 {
		// One may come between two fragments of a message.
		b.ready = webSocketFrame(first, []byte(b.maskText(string(piece))))
		return nil
	}
	if b.frame.left > 0 {
		first &^= wsFinal
	}
	b.frame.first &^= wsOpcode // the rest continues it
	b.ready = webSocketFrame(first, b.next(piece, first&wsFinal != 0))
	return nil
}

func (b *scrubbed) readFrameHeader() error {
	var header [2]byte
	if _, err := io.ReadFull(b.source, header[:]); err != nil {
		return err
	}
	first, size := header[0], header[1]
	if first&wsReserved != 0 || size&wsMasked != 0 || first&wsControl != 0 && size > wsMaxControl {
		return unscrubbable("has a WebSocket frame that is compressed, masked or malformed")
	}
	var length [8]byte
	var err error
	switch size {
	case wsLength16:
		_, err = io.ReadFull(b.source, length[6:])
	case wsLength64:
		_, err = io.ReadFull(b.source, length[:])
	default:
		length[7] = size
	}
	b.frame = frame{binary.BigEndian.Uint64(length[:]), first}
	return err
}

func webSocketFrame(first byte, payload []byte) []byte {
	var header []byte
	switch size := len(payload); {
	case size < wsLength16:
		header = []byte{first, byte(size)}
	case size < 1<<16:
		header = binary.BigEndian.AppendUint16([]byte{first, wsLength16}, uint16(size))
	default:
		header = binary.BigEndian.AppendUint64([]byte{first, wsLength64}, uint64(size))
	}
	return append(header, payload...)
}
