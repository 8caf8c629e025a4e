package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"net/url"
	"time"
)

var (
	errPlainHTTP = errors.New("plain HTTP is allowed only for a registry on loopback")
	errStalled   = errors.New("the registry stopped sending")
)

// guard lies under every request of a pull, redirects and token requests too.
// go-containerregistry alone would fall back to plain HTTP for private addresses
// and .local names, wait for ever, and drain a reply that never ends.
type guard struct {
	next     http.RoundTripper
	loopback bool // the registry is
	stall    time.Duration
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
	resp, err := g.next.RoundTrip(req.WithContext(ctx))
	body.timer.Stop()
	if err != nil {
		err = body.explain(err)
		cancel(nil)
		return nil, err
	}
	// A blob is streamed, and bounded by its descriptor.
	body.capped = !isBlobRequest(req) || resp.StatusCode/100 != 2
	body.ReadCloser, resp.Body = resp.Body, body
	return resp, nil
}

// Blobs are asked for as they are stored, so that offsets hold when a download
// resumes. The header outlives redirects, and no other request has it.
func markBlobRequest(req *http.Request)    { req.Header.Set("Accept-Encoding", "identity") }
func isBlobRequest(req *http.Request) bool { return req.Header.Get("Accept-Encoding") == "identity" }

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
