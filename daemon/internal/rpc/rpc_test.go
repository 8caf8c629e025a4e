package rpc

import (
	"bytes"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAStreamEndsWithItsFailure(t *testing.T) {
	var stream bytes.Buffer
	require.NoError(t, Write(&stream, Path{Text: "a"}))
	require.NoError(t, End(&stream, Errorf(NotFound, "gone")))
	data, err := Read(&stream)
	require.NoError(t, err)
	require.JSONEq(t, `{"path":"a"}`, string(data))
	_, err = Read(&stream)
	require.Equal(t, Errorf(NotFound, "gone"), err)
}

func TestMalformedEnvelopesAreRefused(t *testing.T) {
	for envelope, words := range map[string]string{
		"\x00\xff\xff\xff\xff": "limit", "\x01\x00\x00\x00\x00": "compressed", "\x00\x00\x00\x00\x02{": "unexpected EOF", "\x02\x00\x00\x00\x01{": "malformed",
	} {
		_, err := Read(strings.NewReader(envelope))
		require.ErrorContains(t, err, words)
	}
}

func FuzzRead(f *testing.F) {
	f.Add([]byte("\x00\x00\x00\x00\x17{\"process\":{\"cmd\":\"a\"}}\x02\x00\x00\x00\x02{}"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		for r := io.Reader(bytes.NewReader(stream)); ; {
			data, err := Read(r)
			if err != nil {
				return
			}
			require.LessOrEqual(t, len(data)+headerSize, len(stream))
			if err := Decode(data, &Start{}); err != nil {
				require.ErrorAs(t, err, new(*Error))
			}
		}
	})
}
