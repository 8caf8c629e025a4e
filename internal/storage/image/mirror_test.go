package image

import (
	"encoding/base64"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/login"
)

// mirrored returns a store that asks the mirrors for upstream's images, and its log.
func mirrored(t *testing.T, upstream *fakeRegistry, mirrors ...*fakeRegistry) (*Store, *strings.Builder) {
	s, log := newStore(t), new(strings.Builder)
	var entries []string
	for _, m := range mirrors {
		entries = append(entries, upstream.host+"=http://"+m.host)
	}
	require.NoError(t, s.Registries.SetMirrors(entries, slog.New(slog.NewTextHandler(log, nil))))
	return s, log
}

func TestMirrorsAreReadAsUsersTypeThem(t *testing.T) {
	hub := name.DefaultRegistry
	for entry, want := range map[string]mirror{
		"https://mirror.example.com":                                      {of: hub, host: "mirror.example.com"},
		" HTTPS://Mirror.example.com:444/\r":                              {of: hub, host: "mirror.example.com:444"},
		"default=https://mirror.example.com/v2/":                          {of: hub, host: "mirror.example.com"},
		strings.TrimPrefix(hub, "index.") + "=https://mirror.example.com": {of: hub, host: "mirror.example.com"},
		"Registry.example.com = https://mirror.example.com/v2/cache/one":  {of: "registry.example.com", host: "mirror.example.com", prefix: "cache/one/"},
		"localhost:5000=http://[::1]:5001/cache":                          {of: "localhost:5000", host: "[::1]:5001", prefix: "cache/", plainHTTP: true},
	} {
		got, err := parseMirror(entry)
		require.NoError(t, err, entry)
		require.Equal(t, want, got, entry)
	}
	for _, entry := range []string{
		"", "mirror.example.com", "http://mirror.example.com", "https://", "=https://mirror.example.com", "registry.example.com=",
		"https://user:hidden@mirror.example.com", "https://mirror.example.com/?hidden=1", "https://mirror.example.com/a/../b",
		"word=https://mirror.example.com", "registry.example.com/team=https://mirror.example.com",
		"https://registry.example.com=https://mirror.example.com",
	} {
		err := new(Registries).SetMirrors([]string{entry}, nil)
		require.ErrorIs(t, err, api.ErrInvalid, entry)
		require.NotContains(t, err.Error(), "hidden")
	}
	require.ErrorContains(t, new(Registries).SetMirrors(make([]string, maxMirrors+1), nil), "limit")
}

func TestAMirrorSparesItsRegistryAndNoOther(t *testing.T) {
	upstream, mirror, other := newRegistry(t), newRegistry(t), newRegistry(t)
	mirror.serveBig()
	mirror.setIntercept(func(_ http.ResponseWriter, r *http.Request, id string) bool {
		assert.True(t, id == "v2" || strings.HasPrefix(r.URL.Path, "/v2/cache/app/"), r.URL.Path)
		return false
	})
	s := newStore(t)
	require.NoError(t, s.Registries.SetMirrors([]string{upstream.host + "=http://" + mirror.host + "/cache"}, slog.Default()))
	require.Equal(t, upstream.host+"/app:big", mustPull(t, s, upstream.host+"/app:big").Name)
	require.Zero(t, upstream.count("v2"))
	_, err := s.Pull(t.Context(), other.host+"/app:big", nil)
	require.ErrorIs(t, err, ErrNotFound)
}

func TestAPullGoesOnPastAMirrorThatFails(t *testing.T) {
	upstream, empty, busy, corrupt := newRegistry(t), newRegistry(t), newRegistry(t), newRegistry(t)
	name, layer := upstream.serveBig()
	busy.handle("v2", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) })
	corrupt.serveBig()
	corrupt.blobs[layer] = gzipped(tarOf(file("other", "1")))
	s, log := mirrored(t, upstream, empty, busy, corrupt)
	mustPull(t, s, name)
	require.Equal(t, noise(1<<20), contents(t, s, name)["big"])
	requireHolds(t, s, 1, 1)
	require.Equal(t, 1, empty.count("big"))
	require.Equal(t, 2, strings.Count(log.String(), "WARN"), "a mirror that only lacks the image is no cause for alarm")

	_, err := s.Pull(t.Context(), upstream.host+"/app:none", nil)
	require.ErrorIs(t, err, ErrNotFound)
	require.ErrorContains(t, err, "the mirror "+busy.host)
}

