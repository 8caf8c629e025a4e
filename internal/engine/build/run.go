package build

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/builder/job"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

// ErrNoUser means that a command's user or group has no account in the image.
var ErrNoUser = errors.New("unknown user or group")

// Run is a Dockerfile's RUN.
type Run struct {
	// Description goes in the history, and not in the cache's key.
	Description string
	Args        []string
	// Script, if set, is a program that runs in place of Args, from outside the root.
	Script []byte
	// Env goes over the Config's. UnkeyedEnv goes over both, and is not in the cache's key.
	Env, UnkeyedEnv []string
	// User and Dir default to the Config's. Dir is made if it is missing.
	User, Dir string
	// These may be nil. They get one write at a time, of the guest's own bytes.
	Stdout, Stderr io.Writer
	Mounts         []Mount

	NoNetwork, NoCache bool
}

// Run returns s as a command leaves it, and whether the cache had that. What the command leaves
// running is killed. Its own failure is an [*api.ExitError].
func (b *Builder) Run(ctx context.Context, s State, r Run) (_ State, cached bool, err error) {
	if len(r.Args) == 0 && len(r.Script) == 0 {
		return State{}, false, fmt.Errorf("%w step: it has no command", api.ErrInvalid)
	}
	if len(r.Script) > 0 {
		r.Args = []string{job.Script}
	}
	spec := b.options.Spec
	spec.Env, spec.User, spec.Dir = slices.Concat(s.Config.Env, r.Env), cmp.Or(r.User, s.Config.User), absolute(s.Config.WorkingDir, r.Dir)
	if r.NoNetwork {
		spec.Policy = nil
	}
	if r.Mounts, err = completeMounts(r.Mounts, spec.Dir); err != nil {
		return State{}, false, err
	}
	k := key{}.add("run", spec.User, spec.Dir, string(r.Script)).addList(r.Args).addList(spec.Env).addPolicy(spec.Policy)
	for _, m := range r.Mounts {
		k = k.addMount(m)
	}
	return b.take(ctx, s, step{r.Description, k, r.NoCache, func(ctx context.Context, layer io.Writer) error {
		caches := cachesOf(r.Mounts)
		box, err := b.boot(ctx, s, spec, caches)
		if err != nil {
			return err
		}
		return closeAfter(box, b.runIn(ctx, box, r, caches, layer))
	}})
}

func (b *Builder) runIn(ctx context.Context, box *engine.Sandbox, r Run, caches []cacheMount, layer io.Writer) error {
	for _, m := range r.Mounts {
		if err := b.mount(ctx, box, m, caches); err != nil {
			return fmt.Errorf("the %s mount at %q: %w", m.Kind, m.Target, err)
		}
	}
	if len(r.Script) > 0 {
		send := func(conn *protocol.Conn) (readErr, sendErr error) { return conn.SendAll(bytes.NewReader(r.Script)) }
		if err := box.Upload(ctx, &protocol.Request{Op: protocol.OpWrite, Path: job.Script, Mode: 0o755}, send); err != nil {
			return fmt.Errorf("write the script: %w", err)
		}
	}
	command := protocol.Command{Args: protocol.Convert[protocol.Text](r.Args), Env: protocol.Convert[protocol.Text](r.UnkeyedEnv)}
	exit, err := process{command: command, stdout: r.Stdout, stderr: r.Stderr}.run(ctx, box)
	if refusal, ok := errors.AsType[*protocol.Error](err); ok && strings.HasPrefix(string(refusal.Message), "the root has no ") {
		return fmt.Errorf("%w: %w", ErrNoUser, err)
	}
	if err != nil {
		return err
	}
	if err := exit.Err(); err != nil {
		return err
	}
	return do(ctx, box, job.Job{Changes: &job.Changes{}}, nil, layer)
}
