package driver

import (
	"encoding/binary"
	"sync/atomic"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/virtio"
)

// Descriptor flags, from section 2.7.5.
const (
	Next     = 1
	Write    = 2
	Indirect = 4
)

// Descriptor is struct virtq_desc.
type Descriptor struct {
	Addr        virtio.Addr
	Len         uint32
	Flags, Next uint16
}

// Request is a chain: a descriptor for each buffer to read, then one for each size to write.
type Request struct {
	Read  [][]byte
	Write []int
}

// Reply is a chain that the device has used.
type Reply struct {
	Head uint16
	// Len is how much the device says that it wrote.
	Len int
	// Data is all of the writable buffers, joined.
	Data []byte
}

// Queue is the driver's side of a split virtqueue.
type Queue struct {
	Size              int
	Desc, Avail, Used virtio.Addr
	// Kicks counts the notifications that the device asked for.
	Kicks int

	d                           *Driver
	index                       uint32
	unused                      []uint16
	chains                      map[uint16]chain
	nextAvail, kicked, nextUsed uint16
	awake                       bool
	fence                       atomic.Uint32
}

type chain struct {
	slots   []uint16
	buffers []Descriptor
}

func newQueue(d *Driver, index uint32, size int) *Queue {
	base := virtio.Addr(index * ringSpace)
	q := &Queue{Size: size, Desc: base, Avail: base + 4096, Used: base + 5120, d: d, index: index, chains: map[uint16]chain{}}
	for slot := range size {
		q.unused = append(q.unused, uint16(slot))
	}
	return q
}

func (q *Queue) word(ring virtio.Addr, offset int) []byte {
	return q.d.Bytes(ring+virtio.Addr(offset), 2)
}

// Table writes descriptors to guest memory.
func (d *Driver) Table(at virtio.Addr, table ...Descriptor) {
	for i, desc := range table {
		b := d.Bytes(at+virtio.Addr(16*i), 16)
		binary.LittleEndian.PutUint64(b, uint64(desc.Addr))
		binary.LittleEndian.PutUint32(b[8:], desc.Len)
		binary.LittleEndian.PutUint16(b[12:], desc.Flags)
		binary.LittleEndian.PutUint16(b[14:], desc.Next)
	}
}

// Free returns the number of unused descriptors.
func (q *Queue) Free() int { return len(q.unused) }

// Add makes a request available, without notifying the device. Like Linux, it
// uses an indirect table for more than one buffer if it may.
func (q *Queue) Add(r Request) (head uint16) {
	var c chain
	for _, data := range r.Read {
		addr := q.d.Alloc(len(data))
		copy(q.d.Bytes(addr, len(data)), data)
		c.buffers = append(c.buffers, Descriptor{Addr: addr, Len: uint32(len(data)), Flags: Next})
	}
	for _, n := range r.Write {
		c.buffers = append(c.buffers, Descriptor{Addr: q.d.Alloc(n), Len: uint32(n), Flags: Next | Write})
	}
	c.buffers[len(c.buffers)-1].Flags &^= Next
	direct := c.buffers
	if n := len(direct); n > 1 && q.d.Features&FeatureIndirect != 0 {
		for i := range direct {
			direct[i].Next = uint16(i + 1)
		}
		table := Descriptor{Addr: q.d.Alloc(16 * n), Len: uint32(16 * n), Flags: Indirect}
		q.d.Table(table.Addr, direct...)
		direct, c.buffers = []Descriptor{table}, append(c.buffers, table)
	}
	if len(direct) > len(q.unused) {
		require.FailNow(q.d.T, "the queue is full")
	}
	c.slots, q.unused = q.unused[:len(direct):len(direct)], q.unused[len(direct):]
	for i, desc := range direct {
		desc.Next = c.slots[(i+1)%len(c.slots)]
		q.d.Table(q.Desc+16*virtio.Addr(c.slots[i]), desc)
	}
	q.chains[c.slots[0]] = c
	q.Publish(c.slots[0])
	return c.slots[0]
}

// Publish puts any head in the available ring.
func (q *Queue) Publish(head uint16) {
	store16(q.word(q.Avail, 4+2*(int(q.nextAvail)%q.Size)), head)
	q.nextAvail++
	store16(q.word(q.Avail, 2), q.nextAvail)
}

// Kick notifies the device of what was added, if it has asked for that.
func (q *Queue) Kick() {
	q.fence.Add(1)
	wanted := load16(q.word(q.Used, 0))&1 == 0
	if q.d.Features&FeatureEventIdx != 0 {
		wanted = q.nextAvail-load16(q.word(q.Used, 4+8*q.Size))-1 < q.nextAvail-q.kicked
	}
	q.kicked = q.nextAvail
	if wanted {
		q.Kicks++
		q.d.Set(RegQueueNotify, q.index)
	}
}

// UsedIndex returns the device's index, whether or not it has interrupted.
func (q *Queue) UsedIndex() uint16 { return load16(q.word(q.Used, 2)) }

// InterruptAfter asks for an interrupt only once n more chains than those taken are used.
func (q *Queue) InterruptAfter(n uint16) { store16(q.word(q.Avail, 4+2*q.Size), q.nextUsed+n-1) }

// Take returns the next used chain, if an interrupt has told of one.
func (q *Queue) Take() (Reply, bool) {
	if q.awake && q.UsedIndex() == q.nextUsed {
		q.InterruptAfter(1)
		q.fence.Add(1)
		q.awake = q.UsedIndex() != q.nextUsed
	}
	if !q.awake {
		return Reply{}, false
	}
	elem := q.d.Bytes(q.Used+virtio.Addr(4+8*(int(q.nextUsed)%q.Size)), 8)
	q.nextUsed++
	r := Reply{Head: uint16(binary.LittleEndian.Uint32(elem)), Len: int(binary.LittleEndian.Uint32(elem[4:]))}
	c, known := q.chains[r.Head]
	for _, b := range c.buffers {
		if b.Flags&Write != 0 {
			r.Data = append(r.Data, q.d.Bytes(b.Addr, int(b.Len))...)
		}
		q.d.release(b.Addr, int(b.Len))
	}
	if !known || r.Len > len(r.Data) {
		require.FailNow(q.d.T, "bad used entry", "head %d, %d of %d bytes", r.Head, r.Len, len(r.Data))
	}
	delete(q.chains, r.Head)
	q.unused = append(q.unused, c.slots...)
	return r, true
}

// TakeAll returns the used chains that an interrupt has told of.
func (q *Queue) TakeAll() (replies []Reply) {
	for r, ok := q.Take(); ok; r, ok = q.Take() {
		replies = append(replies, r)
	}
	return replies
}

// Do sends one request, which the device must answer at once.
func (q *Queue) Do(r Request) Reply {
	q.d.T.Helper()
	head := q.Add(r)
	q.Kick()
	q.d.Settle()
	replies := q.TakeAll()
	require.NoError(q.d.T, q.d.Transport.Err())
	require.Len(q.d.T, replies, 1)
	require.Equal(q.d.T, head, replies[0].Head)
	return replies[0]
}
