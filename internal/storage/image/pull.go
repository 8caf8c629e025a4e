package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"
	"unicode"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/bulkhead-vm/bulkhead/api"
)

// maxRetries bounds the retries of one request, and the resumptions of a
// download that bring no new byte.
const maxRetries = 4

// ErrDenied means that the registry refused the credentials, or the lack of them.
var ErrDenied = api.ErrImageDenied

// Pull fetches an image from its registry, with the credentials in Docker's
// config, and stores it under its name. It always asks the registry what the name
// stands for, and downloads layers only if the store lacks their disk. progress
// may be nil.
func (s *Store) Pull(ctx context.Context, name string, progress func(Progress)) (Info, error) {
	return s.pull(ctx, name, true, progress)
}

// PullPublic is Pull with no credentials.
func (s *Store) PullPublic(ctx context.Context, name string, progress func(Progress)) (Info, error) {
	return s.pull(ctx, name, false, progress)
}

func (s *Store) pull(ctx context.Context, name string, logIn bool, progress func(Progress)) (info Info, err error) {
	if err := CheckOrdinary(name); err != nil {
		return Info{}, err
	}
	ref, err := parseReference(name)
	if err != nil {
		return Info{}, err
	}
	order := order{Source: fromRegistry}
	if logIn {
		order.Login, err = s.Login(ctx, ref.host+"/"+ref.repository)
	}
	if err == nil {
		info, err = s.newJob(ref, progress).run(ctx, order)
	}
	if err != nil {
		return Info{}, fmt.Errorf("pull %s: %w", ref, printableError{err})
	}
	return info, nil
}

func (c *conversion) pull(ctx context.Context) (Info, error) {
	base := &http.Transport{Proxy: http.ProxyFromEnvironment, ForceAttemptHTTP2: true, MaxResponseHeaderBytes: 1 << 20}
	defer base.CloseIdleConnections()
	r, err := c.connect(ctx, base)
	if err != nil {
		return Info{}, err
	}
	body, err := r.openManifest(ctx, descriptor{Digest: c.ref.identifier()})
	if err != nil {
		return Info{}, err
	}
	defer body.Close()
	top, err := readDocument(body)
	if err != nil {
		return Info{}, err
	}
	if got := digestOf(top); c.ref.digest != "" && got != c.ref.digest {
		return Info{}, mismatch("the manifest", got, c.ref.digest)
	}
	p, err := planImage(ctx, r, top)
	if err != nil {
		return Info{}, err
	}
	return c.run(ctx, p)
}

// registry is one repository, reached with the OCI distribution API.
type registry struct {
	client     *http.Client // nil until the registry has answered
	host       string
	prefix     string // of every URL
	retryDelay time.Duration
}

func (c *conversion) connect(ctx context.Context, base http.RoundTripper) (*registry, error) {
	g := &guard{next: base, loopback: isLoopback(c.ref.host), stall: c.StallTimeout}
	var opts []name.Option
	if g.loopback {
		opts = append(opts, name.Insecure) // tries HTTP after HTTPS; certificates are still checked
	}
	host, err := name.NewRegistry(c.ref.host, opts...)
	if err != nil {
		return nil, err
	}
	repo := host.Repo(c.ref.repository)
	r := &registry{host: c.ref.host, prefix: "https://" + c.ref.host + "/v2/" + c.ref.repository, retryDelay: c.RetryDelay}
	scopes := []string{repo.Scope(transport.PullScope)}
	return r, r.retry(ctx, func() error {
		// The transport changes the scheme to the one on which the registry answered.
		rt, err := transport.NewWithContext(ctx, host, c.Login.Authenticator(), transport.NewUserAgent(g, "bulkhead"), scopes)
		if err == nil {
			r.client = &http.Client{Transport: rt}
		}
		return err
	})
}

func (r *registry) openManifest(ctx context.Context, d descriptor) (io.ReadCloser, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, r.prefix+"/manifests/"+d.Digest, nil)
	if err != nil {
		return nil, err
	}
	req.Header.Set("Accept", mediaOCIIndex+","+mediaOCIManifest+","+mediaDockerList+","+mediaDockerManifest)
	resp, err := r.do(req)
	if err != nil {
		return nil, err
	}
	return resp.Body, nil
}

// openBlob ignores a descriptor's urls, which would let an image aim the host at
// any address.
func (r *registry) openBlob(ctx context.Context, d descriptor) (io.ReadCloser, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, r.prefix+"/blobs/"+d.Digest, nil)
	if err != nil {
		return nil, err
	}
	markBlobRequest(req)
	dl := &download{registry: r, req: req}
	if err := dl.open(); err != nil {
		return nil, err
	}
	return dl, nil
}

// do returns a successful response.
func (r *registry) do(req *http.Request) (resp *http.Response, err error) {
	err = r.retry(req.Context(), func() (err error) {
		if resp, err = r.client.Do(req.Clone(req.Context())); err != nil { //nolint:bodyclose // the caller does
			return err
		}
		if err = transport.CheckError(resp, http.StatusOK, http.StatusPartialContent); err != nil {
			resp.Body.Close()
		}
		return err
	})
	return resp, err
}

// retry calls attempt again after a failure that may pass.
func (r *registry) retry(ctx context.Context, attempt func() error) error {
	for try := 0; ; try++ {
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

// mayPass is true of a busy registry, and of network failures once the registry
// has answered. Before that they more likely mean a mistyped name.
func (r *registry) mayPass(err error) bool {
	if refusal, ok := errors.AsType[*transport.Error](err); ok {
		return refusal.StatusCode >= 500 || refusal.StatusCode == http.StatusTooManyRequests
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
	return fmt.Errorf("registry %s: %w", r.host, err)
}

// download reads a blob, and resumes it when the connection breaks. A layer is
// converted as it arrives, so starting again would mean starting the image again.
type download struct {
	registry *registry
	req      *http.Request
	body     io.ReadCloser
	offset   int64 // of the next byte to return
	failures int   // since the last new byte
	bodyErr  error // what ended body
}

func (d *download) open() error {
	if d.offset > 0 {
		d.req.Header.Set("Range", fmt.Sprintf("bytes=%d-", d.offset))
	}
	resp, err := d.registry.do(d.req) //nolint:bodyclose // Close does
	if err != nil {
		return err
	}
	d.body, d.bodyErr = resp.Body, nil
	// A registry that ignores ranges starts from the first byte. If it sends
	// some other range, the digest will tell.
	if resp.StatusCode != http.StatusPartialContent {
		_, d.bodyErr = io.CopyN(io.Discard, d.body, d.offset)
	}
	return nil
}

func (d *download) Read(p []byte) (int, error) {
	for d.bodyErr != nil {
		if errors.Is(d.bodyErr, io.EOF) || d.failures == maxRetries {
			return 0, d.bodyErr
		}
		d.body.Close()
		if err := sleep(d.req.Context(), d.registry.retryDelay<<d.failures); err != nil {
			return 0, err
		}
		d.failures++
		if err := d.open(); err != nil {
			return 0, fmt.Errorf("the download broke off, and resuming it failed: %w", err)
		}
	}
	var n int
	if n, d.bodyErr = d.body.Read(p); n == 0 && d.bodyErr != nil {
		return d.Read(p)
	}
	d.offset += int64(n)
	d.failures = 0
	return n, nil
}

func (d *download) Close() error { return d.body.Close() }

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
