package router

import (
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// maxPlaces bounds the cache, which needs only the sandboxes that have left the worker in their ID.
const maxPlaces = 1 << 19

// places remembers where sandboxes were last served. When it is full it forgets the older half.
type places struct {
	mu         sync.Mutex
	newer, old map[string]string
}

func (p *places) get(id string) string {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, known := range []map[string]string{p.newer, p.old} {
		if worker, ok := known[id]; ok {
			return worker
		}
	}
	return fleet.Birthplace(id)
}

func (p *places) set(id, worker string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if worker == fleet.Birthplace(id) {
		delete(p.newer, id)
		delete(p.old, id)
		return
	}
	if p.newer == nil || len(p.newer) >= maxPlaces/2 {
		p.newer, p.old = map[string]string{}, p.newer
	}
	p.newer[strings.Clone(id)] = worker
}

func (rt *Router) toSandbox(c *call) error { return rt.forwardTo(c, c.r.PathValue("id")) }

// forwardTo asks the worker that had the sandbox last. Any other looks in the remote store, and says where it is.
func (rt *Router) forwardTo(c *call, id string) error {
	if !fleet.IsID(id) {
		return rt.forward(c, plan{choose: rt.anyWorker})
	}
	c.sandbox = id
	return rt.forward(c, plan{
		first: rt.peers.Get(rt.places.get(id)), choose: rt.anyWorker,
		served: func(worker *fleet.Peer, response *http.Response) {
			if response.StatusCode < http.StatusBadRequest {
				rt.places.set(id, worker.Name)
			}
		},
	})
}

// toNamedSandbox takes a name, or the start of an ID, too.
func (rt *Router) toNamedSandbox(c *call) error {
	text := c.r.PathValue("id")
	id, err := rt.resolve(c, text)
	if err != nil {
		return err
	}
	rest := strings.SplitN(strings.TrimPrefix(c.r.URL.EscapedPath(), wire.Prefix+"/sandboxes/"), "/", 2)
	if id != text {
		c.r.URL.Path, c.r.URL.RawPath = wire.Prefix+"/sandboxes/"+strings.Join(append([]string{id}, rest[1:]...), "/"), ""
	}
	return rt.forwardTo(c, id)
}

// matches is what the workers have for a name or the start of an ID.
type matches struct {
	named, prefixed map[string]bool
	// refusal is the most telling of their failures.
	refusal *client.Error
	missing []string
}

func (rt *Router) match(c *call, text string) (m matches, err error) {
	answers, missing, err := rt.askAll(c, http.MethodGet, wire.Prefix+"/sandboxes"+wire.Segment(text), false)
	m = matches{named: map[string]bool{}, prefixed: map[string]bool{}, missing: missing}
	for _, a := range answers {
		var box client.Sandbox
		if failure := a.failure(); failure != nil {
			if isMoreTelling(failure, m.refusal) {
				m.refusal = failure
			}
		} else if json.Unmarshal(a.body, &box) == nil && box.Name == text {
			m.named[box.ID] = true
		} else {
			m.prefixed[box.ID] = true
		}
	}
	return m, err
}

func isMoreTelling(a, b *client.Error) bool {
	switch {
	case b == nil || b.Status != http.StatusNotFound:
		return b == nil
	case a.Status != http.StatusNotFound:
		return true
	}
	return a.Ending != nil && (b.Ending == nil || a.Ending.Time.After(b.Ending.Time))
}

func (rt *Router) resolve(c *call, text string) (id string, err error) {
	if fleet.IsID(text) {
		return text, nil
	}
	m, err := rt.match(c, text)
	found := m.named
	switch {
	case err != nil:
		return "", err
	case len(found) > 0:
	case len(m.missing) > 0:
		return "", refuse(http.StatusServiceUnavailable, api.ErrHost, "not every worker answers, so %.140q may stand for one of theirs; use the whole ID", text)
	case m.refusal != nil && (len(m.prefixed) == 0 || m.refusal.Status != http.StatusNotFound):
		return "", m.refusal
	default:
		found = m.prefixed
	}
	ids := slices.Sorted(maps.Keys(found))
	if len(ids) != 1 {
		return "", refuse(http.StatusBadRequest, api.ErrInvalid, "%.140q stands for several sandboxes, such as %s; give more of the ID", text, strings.Join(ids[:min(len(ids), 2)], " and "))
	}
	return ids[0], nil
}

// toSigned is for a URL whose signature alone says which sandbox is meant.
func (rt *Router) toSigned(c *call) error {
	if !rt.searches.Allow() {
		return refuse(http.StatusTooManyRequests, api.ErrLimit, "too many signed URLs name no sandbox; give the fleet a domain")
	}
	all, _ := rt.peers.All()
	if id, _ := rt.find(c, all, nil); id != "" {
		c.r.Header.Set(fleet.HeaderSandbox, id)
		return rt.forwardTo(c, id)
	}
	return rt.forward(c, plan{choose: rt.anyWorker})
}

// find asks workers whether c is for a sandbox that they have.
func (rt *Router) find(c *call, workers []*fleet.Peer, body []byte) (id string, worker *fleet.Peer) {
	var mu sync.Mutex
	var asking sync.WaitGroup
	for _, p := range workers {
		asking.Go(func() {
			if a, err := rt.ask(c, p, c.r.Method, c.r.URL.RequestURI(), fleet.RoleFind, body); err == nil && a.header.Get(fleet.HeaderFound) != "" {
				mu.Lock()
				defer mu.Unlock()
				id, worker = a.header.Get(fleet.HeaderFound), p
			}
		})
	}
	asking.Wait()
	return id, worker
}
