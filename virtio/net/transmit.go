package net

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/iov"
	"github.com/bulkhead-vm/bulkhead/internal/sys/ratelimit"
	"github.com/bulkhead-vm/bulkhead/virtio"
)

// transmitter moves frames from the guest to the tap.
type transmitter struct {
	tap      int
	offloads offloads
	limiter  ratelimit.Limiter
	wake     func()
	blocked  bool // until the tap has room

	// The header is checked and sent from this copy, which the guest cannot change.
	header header
	parts  [][]byte
	joined []byte
}

func (t *transmitter) serve(q *virtio.Queue) error {
	t.blocked = false
	for moved := 0; t.limiter.Admit(t.wake); {
		if moved >= turnBytes {
			t.wake()
			break
		}
		chain, err := q.Pop()
		if chain == nil {
			return err
		}
		size := chain.Readable.Len()
		if !chain.Readable.Take(t.header[:]) {
			return fmt.Errorf("%w: network frame without a header", virtio.ErrMalformed)
		}
		// As on a wire, a frame that cannot be sent is lost without a word.
		packets := 1
		if size <= maxFrame && t.header.within(t.offloads) {
			t.blocked = errors.Is(t.send(chain.Readable), unix.EAGAIN)
			if t.blocked {
				q.Unpop(1)
				break
			}
			packets = t.header.packets(size)
		}
		size = min(size, maxFrame)
		t.limiter.Charge(packets, size-headerSize)
		moved += size
		q.Push(chain.Head, 0)
	}
	return nil
}

// send writes straight from guest memory where it can.
func (t *transmitter) send(frame virtio.Buffers) error {
	t.header[0] &= flagNeedsCsum // the host must not take the guest's word for a checksum
	t.parts = append(append(t.parts[:0], t.header[:]), frame...)
	if len(t.parts) <= iov.MaxParts {
		// A socket in place of a tap refuses pwritev.
		if _, err := iov.All(t.parts).WritePacket(t.tap); !errors.Is(err, unix.ESPIPE) {
			return err
		}
	}
	t.joined = t.joined[:0]
	for _, part := range t.parts {
		t.joined = append(t.joined, part...)
	}
	_, err := unix.Write(t.tap, t.joined)
	return err
}
