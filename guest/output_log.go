package guest

import (
	"slices"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

// since returns the kept chunks from a number on, and the number after them. If there are none and
// the process runs, changed is closed when that may be different.
func (o *output) since(from uint64) (chunks []chunk, next uint64, changed <-chan struct{}) {
	o.mu.Lock()
	defer o.mu.Unlock()
	chunks = slices.Clone(o.backlog[max(from, o.dropped)-o.dropped:])
	if len(chunks) == 0 && o.exit == nil {
		if o.changed == nil {
			o.changed = make(chan struct{})
		}
		changed = o.changed
	}
	return chunks, o.dropped + uint64(len(o.backlog)), changed
}

func (o *output) wakeLocked() {
	if o.changed != nil {
		close(o.changed)
		o.changed = nil
	}
}

// log serves OpLog. A reader that falls behind misses output, and never slows the process.
func (t *processes) log(conn *protocol.Conn, r *protocol.Request) error {
	p, err := t.find(r.Process)
	if err != nil {
		return err
	}
	// A failed send shows again at the next.
	_ = conn.Send(protocol.Reply{Process: &protocol.Process{ID: p.id, PID: p.pid}})
	gone := make(chan struct{})
	go func() {
		defer close(gone)
		_, _, _ = conn.Next() // nothing more is sent, so this waits for the end
	}()
	for from := uint64(0); ; {
		chunks, next, changed := p.output.since(from)
		from = next
		for _, c := range chunks {
			if conn.SendData(c.kind, c.data) != nil {
				return nil
			}
		}
		if !r.All || len(chunks) == 0 && changed == nil {
			_ = conn.Send(protocol.Reply{Exit: &protocol.Exit{}})
			return nil
		}
		if changed != nil {
			select {
			case <-changed:
			case <-gone:
				return nil
			}
		}
	}
}
