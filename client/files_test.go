package client

import (
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// serveTree is a daemon that passes on whatever its guest says.
func serveTree(t *testing.T, name string, replies ...protocol.Reply) *Client {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set(wire.HeaderName, name)
		for _, reply := range replies {
			_ = wire.Frames(nil, w).Send(reply)
		}
	}))
	t.Cleanup(server.Close)
	c, err := New(Config{Address: server.URL})
	require.NoError(t, err)
	return c
}

func entry(name string, mode fs.FileMode, target string) protocol.Reply {
	return protocol.Reply{Entry: &protocol.Entry{Name: protocol.Text(name), Mode: mode | 0o700, Target: protocol.Text(target)}}
}

func TestCopyOutStaysInItsFolder(t *testing.T) {
	outside := t.TempDir()
	top := entry(".", fs.ModeDir, "")
	for name, c := range map[string]*Client{
		"by name": serveTree(t, "top", top, entry("../escaped", fs.ModeDir, "")),
		"by link": serveTree(t, "top", top, entry("link", fs.ModeSymlink, outside), entry("link/escaped", fs.ModeDir, "")),
	} {
		require.ErrorContains(t, c.CopyOut(t.Context(), "id", "/top", filepath.Join(outside, "out"), CopyLimits{KeepLinks: true}), "out of place", name)
		left, err := os.ReadDir(outside)
		require.NoError(t, err)
		require.Len(t, left, 1, name)
	}
}

func TestAFailureInTheMiddleOfATreeKeepsItsCauses(t *testing.T) {
	cause := api.Describe(api.ErrGuestPanic)
	c := serveTree(t, "top", entry(".", 0, ""), protocol.Reply{Error: &protocol.Error{Message: protocol.Text(cause.Message), Causes: cause.Causes}})
	out := t.TempDir()
	require.ErrorIs(t, c.CopyOut(t.Context(), "id", "/top", out, CopyLimits{}), api.ErrGuestPanic)
	require.NoFileExists(t, out+"/top")
}
