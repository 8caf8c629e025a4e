// Package dockerfile builds an image from a Dockerfile: it has the planner's process parse
// it, and carries out the plan in the steps of package build.
//
// It trusts neither the Dockerfile nor the planner. A plan can name only the context, its own
// earlier stages, the build's secret files, and images that [Job.Resolve] has allowed.
package dockerfile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/build"
	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/plan"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/sys/buildcontext"
)

// Steps is a [*build.Builder], or a fake.
type Steps interface {
	From(name string) (build.State, error)
	Run(context.Context, build.State, build.Run) (next build.State, cached bool, err error)
	Copy(context.Context, build.State, build.Copy) (next build.State, cached bool, err error)
	MakeDir(context.Context, build.State, build.MakeDir) (next build.State, cached bool, err error)
	Name(ctx context.Context, state build.State, name string) (image.Info, error)
}

// Planner plans a Dockerfile. A fault of that is a [*plan.Error].
type Planner func(context.Context, plan.Request, plan.Host) (*plan.Plan, error)

// Job is one build. [NewJob] fills in its fields for the library, and the daemon replaces some.
type Job struct {
	// Spec is for the builder, and for the sandboxes that download.
	Spec api.Spec
	Plan Planner
	// Resolve returns the stored name of an image. It pulls one that is absent, or with refresh.
	Resolve func(ctx context.Context, name string, refresh bool, progress func(api.ImageProgress)) (string, error)
	// Download writes what a URL gives, and NewFile makes an empty file to keep that in.
	Download func(ctx context.Context, url string, content, log io.Writer) error
	NewFile  func() (buildcontext.File, error)

	build  *api.Build
	report reporter
	steps  Steps
	files  *buildcontext.Context
	images map[string]build.State
	stages []build.State
}

// NewJob readies b, which has its Dockerfile.
func NewJob(e *engine.Engine, b *api.Build) *Job {
	j := newJob(b)
	j.Spec = api.Spec{CPUs: b.CPUs, CPUModel: b.CPUModel, Memory: b.Memory, Disk: b.Disk, Limits: b.Limits, Policy: b.Policy}
	audit := b.Events
	if audit == nil {
		audit = e.Audit
	}
	j.Spec.Events = func(event api.Event) {
		j.report.heed(event)
		audit(event)
	}
	j.Plan = func(ctx context.Context, request plan.Request, host plan.Host) (*plan.Plan, error) {
		cmd, release, err := e.PlannerCommand(ctx)
		if err != nil {
			return nil, err
		}
		defer release()
		return planIn(ctx, cmd, request, host)
	}
	j.Resolve = func(ctx context.Context, name string, refresh bool, progress func(api.ImageProgress)) (string, error) {
		found, err := e.Image(name)
		if errors.Is(err, api.ErrImageNotFound) || err == nil && refresh {
			found, err = e.PullImage(ctx, name, progress)
		}
		return found.Name, err
	}
	j.Download = func(ctx context.Context, url string, content, log io.Writer) error {
		return download(ctx, e, j.Spec, url, content, log)
	}
	j.NewFile = func() (buildcontext.File, error) { return NewFile(e, func(int64) error { return nil }) }
	return j
}

func newJob(b *api.Build) *Job {
	return &Job{build: b, report: reporter{hear: b.Progress}, images: map[string]build.State{}}
}

// Build is a whole build, for the library.
func Build(ctx context.Context, e *engine.Engine, b api.Build) (_ api.ImageInfo, err error) {
	files, err := buildcontext.Open(&b)
	if err != nil {
		return api.ImageInfo{}, err
	}
	defer files.Close()
	names := make([]string, len(b.Names))
	for i, name := range b.Names {
		if names[i], err = image.NewName(name); err != nil {
			return api.ImageInfo{}, err
		}
	}
	job := NewJob(e, &b)
	builder, err := build.New(e, build.Options{Spec: job.Spec})
	if err != nil {
		return api.ImageInfo{}, err
	}
	defer func() { err = errors.Join(err, builder.Close()) }()
	return job.Run(ctx, builder, files, names)
}

