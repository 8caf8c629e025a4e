package client

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"math"
	"net/http"
	"net/url"
	"strconv"
	"time"
	"unicode/utf8"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

func sandboxPath(id string) string { return "/sandboxes" + wire.Segment(id) }

// Create makes a sandbox, and returns once it takes commands.
func (c *Client) Create(ctx context.Context, spec Spec) (box Sandbox, err error) {
	if spec.Events != nil || spec.Progress != nil || spec.Checkpoints != (api.Checkpoints{}) {
		return box, fmt.Errorf("%w spec: only the library has Events, Progress and Checkpoints", api.ErrInvalid)
	}
	if !utf8.ValidString(fmt.Sprint(spec.Env, spec.Labels, spec.Dir, spec.User, spec.RootFS, spec.Volumes)) {
		return box, fmt.Errorf("%w spec: the daemon's API needs its variables, labels and paths in UTF-8", api.ErrInvalid)
	}
	if limit := spec.Limits.CPU; math.IsNaN(limit) || math.IsInf(limit, 0) {
		return box, fmt.Errorf("%w CPU limit %v: use 0.01 to 1024", api.ErrInvalid, limit)
	}
	policy, err := wire.NewPolicy(spec.Policy)
	if err != nil {
		return box, err
	}
	header := http.Header{}
	if spec.IdempotencyKey != "" {
		header.Set("Idempotency-Key", spec.IdempotencyKey)
	}
	err = c.exchange(ctx, http.MethodPost, "/sandboxes", header, wire.Spec{Spec: spec, Policy: policy}, &box)
	return box, err
}

// Sandboxes lists the caller's sandboxes, oldest first. With [ErrIncomplete] it returns the others.
func (c *Client) Sandboxes(ctx context.Context) ([]Sandbox, error) {
	return fetch[[]Sandbox](ctx, c, http.MethodGet, "/sandboxes", nil)
}

// Sandbox describes a sandbox. Here and elsewhere, id may be a sandbox's name, or a start of its ID that no other has.
func (c *Client) Sandbox(ctx context.Context, id string) (Sandbox, error) {
	return fetch[Sandbox](ctx, c, http.MethodGet, sandboxPath(id), nil)
}

// Console returns the last 16 KiB of a running or paused sandbox's console.
func (c *Client) Console(ctx context.Context, id string) (string, error) {
	console, err := fetch[wire.Console](ctx, c, http.MethodGet, sandboxPath(id)+"/console", nil)
	return console.Text, err
}

// Stats reads a running or paused sandbox's counters.
func (c *Client) Stats(ctx context.Context, id string) (Stats, error) {
	return fetch[Stats](ctx, c, http.MethodGet, sandboxPath(id)+"/stats", nil)
}

// Remove ends a sandbox and removes it. Its snapshots stay.
func (c *Client) Remove(ctx context.Context, id string) error {
	return c.do(ctx, http.MethodDelete, sandboxPath(id), nil)
}

// Pause stops a sandbox, which keeps its memory.
func (c *Client) Pause(ctx context.Context, id string) error {
	return c.do(ctx, http.MethodPost, sandboxPath(id)+"/pause", nil)
}

// Suspend stores a sandbox and frees its memory. It has no deadline until it resumes.
func (c *Client) Suspend(ctx context.Context, id string) error {
	return c.do(ctx, http.MethodPost, sandboxPath(id)+"/suspend", nil)
}

// Resume sets a paused or suspended sandbox running.
func (c *Client) Resume(ctx context.Context, id string) error {
	return c.do(ctx, http.MethodPost, sandboxPath(id)+"/resume", nil)
}

// Restart boots a sandbox afresh on its own disk, even one that has ended.
func (c *Client) Restart(ctx context.Context, id string) error {
	return c.do(ctx, http.MethodPost, sandboxPath(id)+"/restart", nil)
}

// SetTimeout gives a sandbox that long from now. Zero is no limit.
func (c *Client) SetTimeout(ctx context.Context, id string, timeout time.Duration) error {
	return c.do(ctx, http.MethodPut, sandboxPath(id)+"/timeout", wire.Timeout{Timeout: timeout})
}

// Denials returns the first 256 distinct things that a sandbox's policy has denied.
func (c *Client) Denials(ctx context.Context, id string) ([]api.Denial, error) {
	return fetch[[]api.Denial](ctx, c, http.MethodGet, sandboxPath(id)+"/denials", nil)
}

