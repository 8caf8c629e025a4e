package e2bbuild

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine/build"
)

// recorder is a builder that writes down what it is asked, and a log.
type recorder struct {
	io.Writer
	done, said []string
	// failures has the error for each script that is to fail.
	failures map[string]error
}

func (r *recorder) Say(_, _, message string) { r.said = append(r.said, message) }

func (r *recorder) note(noCache bool, format string, args ...any) {
	r.done = append(r.done, fmt.Sprintf(format, args...)+map[bool]string{true: " afresh"}[noCache])
}

func (r *recorder) Run(_ context.Context, s build.State, run build.Run) (build.State, bool, error) {
	last := run.Args[len(run.Args)-1]
	if run.NoNetwork {
		fmt.Fprintln(run.Stdout, "/var/lib/postgresql")
		return s, false, nil
	}
	r.note(run.NoCache, "%s as %s in %s", strings.Replace(last, installTools, "tools", 1), run.User, run.Dir)
	return s, false, r.failures[last]
}

func (r *recorder) Copy(_ context.Context, s build.State, c build.Copy) (build.State, bool, error) {
	r.note(c.NoCache, "copy %s to %s for %s%s", c.Paths[0], c.Dest, c.Chown, c.Chmod)
	return s, false, nil
}

func (r *recorder) MakeDir(_ context.Context, s build.State, m build.MakeDir) (build.State, bool, error) {
	r.note(m.NoCache, "mkdir %s for %s", m.Path, m.User)
	return s, false, nil
}

func step(kind string, args ...string) Step { return Step{Type: kind, Args: args} }

func newBuild() (*Build, *recorder) {
	r := &recorder{Writer: io.Discard, failures: map[string]error{}}
	return &Build{Builder: r, Log: r}, r
}

func TestStepsMeanWhatTheyDoToE2B(t *testing.T) {
	b, r := newBuild()
	base := build.Scratch()
	base.Config.User, base.Config.WorkingDir = "nginx", "/srv"
	forced := step("WORKDIR", "app")
	forced.Force = true
	state, err := b.Run(t.Context(), base, false, []Step{
		step("RUN", "id"), step("run", "apt", "root"), step("COPY", "folder/*.txt", "folder", "", ""),
		step("USER", "postgres"), step("COPY", `a\[1].txt`, "b/", "root", " 600"), forced, step("WORKDIR", "sub"), step("RUN", "pwd"),
	})
	require.NoError(t, err)
	assert.Equal(t, []string{
		"prepare-e2b as 0:0 in /", "id as user in /", "apt as root in /", "copy folder to /home/user/folder for user",
		"postgres as 0:0 in /", "copy a[1].txt to /var/lib/postgresql/b/ for root 600",
		"mkdir /app for postgres afresh", "mkdir /app/sub for postgres afresh", "pwd as postgres in /app/sub afresh", "prepare-e2b as 0:0 in / afresh",
	}, r.done)
	assert.Equal(t, "postgres /app/sub", state.Config.User+" "+state.Config.WorkingDir)
}

func TestATemplateKeepsItsUserAndFolder(t *testing.T) {
	for folder, want := range map[string]string{"/app": "/app", "/home/user": "/root"} {
		b, _ := newBuild()
		base := build.Scratch()
		base.Config.User, base.Config.WorkingDir = "user", folder
		state, err := b.Run(t.Context(), base, true, []Step{step("USER", "root")})
		require.NoError(t, err)
		assert.Equal(t, want, state.Config.WorkingDir)
	}
}

func TestVariablesExpandButRunNothing(t *testing.T) {
	b, r := newBuild()
	base := build.Scratch()
	base.Config.Env = []string{"A=old", "KEPT=1"}
	state, err := b.Run(t.Context(), base, false, []Step{step("ENV", "A", "new-$A", "PATH", "/x:$PATH", "B", "${NONE:-d} $(id) `id` ${A} secret")})
	require.NoError(t, err)
	assert.Equal(t, []string{"KEPT=1", "A=new-old", "PATH=/x:" + inherited["PATH"], "B=d $(id) `id` old secret"}, state.Config.Env)
	assert.Equal(t, []string{"A=old", "KEPT=1"}, base.Config.Env)
	assert.Equal(t, []string{"[1/1] ENV A PATH B"}, r.said)

	doubling := slices.Repeat([]Step{step("ENV", "A", strings.Repeat("$A", 1000))}, 10)
	_, err = b.Run(t.Context(), base, false, doubling)
	require.ErrorContains(t, err, "the variables are over")
	assert.Equal(t, "2", b.Current())
}

func TestAFailureNamesItsStep(t *testing.T) {
	b, r := newBuild()
	b.HasNetwork = true
	r.failures = map[string]error{installTools: &api.ExitError{Code: 100}, "false": &api.ExitError{Code: 1}, "whoami": build.ErrNoUser}
	_, err := b.Run(t.Context(), build.Scratch(), false, []Step{step("RUN", "true"), step("RUN", "false")})
	require.EqualError(t, err, "failed to run command 'false': exit status 1")
	assert.Equal(t, "2", b.Current())
	assert.Contains(t, r.said[0], "could not be installed")
	_, err = b.Run(t.Context(), build.Scratch(), false, []Step{step("RUN", "whoami", "root123")})
	require.ErrorContains(t, err, "invalid username: 'root123'")
}

func TestBadStepsAreRefusedBeforeAnyRuns(t *testing.T) {
	for _, steps := range [][]Step{
		{step("EXPOSE", "80")}, {step("RUN")}, {step("RUN", "")}, {step("ENV", "A", "1", "B")}, {step("COPY", "a")},
		slices.Repeat([]Step{step("RUN", "true")}, maxLayers+1),
	} {
		require.ErrorIs(t, Check(steps), api.ErrInvalid, steps[0])
	}
	require.NoError(t, Check(slices.Repeat([]Step{step("RUN", "true"), step("ENV", "A", "")}, maxLayers)))
}
