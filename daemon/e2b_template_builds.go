package daemon

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/e2bbuild"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/build"
	"github.com/bulkhead-vm/bulkhead/internal/engine/templates"
	"github.com/bulkhead-vm/bulkhead/internal/storage/login"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

const (
	// A template that asks for no size gets E2B's.
	e2bCPUs, e2bMemoryMB = 2, 1024
	// e2bBaseImage is what the SDKs build on when they are given nothing.
	e2bBaseImage = "e2bdev/base"
	longestBuild = 6 * time.Hour
)

var errBuildTime = invalid("the build took over %v", longestBuild)

// templateBuilds holds the builds under way, which outlast the requests that start them.
type templateBuilds struct {
	mu      sync.Mutex
	running map[*templateBuild]templates.Name
}

type templateBuild struct {
	cancel context.CancelFunc
	done   chan struct{}
}

func (all *templateBuilds) start(ctx context.Context, name templates.Name, run func(context.Context)) {
	ctx, cancel := context.WithTimeoutCause(ctx, longestBuild, errBuildTime)
	b := &templateBuild{cancel, make(chan struct{})}
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.running == nil {
		all.running = map[*templateBuild]templates.Name{}
	}
	all.running[b] = name
	go func() {
		defer close(b.done)
		defer cancel()
		run(ctx)
		all.mu.Lock()
		defer all.mu.Unlock()
		delete(all.running, b)
	}()
}

// end cancels the builds of the templates that match, and waits for them.
func (all *templateBuilds) end(match func(templates.Name) bool) {
	var ending []*templateBuild
	all.mu.Lock()
	for b, name := range all.running {
		if match(name) {
			b.cancel()
			ending = append(ending, b)
		}
	}
	all.mu.Unlock()
	for _, b := range ending {
		<-b.done
	}
}

type e2bBuildRequest struct {
	Name       string   `json:"name,omitempty"`
	Alias      string   `json:"alias,omitempty"`
	Tags       []string `json:"tags,omitempty"`
	CPUs       int      `json:"cpuCount,omitempty"`
	MemoryMB   int32    `json:"memoryMB,omitempty"`
	FreeDiskMB int32    `json:"minFreeDiskMb,omitempty"`
	// These change nothing: a key has one team, and a create can ask for any size.
	Team        string `json:"teamID,omitempty"`
	MaxCPUs     int    `json:"maxCpuCount,omitempty"`
	MaxMemoryMB int32  `json:"maxMemoryMB,omitempty"`
}

type e2bBuildTicket struct {
	Template string   `json:"templateID"`
	BuildID  string   `json:"buildID"`
	Public   bool     `json:"public"`
	Names    []string `json:"names"`
	Aliases  []string `json:"aliases"`
	Tags     []string `json:"tags"`
}

func (s *Server) e2bRequestBuild(c *call, in *e2bBuildRequest) (out e2bBuildTicket, err error) {
	name, tag, badName := templates.Parse(c.Name, cmp.Or(in.Name, in.Alias))
	tags, badTags := parseTags(in.Tags, 0)
	if err := cmp.Or(badName, badTags); err != nil {
		return out, err
	}
	if tag != "" {
		tags = append(tags, tag)
	}
	room := &claim{quota: load{disk: 1}} // for its record
	if _, err := s.reserve(c.ctx, c.caller, room); err != nil {
		return out, err
	}
	defer s.release(room)
	defer s.countStored()
	b, err := s.catalog.Request(name, tags, templates.Recipe{
		CPUs: cmp.Or(in.CPUs, e2bCPUs), Memory: int64(cmp.Or(in.MemoryMB, e2bMemoryMB)) << 20,
		// A tenth more covers the file system's own tables.
		Disk: max(api.DefaultDisk, int64(in.FreeDiskMB)*11/10<<20),
	})
	if err != nil {
		return out, err
	}
	names := []string{c.shown(name.String())}
	return e2bBuildTicket{Template: names[0], BuildID: b.ID, Names: names, Aliases: names, Tags: b.Wants}, nil
}

