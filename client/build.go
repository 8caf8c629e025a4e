package client

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"syscall"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/sys/buildcontext"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// Build describes an image to make from a Dockerfile.
type Build = api.Build

// BuildProgress is one report of a build.
type BuildProgress = api.BuildProgress

// BuildError says which line of a Dockerfile was refused, or failed.
type BuildError = api.BuildError

// Build has the daemon make an image. It sends all of the context that .dockerignore leaves.
// The build ends if ctx does.
func (c *Client) Build(ctx context.Context, b Build) (ImageInfo, error) {
	if b.Events != nil {
		return ImageInfo{}, fmt.Errorf("%w build: Events is for the library alone", api.ErrInvalid)
	}
	files, err := buildcontext.Open(&b)
	if err != nil {
		return ImageInfo{}, err
	}
	defer files.Close()
	policy, err := wire.NewPolicy(b.Policy)
	if err != nil {
		return ImageInfo{}, err
	}
	first, err := protocol.AppendMessage(nil, wire.Build{Build: b, Policy: policy})
	if err != nil {
		return ImageInfo{}, fmt.Errorf("%w build: %w", api.ErrInvalid, err)
	}
	all, err := files.Select(ctx, buildcontext.Query{Paths: []string{"."}})
	if err != nil {
		return ImageInfo{}, err
	}

	ctx, cancel := context.WithCancelCause(ctx)
	body, pipe := io.Pipe()
	sent := make(chan struct{})
	defer func() {
		cancel(nil)
		_ = body.Close() // it never fails
		<-sent
	}()
	go func() {
		defer close(sent)
		err := sendContext(ctx, pipe, first, all)
		// A closed pipe means that the daemon has refused, and its answer says why.
		if err != nil && !errors.Is(err, io.ErrClosedPipe) {
			cancel(err)
		}
		_ = pipe.CloseWithError(err)
	}()
	response, err := c.send(ctx, http.MethodPost, "/builds", http.Header{"Content-Type": {wire.StreamType}}, body)
	if err != nil {
		return ImageInfo{}, err
	}
	defer response.Body.Close()
	return followBuild(ctx, wire.Frames(response.Body, nil), &b)
}

func sendContext(ctx context.Context, w io.Writer, first []byte, files *buildcontext.Selection) error {
	if _, err := w.Write(first); err != nil {
		return err
	}
	frames := wire.Frames(nil, w)
	buffered := bufio.NewWriterSize(dataFrames{frames}, protocol.MaxData)
	if err := files.WriteTar(ctx, buffered); err != nil {
		return err
	}
	if err := buffered.Flush(); err != nil {
		return err
	}
	return frames.SendData(protocol.End, nil)
}

type dataFrames struct{ frames *protocol.Conn }

func (w dataFrames) Write(p []byte) (written int, _ error) {
	for piece := range slices.Chunk(p, protocol.MaxData) {
		if err := w.frames.SendData(protocol.Data, piece); err != nil {
			return written, err
		}
		written += len(piece)
	}
	return written, nil
}

func followBuild(ctx context.Context, frames *protocol.Conn, b *Build) (ImageInfo, error) {
	for {
		var report wire.BuildReport
		switch err := frames.Receive(&report); {
		case err != nil:
			return ImageInfo{}, cmp.Or(context.Cause(ctx), fmt.Errorf("lost the daemon, which ends the build: %w", err))
		case report.Image != nil:
			return *report.Image, nil
		case report.Failure != nil:
			return ImageInfo{}, buildError(b.File, report.Failure)
		case report.Progress != nil && b.Progress != nil:
			b.Progress(*report.Progress)
		}
	}
}

func buildError(file string, f *wire.BuildFailure) error {
	var err error = &Error{Status: f.Status, Failure: f.Failure, Reason: f.Reason}
	if exit := f.Exit; exit != nil {
		err = stepError{err, &ExitError{Code: exit.Code, Signal: syscall.Signal(exit.Signal), OutOfMemory: exit.OutOfMemory}}
	}
	if f.Line == 0 {
		return err
	}
	return &BuildError{File: file, Line: f.Line, Err: err}
}

// stepError has the daemon's words for a command that failed.
type stepError struct {
	error
	exit *ExitError
}

func (e stepError) Unwrap() []error { return []error{e.error, e.exit} }

// Commit stores a sandbox's files as an image, and leaves the sandbox as it is.
func (c *Client) Commit(ctx context.Context, id, name string) (ImageInfo, error) {
	return fetch[ImageInfo](ctx, c, http.MethodPost, sandboxPath(id)+"/commit", wire.Name{Name: name})
}

// PruneBuilds removes the caller's cached steps and cache mounts, but for those that a build
// is using. It returns the bytes that they took.
func (c *Client) PruneBuilds(ctx context.Context) (freed int64, err error) {
	pruned, err := fetch[wire.Pruned](ctx, c, http.MethodDelete, "/builds/cache", nil)
	return pruned.Bytes, err
}
