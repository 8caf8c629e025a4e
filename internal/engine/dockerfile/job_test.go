package dockerfile

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/build"
	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/plan"
	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile/planner"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/sys/buildcontext"
)

// fakeSteps describes each step as a line, and caches by all the lines that lead to it, which
// a state carries in its Cmd.
type fakeSteps struct {
	cache map[string]bool
	ran   []string
	runs  []build.Run
	named map[string]build.State
}

func (f *fakeSteps) From(name string) (state build.State, _ error) {
	state.Config = image.Config{Env: []string{"PATH=/bin"}, User: "app", StopTimeout: new(3)}
	return state, nil
}

func (f *fakeSteps) step(state build.State, line, key string, noCache bool) (build.State, bool, error) {
	key = strings.Join(state.Config.Cmd, "") + line + key + "\n"
	cached := f.cache[key] && !noCache
	if !cached {
		f.ran = append(f.ran, line)
	}
	f.cache[key], state.Config.Cmd = true, []string{key}
	return state, cached, nil
}

// show spells a source as its files, or as the last step of its state.
func show(ctx context.Context, source *build.Source) (text, key string, _ error) {
	if source.State != nil {
		key = strings.Join(source.State.Config.Cmd, "")
		return "[" + strings.TrimSpace(key) + "]", key, nil
	}
	stream, err := source.Open(ctx)
	if err != nil {
		return "", "", err
	}
	defer stream.Close()
	var files []string
	for archive := tar.NewReader(stream); ; {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return fmt.Sprint(files), source.Digest, nil
		} else if err != nil {
			return "", "", err
		}
		content, err := io.ReadAll(archive)
		if err != nil {
			return "", "", err
		}
		files = append(files, fmt.Sprintf("%s:%o:%s", h.Name, h.Mode, strings.TrimSpace(string(content))))
	}
}

func (f *fakeSteps) Run(ctx context.Context, state build.State, run build.Run) (build.State, bool, error) {
	f.runs = append(f.runs, run)
	line := run.Args[len(run.Args)-1]
	if line == "fail" {
		fmt.Fprint(run.Stderr, "last words")
		return state, false, &api.ExitError{Code: 3}
	}
	key := fmt.Sprint(run.Env)
	for _, m := range run.Mounts {
		if m.From != nil {
			files, more, err := show(ctx, m.From)
			if err != nil {
				return state, false, err
			}
			line, key = line+" with "+files, key+more
		}
	}
	return f.step(state, line, key, run.NoCache)
}

func (f *fakeSteps) Copy(ctx context.Context, state build.State, c build.Copy) (build.State, bool, error) {
	files, key, err := show(ctx, &c.From)
	if err != nil {
		return state, false, err
	}
	return f.step(state, fmt.Sprintf("copy %s of %s to %s", c.Paths, files, c.Dest), key, c.NoCache)
}

func (f *fakeSteps) MakeDir(_ context.Context, state build.State, dir build.MakeDir) (build.State, bool, error) {
	return f.step(state, "mkdir "+dir.Path+" as "+dir.User, "", dir.NoCache)
}

func (f *fakeSteps) Name(_ context.Context, state build.State, name string) (image.Info, error) {
	f.named[name] = state
	return image.Info{Name: name}, nil
}

// rig builds in one context, with one cache.
type rig struct {
	fakeSteps
	t       *testing.T
	dir     string
	job     *Job
	reports []string
}

func newRig(t *testing.T, files ...string) *rig {
	r := &rig{fakeSteps: fakeSteps{cache: map[string]bool{}}, t: t, dir: t.TempDir()}
	r.write(files...)
	return r
}

func (r *rig) write(files ...string) {
	for _, file := range files {
		name, content, _ := strings.Cut(file, "=")
		require.NoError(r.t, os.WriteFile(filepath.Join(r.dir, name), []byte(content), 0o644))
	}
}