type e2bBuildOrder struct {
	Image    string          `json:"fromImage,omitempty"`
	Template string          `json:"fromTemplate,omitempty"`
	Registry *e2bRegistry    `json:"fromImageRegistry,omitempty"`
	Force    bool            `json:"force,omitempty"`
	Steps    []e2bbuild.Step `json:"steps,omitempty"`
	Start    string          `json:"startCmd,omitempty"`
	Ready    string          `json:"readyCmd,omitempty"`
}

type e2bRegistry struct {
	Type           string `json:"type"`
	Username       string `json:"username,omitempty"`
	Password       string `json:"password,omitempty"`
	ServiceAccount string `json:"serviceAccountJson,omitempty"`
	AWSKey         string `json:"awsAccessKeyId,omitempty"`
	AWSSecret      string `json:"awsSecretAccessKey,omitempty"`
	AWSRegion      string `json:"awsRegion,omitempty"`
}

// credentials takes a Google service account as that cloud's registries do.
func (r *e2bRegistry) credentials() login.Credentials {
	if r.Type == "gcp" {
		return login.Credentials{Username: "_json_key", Password: r.ServiceAccount}
	}
	return login.Credentials{Username: r.Username, Password: r.Password}
}

func (o *e2bBuildOrder) check() error {
	switch {
	case (o.Image == "") == (o.Template == ""):
		return invalid("give one of fromImage and fromTemplate")
	case o.Registry != nil && o.Registry.Type != "registry" && o.Registry.Type != "gcp":
		return invalid(`the registry type %.20q is not supported; give a user and a password, such as AWS and the output of "aws ecr get-login-password"`, o.Registry.Type)
	}
	return e2bbuild.Check(o.Steps)
}

func (s *Server) e2bStartBuild(c *call, in *e2bBuildOrder) (e2bNames, error) {
	r, err := s.ownTemplate(c)
	if err != nil {
		return e2bNames{}, err
	}
	if err := in.check(); err != nil {
		return e2bNames{}, err
	}
	job, err := s.catalog.Begin(r.Name, c.r.PathValue("buildID"))
	if err != nil {
		return e2bNames{}, err
	}
	run := &e2bBuildRun{server: s, who: c.caller, job: job, order: in, step: e2bbuild.Base}
	if err := run.admit(); err != nil {
		return e2bNames{}, errors.Join(err, job.Fail(run.step, s.tell(c, err).Message))
	}
	s.builds.start(s.stopping, r.Name, run.finish)
	return e2bNames{[]string{c.shown(r.Name.String())}}, nil
}

// e2bBuildRun carries out one order.
type e2bBuildRun struct {
	server  *Server
	who     caller
	job     *templates.Job
	order   *e2bBuildOrder
	builder *builder
	release func()
	// step is what a failure is put down to.
	step string
}

// admit gives a build all of the network that the ceiling allows, as E2B gives it the internet.
func (r *e2bBuildRun) admit() (err error) {
	s, recipe := r.server, &r.job.Build.Recipe
	if recipe.Policy, err = s.ceiling.text.Parse(); err != nil {
		return err
	}
	var policy *wire.Policy
	if len(recipe.Policy.Allow) > 0 {
		policy = &s.ceiling.text
	}
	r.builder, r.release, err = s.admitBuild(s.stopping, r.who, api.Spec{CPUs: recipe.CPUs, Memory: recipe.Memory}, policy)
	return err
}

func (r *e2bBuildRun) finish(ctx context.Context) {
	s := r.server
	defer s.countStored()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stop := context.AfterFunc(r.builder.ctx, cancel)
	err := r.makeImage(ctx)
	stop()
	r.release()
	if err == nil {
		err = r.prepare(ctx)
	}
	if err == nil {
		r.job.Say(templates.Info, "", "Build finished")
		_, err = r.job.Finish()
	} else {
		err = r.job.Fail(r.step, r.explain(ctx, err))
	}
	if err != nil {
		s.log.Error("the end of a build could not be recorded", "key", r.who.Name, "error", err)
	}
}

