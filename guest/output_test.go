package guest

import (
	"bytes"
	"io"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

type recordedStream struct{ bytes.Buffer }

func (*recordedStream) Close() error { return nil }

func TestUnwatchedOutputKeepsOnlyItsEnd(t *testing.T) {
	var o output
	var written []byte
	b := protocol.NewBuffer()
	for i := range 100 {
		n := copy(b.Data(), bytes.Repeat([]byte{byte(i)}, 10000))
		written = append(written, b.Data()[:n]...)
		o.write(protocol.Data, b, n)
	}
	require.False(t, o.finish(&protocol.Exit{Code: 3}))

	conn := protocol.NewConn(&recordedStream{})
	require.True(t, o.attach(conn))
	kept, _ := io.ReadAll(conn.Body()) // which stops at the exit
	require.True(t, bytes.HasSuffix(written, kept))
	require.InDelta(t, maxBacklog-5000, len(kept), 5000)
	require.Zero(t, allBacklogs.Load())
}

func TestAForgottenProcessLeavesRoomForOtherLogs(t *testing.T) {
	p := &process{id: 1, output: output{keep: true}}
	table := &processes{byID: map[uint64]*process{1: p}}
	p.output.write(protocol.Data, protocol.NewBuffer(), 1000)
	p.output.finish(&protocol.Exit{})
	require.NoError(t, table.run(protocol.NewConn(&recordedStream{}), &protocol.Request{Op: protocol.OpAttach, Process: 1}))

	assert.Zero(t, allBacklogs.Load())
	chunks, _, _ := p.output.since(0)
	assert.Len(t, chunks, 1, "for whoever was following it")
}

// heldStream returns from a write only when it is given the result.
type heldStream struct {
	recordedStream
	result chan error
}

func (s *heldStream) Write(p []byte) (int, error) { return len(p), <-s.result }

func TestAProcessIsGoneAsSoonAsItsExitHasBeenSent(t *testing.T) {
	for sent, found := range map[error]error{nil: unix.ESRCH, io.ErrClosedPipe: nil} {
		synctest.Test(t, func(t *testing.T) {
			p, stream := &process{id: 1}, &heldStream{result: make(chan error)}
			table := &processes{byID: map[uint64]*process{1: p}}
			p.output.attach(protocol.NewConn(stream))
			go p.output.finish(&protocol.Exit{})
			synctest.Wait()
			_, err := table.find(1)
			require.NoError(t, err, "while the send is stuck")

			go func() {
				_, err := table.find(1)
				assert.ErrorIs(t, err, found)
			}()
			synctest.Wait()
			stream.result <- sent
			close(stream.result)
		})
	}
}
