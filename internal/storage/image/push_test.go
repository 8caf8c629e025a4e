package image

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	served "github.com/google/go-containerregistry/pkg/registry"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/storage/login"
)

// pushTarget is a registry that shares no code with the push.
type pushTarget struct {
	host    string
	uploads atomic.Int64
}

func isUpload(r *http.Request) bool {
	return r.Method == http.MethodPut && strings.Contains(r.URL.Path, "/blobs/uploads/")
}

// newPushTarget has intercept, which may be nil, see each request first and say whether it has answered.
func newPushTarget(t *testing.T, intercept func(http.ResponseWriter, *http.Request, string) bool) *pushTarget {
	target, inner := &pushTarget{}, served.New(served.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if intercept != nil && intercept(w, r, path.Base(r.URL.Path)) {
			return
		}
		if isUpload(r) {
			target.uploads.Add(1)
		}
		inner.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	target.host = server.Listener.Addr().String()
	return target
}

func storeToPush(t *testing.T) (*Store, *Image) {
	s := newStore(t)
	mustImport(t, s, changedImage(t), "app")
	return s, acquire(t, s, "app")
}

func TestAPushedImageIsPulledBack(t *testing.T) {
	s, img := storeToPush(t)
	name := newPushTarget(t, nil).host + "/team/app:1"
	var last Progress
	digest, err := s.Push(t.Context(), img, name, nil, func(p Progress) { last = p })
	require.NoError(t, err)
	require.Equal(t, [2]int{4, 4}, [2]int{last.Layer, last.Layers})
	require.Greater(t, last.Done, int64(1<<20))

	other := newStore(t)
	back := mustPull(t, other, name)
	require.Equal(t, digest, back.Digest)
	require.Equal(t, testConfig, back.Config)
	require.Equal(t, changedTree, contents(t, other, name))
	require.Equal(t, changedTree, unpackedByUmoci(t, copiedBySkopeo(t, "docker://"+name)))
}

func TestAPushSendsOnlyWhatTheRegistryLacks(t *testing.T) {
	s, img := storeToPush(t)
	target := newPushTarget(t, nil)
	first := must(s.Push(t.Context(), img, target.host+"/app:1", nil, nil))
	require.EqualValues(t, 4, target.uploads.Swap(0), "three different layers and the config")

	// Another process knows nothing of the first push, and comes to the same blobs.
	s = openStore(t, s.dir)
	require.Equal(t, first, must(s.Push(t.Context(), img, target.host+"/app:2", nil, nil)))
	require.Zero(t, target.uploads.Load())

	must(s.Extend(t.Context(), img, strings.NewReader(string(tarOf(file("new", "1")))), "child", testConfig))
	must(s.Push(t.Context(), acquire(t, s, "child"), target.host+"/app:3", nil, nil))
	require.EqualValues(t, 2, target.uploads.Load())
}

func TestAPushOutlastsFailures(t *testing.T) {
	var puts, manifests atomic.Int64
	target := newPushTarget(t, func(w http.ResponseWriter, r *http.Request, id string) bool {
		if id == "1" && r.Method == http.MethodPut && manifests.Add(1) == 1 {
			w.WriteHeader(http.StatusTooManyRequests)
			return true
		}
		if !isUpload(r) {
			return false
		}
		switch puts.Add(1) {
		case 1:
			_, _ = io.CopyN(io.Discard, r.Body, 1000)
			panic(http.ErrAbortHandler)
		case 2:
			w.WriteHeader(http.StatusServiceUnavailable)
			return true
		}
		return false
	})
	s, img := storeToPush(t)
	must(s.Push(t.Context(), img, target.host+"/app:1", nil, nil))
	mustPull(t, s, target.host+"/app:1")
	require.Equal(t, changedTree, contents(t, s, target.host+"/app:1"))
}

func TestAPushLogsInAsItIsTold(t *testing.T) {
	var token, uploads atomic.Int64
	target := newPushTarget(t, func(w http.ResponseWriter, r *http.Request, id string) bool {
		if isUpload(r) && uploads.Add(1) == 1 {
			token.Add(1) // it expires with a layer on its way
		}
		switch {
		case id == "token" && loggedIn(r) && r.FormValue("scope") == "repository:app:push,pull":
			fmt.Fprintf(w, `{"token":"t%d"}`, token.Load())
		case r.Header.Get("Authorization") == fmt.Sprint("Bearer t", token.Load()):
			return false
		default:
			w.Header().Set("WWW-Authenticate", `Bearer realm="http://`+r.Host+`/token",service="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		}
		return true
	})
	s, img := storeToPush(t)
	push := func(c *login.Credentials) error {
		_, err := s.Push(t.Context(), img, target.host+"/app:1", c, nil)
		return err
	}
	logIn(t, target.host, "right")
	require.ErrorIs(t, push(&login.Credentials{}), ErrDenied)
	require.NoError(t, push(nil))
	logIn(t, target.host, "wrong")
	require.ErrorIs(t, push(nil), ErrDenied)
	require.NoError(t, push(&login.Credentials{Username: "user", Password: "right"}))
}

func TestAPushThatFailsMovesNoTag(t *testing.T) {
	s, img := storeToPush(t)
	target := newPushTarget(t, nil)
	name := target.host + "/app:1"
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err := s.Push(ctx, img, name, nil, func(p Progress) {
		if p.Done > 0 {
			cancel()
		}
	})
	require.ErrorIs(t, err, context.Canceled)

	// The first layer's digest is known by now, and its bytes change under it.
	disk := must(os.ReadFile(s.diskPath(img.Layers[0].ID)))
	disk[strings.Index(string(disk), noise(1 << 20)[:64])]++
	require.NoError(t, os.Chmod(s.diskPath(img.Layers[0].ID), 0o600))
	require.NoError(t, os.WriteFile(s.diskPath(img.Layers[0].ID), disk, 0o600))
	_, err = s.Push(t.Context(), img, name, nil, nil)
	require.Error(t, err)
	require.ErrorIs(t, failPull(t, newStore(t), name), ErrNotFound)
}

// drainAll stands for a registry that takes an upload, and then answers unless it was given up.
type drainAll struct{}

func (drainAll) RoundTrip(r *http.Request) (*http.Response, error) {
	if _, err := io.Copy(io.Discard, r.Body); err != nil || r.Context().Err() != nil {
		return nil, context.Cause(r.Context())
	}
	return &http.Response{StatusCode: http.StatusCreated, Body: http.NoBody}, nil
}

func TestALongUploadIsNotTakenForSilence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		body, writer := io.Pipe()
		go func() {
			defer writer.Close()
			for range 10 {
				time.Sleep(30 * time.Second)
				_, _ = writer.Write([]byte("x"))
			}
		}()
		g := &guard{next: drainAll{}, stall: time.Minute}
		resp, err := g.RoundTrip(must(http.NewRequestWithContext(t.Context(), http.MethodPut, "https://registry.example.com/", body)))
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
	})
}
