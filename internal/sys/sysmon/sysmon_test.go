package sysmon

import (
	"bytes"
	"os"
	"os/exec"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// A Go thread that gets SIGQUIT prints its own stack first.
func TestFindsTheMonitor(t *testing.T) {
	if os.Getenv("SYSMON_CHILD") != "" {
		// With one processor, this loop ends only once the monitor has run and preempted it.
		var preempted atomic.Bool
		go preempted.Store(true)
		for spins := 0; !preempted.Load(); {
			spins++
		}
		_, _ = os.Stdout.WriteString(".")
		time.Sleep(time.Minute)
		return
	}
	var stacks bytes.Buffer
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env, child.Stderr = []string{"SYSMON_CHILD=1", "GOMAXPROCS=1"}, &stacks
	started, err := child.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, child.Start())
	_, err = started.Read(make([]byte, 1))
	require.NoError(t, err)

	id, err := strconv.Atoi(monitor(child.Process.Pid))
	require.NoError(t, err)
	require.NoError(t, unix.Tgkill(child.Process.Pid, id, unix.SIGQUIT))
	require.Error(t, child.Wait())
	assert.Contains(t, stacks.String(), "runtime.sysmon()")
	assert.Empty(t, monitor(child.Process.Pid))
}
