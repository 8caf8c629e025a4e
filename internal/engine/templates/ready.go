package templates

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
)

const (
	readyTimeout = 10 * time.Minute
	// The pause between tries of the ready command doubles from the first to the last.
	firstPause, lastPause = 50 * time.Millisecond, time.Second
	// tailSize is how much of the commands' last output goes into an error.
	tailSize = 1024
)

// getReady runs a recipe's start command, and returns once its ready command has succeeded.
func getReady(ctx context.Context, box *engine.Sandbox, recipe *Recipe, log io.Writer) error {
	ctx, cancel := context.WithTimeoutCause(ctx, readyTimeout, fmt.Errorf("%w ready command: it did not succeed within %v", api.ErrInvalid, readyTimeout))
	defer cancel()
	output := &tail{next: log}
	err := runCommands(ctx, box, recipe, output)
	if text := output.String(); err != nil && text != "" {
		return fmt.Errorf("%w; the last output was %s", err, text)
	}
	return err
}

func runCommands(ctx context.Context, box *engine.Sandbox, recipe *Recipe, output io.Writer) error {
	ctx, fail := context.WithCancelCause(ctx)
	var following sync.WaitGroup
	defer following.Wait()
	defer fail(nil)
	if len(recipe.Start) > 0 {
		call, err := start(ctx, box, recipe.Start, engine.ServiceLabel)
		if err != nil {
			return blame("start", err)
		}
		following.Go(func() {
			if err := follow(ctx, call, output); err != nil {
				fail(blame("start", err))
			}
		})
	}
	for pause := firstPause; len(recipe.Ready) > 0; pause = min(2*pause, lastPause) {
		call, err := start(ctx, box, recipe.Ready, "")
		if err == nil {
			err = follow(ctx, call, output)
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

func start(ctx context.Context, box *engine.Sandbox, args []string, label string) (*machine.Call, error) {
	command := &protocol.Command{Args: protocol.Convert[protocol.Text](args), Label: protocol.Text(label)}
	call, err := box.Open(ctx, &protocol.Request{Op: protocol.OpStart, Command: command})
	if err != nil {
		return nil, err
	}
	if _, err = call.Reply(); err == nil {
		err = call.Release()
	}
	if err != nil {
		return nil, errors.Join(err, call.Close())
	}
	return call, nil
}

// follow passes a command's output on until it exits or ctx ends, which leaves it running.
func follow(ctx context.Context, call *machine.Call, output io.Writer) error {
	defer call.Close()
	defer context.AfterFunc(ctx, func() { _ = call.Close() })()
	exit, err := call.ReceiveOutput(func(_ protocol.Kind, data []byte) error {
		_, err := output.Write(data)
		return err
	})
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case err != nil:
		return call.Explain(err)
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
