package net

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/iov"
	"github.com/bulkhead-vm/bulkhead/internal/sys/ratelimit"
	"github.com/bulkhead-vm/bulkhead/virtio"
)

const (
	// maxParts is both the most pieces in one buffer, and the count at which no
	// more buffers are gathered, so that one readv takes them all. Linux's
	// smallest buffers hold the largest frame in 43.
	maxParts = iov.MaxParts / 2
	// plainFrame is the largest frame that needs no segmentation.
	plainFrame = headerSize + 1518
)

// receiver moves frames from the tap to the guest. A tap does not tell the size
// of a frame before it is read, so the receiver reads into as many of the
// guest's buffers as the last frame suggests, with its own behind them.
type receiver struct {
	tap       int
	offloads  offloads
	mergeable bool
	limiter   ratelimit.Limiter
	wake      func()

	readable bool
	bulk     bool   // the last frame was a large one
	spill    []byte // one byte larger than any frame, to show one that is cut
	parked   []byte // a frame in spill that waits for buffers

	// The buffers taken from the queue. Those that are unused at the end of a
	// turn go back, so that a snapshot loses none.
	held  []buffer
	parts [][]byte
	room  int
}

type buffer struct {
	head        uint16
	size, parts int
}

func (r *receiver) serve(q *virtio.Queue) error {
	defer func() {
		q.Unpop(len(r.held))
		r.held, r.parts, r.room = r.held[:0], r.parts[:0], 0
	}()
	for moved := 0; (r.readable || r.parked != nil) && r.limiter.Admit(r.wake); {
		if moved >= turnBytes {
			r.wake()
			break
		}
		want := max(len(r.parked), 1)
		if r.bulk && r.parked == nil {
			want = maxFrame
		}
		if err := r.gather(q, want); err != nil || r.room == 0 {
			return err
		}
		var size int
		switch {
		case r.parked == nil:
			var err error
			if size, err = r.read(); err != nil {
				return err
			}
		case r.room >= len(r.parked):
			size = len(r.parked)
			for rest, i := r.parked, 0; len(rest) > 0; i++ {
				rest = rest[copy(r.parts[i], rest):]
			}
			r.parked = nil
		case r.full(q):
			r.parked = nil // no buffers of this driver's would hold it
		default:
			return nil
		}
		if size > 0 {
			r.deliver(q, size)
		}
		moved += max(size, plainFrame) // so that dropped frames end a turn too
	}
	return nil
}

// full reports whether a frame can have no more buffers than those held.
func (r *receiver) full(q *virtio.Queue) bool {
	return len(r.held) > 0 && !r.mergeable || len(r.parts) >= maxParts || len(r.held) == q.Size()
}

func (r *receiver) gather(q *virtio.Queue, want int) error {
	for r.room < want && !r.full(q) {
		chain, err := q.Pop()
		if chain == nil {
			return err
		}
		b := buffer{head: chain.Head, size: chain.Writable.Len(), parts: len(chain.Writable)}
		if b.size < headerSize || b.parts > maxParts {
			return fmt.Errorf("%w: network receive buffer of %d bytes in %d pieces", virtio.ErrMalformed, b.size, b.parts)
		}
		r.held, r.parts, r.room = append(r.held, b), append(r.parts, chain.Writable...), r.room+b.size
	}
	return nil
}

// read returns the size of the frame now in the held buffers, or 0 if none is.
func (r *receiver) read() (int, error) {
	if r.spill == nil {
		r.spill = make([]byte, maxFrame+1)
	}
	r.parts = append(r.parts, r.spill[min(r.room, maxFrame):])
	n, err := iov.All(r.parts).Read(r.tap)
	r.parts = r.parts[:len(r.parts)-1]
	switch {
	case errors.Is(err, unix.EINVAL): // the tap has dropped a frame that it cannot describe
	case errors.Is(err, unix.EAGAIN), err == nil && n == 0:
		r.readable = false
	case err != nil:
		return 0, fmt.Errorf("read the tap: %w", err)
	case n < headerSize || n > maxFrame:
	case n > r.room:
		r.parked = r.spill[:n]
		at := 0
		for _, part := range r.parts {
			at += copy(r.parked[at:], part)
		}
	default:
		return n, nil
	}
	return 0, nil
}

// deliver gives the guest the frame that is in the held buffers.
func (r *receiver) deliver(q *virtio.Queue, size int) {
	var h header
	for at, i := 0, 0; at < headerSize; i++ {
		at += copy(h[at:], r.parts[i])
	}
	r.bulk = size > plainFrame
	r.limiter.Charge(h.packets(size), size-headerSize)
	if !h.within(r.offloads) {
		return // it was queued for an earlier driver
	}
	if r.offloads == 0 {
		h[0] &^= flagDataValid
	}
	buffers, parts := 0, 0
	for ; size > 0; buffers++ {
		b := r.held[buffers]
		q.Push(b.head, min(size, b.size))
		size, parts, r.room = size-b.size, parts+b.parts, r.room-b.size
	}
	h.setBuffers(buffers)
	for at, i := 0, 0; at < headerSize; i++ {
		at += copy(r.parts[i], h[at:])
	}
	r.held = r.held[:copy(r.held, r.held[buffers:])]
	r.parts = r.parts[:copy(r.parts, r.parts[parts:])]
}
