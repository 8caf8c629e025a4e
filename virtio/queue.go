package virtio

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// ErrMalformed means that the driver broke the virtio protocol.
var ErrMalformed = errors.New("malformed virtio request")

// From linux/virtio_ring.h.
const (
	descSize      = 16
	descFNext     = 1
	descFWrite    = 2
	descFIndirect = 4

	availFNoInterrupt = 1

	ringIdx     = 2 // offsets in both the available and the used ring
	ringEntries = 4
	usedElem    = 8
)

// maxChainBytes keeps a chain's length within the used ring's 32 bits.
const maxChainBytes = 1<<32 - 1

// Chain is one request: what the device may read, then what it may write.
type Chain struct {
	Head     uint16
	Readable Buffers
	Writable Buffers
}

// Queue is the device's side of a split virtqueue.
type Queue struct {
	mem               *Memory
	size, maxChain    uint16
	desc, avail, used []byte
	eventIdx          bool
	indirect          bool

	nextAvail uint16
	nextUsed  uint16
	published uint16 // nextUsed as the driver last saw it

	// A driver that refills the ring as fast as it drains must not hold the
	// loop for ever, so each turn may take only budget chains.
	budget int
	cutOff bool
	chain  Chain
	parts  [][]byte
	// writable has the writable parts of all that this turn has taken.
	writable [][]byte
}

func newQueue(mem *Memory, s QueueState, maxSize uint16, features uint64) (*Queue, error) {
	if s.Size == 0 || s.Size > uint32(maxSize) || s.Size&(s.Size-1) != 0 {
		return nil, fmt.Errorf("%w: queue size %d", ErrMalformed, s.Size)
	}
	if s.Desc%16 != 0 || s.Avail%2 != 0 || s.Used%4 != 0 {
		return nil, fmt.Errorf("%w: misaligned ring", ErrMalformed)
	}
	if uint32(s.NextAvail-s.NextUsed) > s.Size {
		return nil, fmt.Errorf("%w: more chains in use than the queue holds", ErrMalformed)
	}
	desc, descErr := mem.Slice(s.Desc, descSize*s.Size)
	avail, availErr := mem.Slice(s.Avail, ringEntries+2*s.Size+2)
	used, usedErr := mem.Slice(s.Used, ringEntries+usedElem*s.Size+2)
	if err := errors.Join(descErr, availErr, usedErr); err != nil {
		return nil, err
	}
	return &Queue{
		mem: mem, size: uint16(s.Size), maxChain: maxSize, desc: desc, avail: avail, used: used,
		eventIdx: features&featureEventIdx != 0, indirect: features&featureIndirectDesc != 0,
		nextAvail: s.NextAvail, nextUsed: s.NextUsed, published: s.NextUsed,
		budget: int(maxSize),
	}, nil
}

// Size returns the most chains that the driver can have waiting.
func (q *Queue) Size() int { return int(q.size) }

// Pop takes the next chain, which is valid until the next Pop. Its memory may be written
// only in this turn. Pop returns nil when there is none for now; the device's Notify is
// called when there is.
func (q *Queue) Pop() (*Chain, error) {
	if q.budget == 0 {
		q.cutOff = true
		return nil, nil
	}
	waiting := loadAcquire(q.avail[ringIdx:]) - q.nextAvail
	if waiting == 0 && q.eventIdx {
		storeRelease(q.used[ringEntries+usedElem*int(q.size):], q.nextAvail)
		fence()
		waiting = loadAcquire(q.avail[ringIdx:]) - q.nextAvail
	}
	if waiting == 0 {
		return nil, nil
	}
	if waiting > q.size {
		return nil, fmt.Errorf("%w: %d chains in a queue of %d", ErrMalformed, waiting, q.size)
	}
	if err := q.walk(loadAcquire(q.avail[ringEntries+2*int(q.nextAvail%q.size):])); err != nil {
		return nil, err
	}
	q.nextAvail++
	q.budget--
	q.writable = append(q.writable, q.chain.Writable...)
	return &q.chain, nil
}

// Unpop puts back the last n chains taken, none of which may have been pushed.
func (q *Queue) Unpop(n int) { q.nextAvail -= uint16(n) }

func (q *Queue) walk(head uint16) error {
	table, index, inIndirect := q.desc, int(head), false
	q.parts = q.parts[:0]
	readable, total, writing := 0, uint64(0), false
	for links := 0; ; {
		if index >= len(table)/descSize {
			return fmt.Errorf("%w: descriptor %d is past its table", ErrMalformed, index)
		}
		d := [descSize]byte(table[index*descSize:])
		length, flags := binary.LittleEndian.Uint32(d[8:]), binary.LittleEndian.Uint16(d[12:])
		data, err := q.mem.Slice(Addr(binary.LittleEndian.Uint64(d[:])), length)
		if err != nil {
			return err
		}
		if flags&descFIndirect != 0 {
			if !q.indirect || inIndirect || flags&descFNext != 0 || length%descSize != 0 {
				return fmt.Errorf("%w: bad indirect descriptor", ErrMalformed)
			}
			table, index, inIndirect = data, 0, true
			continue
		}
		links++
		total += uint64(length)
		if links > int(q.maxChain) || total > maxChainBytes {
			return fmt.Errorf("%w: chain loops or is too long", ErrMalformed)
		}
		if writing && flags&descFWrite == 0 {
			return fmt.Errorf("%w: readable buffer after a writable one", ErrMalformed)
		}
		writing = flags&descFWrite != 0
		if length > 0 {
			q.parts = append(q.parts, data)
		}
		if !writing {
			readable = len(q.parts)
		}
		if flags&descFNext == 0 {
			q.chain = Chain{Head: head, Readable: q.parts[:readable], Writable: q.parts[readable:]}
			return nil
		}
		index = int(binary.LittleEndian.Uint16(d[14:]))
	}
}

// Push returns a chain to the driver, with the count of bytes written to it.
// The driver sees all of a turn's chains together, when the turn ends.
func (q *Queue) Push(head uint16, written int) {
	elem := q.used[ringEntries+usedElem*int(q.nextUsed%q.size):]
	binary.LittleEndian.PutUint32(elem, uint32(head))
	binary.LittleEndian.PutUint32(elem[4:], uint32(written))
	q.nextUsed++
}

// endTurn publishes what was pushed. It reports whether the driver wants an
// interrupt for that, and whether the turn ended with work left.
func (q *Queue) endTurn() (interrupt, more bool) {
	more, q.cutOff, q.budget = q.cutOff, false, int(q.maxChain)
	old := q.published
	if old == q.nextUsed {
		return false, more
	}
	q.published = q.nextUsed
	storeRelease(q.used[ringIdx:], q.nextUsed)
	fence()
	if !q.eventIdx {
		return loadAcquire(q.avail)&availFNoInterrupt == 0, more
	}
	event := loadAcquire(q.avail[ringEntries+2*int(q.size):])
	return q.nextUsed-event-1 < q.nextUsed-old, more
}

// reportWrites follows endTurn, so that whoever copies a part after hearing of it gets all of the turn.
func (q *Queue) reportWrites(readsOnly bool) {
	parts := q.writable
	q.writable = q.writable[:0]
	if q.mem.Written == nil {
		return
	}
	q.mem.Written(q.used)
	if readsOnly {
		return
	}
	for _, part := range parts {
		q.mem.Written(part)
	}
}
