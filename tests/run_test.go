//go:build host

package tests

import (
	"bytes"
	"io"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestRunExitsWithTheDocumentedStatus(t *testing.T) {
	for _, c := range []struct {
		name string
		args []string
		want result
	}{
		{"its own", []string{"--", "sh", "-c", "printf out; printf err >&2; exit 42"}, result{"out", "err", 42}},
		{"timeout", []string{"--timeout=1s", "--", "sleep", "1000"}, result{"", "bulkhead: the command timed out after 1s\n", 124}},
		{"cannot run", []string{"--", "/etc/hosts"}, result{"", "bulkhead: cannot run the command: \"/etc/hosts\": permission denied\n", 126}},
		{"not found", []string{"--", "missing"}, result{"", "bulkhead: command not found: \"missing\" is not in PATH\n", 127}},
		{"signal", []string{"--", "sh", "-c", "kill -9 $$"}, result{"", "", 137}},
		{"flags", []string{"-e", "A=a b", "-e", "BULKHEAD_STATE", "-w", "/new", "-u", "7:8", "sh", "-c", `echo "$A|$BULKHEAD_STATE|$BULKHEAD_ASSETS|$PWD|$(id -u)"`},
			result{"a b|" + sharedState() + "||/new|7\n", "", 0}},
	} {
		t.Run(c.name, func(t *testing.T) { require.Equal(t, c.want, run(t, c.args...)) })
	}
	t.Run("panic", func(t *testing.T) {
		got := run(t, "--", "sh", "-c", "echo c >/proc/sysrq-trigger")
		require.Equal(t, 125, got.status)
		require.Contains(t, got.stderr, "bulkhead: the guest's kernel panicked")
	})
}

func TestRunLeavesNothingWhenCutShort(t *testing.T) {
	p := newPlot(t)
	snapOwnState(t, p.state)
	require.Equal(t, result{}, finish(t, p.run("true")))
	baseline := p.survey()
	// start returns once the script has printed "ready". end checks how the run ended.
	start := func(t *testing.T, script string, flags ...string) (_ *exec.Cmd, end func(status int, stdout, stderr string)) {
		var complaints bytes.Buffer
		cmd := p.run(append(flags, "--", "sh", "-c", script)...)
		// A terminal signals the whole process group.
		cmd.Stderr, cmd.SysProcAttr = &complaints, &syscall.SysProcAttr{Setpgid: true}
		rest := startUntilReady(t, cmd)
		return cmd, func(status int, stdout, stderr string) {
			out := restOf(t, rest)
			_ = cmd.Wait()
			require.Equal(t, result{stdout, stderr, status}, result{out, complaints.String(), cmd.ProcessState.ExitCode()})
			require.Equal(t, baseline, p.survey())
		}
	}
	const idle = "echo ready; exec sleep 1000"

	t.Run("Ctrl-C ends the command", func(t *testing.T) {
		cmd, end := start(t, idle)
		require.NoError(t, syscall.Kill(-cmd.Process.Pid, syscall.SIGINT))
		end(130, "", "")
	})

	t.Run("the command can handle SIGTERM", func(t *testing.T) {
		cmd, end := start(t, "trap 'echo bye; exit 5' TERM; echo ready; while :; do :; done")
		require.NoError(t, cmd.Process.Signal(syscall.SIGTERM))
		end(5, "bye\n", "")
	})

	t.Run("a second signal ends a guest that does not answer", func(t *testing.T) {
		cmd, end := start(t, idle)
		require.NoError(t, syscall.Kill(p.processes()[0], syscall.SIGSTOP))
		// Two in quick succession could be merged.
		awaitHost(t, func() bool { return cmd.Process.Signal(syscall.SIGINT) != nil || len(p.processes()) == 0 })
		end(130, "", "")
	})

	t.Run("so does the timeout", func(t *testing.T) {
		// At this rate the agent is stuck in the exec, reading the program.
		cmd := p.run("--timeout=1s", "--disk-ops=1", "--disk-rate=1", "--output=/etc/hosts:"+filepath.Join(t.TempDir(), "hosts"), "sleep", "1000")
		require.Equal(t, result{"", "bulkhead: the command timed out after 1s\n--output: the sandbox has ended, so nothing was copied\n", 124}, finish(t, cmd))
		require.Equal(t, baseline, p.survey())
	})

	t.Run("a closed pipe", func(t *testing.T) {
		var stderr bytes.Buffer
		cmd := p.run("cat")
		cmd.Stdin, cmd.Stderr = seededBytes(0), &stderr
		pipe, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		require.True(t, restOf(t, io.LimitReader(seededBytes(0), 200000)) == restOf(t, io.LimitReader(pipe, 200000)))
		require.NoError(t, pipe.Close())
		require.EqualError(t, cmd.Wait(), "exit status 141")
		require.Empty(t, stderr.String())
		require.Equal(t, baseline, p.survey())
	})

	t.Run("Ctrl-C during the boot", func(t *testing.T) {
		// At this rate the guest never gets as far as its agent.
		cmd := p.run("--cold", "--disk-rate=1", "true")
		require.NoError(t, cmd.Start())
		awaitHost(t, func() bool { return len(p.processes()) > 0 })
		require.NoError(t, cmd.Process.Signal(syscall.SIGINT))
		require.EqualError(t, cmd.Wait(), "exit status 130")
		require.Equal(t, baseline, p.survey())
	})
}
