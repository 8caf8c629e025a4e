package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"syscall"

	"github.com/bulkhead-vm/bulkhead/internal/storage/login"
)

// A loginFunc finds the credentials for HOST/REPOSITORY.
type loginFunc = func(ctx context.Context, repository string) (login.Credentials, error)

func given(c login.Credentials) loginFunc {
	return func(context.Context, string) (login.Credentials, error) { return c, nil }
}

// pullRequest says what to pull, and the name to store it under. A mirror has a login of its
// own, so that it never gets the registry's.
type pullRequest struct {
	name, as           string
	login, mirrorLogin loginFunc
	progress           func(Progress)
}

// Pull fetches an image from a mirror or its registry, with the credentials that Docker's
// config has for each, and stores it under its name. It always asks what the name stands for,
// and downloads only the layers that the store lacks. progress may be nil.
func (s *Store) Pull(ctx context.Context, name string, progress func(Progress)) (Info, error) {
	return s.pull(ctx, pullRequest{name, name, s.Login, s.Login, progress})
}

// PullPublic is Pull with no credentials.
func (s *Store) PullPublic(ctx context.Context, name string, progress func(Progress)) (Info, error) {
	return s.PullAs(ctx, name, name, login.Credentials{}, progress)
}

// PullAs is Pull with only the credentials given, which are for the registry. It stores the
// image under the name as.
func (s *Store) PullAs(ctx context.Context, name, as string, c login.Credentials, progress func(Progress)) (Info, error) {
	return s.pull(ctx, pullRequest{name, as, given(c), given(login.Credentials{}), progress})
}

func (s *Store) pull(ctx context.Context, r pullRequest) (Info, error) {
	if err := CheckOrdinary(r.name); err != nil {
		return Info{}, err
	}
	ref, err := parseReference(r.name)
	if err != nil {
		return Info{}, err
	}
	stored, err := parseReference(r.as)
	if err != nil {
		return Info{}, err
	}
	// Each source has a conversion of its own, which holds no other's credentials.
	try := func(from endpoint, find loginFunc) (Info, error) {
		c, err := find(ctx, from.Host+"/"+from.Repository)
		if err != nil {
			return Info{}, err
		}
		return s.newJob(stored, r.progress).run(ctx, order{Source: fromRegistry, Remote: from, Login: c})
	}

	mirrorsFailures := ""
	for _, mirror := range s.Registries.mirrorsOf(ref) {
		info, err := try(mirror, r.mirrorLogin)
		if err == nil {
			return info, nil
		}
		err = printableError{err}
		if ctx.Err() != nil || errors.Is(err, ErrLimit) || errors.Is(err, syscall.ENOSPC) {
			return Info{}, fmt.Errorf("pull %s from the mirror %s: %w", ref, mirror.Host, err)
		}
		level := slog.LevelWarn
		if errors.Is(err, ErrNotFound) {
			level = slog.LevelDebug
		}
		s.Registries.log.Log(ctx, level, "a mirror did not give an image", "image", ref.String(), "mirror", mirror.Host, "error", err)
		mirrorsFailures += fmt.Sprintf("; before that, the mirror %s: %.300s", mirror.Host, err.Error())
	}
	info, err := try(ref.endpoint(), r.login)
	if err != nil {
		return Info{}, fmt.Errorf("pull %s: %w%s", ref, printableError{err}, mirrorsFailures)
	}
	return info, nil
}

func (c *conversion) pull(ctx context.Context) (Info, error) {
	r, err := c.connect(ctx, pullScope)
	if err != nil {
		return Info{}, err
	}
	defer r.close()
	wanted := c.Remote.Identifier
	body, err := r.openManifest(ctx, descriptor{Digest: wanted})
	if err != nil {
		return Info{}, err
	}
	defer body.Close()
	top, err := readDocument(body)
	if err != nil {
		return Info{}, err
	}
	if got := digestOf(top); validDigest(wanted) && got != wanted {
		return Info{}, mismatch("the manifest", got, wanted)
	}
	p, err := planImage(ctx, r, top)
	if err != nil {
		return Info{}, err
	}
	return c.run(ctx, p)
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
		if errors.Is(d.bodyErr, io.EOF) {
			return 0, d.bodyErr
		}
		if d.failures == maxRetries {
			return 0, d.registry.explain(d.bodyErr)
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
