// Package client drives a Bulkhead daemon, over its Unix socket or over TCP.
//
// It trusts the daemon, but not what a guest says through it. Calls behave as package
// bulkhead's do, and [errors.Is] finds package api's errors in theirs. None is retried.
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
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

const (
	// DefaultSocket is where a daemon listens unless told otherwise.
	DefaultSocket = "/var/lib/bulkhead/bulkhead.sock"

	// maxReply is over the largest listing that the daemon sends.
	maxReply = 512 << 20
	// uploadBuffer keeps each small file from being several packets.
	uploadBuffer = 64 << 10
)

// ErrIncomplete comes along with a fleet's listing that lacks some workers' part.
var ErrIncomplete = errors.New("the answer is incomplete")

// Config says which daemon to talk to. The zero value is the default socket.
type Config struct {
	// Address is the path of a Unix socket, or an http or https URL.
	Address string
	// Key is an API key. The socket needs none.
	Key string
	// TLS defaults to trusting the host's roots.
	TLS *tls.Config
	// WentBack, if set, is called for each answer about a sandbox that a fleet has recovered, with its checkpoint's time.
	WentBack func(time.Time)
	// Wrap, if set, may put a transport of its own around the client's, as for tracing.
	Wrap func(http.RoundTripper) http.RoundTripper
}

// Client is a connection to a daemon. It is safe for concurrent use.
type Client struct {
	base, key string
	pool      *http.Transport
	transport http.RoundTripper
	wentBack  func(time.Time)
}

// New returns a client. It does not connect yet.
func New(config Config) (*Client, error) {
	address := cmp.Or(config.Address, DefaultSocket)
	// HTTP/2 cannot carry Dial's upgrade.
	pool := &http.Transport{TLSClientConfig: config.TLS, MaxIdleConnsPerHost: 32, Protocols: new(http.Protocols)}
	pool.Protocols.SetHTTP1(true)
	c := &Client{base: strings.TrimSuffix(address, "/"), key: config.Key, pool: pool, transport: pool, wentBack: config.WentBack}
	if i := strings.IndexFunc(config.Key, func(r rune) bool { return r <= ' ' || r > '~' }); i >= 0 {
		return nil, fmt.Errorf("%w API key: it has the stray character %+q, as from a line ending or a paste; give the key alone", api.ErrInvalid, []rune(config.Key[i:])[0])
	}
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
	request, err := http.NewRequestWithContext(ctx, method, c.base+wire.Prefix+path, body)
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
		if errors.Is(err, fs.ErrPermission) {
			return nil, fmt.Errorf(`may not open the daemon's socket; use sudo, or join the group that "bulkhead serve --socket-group" names: %w`, err)
		}
		return nil, fmt.Errorf(`cannot reach the daemon, which "bulkhead serve" starts: %w`, err)
	} else if err != nil {
		return nil, cmp.Or(context.Cause(ctx), fmt.Errorf("the daemon gave no answer, and may or may not have carried out the request: %w", err))
	}
	if to, err := time.Parse(time.RFC3339, response.Header.Get(wire.HeaderWentBack)); err == nil && c.wentBack != nil {
		c.wentBack(to)
	}
	if response.StatusCode < http.StatusMultipleChoices {
		return response, nil
	}
	defer response.Body.Close()
	failure := &Error{Failure: api.Failure{Message: response.Status}}
	_ = json.NewDecoder(io.LimitReader(response.Body, 1<<20)).Decode(failure) // a proxy's answer may not be JSON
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
	if err := receive(response, out); err != nil {
		return err
	}
	if missing := response.Header.Get(wire.HeaderMissing); missing != "" {
		return fmt.Errorf("%w: the workers %s do not answer", ErrIncomplete, missing)
	}
	return nil
}

// upload streams what write writes, and receives out as JSON unless that is nil.
func (c *Client) upload(ctx context.Context, path, media string, out any, write func(io.Writer) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	body, pipe := io.Pipe()
	defer body.Close()
	go func() {
		buffered := bufio.NewWriterSize(pipe, uploadBuffer)
		err := write(buffered)
		if err == nil {
			err = buffered.Flush()
		}
		// A closed pipe means that the daemon has refused, and its answer says why.
		if err != nil && !errors.Is(err, io.ErrClosedPipe) {
			cancel(err)
		}
		_ = pipe.CloseWithError(err)
	}()
	response, err := c.send(ctx, http.MethodPut, path, http.Header{"Content-Type": {media}}, body)
	if err != nil {
		return err
	}
	return receive(response, out)
}

func receive(response *http.Response, out any) error {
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
