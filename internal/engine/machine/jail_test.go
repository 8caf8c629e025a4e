package machine

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/engine/helper"
	"github.com/bulkhead-vm/bulkhead/internal/monitor/control"
	"github.com/bulkhead-vm/bulkhead/jailer"
)

// fakeProcess lives until it is killed.
type fakeProcess struct {
	helper.Process
	killed chan struct{}
}

func (p fakeProcess) Tune(helper.Tuning) error   { return nil }
func (p fakeProcess) Kill() error                { close(p.killed); return nil }
func (p fakeProcess) Wait() (jailer.Exit, error) { <-p.killed; return jailer.Exit{}, nil }

func TestAVMMMustSpeakTheExpectedProtocol(t *testing.T) {
	for _, version := range []int{0, control.Version - 1, control.Version, control.Version + 1} {
		ours, theirs, err := socketPair()
		require.NoError(t, err)
		vmm := &control.Conn{File: os.NewFile(uintptr(theirs), "VMM")}
		defer ours.Close()
		defer vmm.File.Close()
		j := &jail{host: &Host{}, version: control.Version, process: fakeProcess{killed: make(chan struct{})}, conn: &control.Conn{File: ours}, done: make(chan struct{})}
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
