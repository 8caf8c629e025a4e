package client

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"strconv"
	"time"
)

// Open streams a guest's file. A relative name starts from the sandbox's working folder.
func (c *Client) Open(ctx context.Context, id, name string) (content io.ReadCloser, err error) {
	err = atItsRate(ctx, func() error {
		response, err := c.send(ctx, http.MethodGet, "/files?path="+url.QueryEscape(name), guestHeader(id), nil) //nolint:bodyclose // the caller does
		if err == nil {
			content = response.Body
		}
		return err
	})
	return content, err
}

// WriteFile makes or replaces a guest's file, and makes its folders.
func (c *Client) WriteFile(ctx context.Context, id, name string, content io.Reader, mode fs.FileMode) error {
	return c.upload(ctx, id, url.Values{"path": {name}, "mode": {strconv.FormatUint(uint64(mode.Perm()), 8)}}, io.NopCloser(content))
}

func (c *Client) upload(ctx context.Context, id string, query url.Values, content io.Reader) error {
	header := guestHeader(id)
	header.Set("Content-Type", "application/octet-stream")
	response, err := c.send(ctx, http.MethodPost, "/files?"+query.Encode(), header, content)
	if err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, response.Body)
	return errors.Join(err, response.Body.Close())
}

func (c *Client) files(ctx context.Context, id, method string, in, out any) error {
	return atItsRate(ctx, func() error {
		return c.exchange(ctx, http.MethodPost, "/filesystem.Filesystem/"+method, guestHeader(id), in, out)
	})
}

// atItsRate makes a call again while the key's rate refuses it, which the daemon does
// before it acts. It is for the many calls of a copy, or of a command's input.
func atItsRate(ctx context.Context, call func() error) error {
	for delay := 10 * time.Millisecond; ; delay = min(2*delay, time.Second) {
		err := call()
		if failure, ok := errors.AsType[*Error](err); !ok || failure.Reason != ReasonRate {
			return err
		}
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func hasStatus(err error, status int) bool {
	failure, ok := errors.AsType[*Error](err)
	return ok && failure.Status == status
}
