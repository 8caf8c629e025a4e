package dockerfile

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/engine/build"
	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/plan"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/sys/buildcontext"
)

var (
	mountKinds = map[string]build.MountKind{plan.Bind: build.Bind, plan.Cache: build.Cache, plan.Tmpfs: build.Tmpfs, plan.Secret: build.Secret}
	sharings   = map[string]build.Sharing{"private": build.Private, "locked": build.Locked}
)

func (j *Job) stage(ctx context.Context, stage *plan.Stage) (build.State, error) {
	state, err := j.state(stage.Base)
	if err != nil {
		return state, err
	}
	// Each step of a plan has its whole environment, user and folder.
	state.Config = image.Config{}
	for i, step := range stage.Steps {
		j.report.start(stage.Name, &step)
		began := time.Now()
		cached, ran := false, step.Run != nil || step.MakeDir != nil || len(step.Copies) > 0
		if ran {
			state, cached, err = j.step(ctx, state, &step)
		} else if i > 0 {
			state = state.Note(step.Text)
		}
		j.report.flushDenials()
		switch {
		case ctx.Err() != nil:
			return state, context.Cause(ctx)
		case err != nil:
			return state, j.blame(step.Line, fmt.Errorf("%s: %w", brief(step.Text), err))
		case ran && !cached:
			j.report.done(false, time.Since(began))
		default:
			j.report.done(cached, 0)
		}
	}
	return state, nil
}

func brief(text string) string {
	if short := fmt.Sprintf("%.80s", text); short != text {
		return short + "..."
	}
	return text
}

func (j *Job) step(ctx context.Context, state build.State, step *plan.Step) (_ build.State, cached bool, err error) {
	if step.Run != nil {
		return j.run(ctx, state, step)
	}
	if dir := step.MakeDir; dir != nil {
		return j.steps.MakeDir(ctx, state, build.MakeDir{Description: step.Text, Path: dir.Path, User: dir.User, NoCache: j.build.NoCache})
	}
	allCached := true
	for _, c := range step.Copies {
		if state, cached, err = j.copy(ctx, state, step.Text, &c); err != nil {
			return state, false, err
		}
		allCached = allCached && cached
	}
	return state, allCached, nil
}

func (j *Job) run(ctx context.Context, state build.State, step *plan.Step) (_ build.State, cached bool, err error) {
	r := step.Run
	run := build.Run{
		Description: step.Text, Args: r.Args, Env: r.Env, UnkeyedEnv: r.Proxies, User: r.User, Dir: r.Dir,
		Stdout: &j.report, Stderr: &j.report, NoNetwork: r.NoNetwork, NoCache: j.build.NoCache,
	}
	if r.Script != "" {
		run.Script = []byte(r.Script)
	}
	for _, m := range r.Mounts {
		mount := build.Mount{
			Kind: mountKinds[m.Type], Target: m.Target, ReadOnly: m.ReadOnly, Sharing: sharings[m.Sharing],
			ID: m.ID, UID: m.UID, GID: m.GID, Mode: m.Mode, Size: m.Size,
		}
		if m.Type == plan.Secret {
			mount.Data = j.build.SecretFiles[m.ID]
		}
		if m.Env != "" {
			run.UnkeyedEnv = append(run.UnkeyedEnv, m.Env+"="+string(mount.Data))
		}
		if m.Type == plan.Bind || m.From != (plan.Files{}) {
			source, err := j.source(ctx, m.From, mountQuery(&m))
			if err != nil {
				return state, false, err
			}
			mount.From, mount.Path = &source, m.Path
		}
		if m.Target != "" {
			run.Mounts = append(run.Mounts, mount)
		}
	}
	return j.steps.Run(ctx, state, run)
}

func (j *Job) copy(ctx context.Context, state build.State, text string, c *plan.Copy) (_ build.State, cached bool, err error) {
	step := build.Copy{
		Description: text, Paths: c.Paths, Dest: c.Dest, Chown: c.Chown, Chmod: c.Chmod,
		Parents: c.Parents, Exclude: c.Exclude, Unpack: c.Unpack, NoCache: j.build.NoCache,
	}
	switch {
	case c.URL != "":
		var file io.Closer
		if step.From, file, err = j.fetch(ctx, c); err == nil {
			defer file.Close()
		}
	case c.Name != "":
		step.From = document(c.Name, c.Content)
	default:
		step.From, err = j.source(ctx, c.From, copyQuery(c))
	}
	if err != nil {
		return state, false, err
	}
	if c.Name != "" {
		step.Paths, step.Literal = []string{c.Name}, true
	}
	return j.steps.Copy(ctx, state, step)
}

func copyQuery(c *plan.Copy) buildcontext.Query {
	return buildcontext.Query{Paths: c.Paths, Parents: c.Parents, Exclude: c.Exclude}
}

func mountQuery(m *plan.Mount) buildcontext.Query {
	return buildcontext.Query{Paths: []string{m.Path}, Literal: true}
}