func (r *rig) build(b api.Build, dockerfile string, change ...func(*Job)) error {
	r.ran, r.runs, r.reports, r.named = nil, nil, nil, map[string]build.State{}
	b.Names, b.Context, b.Dockerfile = []string{"first", "second"}, r.dir, []byte(dockerfile)
	b.Progress = func(p api.BuildProgress) {
		r.reports = append(r.reports, strings.TrimSpace(fmt.Sprintf("%d/%d %s:%d %s %s%s", p.Step, p.Steps, p.Stage, p.Line, p.Kind, p.Text, p.Output)))
		if p.Cached {
			r.reports[len(r.reports)-1] += " cached"
		}
	}
	files, err := buildcontext.Open(&b)
	require.NoError(r.t, err)
	defer files.Close()
	r.job = newJob(&b)
	r.job.Spec = api.Spec{Policy: b.Policy, Disk: b.Disk}
	r.job.Plan = func(_ context.Context, request plan.Request, host plan.Host) (*plan.Plan, error) {
		return planner.Plan(request, host)
	}
	r.job.Resolve = func(_ context.Context, name string, refresh bool, progress func(api.ImageProgress)) (string, error) {
		if name == "absent" {
			return "", api.ErrImageNotFound
		}
		if refresh {
			progress(api.ImageProgress{Layer: 1})
		}
		return name, nil
	}
	r.job.NewFile = func() (buildcontext.File, error) { return os.CreateTemp(r.t.TempDir(), "") }
	r.job.Download = func(_ context.Context, url string, content, _ io.Writer) error {
		_, err := io.WriteString(content, url)
		return err
	}
	for _, f := range change {
		f(r.job)
	}
	info, err := r.job.Run(r.t.Context(), &r.fakeSteps, files, b.Names)
	if err == nil {
		assert.Equal(r.t, "first", info.Name)
	}
	return err
}

func TestARebuildRepeatsOnlyWhatChanged(t *testing.T) {
	const dockerfile = `FROM base AS tools
RUN prepare
FROM base
WORKDIR /app
COPY *.lock .
ARG V
RUN --mount=source=extra,target=/x install
COPY --from=tools /a /b
COPY <<note /
$V
note
`
	r := newRig(t, "a.lock=1", "extra=2", "other=3")
	require.NoError(t, r.build(api.Build{}, dockerfile))
	require.Equal(t, []string{
		"prepare", "mkdir /app as app", "copy [*.lock] of [a.lock:644:1] to /app/", "install with [extra:644:2]",
		"copy [/a] of [prepare[PATH=/bin]] to /b", "copy [note] of [note:644:] to /",
	}, r.ran)
	assert.Equal(t, image.Config{
		Env: []string{"PATH=/bin"}, User: "app", WorkingDir: "/app", StopTimeout: new(3),
		Labels: map[string]string{}, ExposedPorts: map[string]struct{}{}, Volumes: map[string]struct{}{},
	}, r.named["first"].Config)
	assert.Equal(t, r.named["first"], r.named["second"])

	for _, c := range []struct {
		b       api.Build
		file    string
		repeats int
	}{
		{api.Build{Args: map[string]string{"HTTP_PROXY": "p", "UNUSED": "1"}}, "other=4", 0},
		{api.Build{Args: map[string]string{"V": "1"}}, "other=4", 3},
		{api.Build{}, "extra=5", 3},
		{api.Build{}, "b.lock=6", 4},
		{api.Build{NoCache: true}, "other=4", 6},
	} {
		r.write(c.file)
		require.NoError(t, r.build(c.b, dockerfile))
		assert.Len(t, r.ran, c.repeats, "%+v", c)
	}
}

func TestProgressFollowsEachStepToTheOneThatFails(t *testing.T) {
	r := newRig(t)
	require.NoError(t, r.build(api.Build{}, "FROM base\nRUN first"))
	err := r.build(api.Build{Pull: true, Args: map[string]string{"TYPO": ""}}, "FROM base AS a\nRUN first\n\nRUN \\\nfail\nRUN never", func(j *Job) {
		hear := j.report.hear
		j.report.hear = func(p api.BuildProgress) {
			hear(p)
			if p.Kind == api.BuildOutput {
				denied := api.Event{Host: "example.com", Port: 443, Rule: api.RuleDefault, Reason: "no rule", Flag: "--allow example.com"}
				for _, event := range []api.Event{denied, denied, {Allowed: true, Host: "allowed.example.com"}} {
					j.report.heed(event)
				}
			}
		}
	})
	assert.Equal(t, []string{
		"0/0 :0 pull base", `0/0 :0 warning no ARG takes the arguments ["TYPO"]`,
		"1/4 a:1 start FROM base AS a", "1/4 a:1 done", "2/4 a:2 start RUN first", "2/4 a:2 done cached",
		"3/4 a:4 start RUN fail", "3/4 a:4 output last words", "3/4 a:4 warning denied: example.com:443: no rule; to allow it, add --allow example.com",
	}, r.reports)
	assert.EqualError(t, err, "Dockerfile:4: RUN fail: exit status 3")
	assert.ErrorAs(t, err, new(*api.ExitError))
	assert.Empty(t, r.named)
}

