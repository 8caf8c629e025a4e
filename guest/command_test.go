package guest

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

func TestProgramsAreFoundAsByAShell(t *testing.T) {
	dir := t.TempDir()
	for name, mode := range map[string]os.FileMode{"a/tool": 0o644, "b/tool": 0o755, "c/tool/folder": 0o755, "tool": 0o755} {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, mode))
	}
	for path, want := range map[string]string{"c:a:" + dir + "/b": "b/tool", "c:a": "a/tool", ":b": "tool"} {
		found, err := findProgram("tool", dir, path)
		require.NoError(t, err)
		require.Equal(t, filepath.Join(dir, want), filepath.Clean(found))
	}
	_, err := findProgram("tool", dir, "c")
	require.True(t, protocol.NewError(err).NotFound)
}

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
