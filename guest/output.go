package guest

import (
	"bytes"
	"sync"
	"sync/atomic"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// The latest output is kept while nobody is attached, and always for a command that was started so.
const (
	maxBacklog     = 256 << 10
	maxAllBacklogs = 4 << 20
	chunkOverhead  = 64
)

var allBacklogs atomic.Int64

type chunk struct {
	kind protocol.Kind
	data []byte
}

// output takes a process's output to the attached connection, at that one's pace.
type output struct {
	conn atomic.Pointer[protocol.Conn]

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
		return conn.Send(protocol.Reply{Exit: o.exit}) == nil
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
	return conn.Send(protocol.Reply{Exit: exit}) == nil
}

func (o *output) discard() {
	o.mu.Lock()
	defer o.mu.Unlock()
	for len(o.backlog) > 0 {
		o.dropOldest()
	}
}

func (o *output) dropOldest() {
	o.charge(-len(o.backlog[0].data) - chunkOverhead)
	o.backlog[0] = chunk{}
	o.backlog, o.sent, o.dropped = o.backlog[1:], max(o.sent-1, 0), o.dropped+1
}

func (o *output) charge(n int) {
	o.size += n
	allBacklogs.Add(int64(n))
}
