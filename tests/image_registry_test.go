//go:build host

package tests

import (
	"crypto/sha256"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/client"
)

// socketOwners returns the users that hold connections to a port on loopback.
func socketOwners(t *testing.T, port int) (users []string) {
	table, err := os.ReadFile("/proc/net/tcp")
	assert.NoError(t, err)
	for line := range strings.Lines(string(table)) {
		const remote, state, user, established = 2, 3, 7, "01"
		if f := strings.Fields(line); f[remote] == fmt.Sprintf("0100007F:%04X", port) && f[state] == established {
			users = append(users, f[user])
		}
	}
	return users
}

func sumOfFile(t *testing.T, path string) [sha256.Size]byte {
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return sha256.Sum256(data)
}

func TestAnImageIsPushedMirroredExportedAndRun(t *testing.T) {
	var uploaders sync.Map
	inner := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	mirror := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPut {
			for _, user := range socketOwners(t, r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr).Port) {
				uploaders.Store(user, true)
			}
		}
		inner.ServeHTTP(w, r)
	}))
	defer mirror.Close()
	var asked atomic.Bool
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked.Store(true)
		http.NotFound(w, r)
	}))
	defer upstream.Close()
	host := upstream.Listener.Addr().String()
	name := host + "/app:1"

	// Root takes it through an archive, and pushes that, from a state folder of its own.
	local := &served{t: t, state: t.TempDir()}
	local.cli("image", "import", fixture("oci"), "app:scratch")
	first, second := filepath.Join(t.TempDir(), "first.tar"), filepath.Join(t.TempDir(), "second.tar")
	local.cli("image", "export", "app:scratch", "-o", first)
	local.cli("image", "import", first, "back:1")
	digest := local.cli("image", "push", "back:1", mirror.Listener.Addr().String()+"/app:1")
	users := 0
	for user := range uploaders.Range {
		users++
		assert.NotEqual(t, "0", user, "root talked to the registry")
	}
	require.Positive(t, users)

	// A key pulls through the daemon's mirror, and exports under a name of its own.
	d := serveAlone(t, "--registry", host, "--registry-mirror", host+"="+mirror.URL)
	key := d.cli("key", "create", "ci")
	asKey := func(args ...string) result {
		cmd := d.command(append([]string{"image"}, args...)...)
		cmd.Env = append(cmd.Env, "BULKHEAD_DAEMON="+d.url, "BULKHEAD_API_KEY="+key)
		got := finish(t, cmd)
		require.Zero(t, got.status, got.stderr)
		return got
	}
	pulled := asKey("pull", name)
	assert.Equal(t, digest+"\n", pulled.stdout)
	assert.Contains(t, pulled.stderr, "layer 1 of 1")
	assert.False(t, asked.Load(), "the mirror had the image")
	asKey("tag", name, "app:scratch")
	asKey("export", "app:scratch", "-o", second)
	assert.Equal(t, sumOfFile(t, first), sumOfFile(t, second))

	c := d.as(key)
	id := servedCreate(t, c, client.Spec{Image: "app:scratch", Memory: 128 * mib})
	assert.Contains(t, servedOutput(t, c, id, "/probe", "again"), "args=[again]")
}