func TestWhatCanBeRefusedIsBeforeAnyStep(t *testing.T) {
	r := newRig(t, ".dockerignore=ignored", "ignored")
	var many strings.Builder
	for i := range maxImages {
		fmt.Fprintf(&many, " --mount=from=image%d,target=/%[1]d", i)
	}
	for line, want := range map[string]error{
		"RUN --network=host true":                 errors.ErrUnsupported,
		"EXPOSE none":                             api.ErrInvalid,
		"COPY --from=absent a b":                  api.ErrImageNotFound,
		"COPY ignored /":                          fs.ErrNotExist,
		"RUN --mount=source=none,target=/a true":  fs.ErrNotExist,
		"ADD https://example.com/needs-network /": api.ErrInvalid,
		"RUN" + many.String() + " true":           api.ErrInvalid,
	} {
		err := r.build(api.Build{File: "named"}, "FROM base\nRUN first\n"+line)
		assert.ErrorIs(t, err, want, line)
		assert.Regexp(t, "^named:3: ", err, line)
		assert.Empty(t, r.ran, line)
	}
}

func TestASecretReachesOnlyTheStepThatMountsIt(t *testing.T) {
	r := newRig(t)
	b := api.Build{SecretFiles: map[string][]byte{"a": []byte("first"), "b": []byte("second"), "c": []byte("third")}}
	require.NoError(t, r.build(b, "FROM base\nRUN --mount=type=secret,id=a --mount=type=secret,id=b,env=B with\nRUN without", func(j *Job) {
		inner := j.Plan
		j.Plan = func(ctx context.Context, request plan.Request, host plan.Host) (*plan.Plan, error) {
			assert.ElementsMatch(t, []string{"a", "b", "c"}, request.Secrets)
			return inner(ctx, request, host)
		}
	}))
	assert.Equal(t, []build.Mount{{Kind: build.Secret, Target: "/run/secrets/a", ID: "a", ReadOnly: true, Data: []byte("first")}}, r.runs[0].Mounts)
	assert.Equal(t, []string{"B=second"}, r.runs[0].UnkeyedEnv)
	assert.Equal(t, []string{"PATH=/bin"}, r.runs[0].Env)
	assert.Empty(t, r.runs[1].Mounts)
	assert.Empty(t, r.runs[1].UnkeyedEnv)
}

func TestADownloadIsCheckedAndBounded(t *testing.T) {
	const url = "https://example.com/a"
	r, b := newRig(t), api.Build{Policy: &api.Policy{}}
	add := func(content string) string {
		return fmt.Sprintf("FROM scratch\nADD --checksum=sha256:%x %s /", sha256.Sum256([]byte(content)), url)
	}
	require.NoError(t, r.build(b, add(url)))
	assert.Equal(t, []string{"copy [a] of [a:600:" + url + "] to /"}, r.ran)
	assert.ErrorIs(t, r.build(b, add("another")), api.ErrImageDigest)
	b.Disk = int64(len(url)) - 1
	assert.ErrorIs(t, r.build(b, add(url)), api.ErrImageLimit)
}

func TestAPlanCanNameOnlyWhatWasResolved(t *testing.T) {
	for _, files := range []plan.Files{{Image: "private"}, {Stage: 1}, {Stage: -1}} {
		for _, stage := range []plan.Stage{{Base: files}, {Steps: []plan.Step{{Copies: []plan.Copy{{From: files}}}}}} {
			assert.ErrorIs(t, newRig(t).build(api.Build{}, "", func(j *Job) {
				j.Plan = func(context.Context, plan.Request, plan.Host) (*plan.Plan, error) {
					return &plan.Plan{Stages: []plan.Stage{stage}}, nil
				}
			}), errMalformed)
		}
	}
}
