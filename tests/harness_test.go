//go:build host

package tests

import (
	"bytes"
	"cmp"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

const (
	mib = 1 << 20
	gib = 1 << 30
	// patience is for an emulated host on a busy machine.
	patience = 5 * time.Minute
)

// rounds returns few, or many under "make soak".
func rounds(few, many int) int {
	if os.Getenv("BULKHEAD_SOAK") != "" {
		return many
	}
	return few
}

// full reports whether this is "make test-full".
func full() bool { return os.Getenv("BULKHEAD_FULL") != "" }

func asset(name string) string   { return filepath.Join(os.Getenv("BULKHEAD_ASSETS"), name) }
func fixture(name string) string { return filepath.Join(os.Getenv("BULKHEAD_FIXTURES"), name) }

// sharedState outlives each test, so that a boot cache is made once. Tests that
// count what is in the state folder, or damage it, use t.TempDir.
func sharedState() string { return filepath.Join(os.TempDir(), "bulkhead-test-state") }

// open opens an engine, by default on the shared state and with no spares.
func open(t *testing.T, config bulkhead.Config) *bulkhead.Engine {
	t.Helper()
	config.StateDir = cmp.Or(config.StateDir, sharedState())
	config.AssetsDir = cmp.Or(config.AssetsDir, asset(""))
	config.Spares = cmp.Or(config.Spares, -1)
	config.Timeout = cmp.Or(config.Timeout, patience)
	engine, err := bulkhead.Open(config)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, engine.Close()) })
	return engine
}

// create makes a sandbox, by default a small one.
func create(t *testing.T, engine *bulkhead.Engine, spec bulkhead.Spec) *bulkhead.Sandbox {
	t.Helper()
	if spec.Snapshot == "" {
		spec.Memory = cmp.Or(spec.Memory, 128*mib)
	}
	box, err := engine.Create(t.Context(), spec)
	require.NoError(t, err)
	return box
}

// debian has Python, git, gcc, Node, PostgreSQL, runc and busybox.
func debian() bulkhead.Spec { return bulkhead.Spec{RootFS: fixture("debian.img"), Memory: 256 * mib} }

// output runs a command that must succeed, and returns its output less the last newline.
func output(t *testing.T, box *bulkhead.Sandbox, name string, args ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := box.Command(t.Context(), name, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(t, err, "%q\nstdout: %s\nstderr: %s", cmd.Args, out, &stderr)
	return strings.TrimSuffix(string(out), "\n")
}

func sh(t *testing.T, box *bulkhead.Sandbox, script string) string {
	t.Helper()
	return output(t, box, "sh", "-c", script)
}

// command prepares the bulkhead command, on the shared state unless args name another.
func command(t *testing.T, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), "bulkhead", args...)
	cmd.Env = append(os.Environ(), "BULKHEAD_STATE="+sharedState(), "BULKHEAD_GUEST_TIMEOUT="+patience.String())
	return cmd
}

type result struct {
	stdout, stderr string
	status         int
}

// finish runs a command to its end.
func finish(t *testing.T, cmd *exec.Cmd) result {
	t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); !errors.As(err, new(*exec.ExitError)) {
		require.NoError(t, err)
	}
	return result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// run is "bulkhead run" with a small guest.
func run(t *testing.T, args ...string) result {
	t.Helper()
	return finish(t, command(t, append([]string{"run", "--memory=128M"}, args...)...))
}
