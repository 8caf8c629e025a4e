package envd

import (
	"context"
	"errors"
	"time"

	"github.com/bulkhead-vm/bulkhead"
)

// A command's deadline is in its note, and so stays with the process through a suspension,
// a fork and a restart of the daemon. The timers here only act on it.

const killRetry = time.Second

// EnforceTimeouts sets a timer for each command that has a deadline. Call it whenever the
// guest has started running with commands that this Guest has no timers for. It returns at once.
func (g *Guest) EnforceTimeouts() {
	go func() {
		all, err := g.box.Processes(context.Background())
		if g.mayWorkLater(err) {
			time.AfterFunc(killRetry, g.EnforceTimeouts)
		}
		for _, p := range all {
			if deadline := readNote(p).Deadline; !p.Exited && !deadline.IsZero() {
				g.mu.Lock()
				g.killAtLocked(deadline, p)
				g.mu.Unlock()
			}
		}
	}()
}

// mayWorkLater leaves a guest that is not running to the next EnforceTimeouts.
func (g *Guest) mayWorkLater(err error) bool {
	return err != nil && !errors.Is(err, bulkhead.ErrNotFound) && g.box.State() == bulkhead.Running
}

// killAtLocked enforces a command's timeout, whether or not anyone still follows it.
func (g *Guest) killAtLocked(deadline time.Time, p *bulkhead.Process) {
	if old := g.timers[p.ID]; old != nil {
		old.Stop()
	}
	var timer *time.Timer
	timer = time.AfterFunc(time.Until(deadline), func() {
		again := g.mayWorkLater(p.Kill(context.Background()))
		g.mu.Lock()
		defer g.mu.Unlock()
		switch {
		case g.timers[p.ID] != timer:
		case again:
			timer.Reset(killRetry)
		default:
			delete(g.timers, p.ID)
		}
	})
	g.timers[p.ID] = timer
}
