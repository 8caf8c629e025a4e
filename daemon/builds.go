package daemon

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/process"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/build"
	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile"
	"github.com/bulkhead-vm/bulkhead/internal/sys/buildcontext"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

func buildRoutes() []*route {
	return []*route{
		raw("POST "+own+"/builds", "Build an image from a Dockerfile and its context, and stream the progress", http.StatusOK,
			frames[wire.BuildReport](), (*Server).buildImage).takes(frames[wire.Build]()),
		handle("DELETE "+own+"/builds/cache", "Remove the caller's cached steps and cache mounts", http.StatusOK, (*Server).pruneBuilds),
		handle("POST "+own+one+"/commit", "Store a sandbox's files as an image", http.StatusCreated, (*Server).commitSandbox),
	}
}

// newJob is replaced by tests, whose assets have no planner.
var newJob = dockerfile.NewJob

// buildImage refuses with a status until it has the whole context, and from then on in its stream.
func (s *Server) buildImage(c *call) error {
	if c.r.ProtoMajor == 1 {
		c.w.Header().Set("Connection", "close") // since some of the context may be left unread
	}
	request := wire.Frames(c.r.Body, nil)
	var in wire.Build
	if err := envd.ReadWhole(c.w, &in, func() (text []byte, err error) {
		err = request.Receive((*json.RawMessage)(&text))
		return text, err
	}); err != nil {
		return err
	}
	if err := in.Check(); err != nil {
		return err
	}

	reports := wire.Frames(nil, flushing{c.w})
	in.Progress = func(p api.BuildProgress) {
		_ = reports.Send(wire.BuildReport{Progress: &p}) // a client that has gone ends the context
	}
	begun := false
	info, err := s.runBuild(c, &in, request, func() (end func()) {
		begun = true
		c.w.Header().Set("Content-Type", wire.StreamType)
		return keepAlive(reports)
	})
	if !begun {
		return err
	}
	if err != nil {
		_ = reports.Send(wire.BuildReport{Failure: s.buildFailure(c, err)}) // the client may have gone
		return err
	}
	return reports.Send(wire.BuildReport{Image: &info})
}

// runBuild calls begin once the request has been read. By its return the key has its quota back.
func (s *Server) runBuild(c *call, in *wire.Build, request *protocol.Conn, begin func() (end func())) (info api.ImageInfo, err error) {
	job := newJob(s.engine, &in.Build)
	b, release, err := s.admitBuild(c.ctx, c.caller, job.Spec, in.Policy)
	if err != nil {
		return info, err
	}
	defer release()
	defer c.cutWhenDone(b.ctx)()
	job.Spec = b.spec
	job.NewFile = func() (buildcontext.File, error) { return dockerfile.NewFile(s.engine, b.grow) }
	if !c.operator {
		job.Resolve = b.resolve
	}

	var names []string
	for _, name := range in.Names {
		stored, release, err := s.reserveImage(b.ctx, c.caller, name)
		if err != nil {
			return info, err
		}
		defer release()
		names = append(names, stored)
	}
	spool, err := job.NewFile()
	if err != nil {
		return info, err
	}
	files, err := buildcontext.Receive(request.Body(), spool)
	if err != nil {
		return info, cmp.Or(context.Cause(b.ctx), err)
	}
	defer files.Close()
	if !hasEnded(request) {
		return info, invalid("the request goes on after its context")
	}

	defer begin()()
	info, err = job.Run(b.ctx, b.Builder, files, names)
	return c.showImage(info), err
}

// resolve finds a base for a key. No registry has a newer one of its own images.
func (b *builder) resolve(ctx context.Context, name string, refresh bool, progress func(api.ImageProgress)) (string, error) {
	if _, err := b.server.storedImage(b.who, name); refresh && errors.Is(err, api.ErrImageNotFound) {
		found, err := b.server.obtainImage(ctx, b.who, name, true, progress)
		return found.Name, err
	}
	return b.server.resolveImage(ctx, b.who, name, progress)
}

// cutWhenDone keeps a client that has stopped sending or reading from holding a request
// after ctx has ended, until stop.
func (c *call) cutWhenDone(ctx context.Context) (stop func()) {
	cut := make(chan struct{})
	spare := context.AfterFunc(ctx, func() {
		defer close(cut)
		control := http.NewResponseController(c.w)
		_, _ = control.SetReadDeadline(time.Now()), control.SetWriteDeadline(time.Now().Add(process.KeepAlive))
	})
	return func() {
		if !spare() {
			<-cut // the response must not be touched after its handler
		}
	}
}

// keepAlive begins a response, and keeps a quiet step from looking like a dead connection, until stop.
func keepAlive(reports *protocol.Conn) (stop func()) {
	stopped := make(chan struct{})
	var sending sync.WaitGroup
	sending.Go(func() {
		for reports.Send(wire.BuildReport{}) == nil {
			select {
			case <-stopped:
				return
			case <-time.After(process.KeepAlive):
			}
		}
	})
	return func() {
		close(stopped)
		sending.Wait()
	}
}

func (s *Server) buildFailure(c *call, err error) *wire.BuildFailure {
	failure := &wire.BuildFailure{}
	if located, ok := errors.AsType[*api.BuildError](err); ok {
		failure.Line, err = located.Line, located.Err
	}
	exit, exited := errors.AsType[*api.ExitError](err)
	if exited {
		failure.Exit = &wire.Exit{Code: exit.Code, Signal: int(exit.Signal), OutOfMemory: exit.OutOfMemory}
	}
	told := s.tell(c, blameStep(err))
	failure.Failure, failure.Status, failure.Reason = told.Failure, told.Status, told.Reason
	return failure
}

// blameStep keeps what a step's guest refused, or died of, from being taken for the host's failure.
func blameStep(err error) error {
	if errors.As(err, new(*api.ExitError)) || errors.As(err, new(*protocol.Error)) || errors.Is(err, api.ErrGuestPanic) || errors.Is(err, api.ErrGuestReset) {
		return causedBy(err, http.StatusBadRequest, err.Error())
	}
	return err
}

func (s *Server) pruneBuilds(c *call, _ *none) (wire.Pruned, error) {
	defer s.countStored()
	freed, err := build.Prune(c.ctx, s.engine, c.Name)
	return wire.Pruned{Bytes: freed}, err
}

// commitSandbox stores the image as the caller's. So the operator can keep a key's sandbox.
func (s *Server) commitSandbox(c *call, in *wire.Name) (api.ImageInfo, error) {
	stored, releaseName, err := s.reserveImage(c.ctx, c.caller, in.Name)
	if err != nil {
		return api.ImageInfo{}, err
	}
	defer releaseName()
	// A sandbox of the default size reads a copy of its disk.
	size := api.Spec{Disk: c.box.load.disk}
	b, release, err := s.admitBuild(c.ctx, c.caller, size, nil)
	if err != nil {
		return api.ImageInfo{}, err
	}
	defer release()
	state, err := b.Commit(b.ctx, c.box.Sandbox)
	if err != nil {
		return api.ImageInfo{}, c.box.blameGuest(err)
	}
	info, err := b.Name(b.ctx, state, stored)
	return c.showImage(engine.DescribeImage(info)), err
}
