package machine

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/jailer"
)

// fakeProcess lives until it is killed.
type fakeProcess chan struct{}

func (p fakeProcess) Pid() int                   { return -1 }
func (p fakeProcess) Kill() error                { close(p); return nil }
func (p fakeProcess) Wait() (jailer.Exit, error) { <-p; return jailer.Exit{}, nil }

func TestAVMMMustSpeakTheExpectedProtocol(t *testing.T) {
	for _, version := range []int{0, control.Version - 1, control.Version, control.Version + 1} {
		ours, theirs, err := socketPair(true)
		require.NoError(t, err)
		vmm := &control.Conn{File: os.NewFile(uintptr(theirs), "VMM")}
		defer ours.Close()
		defer vmm.File.Close()
		j := &jail{host: &Host{}, version: control.Version, process: make(fakeProcess), conn: &control.Conn{File: ours}, done: make(chan struct{})}
		go j.watch()
		require.NoError(t, vmm.Send(&control.Message{Version: version}))

		_, err = j.call(&control.Message{Op: control.OpPing}, time.Minute)
		if version == control.Version {
			require.NoError(t, err)
			require.NoError(t, j.Close())
		} else {
			require.ErrorContains(t, err, "from the same release")
			require.Equal(t, err, j.Err())
		}
	}
}