// Drain suspends every sandbox, and has the daemon start no more. A key may not.
func (c *Client) Drain(ctx context.Context) error {
	return c.do(ctx, http.MethodPost, "/drain", nil)
}

// CancelDrain undoes Drain, as the daemon's next start does.
func (c *Client) CancelDrain(ctx context.Context) error {
	return c.do(ctx, http.MethodDelete, "/drain", nil)
}

// Fork makes n running copies of a sandbox, or none.
func (c *Client) Fork(ctx context.Context, id string, n int) ([]Sandbox, error) {
	return fetch[[]Sandbox](ctx, c, http.MethodPost, sandboxPath(id)+"/fork", wire.Fork{Count: n})
}

// Snapshot stores a copy of a sandbox. Its name is random if name is empty.
func (c *Client) Snapshot(ctx context.Context, id, name string) (Snapshot, error) {
	return fetch[Snapshot](ctx, c, http.MethodPost, sandboxPath(id)+"/snapshots", wire.Name{Name: name})
}

// Rollback returns a sandbox to a snapshot that was taken of it.
func (c *Client) Rollback(ctx context.Context, id, snapshot string) error {
	return c.do(ctx, http.MethodPost, sandboxPath(id)+"/rollback", wire.Rollback{Snapshot: snapshot})
}

// Policy returns a sandbox's rules.
func (c *Client) Policy(ctx context.Context, id string) (Policy, error) {
	text, err := fetch[wire.Policy](ctx, c, http.MethodGet, sandboxPath(id)+"/policy", nil)
	if err != nil {
		return Policy{}, err
	}
	return text.Parse()
}

// SetPolicy replaces the rules and secrets of a sandbox that has a network.
func (c *Client) SetPolicy(ctx context.Context, id string, p Policy) error {
	text, err := wire.NewPolicy(&p)
	if err != nil {
		return err
	}
	return c.do(ctx, http.MethodPut, sandboxPath(id)+"/policy", text)
}

// Events returns every event from now on, of one sandbox or, if id is empty, of all
// the caller's. The sequence ends when that one is removed, or else with an error, and holds a connection
// until then. For a day after a removal it has only the events that say why.
func (c *Client) Events(ctx context.Context, id string) (iter.Seq2[Event, error], error) {
	response, err := c.send(ctx, http.MethodGet, "/events?sandbox="+url.QueryEscape(id), nil, nil) //nolint:bodyclose // the sequence does
	if err != nil {
		return nil, err
	}
	return func(yield func(Event, error) bool) {
		defer response.Body.Close()
		for lines := json.NewDecoder(bufio.NewReader(response.Body)); ; {
			var event Event
			if err := lines.Decode(&event); err != nil {
				yield(Event{}, cmp.Or(context.Cause(ctx), fmt.Errorf("the daemon ended the events: %w", err)))
				return
			}
			if !yield(event, nil) || id != "" && event.Kind == api.NoticeRemoved {
				return
			}
		}
	}, nil
}

// Port sends an HTTP request to a guest's port. Only the path and the query of its URL are used.
func (c *Client) Port(box *Sandbox, port uint16, request *http.Request) (*http.Response, error) {
	target, err := url.Parse(c.base + request.URL.RequestURI())
	if err != nil {
		return nil, err
	}
	request = request.Clone(request.Context())
	request.URL, request.Host = target, ""
	request.Header.Set("E2b-Sandbox-Id", box.ID)
	request.Header.Set("E2b-Sandbox-Port", strconv.Itoa(int(port)))
	request.Header.Set("E2b-Traffic-Access-Token", box.PortToken)
	return c.transport.RoundTrip(request)
}

// Dial connects to a TCP port on a guest's localhost. ctx bounds only this call. The
// connection has a CloseWrite method.
func (c *Client) Dial(ctx context.Context, id string, port uint16) (io.ReadWriteCloser, error) {
	header := http.Header{"Connection": {"Upgrade"}, "Upgrade": {"tcp"}}
	response, err := c.send(ctx, http.MethodGet, sandboxPath(id)+"/ports/"+strconv.Itoa(int(port)), header, nil)
	if err != nil {
		return nil, err
	}
	conn, ok := response.Body.(io.ReadWriteCloser)
	if !ok {
		return nil, errors.Join(errors.New("the connection to the daemon cannot be upgraded"), response.Body.Close())
	}
	return conn, nil
}
