// Package client drives a Bulkhead daemon, over its Unix socket or over TCP.
//
// It trusts the daemon, but not what a guest says through it. Calls fail with an
// [*Error] when the daemon refuses them. Only the steps of a copy or of a command's
// input are retried, and only when the key's rate has refused them.
package client

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"unicode/utf8"
)

const (
	// DefaultSocket is where a daemon listens unless told otherwise.
	DefaultSocket = "/var/lib/bulkhead/bulkhead.sock"

	own = "/bulkhead/v1"
	// maxReply is over the largest listing that the daemon sends.
	maxReply = 512 << 20
)

// Config says which daemon to talk to. The zero value is the default socket.
type Config struct {
	// Address is the path of a Unix socket, or an http or https URL.
	Address string
	// Key is an API key. The socket needs none.
	Key string
	// TLS defaults to trusting the host's roots.
	TLS *tls.Config
	// Wrap, if set, may put a transport of its own around the client's, as for tracing.
	Wrap func(http.RoundTripper) http.RoundTripper
}

// Client is a connection to a daemon. It is safe for concurrent use.
type Client struct {
	base, key string
	pool      *http.Transport
	transport http.RoundTripper
}

// New returns a client. It does not connect yet.
func New(config Config) (*Client, error) {
	address := cmp.Or(config.Address, DefaultSocket)
	// HTTP/2 cannot carry Dial's upgrade.
	pool := &http.Transport{TLSClientConfig: config.TLS, MaxIdleConnsPerHost: 32, Protocols: new(http.Protocols)}
	pool.Protocols.SetHTTP1(true)
	c := &Client{base: strings.TrimSuffix(address, "/"), key: config.Key, pool: pool, transport: pool}
	if !strings.Contains(address, "://") {
		c.base = "http://localhost"
		pool.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", address)
		}
	} else if u, err := url.Parse(address); err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" {
		return nil, fmt.Errorf("daemon address %q: use the path of a socket, or an http or https URL", address)
	}
	if config.Wrap != nil {
		c.transport = config.Wrap(pool)
	}
	return c, nil
}

// Close closes the connections that are idle.
func (c *Client) Close() { c.pool.CloseIdleConnections() }

// send returns a response that is not a failure. The caller closes its body.
func (c *Client) send(ctx context.Context, method, path string, header http.Header, body io.Reader) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, c.base+path, body)
	if err != nil {
		return nil, err
	}
	if header != nil {
		request.Header = header
	}
	if c.key != "" {
		request.Header.Set("X-API-Key", c.key)
	}
	response, err := c.transport.RoundTrip(request)
	if dial, ok := errors.AsType[*net.OpError](err); ok && dial.Op == "dial" && ctx.Err() == nil {
		return nil, fmt.Errorf(`cannot reach the daemon, which "bulkhead serve" starts: %w`, err)
	} else if err != nil {
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	if response.StatusCode < http.StatusMultipleChoices {
		return response, nil
	}
	defer response.Body.Close()
	failure := &Error{Message: response.Status}
	_ = json.NewDecoder(io.LimitReader(response.Body, 1<<20)).Decode(failure) // Connect's code is a string
	failure.Status = response.StatusCode
	return nil, failure
}

// exchange sends in and receives out as JSON. Either may be nil.
func (c *Client) exchange(ctx context.Context, method, path string, header http.Header, in, out any) error {
	var body []byte
	if in != nil {
		var err error
		if body, err = json.Marshal(in); err != nil {
			return err
		}
		header.Set("Content-Type", "application/json")
	}
	response, err := c.send(ctx, method, path, header, bytes.NewReader(body))
	if err != nil {
		return err
	}
	defer response.Body.Close()
	data, err := io.ReadAll(io.LimitReader(response.Body, maxReply))
	if err != nil || out == nil {
		return err
	}
	return json.Unmarshal(data, out)
}

func (c *Client) do(ctx context.Context, method, path string, in any) error {
	return c.exchange(ctx, method, path, http.Header{}, in, nil)
}

func fetch[T any](ctx context.Context, c *Client, method, path string, in any) (out T, err error) {
	err = c.exchange(ctx, method, path, http.Header{}, in, &out)
	return out, err
}

