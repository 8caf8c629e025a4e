//go:build host

package tests

import (
	"bufio"
	"bytes"
	"context"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

func TestBackgroundProcesses(t *testing.T) {
	box := create(t, open(t, bulkhead.Config{}), debian())
	background := func(t *testing.T, script string) *bulkhead.Process {
		cmd := box.Command(t.Context(), "sh", "-c", script)
		cmd.Label, cmd.KeepStdin = t.Name(), true
		process, err := cmd.Background()
		require.NoError(t, err)
		return process
	}
	attach := func(t *testing.T, ctx context.Context, process *bulkhead.Process) (*bulkhead.Cmd, func() string) {
		cmd := process.Attach(ctx)
		stdout, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		lines := bufio.NewScanner(stdout)
		return cmd, func() string { require.True(t, lines.Scan()); return lines.Text() }
	}
	exit := func(t *testing.T, err error) (exit *bulkhead.ExitError) {
		require.ErrorAs(t, err, &exit)
		return exit
	}

	t.Run("list, signal and wait", func(t *testing.T) {
		process := background(t, "read x")
		listed, err := box.Processes(t.Context())
		require.NoError(t, err)
		require.Len(t, listed, 1)
		assert.Equal(t, process, listed[0])

		require.NoError(t, listed[0].Signal(t.Context(), syscall.SIGTERM))
		assert.Equal(t, syscall.SIGTERM, exit(t, box.Process(process.ID).Wait(t.Context())).Signal)
		assert.ErrorIs(t, process.Signal(t.Context(), syscall.SIGTERM), bulkhead.ErrNotFound)
		assert.ErrorIs(t, box.Process(1<<40).Wait(t.Context()), bulkhead.ErrNotFound)
	})

	t.Run("attach, leave and attach again", func(t *testing.T) {
		process := background(t, `echo early; while read line; do echo "got $line"; done; exit 7`)
		ctx, leave := context.WithCancel(t.Context())
		first, next := attach(t, ctx, process)
		assert.Equal(t, "early", next())
		leave()
		assert.ErrorIs(t, first.Wait(), context.Canceled)

		second, next := attach(t, t.Context(), process)
		require.NoError(t, process.Input(t.Context(), []byte("one\n")))
		assert.Equal(t, "got one", next())

		third := process.Attach(t.Context())
		third.Stdin = strings.NewReader("two\n")
		out, err := third.Output()
		assert.Equal(t, "got two\n", string(out))
		assert.Equal(t, 7, exit(t, err).Code)
		assert.Error(t, second.Wait(), "it was displaced")
	})

	t.Run("unattended output keeps its end, and never blocks", func(t *testing.T) {
		sh(t, box, "mkfifo /written")
		process := background(t, "head -c 1000000 /dev/zero; echo end; echo problem >&2; echo >/written")
		sh(t, box, "read x </written")
		var stderr bytes.Buffer
		cmd := process.Attach(t.Context())
		cmd.Stderr = &stderr
		out, err := cmd.Output()
		require.NoError(t, err)
		assert.True(t, bytes.HasSuffix(out, []byte("\x00end\n")))
		assert.Less(t, len(out), 500_000)
		assert.Equal(t, "problem\n", stderr.String())
	})

	t.Run("a started command can be detached", func(t *testing.T) {
		cmd := box.Command(t.Context(), "sh", "-c", "read x || exit 9")
		cmd.KeepStdin = true
		require.NoError(t, cmd.Start())
		cmd.Detach()
		assert.ErrorIs(t, cmd.Wait(), bulkhead.ErrDetached)
		require.NoError(t, cmd.Process.CloseInput(t.Context()))
		assert.Equal(t, 9, exit(t, cmd.Process.Wait(t.Context())).Code)
	})
}
