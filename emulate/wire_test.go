package emulate

import (
	"bytes"
	"crypto/rand"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func randomBytes(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.Read(data)
	return data
}

func TestStreamSurvivesAnySplitting(t *testing.T) {
	for _, size := range []int{0, 1, maxChunk, maxChunk + 1, 5 * maxChunk} {
		data := randomBytes(size)
		var port, got bytes.Buffer
		require.NoError(t, sendStream(&port, iotest.DataErrReader(bytes.NewReader(data))))
		require.NoError(t, receiveStream(&got, iotest.OneByteReader(&port), nil))
		assert.True(t, bytes.Equal(data, got.Bytes()), size)
	}
}

func TestBrokenReaderIsReportedOnceAndTheStreamDrained(t *testing.T) {
	var port bytes.Buffer
	require.NoError(t, sendStream(&port, bytes.NewReader(randomBytes(3*maxChunk))))
	r, w := io.Pipe()
	r.Close()
	var problems []error
	require.NoError(t, receiveStream(w, &port, func(err error) { problems = append(problems, err) }))
	assert.Equal(t, []error{io.ErrClosedPipe}, problems)
	assert.Zero(t, port.Len())
}

func TestDamagedStreamIsAnError(t *testing.T) {
	for stream, want := range map[string]string{
		"":                  "EOF",
		"\x01\x00\x00\x00a": "EOF",
		"\x02\x00\x00\x00a": "unexpected EOF",
		"\xfd\x7f\x00\x00":  "over the limit",
	} {
		assert.ErrorContains(t, receiveStream(io.Discard, strings.NewReader(stream), nil), want)
	}
}

func FuzzReceiveStream(f *testing.F) {
	f.Add([]byte("\x01\x00\x00\x00a\x00\x00\x00\x00"))
	f.Add([]byte("\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		var got bytes.Buffer
		if receiveStream(&got, bytes.NewReader(stream), nil) == nil {
			require.LessOrEqual(t, got.Len()+chunkHeader, len(stream))
		}
	})
}
