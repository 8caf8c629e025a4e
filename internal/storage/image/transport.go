package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"net/url"
	"strconv"
	"sync"
	"time"
)

var (
	errPlainHTTP = errors.New("plain HTTP is allowed only for a registry on loopback")
	errStalled   = errors.New("the registry has been silent")
)

// guard lies under every request of a pull or a push, redirects and token requests too.
// go-containerregistry alone would fall back to plain HTTP for private addresses
// and .local names, wait for ever, and drain a reply that never ends. Its errors
// do not have a response's headers, so Retry-After is noted here.
type guard struct {
	next     http.RoundTripper
	loopback bool // the registry is
	stall    time.Duration

	mu        sync.Mutex
	notBefore time.Time // as the latest Retry-After has it
}

func isBusy(status int) bool {
	return status >= http.StatusInternalServerError || status == http.StatusTooManyRequests
}

// retryAfter reads the header of RFC 9110, section 10.2.3. A date is taken against the
// response's own, since the two hosts' clocks may differ.
func retryAfter(header http.Header, now time.Time) time.Duration {
	value := header.Get("Retry-After")
	if seconds, err := strconv.ParseUint(value, 10, 31); err == nil || errors.Is(err, strconv.ErrRange) {
		return time.Duration(seconds) * time.Second
	}
	until, err := http.ParseTime(value)
	if err != nil {
		return 0
	}
	if theirs, err := http.ParseTime(header.Get("Date")); err == nil {
		now = theirs
	}
	return max(until.Sub(now), 0)
}

func (g *guard) noteRetryAfter(resp *http.Response) {
	if !isBusy(resp.StatusCode) {
		return
	}
	now := time.Now()
	until := now.Add(retryAfter(resp.Header, now))
	g.mu.Lock()
	defer g.mu.Unlock()
	if until.After(g.notBefore) {
		g.notBefore = until
	}
}

func (g *guard) waitLeft() time.Duration {
	g.mu.Lock()
	defer g.mu.Unlock()
	return time.Until(g.notBefore)
}

func isLoopback(hostPort string) bool {
	host := (&url.URL{Host: hostPort}).Hostname()
	addr, err := netip.ParseAddr(host)
	return host == "localhost" || err == nil && addr.IsLoopback()
}

func (g *guard) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL.Scheme != "https" && (!g.loopback || !isLoopback(req.URL.Host)) {
		if req.Body != nil {
			req.Body.Close()
		}
		return nil, errPlainHTTP
	}
	ctx, cancel := context.WithCancelCause(req.Context())
	body := &guardedBody{ctx: ctx, cancel: cancel, stall: g.stall}
	body.timer = time.AfterFunc(g.stall, func() { cancel(errStalled) })
	req = req.WithContext(ctx)
	if req.Body != nil && req.Body != http.NoBody {
		req.Body = &sentBody{req.Body, body.timer, g.stall}
	}
	resp, err := g.next.RoundTrip(req)
	body.timer.Stop()
	if err != nil {
		err = body.explain(err)
		cancel(nil)
		return nil, err
	}
	g.noteRetryAfter(resp)
	// A blob is streamed, and bounded by its descriptor.
	body.capped = !isBlobRequest(req) || resp.StatusCode/100 != 2
	body.ReadCloser, resp.Body = resp.Body, body
	return resp, nil
}

// Blobs are asked for as they are stored, so that offsets hold when a download
// resumes. The header outlives redirects, and no other request has it.
func markBlobRequest(req *http.Request)    { req.Header.Set("Accept-Encoding", "identity") }
func isBlobRequest(req *http.Request) bool { return req.Header.Get("Accept-Encoding") == "identity" }

// sentBody keeps an upload alive for as long as the registry takes its bytes.
type sentBody struct {
	io.ReadCloser
	timer *time.Timer
	stall time.Duration
}

func (b *sentBody) Read(p []byte) (int, error) {
	b.timer.Stop()
	defer b.timer.Reset(b.stall)
	return b.ReadCloser.Read(p)
}

type guardedBody struct {
	io.ReadCloser
	ctx    context.Context
	cancel context.CancelCauseFunc
	timer  *time.Timer
	stall  time.Duration
	capped bool
	read   int64
}

func (b *guardedBody) Read(p []byte) (int, error) {
	b.timer.Reset(b.stall)
	n, err := b.ReadCloser.Read(p)
	b.timer.Stop()
	b.read += int64(n)
	if b.capped && b.read > maxDocument {
		return 0, errDocumentSize()
	}
	return n, b.explain(err)
}

func (b *guardedBody) explain(err error) error {
	if err != nil && errors.Is(context.Cause(b.ctx), errStalled) {
		return fmt.Errorf("%w for %v", errStalled, b.stall)
	}
	return err
}

func (b *guardedBody) Close() error {
	defer b.cancel(nil)
	return b.ReadCloser.Close()
}
