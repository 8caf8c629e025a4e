package router

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"sync"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// maxAnswer is over the largest listing that one worker sends.
const maxAnswer = 512 << 20

// answer is one worker's, whole.
type answer struct {
	status int
	header http.Header
	body   []byte
}

// failure returns nil for a success.
func (a *answer) failure() *client.Error {
	if a.status < http.StatusMultipleChoices {
		return nil
	}
	failure := &client.Error{}
	_ = json.Unmarshal(a.body, failure) // a worker wrote it
	failure.Status = a.status
	return failure
}

// newRequest has c's headers, and so its credentials.
func (c *call) newRequest(ctx context.Context, method, uri, role string, body []byte) (*http.Request, error) {
	out, err := http.NewRequestWithContext(ctx, method, "https://worker"+uri, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	out.Host, out.Header = c.r.Host, c.r.Header.Clone()
	for _, name := range []string{"Connection", "Upgrade"} {
		out.Header.Del(name)
	}
	c.address(out, role)
	return out, nil
}

func (rt *Router) ask(c *call, worker *fleet.Peer, method, uri, role string, body []byte) (*answer, error) {
	if !worker.Serves() {
		return nil, fleet.ErrUnsent
	}
	ctx, cancel := context.WithTimeout(c.r.Context(), rt.config.Hold)
	defer cancel()
	out, err := c.newRequest(ctx, method, uri, role, body)
	if err != nil {
		return nil, err
	}
	response, err := worker.Do(out)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(io.LimitReader(response.Body, maxAnswer))
	return &answer{response.StatusCode, response.Header, text}, err
}

// askAll returns the answers, and the names of the workers that gave none. With stored, one of
// them answers for the remote store too.
func (rt *Router) askAll(c *call, method, uri string, stored bool) (answers []*answer, missing []string, err error) {
	if err := c.needKey(); err != nil {
		return nil, nil, err
	}
	var body []byte
	if method != http.MethodGet {
		body = c.body
	}
	all, _ := rt.peers.All()
	var warden *fleet.Peer
	if stored {
		warden = rt.warden(all)
	}
	var mu sync.Mutex
	var asking sync.WaitGroup
	for _, p := range all {
		role := fleet.RolePart
		if p == warden {
			role = fleet.RoleStored
		}
		asking.Go(func() {
			a, err := rt.ask(c, p, method, uri, role, body)
			mu.Lock()
			defer mu.Unlock()
			if err == nil && a.status != http.StatusMisdirectedRequest {
				answers = append(answers, a)
			} else if p.MayHaveSandboxes() || p == warden {
				missing = append(missing, p.Name)
			}
		})
	}
	asking.Wait()
	if len(answers) == 0 {
		return nil, nil, refuse(http.StatusServiceUnavailable, api.ErrHost, "no worker answers")
	}
	return answers, missing, nil
}

// warden prefers the worker that has read the remote store's sandboxes already.
func (rt *Router) warden(all []*fleet.Peer) *fleet.Peer {
	for _, candidates := range [][]*fleet.Peer{rt.peers.Wardens(len(all)), all} {
		for _, p := range candidates {
			if p.Serves() {
				return p
			}
		}
	}
	return nil
}

// gather sends c to every worker, and decodes each answer. Any refusal is the answer of all.
func gather[T any](rt *Router, c *call, stored bool) (parts []T, headers []http.Header, err error) {
	answers, missing, err := rt.askAll(c, c.r.Method, c.r.URL.RequestURI(), stored)
	if err != nil {
		return nil, nil, err
	}
	parts = make([]T, len(answers))
	for i, a := range answers {
		if failure := a.failure(); failure != nil {
			return nil, nil, failure
		}
		if err := json.Unmarshal(a.body, &parts[i]); err != nil {
			return nil, nil, err
		}
		headers = append(headers, a.header)
	}
	if len(missing) > 0 {
		c.w.Header().Set(wire.HeaderMissing, strings.Join(missing, ","))
	}
	return parts, headers, nil
}
