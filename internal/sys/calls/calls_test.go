package calls

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
)

const (
	double Method[int, int]     = "double"
	relay  Method[int, int]     = "relay"
	fail   Method[None, None]   = "fail"
	stall  Method[string, None] = "stall"
	echo   Method[None, None]   = "echo"
)

func testTable() Table {
	table := Table{}
	double.Handle(table, func(_ *Request, n int) (int, error) { return 2 * n, nil })
	relay.Handle(table, func(r *Request, n int) (int, error) { return double.Call(r.Context, r.Caller, n) })
	fail.Handle(table, func(*Request, None) (None, error) { return None{}, fmt.Errorf("%w: %w", api.ErrFull, unix.ENOSPC) })
	stall.Handle(table, func(r *Request, _ string) (None, error) {
		<-r.Context.Done()
		return None{}, nil
	})
	echo.Handle(table, func(r *Request, _ None) (None, error) {
		lent, err := os.Open(fmt.Sprint("/proc/self/fd/", r.Files[0].Fd()))
		r.Give(lent)
		return None{}, err
	})
	return table
}

// listen returns a connection that answers from testTable, and the socket at its other end.
func listen(t *testing.T) (*Conn, *os.File) {
	ours, theirs, err := Pair()
	require.NoError(t, err)
	conn, err := Open(ours, testTable())
	require.NoError(t, err)
	t.Cleanup(func() {
		_, _ = conn.Close(), theirs.Close()
		conn.Wait()
	})
	return conn, theirs
}

func connect(t *testing.T) (a, b *Conn) {
	a, socket := listen(t)
	b, err := Open(socket, testTable())
	require.NoError(t, err)
	return a, b
}

func TestCallsGoBothWaysAtOnce(t *testing.T) {
	a, b := connect(t)
	var all sync.WaitGroup
	for n := range 200 {
		all.Go(func() {
			got, err := relay.Call(t.Context(), []*Conn{a, b}[n%2], n)
			assert.NoError(t, err)
			assert.Equal(t, 2*n, got)
		})
	}
	all.Wait()
}

func TestCausesAndFilesArriveAsInOneProcess(t *testing.T) {
	conn, _ := connect(t)
	null, err := os.Open(os.DevNull)
	require.NoError(t, err)
	defer null.Close()
	for _, peer := range []Peer{conn, testTable()} {
		_, err := fail.Call(t.Context(), peer, None{})
		require.ErrorIs(t, err, api.ErrFull)
		require.ErrorIs(t, err, unix.ENOSPC)
		_, files, err := echo.Exchange(t.Context(), peer, None{}, 1, null)
		require.NoError(t, err)
		CloseAll(files)
		_, _, err = echo.Exchange(t.Context(), peer, None{}, 2, null)
		require.ErrorContains(t, err, "1 descriptors, not 2")
	}
	_, err = Method[None, None]("absent").Call(t.Context(), conn, None{})
	require.ErrorIs(t, err, errors.ErrUnsupported)
	_, err = Method[string, int](double).Call(t.Context(), conn, "text")
	require.ErrorIs(t, err, api.ErrInvalid)
}

func TestAnEndThatPilesUpCallsIsCutOff(t *testing.T) {
	a, b := connect(t)
	for range maxPending/callCost + 1 {
		_ = b.send(&frame{kind: kindCall, method: string(stall), body: []byte(`""`)}) // the last may find it closed
	}
	_, err := double.Call(t.Context(), b, 1)
	require.ErrorIs(t, err, ErrGone)
	assert.ErrorContains(t, context.Cause(a.ctx), "too many calls")
}

func TestAnOversizedFrameIsRefusedUnread(t *testing.T) {
	conn, socket := listen(t)
	_, err := socket.Write(binary.LittleEndian.AppendUint32([]byte{kindCall, 9: 0}, MaxMessage+1))
	require.NoError(t, err)
	select {
	case <-conn.Done():
	case <-time.After(time.Minute):
		t.Fatal("it waits for the rest")
	}
}

func FuzzFrames(f *testing.F) {
	for _, kind := range []byte{kindCall, kindReply, kindFailure, 0} {
		f.Add(append(binary.LittleEndian.AppendUint32([]byte{kind, 6, 1, 9: 0}, 1), "double7"...))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if bytes.Contains(data, []byte(echo)) {
			return // this test's own handler needs a file
		}
		conn, socket := listen(t)
		stream, err := net.FileConn(socket)
		require.NoError(t, err)
		defer stream.Close()
		go func() { _, _ = io.Copy(io.Discard, stream) }()
		go func() {
			_, _ = stream.Write(data) // it may be cut off
			_ = stream.(*net.UnixConn).CloseWrite()
		}()
		_, err = stall.Call(t.Context(), conn, "")
		if err != nil && !errors.As(err, new(*api.Failure)) {
			require.ErrorIs(t, err, ErrGone)
		}
	})
}
