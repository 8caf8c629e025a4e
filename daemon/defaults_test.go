package daemon

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/random"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/internal/storage/keys"
	"github.com/bulkhead-vm/bulkhead/internal/sys/splice"
)

func TestTheZeroCallerOwnsNothing(t *testing.T) {
	assert.False(t, caller{}.owns(""))
	assert.False(t, caller{}.owns("team"))
}

func TestVisitorsToTheOperatorsPortsHaveALimit(t *testing.T) {
	f := newFixture(t)
	var err error
	for i := 0; i <= maxInFlight && err == nil; i++ {
		_, err = f.charge(&call{caller: theOperator}, true)
	}
	assert.Equal(t, http.StatusTooManyRequests, statusOf(t, err))
}

func TestAKeyHasOnlyPublicImagesAndThoseItWasGranted(t *testing.T) {
	ctx, open := t.Context(), registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != "secret" && r.Method == http.MethodGet && strings.Contains(r.URL.Path, "/private/") {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		open.ServeHTTP(w, r)
	}))
	defer server.Close()
	host := server.Listener.Addr().String()
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	require.NoError(t, os.WriteFile(os.Getenv("DOCKER_CONFIG")+"/config.json", fmt.Appendf(nil, `{"auths":{%q:{"username":"u","password":"secret"}}}`, host), 0o600))
	public, private := host+"/public/app:1", host+"/private/app:1"
	for _, text := range []string{public, private} {
		image, err := random.Image(100, 1)
		require.NoError(t, err)
		config, err := image.ConfigFile()
		require.NoError(t, err)
		image, err = mutate.ConfigFile(image, &v1.ConfigFile{OS: "linux", Architecture: "amd64", RootFS: config.RootFS})
		require.NoError(t, err)
		tag, err := name.NewTag(text)
		require.NoError(t, err)
		require.NoError(t, remote.Write(tag, image))
	}

	f := newFixture(t)
	f.ceiling.registries = []string{host}
	granted, err := f.keys.Create("owner", keys.DefaultQuota, host+"/private/app")
	require.NoError(t, err)
	tight := keys.DefaultQuota
	tight.Disk = 100
	owner, other := f.client(f.url, granted), f.client(f.url, f.key("other", tight))
	_, err = owner.PullImage(ctx, private)
	require.NoError(t, err)
	_, err = other.PullImage(ctx, private)
	require.Equal(t, http.StatusNotFound, statusOf(t, err))
	pulled, err := other.PullImage(ctx, public)
	require.NoError(t, err)
	listed, err := other.Images(ctx)
	require.NoError(t, err)
	require.Equal(t, []client.ImageInfo{pulled}, listed)
	_, err = other.PullImage(ctx, public)
	require.Equal(t, http.StatusTooManyRequests, statusOf(t, err), "its images count against its quota")

	_, err = f.client(f.url, f.key("third", keys.DefaultQuota)).Create(ctx, client.Spec{Image: private})
	require.Equal(t, http.StatusNotFound, statusOf(t, err), "nor can it run one that the store has")
}

func TestAClientThatStopsReadingDoesNotHoldUpAStop(t *testing.T) {
	f := newFixture(t)
	listener, err := ListenUnix(f.socket + "2")
	require.NoError(t, err)
	ctx, stop := context.WithCancel(t.Context())
	served := make(chan error)
	go func() { served <- f.Serve(ctx, listener) }()
	conn, err := net.Dial("unix", f.socket+"2")
	require.NoError(t, err)
	defer conn.Close()
	_, err = io.WriteString(conn, "GET /bulkhead/v1/events HTTP/1.1\r\nHost: any\r\n\r\n")
	require.NoError(t, err)
	reader := bufio.NewReader(conn)
	_, err = reader.ReadString('\n')
	require.NoError(t, err)
	f.events.publish("", &client.Event{Notice: api.Notice{Detail: strings.Repeat(".", 4<<20)}})
	_, err = reader.ReadString('.')
	require.NoError(t, err)

	stop()
	select {
	case err := <-served:
		require.NoError(t, err)
	case <-time.After(changeTime * 3 / 4):
		t.Fatal("it waits as it would for a change")
	}
}

func TestSpliceEndsWhenAHalfClosedSideHasGone(t *testing.T) {
	pair := func() (ends [2]*net.UnixConn) {
		fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		require.NoError(t, err)
		for i, fd := range fds {
			f := os.NewFile(uintptr(fd), "")
			conn, err := net.FileConn(f)
			require.NoError(t, errors.Join(err, f.Close()))
			ends[i] = conn.(*net.UnixConn)
			t.Cleanup(func() { _ = conn.Close() })
		}
		return ends
	}
	visitor, guest := pair(), pair()
	_, err := io.WriteString(visitor[0], "last words")
	require.NoError(t, errors.Join(err, visitor[0].Close()))
	splice.Join(visitor[1], guest[1])
	got, err := io.ReadAll(guest[0])
	require.NoError(t, err)
	assert.Equal(t, "last words", string(got))
}