// segment keeps a name to one part of a path, whatever it holds.
func segment(name string) string {
	return "/" + strings.ReplaceAll(url.PathEscape(cmp.Or(name, " ")), ".", "%2E")
}

func sandboxPath(id string) string { return "/sandboxes" + segment(id) }

// Create makes a sandbox, and returns once it takes commands.
func (c *Client) Create(ctx context.Context, spec Spec) (box Sandbox, err error) {
	if err := spec.Policy.checkSecrets(); err != nil {
		return box, err
	}
	header := http.Header{}
	if spec.IdempotencyKey != "" {
		header.Set("Idempotency-Key", spec.IdempotencyKey)
	}
	err = c.exchange(ctx, http.MethodPost, own+"/sandboxes", header, spec, &box)
	return box, err
}

// Sandboxes lists the caller's sandboxes, oldest first.
func (c *Client) Sandboxes(ctx context.Context) ([]Sandbox, error) {
	return fetch[[]Sandbox](ctx, c, http.MethodGet, own+"/sandboxes", nil)
}

// Sandbox describes a sandbox.
func (c *Client) Sandbox(ctx context.Context, id string) (Sandbox, error) {
	return fetch[Sandbox](ctx, c, http.MethodGet, own+sandboxPath(id), nil)
}

// Console returns the last 16 KiB of a running or paused sandbox's console.
func (c *Client) Console(ctx context.Context, id string) (string, error) {
	console, err := fetch[Console](ctx, c, http.MethodGet, own+sandboxPath(id)+"/console", nil)
	return console.Text, err
}

// Stats reads a running or paused sandbox's counters.
func (c *Client) Stats(ctx context.Context, id string) (Stats, error) {
	return fetch[Stats](ctx, c, http.MethodGet, own+sandboxPath(id)+"/stats", nil)
}

// Remove ends a sandbox and removes it. Its snapshots stay.
func (c *Client) Remove(ctx context.Context, id string) error {
	return c.do(ctx, http.MethodDelete, sandboxPath(id), nil)
}

// Pause stops a sandbox, which keeps its memory.
func (c *Client) Pause(ctx context.Context, id string) error {
	return c.do(ctx, http.MethodPost, own+sandboxPath(id)+"/pause", nil)
}

// Suspend stores a sandbox and frees its memory. It has no deadline until it resumes.
func (c *Client) Suspend(ctx context.Context, id string) error {
	return c.do(ctx, http.MethodPost, own+sandboxPath(id)+"/suspend", nil)
}

// Resume sets a paused or suspended sandbox running.
func (c *Client) Resume(ctx context.Context, id string) error {
	return c.do(ctx, http.MethodPost, own+sandboxPath(id)+"/resume", nil)
}

// Restart boots a sandbox afresh on its own disk, even one that has ended.
func (c *Client) Restart(ctx context.Context, id string) error {
	return c.do(ctx, http.MethodPost, own+sandboxPath(id)+"/restart", nil)
}

// Drain suspends every sandbox, and has the daemon start no more. A key may not.
func (c *Client) Drain(ctx context.Context) error {
	return c.do(ctx, http.MethodPost, own+"/drain", nil)
}

// CancelDrain undoes Drain, as the daemon's next start does.
func (c *Client) CancelDrain(ctx context.Context) error {
	return c.do(ctx, http.MethodDelete, own+"/drain", nil)
}

// Fork makes n running copies of a sandbox, or none.
func (c *Client) Fork(ctx context.Context, id string, n int) ([]Sandbox, error) {
	return fetch[[]Sandbox](ctx, c, http.MethodPost, own+sandboxPath(id)+"/fork", map[string]int{"count": n})
}

// Snapshot stores a copy of a sandbox, and returns its name, which is random if
// name is empty.
func (c *Client) Snapshot(ctx context.Context, id, name string) (string, error) {
	made, err := fetch[struct{ SnapshotID string }](ctx, c, http.MethodPost, sandboxPath(id)+"/snapshots", map[string]string{"name": name})
	return made.SnapshotID, err
}

