package client

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/rpc"
)

func TestCopyOutStaysInItsFolder(t *testing.T) {
	outside := t.TempDir()
	for name, listing := range map[string][]rpc.Entry{
		"by name": {{Path: "/top/../escaped", Type: rpc.TypeFile}},
		"by link": {{Path: "/top/link", IsLink: true, Target: outside}, {Path: "/top/link/escaped", Type: rpc.TypeFile}},
	} {
		mux := http.NewServeMux()
		reply := func(path string, body any) {
			mux.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) { _ = json.NewEncoder(w).Encode(body) })
		}
		reply("/filesystem.Filesystem/Stat", rpc.EntryReply{Entry: rpc.Entry{Path: "/top", Type: rpc.TypeFolder}})
		reply("/filesystem.Filesystem/ListDir", rpc.Entries{Entries: listing})
		mux.HandleFunc("/files", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "content") })
		server := httptest.NewServer(mux)
		t.Cleanup(server.Close)
		c, err := New(Config{Address: server.URL})
		require.NoError(t, err)

		require.ErrorContains(t, c.CopyOut(t.Context(), "id", "/top", filepath.Join(outside, "out"), 0), "out of place", name)
		left, err := os.ReadDir(outside)
		require.NoError(t, err)
		require.Len(t, left, 1, name)
	}
}
