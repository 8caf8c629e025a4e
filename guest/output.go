package guest

import (
	"bytes"
	"sync"
	"sync/atomic"
	"time"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// The latest output is kept while nobody is attached, and always for a command that was started so.
const (
	maxBacklog     = 256 << 10
	maxAllBacklogs = 4 << 20
	chunkOverhead  = 64
)

// deliveryTime is how long the sending of an exit may take before it counts as stuck.
const deliveryTime = time.Second

var allBacklogs atomic.Int64

type chunk struct {
	kind protocol.Kind
	data []byte
}

// delivery is the sending of an exit. ok is set before done is closed.
type delivery struct {
	done chan struct{}
	ok   bool
}

// output takes a process's output to the attached connection, at that one's pace.
type output struct {
	conn atomic.Pointer[protocol.Conn]
	// delivery is the latest try at sending the exit.
	delivery atomic.Pointer[delivery]

	mu      sync.Mutex // held while sending
	backlog []chunk
	size    int
	// With keep, the backlog starts with some chunks that have been sent. dropped counts those that have left it.
	keep    bool
	sent    int
	dropped uint64
	changed chan struct{} // nil unless a log is being followed
	exit    *protocol.Exit
}

// attach takes over from any other connection. It reports whether the process had
// ended, and conn has been told all.
func (o *output) attach(conn *protocol.Conn) (finished bool) {
	if old := o.conn.Swap(nil); old != nil {
		_ = old.Close() // which frees a send that is stuck on it
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	for o.sent < len(o.backlog) {
		if conn.SendData(o.backlog[o.sent].kind, o.backlog[o.sent].data) != nil {
			return false
		}
		o.sent++
		if !o.keep {
			o.dropOldest()
		}
	}
	if o.exit != nil {
		return o.deliverLocked(conn)
	}
	if old := o.conn.Swap(conn); old != nil {
		_ = old.Close()
	}
	return false
}

func (o *output) detach(conn *protocol.Conn) { o.conn.CompareAndSwap(conn, nil) }

func (o *output) write(kind protocol.Kind, b *protocol.Buffer, n int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if conn := o.conn.Load(); conn != nil {
		switch {
		case conn.SendBuffer(kind, b, n) != nil:
			o.detach(conn)
		case !o.keep:
			return
		default:
			o.sent++
		}
	}
	defer o.wakeLocked()
	o.backlog = append(o.backlog, chunk{kind, bytes.Clone(b.Data()[:n])})
	o.charge(n + chunkOverhead)
	for len(o.backlog) > 0 && (o.size > maxBacklog || allBacklogs.Load() > maxAllBacklogs) {
		o.dropOldest()
	}
}

// finish reports whether someone attached has been told of the exit.
func (o *output) finish(exit *protocol.Exit) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.exit = exit
	o.wakeLocked()
	conn := o.conn.Swap(nil)
	if conn == nil {
		return false
	}
	defer conn.Close()
	return o.deliverLocked(conn)
}

func (o *output) deliverLocked(conn *protocol.Conn) bool {
	d := &delivery{done: make(chan struct{})}
	o.delivery.Store(d)
	defer close(d.done)
	d.ok = conn.Send(protocol.Reply{Exit: o.exit}) == nil
	return d.ok
}

// wasSeen reports whether the exit has been sent. Its reader can ask again before the sender
// has run, so this waits for a send that is under way.
func (o *output) wasSeen() bool {
	d := o.delivery.Load()
	if d == nil {
		return false
	}
	select {
	case <-d.done:
		return d.ok
	case <-time.After(deliveryTime):
		return false
	}
}

// release gives up an ended process's share of the limit. A log that is being read still gets its end.
func (o *output) release() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.charge(-o.size)
}

func (o *output) dropOldest() {
	o.charge(-min(len(o.backlog[0].data)+chunkOverhead, o.size)) // nothing, after a release
	o.backlog[0] = chunk{}
	o.backlog, o.sent, o.dropped = o.backlog[1:], max(o.sent-1, 0), o.dropped+1
}

func (o *output) charge(n int) {
	o.size += n
	allBacklogs.Add(int64(n))
}
