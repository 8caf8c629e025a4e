package image

import (
	"bytes"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestMain(m *testing.M) {
	// No test may see the credentials of whoever runs it.
	home := must(os.MkdirTemp("", "home"))
	defer os.RemoveAll(home)
	for _, name := range []string{"HOME", "DOCKER_CONFIG", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"} {
		must(0, os.Setenv(name, home))
	}
	must(0, os.Unsetenv("REGISTRY_AUTH_FILE"))
	m.Run()
}

// fakeRegistry serves one repository on loopback. A tag is one more key in blobs.
type fakeRegistry struct {
	blobs
	host string

	mu       sync.Mutex
	requests map[string]int // GETs, by tag or digest
	// intercept sees each request first, and says whether it has answered.
	intercept func(w http.ResponseWriter, r *http.Request, id string) bool
}

func newRegistry(t testing.TB) *fakeRegistry {
	r := &fakeRegistry{blobs: blobs{}, requests: map[string]int{}}
	server := httptest.NewServer(r)
	t.Cleanup(server.Close)
	r.host = strings.TrimPrefix(server.URL, "http://")
	return r
}

func (r *fakeRegistry) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	id := path.Base(req.URL.Path)
	r.mu.Lock()
	if req.Method == http.MethodGet {
		r.requests[id]++
	}
	data, ok := r.blobs[id]
	intercept := r.intercept
	r.mu.Unlock()
	switch {
	case intercept != nil && intercept(w, req, id):
	case ok || id == "v2":
		http.ServeContent(w, req, "", time.Time{}, bytes.NewReader(data))
	default:
		http.NotFound(w, req)
	}
}

func (r *fakeRegistry) setIntercept(f func(w http.ResponseWriter, r *http.Request, id string) bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.intercept = f
}

// handle answers the requests for one tag or digest.
func (r *fakeRegistry) handle(id string, h http.HandlerFunc) {
	r.setIntercept(func(w http.ResponseWriter, req *http.Request, got string) bool {
		if got == id {
			h(w, req)
		}
		return got == id
	})
}

func (r *fakeRegistry) count(id string) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.requests[id]
}

// tag returns the name under which d can now be pulled.
func (r *fakeRegistry) tag(tag string, d descriptor) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.blobs[tag] = r.blobs[d.Digest]
	return r.host + "/app:" + tag
}

// bigLayer is large enough to arrive in many reads.
var bigLayer = tarOf(file("big", noise(1<<20)))

// serveBig publishes an image of bigLayer, and returns its name and the layer's digest.
func (r *fakeRegistry) serveBig() (name, layer string) {
	image := r.addImage(layered(bigLayer))
	return r.tag("big", image), r.manifest(image).Layers[0].Digest
}

// sendHalf sends half of a blob, and then nothing until release is closed.
func (r *fakeRegistry) sendHalf(digest string, release <-chan struct{}) {
	data := r.blobs[digest]
	r.handle(digest, func(w http.ResponseWriter, req *http.Request) {
		_, _ = w.Write(data[:len(data)/2])
		_ = http.NewResponseController(w).Flush()
		select {
		case <-release:
			_, _ = w.Write(data[len(data)/2:])
		case <-req.Context().Done():
		}
	})
}

func mustPull(t testing.TB, s *Store, name string) Info {
	t.Helper()
	info, err := s.Pull(t.Context(), name, nil)
	require.NoError(t, err)
	return info
}

// failPull returns the error of a pull that must leave the empty store s empty.
func failPull(t testing.TB, s *Store, name string) error {
	t.Helper()
	_, err := s.Pull(t.Context(), name, nil)
	require.Error(t, err)
	requireHolds(t, s, 0, 0)
	return err
}