// Run builds the image, and stores it under names, which are in their stored form. It
// describes it by the first. What can be refused is, before any step runs.
func (j *Job) Run(ctx context.Context, steps Steps, files *buildcontext.Context, names []string) (api.ImageInfo, error) {
	j.steps, j.files = steps, files
	made, err := j.plan(ctx)
	if err != nil {
		return api.ImageInfo{}, err
	}
	if err := j.check(ctx, made); err != nil {
		return api.ImageInfo{}, err
	}
	if len(made.Unused) > 0 {
		j.report.warn(fmt.Sprintf("no ARG takes the arguments %.1000q", made.Unused))
	}
	var state build.State
	for _, stage := range made.Stages {
		if state, err = j.stage(ctx, &stage); err != nil {
			return api.ImageInfo{}, err
		}
		j.stages = append(j.stages, state)
	}

	state.Config, state.Author = imageConfig(made.Config), made.Config.Author
	var first image.Info
	for _, name := range slices.Backward(names) {
		if first, err = steps.Name(ctx, state, name); err != nil {
			return api.ImageInfo{}, err
		}
	}
	return engine.DescribeImage(first), nil
}

func (j *Job) plan(ctx context.Context) (*plan.Plan, error) {
	b, host := j.build, &host{job: j, ctx: ctx}
	made, err := j.Plan(ctx, plan.Request{
		Dockerfile: b.Dockerfile, Target: b.Target, Args: b.Args, Labels: b.Labels, Secrets: slices.Collect(maps.Keys(b.SecretFiles)),
	}, host)
	refusal, refused := errors.AsType[*plan.Error](err)
	switch {
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case host.failure != nil:
		return nil, host.failure
	case !refused:
		return made, err
	}
	causes := api.ErrInvalid
	if refusal.Unsupported {
		causes = errors.Join(causes, errors.ErrUnsupported)
	}
	failure := api.Describe(causes)
	failure.Message = refusal.Message
	return nil, j.blame(refusal.Line, failure)
}

func (j *Job) blame(line int, err error) error {
	file := cmp.Or(j.build.File, buildcontext.DefaultFile)
	if line == 0 {
		return fmt.Errorf("%s: %w", file, err)
	}
	return &api.BuildError{File: file, Line: line, Err: err}
}

// host answers the planner.
type host struct {
	job     *Job
	ctx     context.Context
	line    int
	failure error
}

func (h *host) Begin(line int) { h.line = line }

func (h *host) Config(name string) (plan.Config, error) {
	state, err := h.job.image(h.ctx, name)
	if err != nil {
		h.failure = h.job.blame(h.line, err)
	}
	return planConfig(state.Config, state.Author), err
}

// image keeps a name to one image for the whole build.
func (j *Job) image(ctx context.Context, name string) (build.State, error) {
	if state, known := j.images[name]; known {
		return state, nil
	}
	if len(j.images) == maxImages {
		return build.State{}, fmt.Errorf("%w build: it reads more than %d images", api.ErrInvalid, maxImages)
	}
	stored, err := j.Resolve(ctx, name, j.build.Pull, j.report.pulling(name))
	if err != nil {
		return build.State{}, err
	}
	state, err := j.steps.From(stored)
	if err == nil {
		j.images[name] = state
	}
	return state, err
}

// maxImages bounds the images that a build holds open.
const maxImages = 256

// check counts the steps, and finds what they would lack.
func (j *Job) check(ctx context.Context, made *plan.Plan) error {
	for _, stage := range made.Stages {
		j.report.at.Steps += len(stage.Steps)
		for _, step := range stage.Steps {
			if err := j.checkStep(ctx, &step); err != nil {
				return j.blame(step.Line, err)
			}
		}
	}
	if len(made.Stages) == 0 || j.report.at.Steps > plan.MaxSteps {
		return errMalformed
	}
	return nil
}

func (j *Job) checkStep(ctx context.Context, step *plan.Step) error {
	var queries []buildcontext.Query
	for _, c := range step.Copies {
		if c.URL != "" && j.Spec.Policy == nil {
			return fmt.Errorf("%w build: ADD of a URL needs a network; allow its host, as with --allow", api.ErrInvalid)
		}
		if c.From.Context {
			queries = append(queries, copyQuery(&c))
		}
	}
	for _, m := range cmp.Or(step.Run, &plan.Run{}).Mounts {
		if m.From.Context {
			queries = append(queries, mountQuery(&m))
		}
	}
	for _, query := range queries {
		if err := j.files.Check(ctx, query); err != nil {
			return err
		}
	}
	return nil
}
