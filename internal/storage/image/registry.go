package image

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"
	"unicode"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/bulkhead-vm/bulkhead/api"
)

const (
	// maxRetries bounds the retries of one request, and the resumptions of a
	// download that bring no new byte.
	maxRetries = 4
	// maxRetryAfter is the longest wait that a registry may ask for. One that asks for more
	// has a quota for hours in mind, and its user is better told at once.
	maxRetryAfter = 2 * time.Minute

	pullScope = transport.PullScope
	pushScope = transport.PushScope
)

// ErrDenied means that the registry refused the credentials, or the lack of them.
var ErrDenied = api.ErrImageDenied

// registry is one repository, reached with the OCI distribution API.
type registry struct {
	client     *http.Client // nil until the registry has answered
	guard      *guard
	close      func()
	host       string
	prefix     string // of every URL
	retryDelay time.Duration
}

// connect reaches the order's Remote.
func (c *conversion) connect(ctx context.Context, scope string) (*registry, error) {
	at := c.Remote
	var opts []name.Option
	if at.PlainHTTP {
		opts = append(opts, name.Insecure) // tries HTTP after HTTPS; certificates are still checked
	}
	host, err := name.NewRegistry(at.Host, opts...)
	if err != nil {
		return nil, err
	}
	base := &http.Transport{Proxy: http.ProxyFromEnvironment, ForceAttemptHTTP2: true, MaxResponseHeaderBytes: 1 << 20}
	r := &registry{
		guard: &guard{next: base, loopback: at.PlainHTTP, stall: c.StallTimeout}, close: base.CloseIdleConnections,
		host: at.Host, prefix: "https://" + at.Host + "/v2/" + at.Repository, retryDelay: c.RetryDelay,
	}
	scopes := []string{host.Repo(at.Repository).Scope(scope)}
	err = r.retry(ctx, func() error {
		// The transport changes the scheme to the one on which the registry answered.
		rt, err := transport.NewWithContext(ctx, host, c.Login.Authenticator(), transport.NewUserAgent(r.guard, "bulkhead"), scopes)
		if err == nil {
			r.client = &http.Client{Transport: rt}
		}
		return err
	})
	if err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

// origin names who serves the blobs.
func (r *registry) origin() string { return r.host }

// hasBlob reports whether the repository shows the blob to these credentials.
func (r *registry) hasBlob(ctx context.Context, d descriptor) bool {
	has := false
	err := r.retry(ctx, func() (err error) {
		has, err = r.askForBlob(ctx, d)
		return err
	})
	return err == nil && has
}

func (r *registry) askForBlob(ctx context.Context, d descriptor) (has bool, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodHead, r.prefix+"/blobs/"+d.Digest, nil)
	if err != nil {
		return false, err
	}
	resp, err := r.send(req, http.StatusOK, http.StatusNotFound)
	if err != nil {
		return false, err
	}
	return resp.StatusCode == http.StatusOK, resp.Body.Close()
}

// send makes one attempt, and returns a response that has one of the statuses.
func (r *registry) send(req *http.Request, statuses ...int) (*http.Response, error) {
	resp, err := r.client.Do(req)
	if err != nil {
		return nil, err
	}
	if err := transport.CheckError(resp, statuses...); err != nil {
		resp.Body.Close()
		return nil, err
	}
	return resp, nil
}

// do returns a successful response to a request that has no body.
func (r *registry) do(req *http.Request) (resp *http.Response, err error) {
	err = r.retry(req.Context(), func() (err error) {
		resp, err = r.send(req.Clone(req.Context()), http.StatusOK, http.StatusPartialContent) //nolint:bodyclose // the caller does
		return err
	})
	return resp, err
}

// retry calls attempt again after a failure that may pass.
func (r *registry) retry(ctx context.Context, attempt func() error) error {
	for try := 0; ; try++ {
		if err := r.honourRetryAfter(ctx); err != nil {
			return err
		}
		err := attempt()
		switch {
		case err == nil:
			return nil
		case ctx.Err() != nil:
			return ctx.Err()
		case try == maxRetries || !r.mayPass(err):
			return r.explain(err)
		}
		if err := sleep(ctx, r.retryDelay<<try); err != nil {
			return err
		}
	}
}

func (r *registry) honourRetryAfter(ctx context.Context) error {
	wait := r.guard.waitLeft()
	switch {
	case wait <= 0:
		return nil
	case wait > maxRetryAfter:
		return fmt.Errorf("registry %s is busy, and the wait of %v that it asks for is %w of %v; try later, log in, or use a mirror",
			r.host, wait.Round(time.Second), api.ErrLimit, maxRetryAfter)
	}
	return sleep(ctx, wait)
}

// mayPass is true of a busy registry, and of network failures once the registry
// has answered. Before that they more likely mean a mistyped name.
func (r *registry) mayPass(err error) bool {
	if refusal, ok := errors.AsType[*transport.Error](err); ok {
		return isBusy(refusal.StatusCode)
	}
	return r.client != nil && !errors.Is(err, errPlainHTTP) && !errors.Is(err, ErrLimit)
}

func (r *registry) explain(err error) error {
	if refusal, ok := errors.AsType[*transport.Error](err); ok {
		switch refusal.StatusCode {
		case http.StatusNotFound:
			return fmt.Errorf("%w in the registry; check the name and tag (%w)", ErrNotFound, refusal)
		case http.StatusUnauthorized, http.StatusForbidden:
			return fmt.Errorf("%w; check the name, or log in with `docker login %s` (%w)", ErrDenied, r.host, refusal)
		}
	}
	// A redirect's URL often holds a signature.
	if failure, ok := err.(*url.Error); ok { //nolint:errorlint // only the outermost error is replaced
		err = failure.Err
	}
	return fmt.Errorf("%w: %s: %w", api.ErrRegistry, r.host, err)
}

// printableError keeps a registry's own words short, and from steering a terminal.
type printableError struct{ error }

func (e printableError) Unwrap() error { return e.error }

func (e printableError) Error() string {
	return fmt.Sprintf("%.2000s", strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return ' '
		}
		return r
	}, e.error.Error()))
}