// Rollback returns a sandbox to a snapshot that was taken of it.
func (c *Client) Rollback(ctx context.Context, id, snapshot string) error {
	return c.do(ctx, http.MethodPost, own+sandboxPath(id)+"/rollback", map[string]string{"snapshot": snapshot})
}

// Snapshots lists the caller's snapshots, oldest first.
func (c *Client) Snapshots(ctx context.Context) ([]Snapshot, error) {
	return fetch[[]Snapshot](ctx, c, http.MethodGet, own+"/snapshots", nil)
}

// RemoveSnapshot removes a snapshot.
func (c *Client) RemoveSnapshot(ctx context.Context, name string) error {
	return c.do(ctx, http.MethodDelete, "/templates"+segment(name), nil)
}

// Policy returns a sandbox's rules.
func (c *Client) Policy(ctx context.Context, id string) (Policy, error) {
	return fetch[Policy](ctx, c, http.MethodGet, own+sandboxPath(id)+"/policy", nil)
}

// SetPolicy replaces the rules and secrets of a sandbox that has a network.
func (c *Client) SetPolicy(ctx context.Context, id string, p Policy) error {
	if err := p.checkSecrets(); err != nil {
		return err
	}
	return c.do(ctx, http.MethodPut, own+sandboxPath(id)+"/policy", p)
}

// checkSecrets refuses a value that JSON would silently change.
func (p *Policy) checkSecrets() error {
	for _, secret := range cmp.Or(p, &Policy{}).Secrets {
		if !utf8.ValidString(secret.Value) {
			return fmt.Errorf("the value of the secret %.130q is not UTF-8, which the daemon's API needs", secret.Name)
		}
	}
	return nil
}

// CreateVolume makes an empty volume.
func (c *Client) CreateVolume(ctx context.Context, v Volume) (Volume, error) {
	return fetch[Volume](ctx, c, http.MethodPost, own+"/volumes", v)
}

// Volumes lists the caller's volumes.
func (c *Client) Volumes(ctx context.Context) ([]Volume, error) {
	return fetch[[]Volume](ctx, c, http.MethodGet, own+"/volumes", nil)
}

// RemoveVolume removes a volume that no sandbox has.
func (c *Client) RemoveVolume(ctx context.Context, name string) error {
	return c.do(ctx, http.MethodDelete, "/volumes"+segment(name), nil)
}

// PullImage has the daemon fetch an image.
func (c *Client) PullImage(ctx context.Context, name string) (Image, error) {
	return fetch[Image](ctx, c, http.MethodPost, own+"/images", Image{Name: name})
}

// Images lists the stored images that the caller may use.
func (c *Client) Images(ctx context.Context) ([]Image, error) {
	return fetch[[]Image](ctx, c, http.MethodGet, own+"/images", nil)
}

// RemoveImage removes an image. A key may not.
func (c *Client) RemoveImage(ctx context.Context, name string) error {
	return c.do(ctx, http.MethodDelete, own+"/images"+segment(name), nil)
}

// Events returns every event from now on, of one sandbox or, if id is empty, of all
// the caller's. The sequence ends with an error, and holds a connection until then.
func (c *Client) Events(ctx context.Context, id string) (iter.Seq2[Event, error], error) {
	response, err := c.send(ctx, http.MethodGet, own+"/events?sandbox="+url.QueryEscape(id), nil, nil) //nolint:bodyclose // the sequence does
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
			if !yield(event, nil) {
				return
			}
		}
	}, nil
}

// Dial connects to a TCP port on a guest's localhost. ctx bounds only this call. The
// connection has a CloseWrite method.
func (c *Client) Dial(ctx context.Context, id string, port uint16) (io.ReadWriteCloser, error) {
	header := http.Header{"Connection": {"Upgrade"}, "Upgrade": {"tcp"}}
	response, err := c.send(ctx, http.MethodGet, own+sandboxPath(id)+"/ports/"+strconv.Itoa(int(port)), header, nil)
	if err != nil {
		return nil, err
	}
	conn, ok := response.Body.(io.ReadWriteCloser)
	if !ok {
		return nil, errors.Join(errors.New("the connection to the daemon cannot be upgraded"), response.Body.Close())
	}
	return conn, nil
}
