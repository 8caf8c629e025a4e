// Package process keeps track of the commands that the daemon runs in one sandbox, for its own
// routes and for E2B's alike. It lets several requests follow a command, and kills one whose
// time is up.
//
// The order of the locks is Table.attaching, then Table.mu.
package process

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/api"
)

// KeepAlive is how often a quiet stream is written to, for the sake of proxies.
const KeepAlive = 30 * time.Second

// Table holds what is remembered of a sandbox's commands between requests.
type Table struct {
	box *bulkhead.Sandbox
	// attaching is held while a process is looked up and attached to.
	attaching sync.Mutex

	mu       sync.Mutex
	attached map[int]*attachment // by PID
	timers   map[uint64]*time.Timer
	// doomed are to be killed once the guest runs.
	doomed map[uint64]bool
}

// NewTable returns the table of box.
func NewTable(box *bulkhead.Sandbox) *Table {
	return &Table{box: box, attached: map[int]*attachment{}, timers: map[uint64]*time.Timer{}, doomed: map[uint64]bool{}}
}

// Reset is for a guest whose connections have been cut.
func (t *Table) Reset() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, timer := range t.timers {
		timer.Stop()
	}
	clear(t.timers)
	clear(t.attached)
	clear(t.doomed)
}

// Selector picks a process by its PID, or else by the tag in its note.
type Selector struct {
	PID int
	Tag string
}

// Find returns a running process.
func (t *Table) Find(ctx context.Context, want Selector) (*bulkhead.Process, error) {
	return t.find(ctx, want, false)
}

// FindAny also returns one that has exited unseen.
func (t *Table) FindAny(ctx context.Context, want Selector) (*bulkhead.Process, error) {
	return t.find(ctx, want, true)
}

// find prefers a running process to one that has exited unseen, which it returns
// only if exited is set.
func (t *Table) find(ctx context.Context, want Selector, exited bool) (found *bulkhead.Process, err error) {
	if (want.PID == 0) == (want.Tag == "") {
		return nil, fmt.Errorf("%w process: name one by its pid or by its tag", api.ErrInvalid)
	}
	t.mu.Lock()
	a := t.attached[want.PID]
	t.mu.Unlock()
	if a != nil {
		return a.cmd.Process, nil
	}
	all, err := t.box.Processes(ctx)
	if err != nil {
		return nil, err
	}
	for _, p := range all {
		if want.Tag == "" && p.PID != want.PID || want.Tag != "" && ReadNote(p).Tag != want.Tag {
			continue
		}
		if !p.Exited {
			return p, nil
		}
		found = p
	}
	if found == nil || !exited {
		return nil, fmt.Errorf("the process was %w", api.ErrNotFound)
	}
	return found, nil
}
