package emulate

import (
	"flag"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFlagsStopAtTheCommand(t *testing.T) {
	opts, err := ParseArgs(strings.Fields("--memory 2G --share a --share=b --state-disk d --timeout 90s --icount -- ls --memory"))
	require.NoError(t, err)
	assert.Equal(t, Options{
		Command: []string{"ls", "--memory"}, Memory: 2 << 30, ICount: true,
		Shares: []string{"a", "b"}, StateDisk: "d", Timeout: 90 * time.Second,
	}, opts)
	opts, err = ParseArgs(strings.Fields("--cpu Intel --cpus 2 --smt --linux 6.1 ls"))
	require.NoError(t, err)
	require.NoError(t, opts.normalize())
	assert.Equal(t, Options{Command: []string{"ls"}, CPU: "intel", CPUs: 2, SMT: true, Linux: "6.1", Memory: 2 << 30, Shares: []string{}}, opts)
	_, err = ParseArgs([]string{"--help"})
	assert.ErrorIs(t, err, flag.ErrHelp)
}

func TestBadCommandLinesAreRefused(t *testing.T) {
	for line, want := range map[string]string{
		"--":                        "no command",
		"--nope x":                  "not defined",
		"--memory 4096 x":           "from 512M to 512G",
		"--memory 0G x":             "such as 512M",
		"--memory 99999999999G x":   "such as 512M",
		"--memory 511M x":           "from 512M to 512G",
		"--memory 513G x":           "from 512M to 512G",
		"--cpu arm x":               "use amd, broadwell",
		"--cpu= x":                  "want a name",
		"--linux 4.19 x":            "use 6.1, 6.12, backports",
		"--cpus 0 x":                "from 1",
		"--cpus 2 x":                "add --cpu intel",
		"--cpu intel --cpus 9 x":    "1 to 8",
		"--cpu intel --smt x":       "even number",
		"--cpu intel --memory 4G x": "at most 2G",
		"--cpu intel --icount x":    "only AMD",
		"--timeout -1s x":           "negative",
		"--state-disk= x":           "want a path",
		"--share= x":                "want a path",
		"--share / x":               "needs its own",
		"--share /proc/self/root x": "needs its own",
		"--share flags.go x":        "not a folder",
		"--share none x":            "no such file",

		strings.Repeat("--share . ", maxShares+1) + "x": "the limit is 16",
	} {
		opts, err := ParseArgs(strings.Fields(line))
		if err == nil {
			err = opts.normalize()
		}
		assert.ErrorContains(t, err, want, line)
	}
}

func TestSharesAreResolvedAndParentsComeFirst(t *testing.T) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	t.Chdir(dir)
	require.NoError(t, os.Mkdir("inner", 0o755))
	require.NoError(t, os.Symlink("inner", "link"))
	opts := Options{Command: []string{"x"}, Shares: []string{"link", ".", "inner"}}
	require.NoError(t, opts.normalize())
	assert.Equal(t, []string{dir, dir + "/inner"}, opts.Shares)
}

func TestClockLabelIsNeverInherited(t *testing.T) {
	caller := []string{"BULKHEAD_CLOCK=instruction", "TMPDIR=/mine", "BULKHEAD_STATE="}
	assert.Equal(t, []string{"TMPDIR=/mine", "BULKHEAD_STATE=/scratch/state", "BULKHEAD_EMULATED=1"}, environment(caller, false))
	assert.Contains(t, environment(nil, true), "BULKHEAD_CLOCK=instruction")
}

func FuzzParseArgs(f *testing.F) {
	f.Add("--memory 512MiB --icount -- true")
	f.Add("--memory=4294967295G --timeout 1h x")
	f.Fuzz(func(t *testing.T, line string) {
		args := strings.Fields(line)
		if opts, err := ParseArgs(args); err == nil {
			require.GreaterOrEqual(t, opts.Memory, int64(0))
			require.True(t, slices.Equal(args[len(args)-len(opts.Command):], opts.Command))
		}
	})
}
