package protocol

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"
)

type wire struct {
	io.Reader
	io.Writer
}

func (wire) Close() error { return nil }

func receiving(frames []byte) *Conn { return NewConn(wire{Reader: bytes.NewReader(frames)}) }

func framed(t testing.TB, message any) []byte {
	frames, err := AppendMessage(nil, message)
	require.NoError(t, err)
	return frames
}

// Snapshots hold agents that will always speak this.
func TestVersionOneKeepsItsBytes(t *testing.T) {
	require.Equal(t, "\x01\x3e\x00\x00\x00"+`{"Op":"start","Command":{"Args":["Y2F0","/w=="],"Stdin":true}}`,
		string(framed(t, Request{Op: OpStart, Command: &Command{Args: []Text{"cat", "\xff"}, Stdin: true}})))
	var reply Reply
	require.NoError(t, receiving([]byte("\x01\x2a\x00\x00\x00"+`{"Exit":{"Signal":9,"OOM":true},"Later":1}`)).Receive(&reply))
	require.Equal(t, Reply{Exit: &Exit{Signal: 9, OOM: true}}, reply)
}

func TestBadFramesAreRefusedFromTheirHeader(t *testing.T) {
	for _, header := range []string{
		"\x00\x01\x00\x00\x00", "\x05\x00\x00\x00\x00", "\x01\x01\x00\x40\x00", "\x01\xff\xff\xff\xff",
		"\x02\xfc\xff\x00\x00", "\x03\xfc\xff\x00\x00", "\x02\x00\x00\x00\x00", "\x04\x01\x00\x00\x00",
	} {
		_, _, err := receiving([]byte(header)).Next()
		require.ErrorIs(t, err, ErrMalformed, "%q", header)
	}
	_, err := AppendMessage(nil, Request{Input: make([]byte, MaxMessage)})
	require.ErrorContains(t, err, "the limit is")
}

func TestABodyIsWholeOrFails(t *testing.T) {
	var sent bytes.Buffer
	data := bytes.Repeat([]byte("0123456789"), MaxData/4)
	readErr, sendErr := NewConn(wire{Writer: &sent}).SendAll(bytes.NewReader(data))
	require.NoError(t, errors.Join(readErr, sendErr))
	frames := sent.Bytes()
	require.NoError(t, iotest.TestReader(receiving(frames).Body(), data))

	for _, n := range []int{0, 3, headerSize, 100, headerSize + MaxData, len(frames) - headerSize, len(frames) - 1} {
		_, err := io.ReadAll(receiving(frames[:n]).Body())
		require.ErrorIs(t, err, io.ErrUnexpectedEOF, n)
	}
	failure := framed(t, Reply{Error: NewError(&fs.PathError{Op: "read", Path: "x", Err: syscall.EIO})})
	_, err := io.ReadAll(receiving(append(frames[:len(frames)-headerSize], failure...)).Body())
	require.ErrorIs(t, err, syscall.EIO)
}

func TestAGuestsErrorCannotSteerATerminal(t *testing.T) {
	require.EqualError(t, &Error{Message: "é\x1b[2J\nforged\u202e"}, `é\x1b[2J\nforged\u202e`)
	require.Len(t, (&Error{Message: Text(strings.Repeat("x", 1<<20))}).Error(), 1024)
}

// fuzzFrames reads frames as either side does. Any message that is accepted must
// mean the same once it has been sent on.
func fuzzFrames[T any](f *testing.F, check func(*testing.T, *T), seeds ...T) {
	for _, seed := range seeds {
		f.Add(appendFrame(appendFrame(framed(f, seed), Data, []byte("data")), End, nil))
	}
	f.Fuzz(func(t *testing.T, frames []byte) {
		conn := receiving(frames)
		for {
			var first, second T
			if err := conn.Receive(&first); err != nil {
				require.True(t, errors.Is(err, ErrMalformed) || errors.Is(err, io.ErrUnexpectedEOF), err)
				return
			}
			check(t, &first)
			require.NoError(t, receiving(framed(t, first)).Receive(&second))
			require.Equal(t, framed(t, first), framed(t, second))
			n, err := io.Copy(io.Discard, conn.Body())
			require.Less(t, n, int64(len(frames)))
			if err != nil {
				return
			}
		}
	})
}

func FuzzFramesToTheAgent(f *testing.F) {
	fuzzFrames(f, func(*testing.T, *Request) {},
		Request{Op: OpStart, Command: &Command{Args: []Text{"sh", "\xff"}, Env: []Text{"A=b"}, Terminal: &Terminal{24, 80}}},
		Request{Op: OpThaw, Identity: &Identity{Hostname: "box", Seed: []byte{1}, UnixNano: 1}},
		Request{Op: OpWrite, Path: "/a", Mode: 0o644},
		Request{Op: OpDial, Addresses: [][]byte{{127, 0, 0, 1}}, Port: 80})
}

func FuzzFramesToTheEngine(f *testing.F) {
	fuzzFrames(f, func(t *testing.T, r *Reply) {
		if r.Error != nil {
			require.False(t, strings.ContainsFunc(r.Error.Error(), func(r rune) bool { return !strconv.IsPrint(r) }))
		}
	},
		Reply{Error: &Error{Message: "\x1b[2J", Errno: 2, NotFound: true}},
		Reply{Process: &Process{ID: 1, PID: 2, Args: []Text{"sh"}, Exit: &Exit{Code: 1}}},
		Reply{Entry: &Entry{Name: "a", Mode: fs.ModeSymlink, Target: "b"}, Usage: &Usage{MemoryUsed: 1}})
}
