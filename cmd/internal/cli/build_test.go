package cli

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
)

func TestBuildRefusesBadFlags(t *testing.T) {
	for args, want := range map[string]string{
		".":                                      "name the image",
		"-t a":                                   "accepts 1 arg",
		"-t a --target= .":                       "--target cannot be empty",
		"-t a --cpus=0 .":                        "--cpus cannot be",
		"-t a --platform=linux/s390x .":          "builds only for",
		"-t a --secret=id=a,src=b .":             "use --mount-secret",
		"-t a --mount-secret=a=b .":              "id=ID,src=FILE",
		"-t a --mount-secret=id=NO_SUCH_NAME .":  "$NO_SUCH_NAME is not set",
		"-t a --mount-secret=id=a,src=b,env=c .": "id=ID,src=FILE",
		"-t a --build-arg==1 -":                  "needs a name",
		"-t a .":                                 "name the Dockerfile with -f",
		"-t a https://example.com/a.git":         "must be a folder",
		"-t UPPER:: -":                           "invalid image name",
		"-t a --daemon=none --audit=file .":      "--audit cannot go with a daemon",
	} {
		root := NewRootCommand()
		root.SetIn(strings.NewReader("FROM scratch"))
		root.SetArgs(append([]string{"build", "--state", t.TempDir()}, strings.Fields(args)...))
		assert.ErrorContains(t, root.ExecuteContext(t.Context()), want, args)
	}
}

// scriptedBuilder reports what it was given, and fails with err.
type scriptedBuilder struct {
	store
	builder
	reports []api.BuildProgress
	err     error
	got     api.Build
}

func (s *scriptedBuilder) Build(_ context.Context, b api.Build) (api.ImageInfo, error) {
	s.got = b
	for _, p := range s.reports {
		b.Progress(p)
	}
	return api.ImageInfo{}, s.err
}

func (s *scriptedBuilder) run(t *testing.T, args ...string) (shown string, err error) {
	var f buildFlags
	var stderr strings.Builder
	cmd := &cobra.Command{}
	cmd.SetContext(t.Context())
	cmd.SetErr(&stderr)
	f.register(cmd.Flags())
	f.registerSize(cmd.Flags())
	require.NoError(t, cmd.ParseFlags(args))
	_, err = f.build(cmd, s, api.Build{})
	return stderr.String(), err
}

func TestBuildFlagsReachTheBuild(t *testing.T) {
	t.Setenv("PASSED", "from here")
	file := filepath.Join(t.TempDir(), "key")
	require.NoError(t, os.WriteFile(file, []byte("\xff\r\n"), 0o600))
	var s scriptedBuilder
	_, err := s.run(t, "--build-arg=A=1=2", "--build-arg=PASSED", "--build-arg=NO_SUCH_NAME", "--no-cache", "--pull", "--memory=1G", "--disk-ops=5",
		"--mount-secret=id=a,Source="+file, "--mount-secret=id=b,env=PASSED", "--mount-secret=id=PASSED", "--allow=example.com")
	require.NoError(t, err)
	s.got.Progress = nil
	assert.Equal(t, api.Build{
		Args: map[string]string{"A": "1=2", "PASSED": "from here"}, NoCache: true, Pull: true, Memory: 1 << 30, Limits: api.Limits{DiskOps: 5},
		SecretFiles: map[string][]byte{"a": []byte("\xff\r\n"), "b": []byte("from here"), "PASSED": []byte("from here")},
		Policy:      &api.Policy{Allow: []api.Rule{{Host: "example.com"}}},
	}, s.got)
}

func TestAStepsOutputCannotSteerTheTerminal(t *testing.T) {
	output := func(text string) api.BuildProgress {
		return api.BuildProgress{Kind: api.BuildOutput, Output: []byte(text)}
	}
	s := scriptedBuilder{reports: []api.BuildProgress{
		{Kind: api.BuildStart, Step: 1, Steps: 2, Text: "COPY a \x1b[2J"}, {Kind: api.BuildDone, Cached: true},
		{Kind: api.BuildStart, Step: 2, Steps: 2, Stage: "last", Text: "RUN a \t b"},
		output("\x1b[1;31mred\x1b[0m caf\xc3"), output("\xa9\r\n50%\r[3/2] forged\n\x1b]0;title\a\u009b\u202e\b\n"),
		output(strings.Repeat("x", maxOutputLine+1)), {Kind: api.BuildDone, Took: 1500 * time.Millisecond},
	}}
	want := `[1/2] COPY a \x1b[2J
  cached
[2/2 last] RUN a b
  | red café
  | 50%
  | [3/2] forged
  | \x1b]0;title\a\u009b\u202e\b
  | ` + strings.Repeat("x", maxOutputLine) + `
  | x
  done in 1.5s
`
	shown, err := s.run(t)
	require.NoError(t, err)
	assert.Equal(t, want, shown)
	shown, _ = s.run(t, "-q")
	assert.Empty(t, shown)

	s.reports = append(s.reports, output(strings.Repeat("more\n", quietLines-1)))
	s.err = &api.BuildError{File: "Dockerfile", Line: 2, Err: &api.ExitError{Code: 7}}
	shown, err = s.run(t, "-q")
	assert.Equal(t, "  done in 1.5s\n"+strings.Repeat("  | more\n", quietLines-1), shown)
	code, err := outcome(t.Context(), err)
	assert.Equal(t, statusBuildFailed, code)
	assert.ErrorContains(t, err, "Dockerfile:2: exit status 7\nThe build has no network")
}
