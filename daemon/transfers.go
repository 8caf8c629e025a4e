package daemon

import (
	"net/http"
	"sync"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/login"
)

const (
	// maxPulls may run at once, and maxCallersPulls of them for one caller. Others wait their
	// turn, up to maxPendingPulls in all for each caller.
	maxPulls        = 16
	maxCallersPulls = 8
	maxPendingPulls = 1024
	// maxSends bounds each caller's exports and pushes. They go at their client's or their
	// registry's pace, so a bound over all callers would let one hold up the rest.
	maxSends = 8
)

// transfers holds the pulls, pushes and exports that are under way. The zero value has none.
type transfers struct {
	running sync.WaitGroup

	// mu is taken last, and alone.
	mu      sync.Mutex
	pulls   map[pullKey]*pull
	callers map[string]*callersTransfers
	turns   chan struct{}
}

type callersTransfers struct {
	pulls, sends int
	turns        chan struct{}
}

// pullKey says which requests share a pull: only those of one caller, with the same
// credentials. The store still has two callers' pulls download a layer once, after each has
// shown the registry its own right to it.
type pullKey struct {
	caller, callerID, image string
	// own is set if the caller brought login, even an empty one.
	own   bool
	login login.Credentials
}

// pull is the daemon's, and goes on when those who wait for it leave.
type pull struct {
	// info and err are set before done is closed.
	done chan struct{}
	info api.ImageInfo
	err  error

	mu       sync.Mutex
	progress api.ImageProgress
}

// wait returns once the pulls have ended. Call it after the daemon's stop.
func (t *transfers) wait() {
	t.mu.Lock()
	t.pulls = nil // whoever locks next sees the stop, and starts none
	t.mu.Unlock()
	t.running.Wait()
}

func (t *transfers) ofLocked(name string) *callersTransfers {
	if t.callers == nil {
		t.pulls, t.callers, t.turns = map[pullKey]*pull{}, map[string]*callersTransfers{}, make(chan struct{}, maxPulls)
	}
	if t.callers[name] == nil {
		t.callers[name] = &callersTransfers{turns: make(chan struct{}, maxCallersPulls)}
	}
	return t.callers[name]
}

func (p *pull) report(progress api.ImageProgress) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.progress = progress
}

func (p *pull) latest() api.ImageProgress {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.progress
}

// countSend counts an export or a push, until end.
func (t *transfers) countSend(who caller) (end func(), err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	callers := t.ofLocked(who.Name)
	if callers.sends == maxSends {
		return nil, refuse(http.StatusTooManyRequests, "there are %d exports and pushes under way already; try again when one has ended", maxSends)
	}
	callers.sends++
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		callers.sends--
	}, nil
}
