package daemon

import (
	"encoding/json"
	"errors"
	"net/http"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

const (
	eventsType = wire.EventsType
	// maxUnread is how far a reader may fall behind before it is cut off.
	maxUnread = 4096
	// maxReaders is for each caller.
	maxReaders = 64
)

// events passes events to their readers, and never waits for one.
type events struct {
	mu      sync.Mutex
	readers map[*reader]bool
}

type reader struct {
	who     caller
	sandbox string
	// unread is closed if it overflows.
	unread chan *client.Event
}

func (e *events) publish(owner string, event *client.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for r := range e.readers {
		if !r.who.owns(owner) || r.sandbox != "" && r.sandbox != event.Sandbox {
			continue
		}
		select {
		case r.unread <- event:
		default:
			close(r.unread)
			delete(e.readers, r)
		}
	}
}

func (e *events) subscribe(who caller, sandbox string) (r *reader, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	count := 0
	for other := range e.readers {
		if other.who.Name == who.Name {
			count++
		}
	}
	if count >= maxReaders {
		return nil, refuse(http.StatusTooManyRequests, "there are %d readers of events already", maxReaders)
	}
	if e.readers == nil {
		e.readers = map[*reader]bool{}
	}
	r = &reader{who, sandbox, make(chan *client.Event, maxUnread)}
	e.readers[r] = true
	return r, nil
}

func (e *events) unsubscribe(r *reader) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.readers, r)
}

func (b *sandbox) announce(n api.Notice) {
	s := b.server
	s.meters.events.WithLabelValues(string(n.Kind)).Inc()
	s.log.Info("sandbox "+string(n.Kind), "sandbox", b.ID(), "key", b.owner, "detail", n.Detail)
	s.events.publish(b.owner, &client.Event{Notice: n})
}

func (s *Server) publishNetwork(e api.Event) {
	owner := "" // until a new sandbox is listed, only the operator hears of it
	if b := s.lookup(e.Sandbox); b != nil {
		owner = b.owner
	}
	s.meters.countNetwork(e.Allowed)
	s.events.publish(owner, &client.Event{Notice: api.Notice{Time: e.Time, Kind: client.EventNetwork, Sandbox: e.Sandbox}, Network: &e})
}

func (s *Server) followEvents(c *call) error {
	id := c.r.URL.Query().Get("sandbox")
	var last *api.Ending
	// A router has checked the sandbox, which may yet come here.
	if id != "" && routingOf(c.ctx).role != fleet.RolePart {
		var err error
		if id, err = s.resolve(c, id); err == nil {
			_, err = s.find(c, id)
		}
		if failure, ok := errors.AsType[*client.Error](err); ok && failure.Ending != nil {
			last = failure.Ending
		} else if err != nil {
			return err
		}
	}
	if last != nil {
		return envd.WriteEnding(c.w, last)
	}
	r, err := s.events.subscribe(c.caller, id)
	if err != nil {
		return err
	}
	defer s.events.unsubscribe(r)
	c.w.Header().Set("Content-Type", eventsType)
	c.w.WriteHeader(http.StatusOK)
	for lines, control := json.NewEncoder(c.w), http.NewResponseController(c.w); ; {
		if len(r.unread) == 0 {
			if err := control.Flush(); err != nil {
				return err
			}
		}
		select {
		case event, open := <-r.unread:
			if !open {
				return lines.Encode(api.Notice{Time: time.Now().UTC(), Kind: client.EventOverflow})
			}
			if err := lines.Encode(event); err != nil {
				return err
			}
		case <-c.ctx.Done():
			return nil
		case <-s.stopping.Done():
			return nil
		}
	}
}