func TestAMirrorGetsOnlyItsOwnCredentials(t *testing.T) {
	upstream, mirror := newRegistry(t), newRegistry(t)
	name, _ := upstream.serveBig()
	upstream.setIntercept(demandPassword)
	seen := make(chan string, 16)
	mirror.setIntercept(func(w http.ResponseWriter, r *http.Request, id string) bool {
		if _, password, _ := r.BasicAuth(); id == "big" {
			seen <- password
		}
		return demandPassword(w, r, id)
	})
	s, _ := mirrored(t, upstream, mirror)

	logIn(t, upstream.host, "right")
	mustPull(t, s, name)
	require.Empty(t, <-seen)

	auth := func(password string) string { return base64.StdEncoding.EncodeToString([]byte("user:" + password)) }
	dockerConfig(t, fmt.Sprintf(`{"auths":{%q:{"auth":%q},%q:{"auth":%q}}}`, upstream.host, auth("right"), mirror.host, auth("its own")))
	mustPull(t, s, name)
	require.Equal(t, "its own", <-seen)

	_, err := s.PullPublic(t.Context(), name, nil)
	require.ErrorIs(t, err, ErrDenied)
	require.Empty(t, <-seen)

	info, err := s.PullAs(t.Context(), name, "copy", login.Credentials{Username: "user", Password: "right"}, nil)
	require.NoError(t, err)
	require.Equal(t, "copy:latest", info.Name)
	require.Empty(t, <-seen)
}

func TestRetryAfterIsReadInBothForms(t *testing.T) {
	now := time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
	at := func(d time.Duration) string { return now.Add(d).Format(http.TimeFormat) }
	for _, c := range []struct {
		value, date string
		want        time.Duration
	}{
		{"7", "", 7 * time.Second},
		{at(time.Minute), "", time.Minute},
		{at(time.Hour + 5*time.Second), at(time.Hour), 5 * time.Second},
		{at(-time.Minute), "", 0},
		{"", "", 0}, {"-1", "", 0}, {"soon", "", 0},
		{strings.Repeat("9", 40), "", (1<<31 - 1) * time.Second},
	} {
		require.Equal(t, c.want, retryAfter(http.Header{"Retry-After": {c.value}, "Date": {c.date}}, now), c.value)
	}
}

func TestEveryRequestWaitsAsLongAsItIsTold(t *testing.T) {
	logIns := given(login.Credentials{Username: "user", Password: "right"})
	var group sync.WaitGroup
	for _, request := range []string{"v2", "token", "big", "layer"} {
		r, s := newRegistry(t), newStore(t)
		name, layer := r.serveBig()
		s.Login = logIns
		opens := sync.OnceValue(func() time.Time { return time.Now().Add(time.Second) })
		r.setIntercept(func(w http.ResponseWriter, req *http.Request, id string) bool {
			if (id == request || id == layer && request == "layer") && time.Now().Before(opens()) {
				assert.Equal(t, 1, r.count(id), "%s was asked for again too soon", request)
				w.Header().Set("Retry-After", "1")
				w.WriteHeader(http.StatusTooManyRequests)
				return true
			}
			return demandToken(w, req, id)
		})
		group.Go(func() {
			_, err := s.Pull(t.Context(), name, nil)
			assert.NoError(t, err, request)
		})
	}
	group.Wait()
}

func TestAWaitOverTheCapFailsAtOnce(t *testing.T) {
	r := newRegistry(t)
	r.handle("1", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Retry-After", time.Now().Add(time.Hour).UTC().Format(http.TimeFormat))
		w.WriteHeader(http.StatusServiceUnavailable)
	})
	require.ErrorIs(t, failPull(t, newStore(t), r.host+"/app:1"), api.ErrLimit)
	require.Equal(t, 1, r.count("1"))
}
