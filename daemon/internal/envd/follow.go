package envd

import (
	"context"
	"errors"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/process"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/rpc"
)

// follow sends a process's events until it exits.
func follow(ctx context.Context, f *process.Follower, send func(rpc.ProcessReply) error) error {
	defer f.Leave()
	tell := func(event rpc.ProcessEvent) error { return send(rpc.ProcessReply{Event: event}) }
	if err := tell(rpc.ProcessEvent{Start: &rpc.Selector{PID: f.Process().PID}}); err != nil {
		return err
	}
	err := f.Follow(ctx, func(output process.Output) error {
		switch {
		case output.Data == nil:
			return tell(rpc.ProcessEvent{KeepAlive: &rpc.Empty{}})
		case output.Stderr:
			return tell(rpc.ProcessEvent{Output: &rpc.Output{Stderr: output.Data}})
		case f.Process().Terminal:
			return tell(rpc.ProcessEvent{Output: &rpc.Output{Terminal: output.Data}})
		}
		return tell(rpc.ProcessEvent{Output: &rpc.Output{Stdout: output.Data}})
	})
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		return context.DeadlineExceeded // which is what killed it
	}
	if exit := describeExit(err); exit != nil {
		return tell(rpc.ProcessEvent{Exit: exit})
	}
	return err
}

// describeExit returns nil if err does not say that the process exited.
func describeExit(err error) *rpc.Exit {
	if err == nil {
		return &rpc.Exit{Exited: true, Status: "exit status 0"}
	}
	failure, ok := errors.AsType[*bulkhead.ExitError](err)
	if !ok {
		return nil
	}
	exit := &rpc.Exit{Code: failure.Code, Exited: true, Status: failure.Error(), Error: failure.Error(), OutOfMemory: failure.OutOfMemory}
	if failure.Signal != 0 {
		exit.Code, exit.Exited, exit.Signal = -1, false, int(failure.Signal)
	}
	return exit
}
