package engine

import (
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
)

// notify needs the sandbox's turn, if the notice's place among its others matters.
func (s *Sandbox) notify(kind api.NoticeKind, detail string) {
	if s.isTransient() {
		return
	}
	e := s.engine
	e.notifying.Lock()
	defer e.notifying.Unlock()
	notice := api.Notice{Time: time.Now().UTC(), Kind: kind, Sandbox: s.id, Detail: detail}
	if kind == api.NoticeRemoved {
		notice.By = s.Ending().By
	}
	if e.watch != nil {
		e.watch(s, notice)
	}
	if e.config.Notices != nil {
		e.config.Notices(notice)
	}
}

func (e *Engine) noteHeld(id string, held bool) {
	kind := api.NoticeHeld
	if held {
		e.log.Warn("a sandbox waits for room on the host's disk", "sandbox", id)
	} else {
		kind = api.NoticeReleased
		e.log.Info("a sandbox has room on the host's disk again", "sandbox", id)
	}
	if box := e.Handle(id); box != nil {
		box.notify(kind, "")
	}
}

// listener gets the events of any number of networks, one at a time.
type listener struct {
	mu   sync.Mutex
	hear func(api.Event)
}

// newListener returns nil for nil.
func newListener(hear func(api.Event)) *listener {
	if hear == nil {
		return nil
	}
	return &listener{hear: hear}
}

// of returns what one sandbox's network calls, or nil if nobody listens.
func (l *listener) of(sandbox string) func(api.Event) {
	if l == nil {
		return nil
	}
	return func(event api.Event) {
		event.Sandbox = sandbox
		l.mu.Lock()
		defer l.mu.Unlock()
		l.hear(event)
	}
}
