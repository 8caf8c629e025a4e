package build

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"github.com/bulkhead-vm/bulkhead/guest/builder/job"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

// maxComplaint bounds what is kept of the builder's standard error.
const maxComplaint = 2048

// A producer writes a stream. It returns soon after ctx ends or a write fails.
type producer func(ctx context.Context, w io.Writer) error

func produceBytes(data []byte) producer {
	return func(_ context.Context, w io.Writer) error {
		_, err := w.Write(data)
		return err
	}
}

// pipe runs both to their ends, and returns the failure that came first.
func pipe(ctx context.Context, produce producer, consume func(context.Context, io.Reader) error) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	r, w := io.Pipe()
	var producing sync.WaitGroup
	producing.Go(func() {
		err := produce(ctx, w)
		if err != nil {
			fail(err)
		}
		w.CloseWithError(err)
	})
	err := consume(ctx, r)
	if err != nil {
		fail(err)
	}
	_ = r.Close() // it cannot fail
	producing.Wait()
	return context.Cause(ctx)
}

// process is a command in a guest. A nil stream is empty, or discarded.
type process struct {
	command        protocol.Command
	stdin          producer
	stdout, stderr io.Writer
}

// run returns how the process ended.
func (p process) run(ctx context.Context, box *engine.Sandbox) (*protocol.Exit, error) {
	p.command.Stdin = p.stdin != nil
	call, err := box.Start(ctx, p.command)
	if err != nil {
		return nil, err
	}
	defer call.Close()
	var feeding sync.WaitGroup
	defer feeding.Wait()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	if p.stdin != nil {
		feeding.Go(func() {
			if err := feed(ctx, call.Conn, p.stdin); err != nil {
				stop(err)
			}
		})
	}
	return engine.Follow(ctx, call, p.stdout, p.stderr)
}

// feed returns only a failure of the source. When a guest stops reading, its exit says why.
func feed(ctx context.Context, conn *protocol.Conn, source producer) error {
	w := &frameWriter{conn: conn}
	err := source(ctx, w)
	if w.err != nil {
		return nil
	}
	if err == nil {
		_ = conn.SendData(protocol.End, nil)
	}
	return err
}

type frameWriter struct {
	conn *protocol.Conn
	err  error
}

func (w *frameWriter) Write(p []byte) (written int, err error) {
	for frame := range slices.Chunk(p, protocol.MaxData) {
		if w.err = w.conn.SendData(protocol.Data, frame); w.err != nil {
			return written, w.err
		}
		written += len(frame)
	}
	return written, nil
}

// builderEnv overrides what an image may have set for its own Go programs.
var builderEnv = []protocol.Text{"GODEBUG=", "GOGC=100", "GOMEMLIMIT=off", "GOMAXPROCS=", "GOTRACEBACK=single"}

// do has the guest's builder do a job. data and out may be nil.
func do(ctx context.Context, box *engine.Sandbox, j job.Job, data producer, out io.Writer) error {
	line, err := json.Marshal(j)
	if err != nil {
		return err
	}
	var complaint complaint
	exit, err := process{
		command: protocol.Command{Args: []protocol.Text{job.Program}, Env: builderEnv, User: "0:0", Dir: "/"},
		stdin: func(ctx context.Context, w io.Writer) error {
			if _, err := w.Write(append(line, '\n')); err != nil || data == nil {
				return err
			}
			return data(ctx, w)
		},
		stdout: out, stderr: &complaint,
	}.run(ctx, box)
	if refusal, ok := errors.AsType[*protocol.Error](err); ok && refusal.NotFound {
		return fmt.Errorf("the guest has no %s: the step has removed it, or the agent's disk is from another release", job.Program)
	}
	if err != nil || exit.Err() == nil {
		return err
	}
	// This is no *api.ExitError, which callers take for a failure of the step's own command.
	if text := strings.TrimSpace(complaint.String()); text != "" && !exit.OOM {
		return &protocol.Error{Message: protocol.Text(text)}
	}
	return fmt.Errorf("the guest's builder failed: %s", exit.Err().Error())
}

// complaint keeps the start of what is written to it.
type complaint struct{ bytes.Buffer }

func (c *complaint) Write(p []byte) (int, error) {
	c.Buffer.Write(p[:min(len(p), maxComplaint-c.Len())])
	return len(p), nil
}