// explain words a failure for the build's owner.
func (r *e2bBuildRun) explain(ctx context.Context, err error) string {
	if errors.Is(ctx.Err(), context.Canceled) {
		return "the build was cut short; start it again"
	}
	err = cmp.Or(context.Cause(ctx), err)
	failure := r.server.describeError(err)
	message, replaces := messageForKeys(failure)
	if !replaces || errors.As(err, new(*e2bbuild.Error)) {
		return failure.Message
	}
	r.server.log.Error("a build failed", "key", r.who.Name, "error", err)
	return message
}

func (r *e2bBuildRun) makeImage(ctx context.Context) error {
	steps := &e2bbuild.Build{
		Builder: r.builder, Log: r.job, Force: r.order.Force, HasNetwork: len(r.job.Build.Policy.Allow) > 0,
		Upload: func(hash string) (string, error) { return r.server.uploads.use(r.who.Name, hash) },
	}
	base, isTemplate, err := r.findBase(ctx)
	if err != nil {
		return err
	}
	state, err := steps.Run(ctx, base, isTemplate, r.order.Steps)
	r.step = steps.Current()
	if err != nil {
		return err
	}
	_, err = r.builder.Name(ctx, state, r.job.Image())
	return err
}

// findBase says too whether that was made as E2B's templates are.
func (r *e2bBuildRun) findBase(ctx context.Context) (_ build.State, isTemplate bool, err error) {
	s, from := r.server, r.order
	r.job.Build.Image = cmp.Or(from.Image, from.Template)
	r.job.Say(templates.Info, r.step, "FROM "+r.job.Build.Image)
	if from.Template != "" || from.Image == e2bBaseImage {
		var o order
		found, err := s.useTemplate(r.who, &o, cmp.Or(from.Template, defaultTemplate))
		if !found {
			return build.State{}, false, cmp.Or(err, missing("template", from.Template))
		}
		builtIn := o.template == nil && o.spec.Image+o.spec.RootFS+o.spec.Snapshot == ""
		if from.Template != "" || !builtIn || !s.mayNameImage(r.who, from.Image) {
			state, err := r.filesOf(ctx, &o)
			return state, o.template != nil, err
		}
	}

	var stored string
	if from.Registry != nil {
		stored, err = s.pullWith(ctx, r.who, from.Image, from.Registry.credentials(), nil)
	} else {
		stored, err = s.resolveImage(ctx, r.who, from.Image, nil)
	}
	if err != nil {
		return build.State{}, false, err
	}
	state, err := r.builder.From(stored)
	return state, false, err
}

// filesOf returns what a sandbox of an order would start with.
func (r *e2bBuildRun) filesOf(ctx context.Context, o *order) (build.State, error) {
	if t := o.template; t != nil {
		r.job.Build.Start, r.job.Build.Ready = t.Start, t.Ready
		return r.builder.From(templates.ImageOf(t.Name, t.ID))
	}
	if o.spec.Image != "" {
		stored, err := r.server.resolveImage(ctx, theOperator, o.spec.Image, nil)
		if err != nil {
			return build.State{}, err
		}
		return r.builder.From(stored)
	}
	if o.spec.Snapshot != "" && !o.noNetwork {
		o.spec.Policy = &api.Policy{} // the snapshot's own may be over the ceiling
	}
	box, err := r.server.engine.Create(ctx, o.spec, engine.Extras{Transient: true})
	if err != nil {
		return build.State{}, err
	}
	defer box.Close()
	return r.builder.Commit(ctx, box)
}

func (r *e2bBuildRun) prepare(ctx context.Context) error {
	recipe := &r.job.Build.Recipe
	if o := r.order; o.Start+o.Ready != "" {
		recipe.Start, recipe.Ready = e2bbuild.Commands(o.Start, o.Ready)
	}
	if recipe.HasCommands() {
		r.job.Say(templates.Info, r.step, "Running the start command, and waiting until the template is ready")
	}
	return r.job.Prepare(ctx)
}
