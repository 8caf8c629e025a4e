package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
)

// ServiceLabel is the label of a service's start command, which does not keep a sandbox from being idle.
const ServiceLabel = "bulkhead.start"

const (
	readyTimeout = 10 * time.Minute
	// The pause between tries of the ready command doubles from the first to the last.
	firstPause, lastPause = 50 * time.Millisecond, time.Second
	// tailSize is how much of the commands' last output goes into an error.
	tailSize = 1024
)

// Service is a template's two commands, either of which may be empty. It is stored with a sandbox,
// its forks and its snapshots, so that it starts again whenever one of them boots afresh.
type Service struct {
	Start []protocol.Text `json:"start,omitempty"`
	Ready []protocol.Text `json:"ready,omitempty"`
	// Create sets these to the image's, since a sandbox may have others for its own commands.
	User protocol.Text `json:"user,omitempty"`
	Dir  protocol.Text `json:"dir,omitempty"`
}

// on returns the service as it runs on an image with these settings.
func (v *Service) on(image settings) *Service {
	if v == nil {
		return nil
	}
	return &Service{Start: v.Start, Ready: v.Ready, User: cmp.Or(image.User, "0"), Dir: protocol.Text(image.resolve(""))}
}

// StartService runs the start command of the sandbox's service, if it has one, and returns once
// the ready command has succeeded.
func (s *Sandbox) StartService(ctx context.Context, log io.Writer) error {
	return s.startServiceWithin(ctx, readyTimeout, log)
}

// restartService follows a boot on a used disk. A service that fails there is no failure of the
// boot, since its owner needs the sandbox in order to mend it.
func (s *Sandbox) restartService(ctx context.Context) {
	if err := s.startServiceWithin(context.WithoutCancel(ctx), s.engine.config.Timeout, io.Discard); err != nil {
		s.engine.log.Warn("a sandbox's template has not become ready again", "sandbox", s.id, "error", err)
	}
}

func (s *Sandbox) startServiceWithin(ctx context.Context, limit time.Duration, log io.Writer) error {
	service := s.current().settings.Service
	if service == nil {
		return nil
	}
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("%w ready command: it did not succeed within %v", api.ErrInvalid, limit))
	defer cancel()
	output := &tail{next: log}
	err := s.runService(ctx, service, output)
	if text := output.String(); err != nil && text != "" {
		return fmt.Errorf("%w; the last output was %s", err, text)
	}
	return err
}

func (s *Sandbox) runService(ctx context.Context, v *Service, output io.Writer) error {
	ctx, fail := context.WithCancelCause(ctx)
	var following sync.WaitGroup
	defer following.Wait()
	defer fail(nil)
	command := protocol.Command{Args: v.Start, Label: ServiceLabel, User: v.User, Dir: v.Dir, MakeDir: true}
	if len(v.Start) > 0 {
		call, err := s.Start(ctx, command)
		if err != nil {
			return blame("start", err)
		}
		following.Go(func() {
			if err := followToEnd(ctx, call, output); err != nil {
				fail(blame("start", err))
			}
		})
	}
	command.Args, command.Label = v.Ready, ""
	for pause := firstPause; len(v.Ready) > 0; pause = min(2*pause, lastPause) {
		call, err := s.Start(ctx, command)
		if err == nil {
			err = followToEnd(ctx, call, output)
		}
		if _, exited := errors.AsType[*api.ExitError](err); !exited && ctx.Err() == nil {
			return blame("ready", err)
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pause):
		}
	}
	return nil
}

// blame makes a command's own failure the fault of whoever wrote it.
func blame(which string, err error) error {
	if errors.As(err, new(*api.ExitError)) || errors.As(err, new(*protocol.Error)) {
		return fmt.Errorf("%w %s command: %s", api.ErrInvalid, which, err.Error())
	}
	return err
}

// followToEnd closes the call, and takes a command's failure for an error.
func followToEnd(ctx context.Context, call *machine.Call, output io.Writer) error {
	defer call.Close()
	exit, err := Follow(ctx, call, output, output)
	if err != nil {
		return err
	}
	return exit.Err()
}

// tail remembers the end of what goes through it.
type tail struct {
	mu   sync.Mutex
	next io.Writer
	last []byte
}

func (t *tail) Write(data []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.last = append(t.last, data...)
	t.last = t.last[max(len(t.last)-tailSize, 0):]
	return t.next.Write(data)
}

func (t *tail) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return protocol.Printable(strings.TrimSpace(string(t.last)))
}
