package router

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// merger joins every worker's events in one stream. A client that falls behind holds the workers'
// streams up, and they then cut it off.
type merger struct {
	rt    *Router
	c     *call
	ctx   context.Context
	uri   string
	lines chan []byte
	// refusals has a worker's that ends the stream.
	refusals chan *client.Error
}

func (rt *Router) followEvents(c *call) error {
	if err := c.needKey(); err != nil {
		return err
	}
	query := c.r.URL.Query()
	if text := query.Get("sandbox"); text != "" {
		id, err := rt.check(c, text)
		if failure, ok := errors.AsType[*client.Error](err); ok && failure.Ending != nil {
			c.status = http.StatusOK
			return envd.WriteEnding(c.w, failure.Ending)
		} else if err != nil {
			return err
		}
		query.Set("sandbox", id)
	}
	ctx, cancel := context.WithCancel(c.r.Context())
	var following sync.WaitGroup
	defer following.Wait()
	defer cancel()
	m := &merger{rt, c, ctx, (&url.URL{Path: c.r.URL.Path, RawQuery: query.Encode()}).RequestURI(), make(chan []byte, 64), make(chan *client.Error, 1)}

	followed := map[*fleet.Peer]bool{}
	for control := http.NewResponseController(c.w); ; {
		all, changed := rt.peers.All()
		var subscribing sync.WaitGroup
		for _, p := range all {
			if !followed[p] {
				followed[p] = true
				subscribing.Add(1)
				following.Go(func() { m.follow(p, sync.OnceFunc(subscribing.Done)) })
			}
		}
		if c.status == 0 {
			// The client has every event from its answer on.
			subscribing.Wait()
			if len(m.refusals) > 0 {
				return <-m.refusals
			}
			c.status = http.StatusOK
			c.w.Header().Set("Content-Type", wire.EventsType)
			c.w.WriteHeader(c.status)
		}
		if done, err := m.pass(control, changed); done {
			return err
		}
	}
}

// check returns the ID of a sandbox that is the key's, or the reason why there is none.
func (rt *Router) check(c *call, text string) (id string, err error) {
	if id, err = rt.resolve(c, text); err != nil {
		return "", err
	}
	ctx, cancel := context.WithCancel(c.r.Context())
	defer cancel()
	out, err := c.newRequest(ctx, http.MethodGet, wire.Prefix+"/sandboxes/"+id, "", nil)
	if err != nil {
		return "", err
	}
	c.buffered = true
	response, err := (&exchange{rt: rt, c: c, plan: plan{first: rt.peers.Get(rt.places.get(id)), choose: rt.anyWorker}}).RoundTrip(out)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	if failure := readFailure(response); failure != nil {
		return "", failure
	}
	return id, nil
}

func readFailure(response *http.Response) *client.Error {
	if response.StatusCode == http.StatusOK {
		return nil
	}
	text, _ := io.ReadAll(io.LimitReader(response.Body, smallBody)) // at worst its words are cut
	return (&answer{status: response.StatusCode, body: text}).failure()
}

// pass writes lines until the workers change, or the stream is done.
func (m *merger) pass(control *http.ResponseController, changed <-chan struct{}) (done bool, err error) {
	for {
		if len(m.lines) == 0 {
			if err := control.Flush(); err != nil {
				return true, err
			}
		}
		select {
		case line := <-m.lines:
			var event api.Notice
			if _, err := m.c.w.Write(line); err != nil || json.Unmarshal(line, &event) == nil && event.Kind == client.EventOverflow {
				return true, err
			}
		case <-changed:
			return false, nil
		case <-m.refusals: // as when the key has been removed
			return true, nil
		case <-m.ctx.Done():
			return true, nil
		}
	}
}

// follow reads one worker's events for as long as it is in the fleet. It calls tried once it has first tried.
func (m *merger) follow(worker *fleet.Peer, tried func()) {
	defer tried()
	reported := false
	for m.rt.peers.Get(worker.Name) == worker {
		subscribed, refusal := m.read(worker, tried)
		if refusal != nil {
			select {
			case m.refusals <- refusal:
			default:
			}
			return
		}
		tried()
		if (subscribed || !reported) && worker.MayHaveSandboxes() {
			reported = true
			line, _ := json.Marshal(api.Notice{Time: time.Now().UTC(), Kind: client.EventGap, Detail: "worker " + worker.Name + " does not answer"})
			m.send(append(line, '\n'))
		}
		if !fleet.Sleep(m.ctx, m.rt.peers.PollEvery()/8) {
			return
		}
	}
}

func (m *merger) read(worker *fleet.Peer, ready func()) (subscribed bool, refusal *client.Error) {
	ctx, cancel := context.WithCancel(m.ctx)
	defer cancel()
	out, err := m.c.newRequest(ctx, http.MethodGet, m.uri, fleet.RolePart, nil)
	if err != nil || !worker.Serves() {
		return false, nil
	}
	response, err := worker.Do(out)
	if err != nil {
		return false, nil
	}
	defer response.Body.Close()
	if failure := readFailure(response); failure != nil {
		if failure.Status == http.StatusMisdirectedRequest || failure.Status >= http.StatusInternalServerError {
			return false, nil
		}
		return false, failure
	}
	ready()
	for lines := bufio.NewReader(response.Body); ; {
		line, err := lines.ReadBytes('\n')
		if err != nil {
			return true, nil
		}
		m.send(line)
	}
}

func (m *merger) send(line []byte) {
	select {
	case m.lines <- line:
	case <-m.ctx.Done():
	}
}
