package vmmserver

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
)

func TestOnlyStreamsAreServedDuringADraft(t *testing.T) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	require.NoError(t, err)
	engine, vmm := &control.Conn{File: os.NewFile(uintptr(fds[0]), "")}, &control.Conn{File: os.NewFile(uintptr(fds[1]), "")}
	defer engine.File.Close()
	defer vmm.File.Close()

	finished, connected := make(chan control.Op, 3), make(chan struct{})
	go serve(vmm, func(request, _ *control.Message) error {
		if request.Op == control.OpDraft {
			select {
			case <-connected:
			case <-time.After(time.Minute):
			}
		}
		finished <- request.Op
		if request.Op == control.OpConnect {
			close(connected)
		}
		return nil
	})
	for _, op := range []control.Op{control.OpDraft, control.OpConnect, control.OpSnapshot} {
		require.NoError(t, engine.Send(&control.Message{Op: op}))
	}
	assert.Equal(t, []control.Op{control.OpConnect, control.OpDraft, control.OpSnapshot}, []control.Op{<-finished, <-finished, <-finished})
}
