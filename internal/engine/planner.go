package engine

import (
	"context"
	"fmt"
	"os/exec"
	"syscall"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/sys/assets"
	"github.com/bulkhead-vm/bulkhead/jailer"
)

// PlannerCommand readies bulkhead-dockerfile, which is killed when ctx ends. Where images are
// converted as a user that owns nothing, it gets such a user too, until release.
func (e *Engine) PlannerCommand(ctx context.Context) (cmd *exec.Cmd, release func(), err error) {
	cmd = exec.CommandContext(ctx, e.asset(assets.Planner))
	cmd.Env, cmd.SysProcAttr = []string{"GOMAXPROCS=1"}, &syscall.SysProcAttr{Setsid: true}
	if e.images.Converter == nil {
		return cmd, func() {}, nil
	}
	id, err := jailer.AcquireID(e.jailIDs())
	if err != nil {
		return nil, nil, err
	}
	cmd.Args = append(cmd.Args, fmt.Sprint(id.Value()))
	return cmd, func() { _ = id.Close() }, nil
}

// Audit gives Config.Events an event that went to a sandbox's own listener.
func (e *Engine) Audit(event api.Event) {
	if hear := e.events.of(event.Sandbox); hear != nil {
		hear(event)
	}
}
