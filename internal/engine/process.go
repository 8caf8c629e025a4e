package engine

import (
	"context"
	"errors"
	"io"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
)

// Start starts a command, which may be silent for as long as it likes. The caller closes the call.
func (s *Sandbox) Start(ctx context.Context, command protocol.Command) (*machine.Call, error) {
	call, err := s.Open(ctx, &protocol.Request{Op: protocol.OpStart, Command: &command})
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

// Follow passes on the output of a command from [Sandbox.Start] until it exits. A nil writer discards.
// The end of ctx or a failed write hangs up, which leaves the command running.
func Follow(ctx context.Context, call *machine.Call, stdout, stderr io.Writer) (*protocol.Exit, error) {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	context.AfterFunc(ctx, func() { _ = call.Stream.File.Close() })
	exit, err := call.ReceiveOutput(func(kind protocol.Kind, data []byte) (err error) {
		w := stdout
		if kind == protocol.Stderr {
			w = stderr
		}
		if w == nil {
			return nil
		}
		if _, err = w.Write(data); err != nil {
			stop(err)
		}
		return err
	})
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return exit, call.Explain(err)
}
