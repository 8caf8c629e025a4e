package process

import (
	"context"
	"errors"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

// A command's deadline is in its note, and so stays with the process through a suspension,
// a fork and a restart of the daemon. The timers here only act on it.

const killRetry = time.Second

// EnforceTimeouts sets a timer for each command that has a deadline. Call it whenever the
// guest has started running with commands that this Table has no timers for. It returns at once.
func (t *Table) EnforceTimeouts() {
	go func() {
		all, err := t.box.Processes(engine.Quietly(context.Background()))
		if t.mayWorkLater(err) {
			time.AfterFunc(killRetry, t.EnforceTimeouts)
		}
		for _, p := range all {
			t.enforce(p)
		}
	}()
}

func (t *Table) enforce(p *bulkhead.Process) {
	deadline := ReadNote(p).Deadline
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.doomed[p.ID] {
		deadline = time.Now()
	}
	if !p.Exited && !deadline.IsZero() {
		t.killAtLocked(deadline, p)
	}
}

// KillAtResume is for a process whose guest is paused.
func (t *Table) KillAtResume(p *bulkhead.Process) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.doomed[p.ID] = true
	t.killAtLocked(time.Now(), p) // it may have resumed since
}

// mayWorkLater leaves a guest that is not running to the next EnforceTimeouts.
func (t *Table) mayWorkLater(err error) bool {
	return err != nil && !errors.Is(err, bulkhead.ErrNotFound) && t.box.State() == bulkhead.Running
}

// killAtLocked enforces a command's timeout, whether or not anyone still follows it.
func (t *Table) killAtLocked(deadline time.Time, p *bulkhead.Process) {
	if old := t.timers[p.ID]; old != nil {
		old.Stop()
	}
	var timer *time.Timer
	timer = time.AfterFunc(time.Until(deadline), func() {
		again := t.mayWorkLater(p.Kill(engine.Quietly(context.Background())))
		t.mu.Lock()
		defer t.mu.Unlock()
		switch {
		case t.timers[p.ID] != timer:
		case again:
			timer.Reset(killRetry)
		default:
			delete(t.timers, p.ID)
		}
	})
	t.timers[p.ID] = timer
}
