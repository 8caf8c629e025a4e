package image

import (
	"bufio"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var testConfig = Config{
	Env: []string{"PATH=/bin", "A=b c"}, User: "app:staff", WorkingDir: "/srv",
	Entrypoint: []string{"/bin/app", "--flag"}, Cmd: []string{"serve"},
}

func TestPullStoresTheTreeAndTheConfig(t *testing.T) {
	disks := map[string]bool{}
	for kind, compress := range compressions {
		r, s := newRegistry(t), newStore(t)
		image := r.addImage(recipe{
			layers:   [][]byte{tarOf(file("a", "1"), file("b", "2")), tarOf(file(".wh.a", ""), file("c", "3"))},
			compress: compress, config: testConfig,
		})
		name := r.tag("1", image)
		var last Progress
		info, err := s.Pull(t.Context(), name, func(p Progress) {
			assert.GreaterOrEqual(t, p.Done, last.Done)
			last = p
		})
		require.NoError(t, err, kind)
		require.Equal(t, name, info.Name)
		require.Equal(t, image.Digest, info.Digest)
		require.Equal(t, testConfig, info.Config)
		layers := r.manifest(image).Layers
		total := layers[0].Size + layers[1].Size
		require.Equal(t, Progress{Layer: 2, Layers: 2, Done: total, Total: total}, last)
		require.Equal(t, []Info{info}, must(s.List()))
		require.Equal(t, map[string]string{"b": "2", "c": "3"}, contents(t, s, name))
		disks[info.DiskID+digestOf(must(os.ReadFile(s.diskPath(info.DiskID))))] = true
	}
	require.Len(t, disks, 1, "compression changes neither a disk's ID nor its bytes")
}

func TestPullTakesThisHostsImageFromAnIndex(t *testing.T) {
	r, s := newRegistry(t), newStore(t)
	built := func(platform string) descriptor {
		return on(r.addImage(layered(tarOf(file("for", platform)))), platform)
	}
	index := r.addIndex(built("unknown/unknown"), built("linux/s390x"), built("windows/amd64"),
		built(hostPlatform+"/v3"), built(hostPlatform))
	name := r.tag("1", r.addIndex(index))
	mustPull(t, s, name)
	require.Equal(t, map[string]string{"for": hostPlatform}, contents(t, s, name))
}

func TestPullByDigest(t *testing.T) {
	r, s := newRegistry(t), newStore(t)
	wanted, other := r.addImage(layered(tarOf(file("v", "1")))), r.addImage(layered(tarOf(file("v", "2"))))
	name := r.tag("1", other) + "@" + wanted.Digest
	require.Equal(t, r.host+"/app@"+wanted.Digest, mustPull(t, s, name).Name)
	require.Equal(t, map[string]string{"v": "1"}, contents(t, s, name))

	r.handle(wanted.Digest, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(r.blobs[other.Digest]) })
	require.ErrorIs(t, failPull(t, newStore(t), name), ErrDigest)
}

func TestImagesWithTheSameLayersAreConvertedOnce(t *testing.T) {
	r, s := newRegistry(t), newStore(t)
	name, layer := r.serveBig()
	other := r.tag("other", r.addImage(recipe{layers: [][]byte{bigLayer}, config: testConfig}))
	first, again, second := mustPull(t, s, name), mustPull(t, s, name), mustPull(t, s, other)
	require.Equal(t, 1, r.count(layer))
	require.Equal(t, first.DiskID, again.DiskID)
	require.Equal(t, first.DiskID, second.DiskID)
	require.Equal(t, testConfig, second.Config)
	requireHolds(t, s, 2, 1)
}

func TestPullOfAMissingImage(t *testing.T) {
	require.ErrorIs(t, failPull(t, newStore(t), newRegistry(t).host+"/app:none"), ErrNotFound)
}

func dockerConfig(t *testing.T, config string) {
	t.Setenv("DOCKER_CONFIG", writeFolder(t, map[string][]byte{"config.json": []byte(config)}))
}

func logIn(t *testing.T, host, password string) {
	dockerConfig(t, fmt.Sprintf(`{"auths":{%q:{"auth":%q}}}`, host, base64.StdEncoding.EncodeToString([]byte("user:"+password))))
}

func loggedIn(r *http.Request) bool {
	user, password, _ := r.BasicAuth()
	return user == "user" && password == "right"
}

func demandPassword(w http.ResponseWriter, r *http.Request, _ string) bool {
	if !loggedIn(r) {
		w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		w.WriteHeader(http.StatusUnauthorized)
	}
	return !loggedIn(r)
}

func demandToken(w http.ResponseWriter, r *http.Request, id string) bool {
	switch {
	case id == "token" && loggedIn(r) && r.FormValue("scope") == "repository:app:pull":
		fmt.Fprint(w, `{"token":"granted"}`)
	case r.Header.Get("Authorization") == "Bearer granted":
		return false
	default:
		w.Header().Set("WWW-Authenticate", `Bearer realm="http://`+r.Host+`/token",service="test"`)
		w.WriteHeader(http.StatusUnauthorized)
	}
	return true
}

func TestCredentialsComeFromDockersConfig(t *testing.T) {
	for scheme, demand := range map[string]func(http.ResponseWriter, *http.Request, string) bool{
		"password": demandPassword, "token": demandToken,
	} {
		t.Run(scheme, func(t *testing.T) {
			r := newRegistry(t)
			name := r.tag("1", r.addImage(layered(tarOf(file("a", "1")))))
			r.setIntercept(demand)
			logIn(t, "registry.example.com", "right")
			require.ErrorContains(t, failPull(t, newStore(t), name), "docker login "+r.host)
			logIn(t, r.host, "wrong")
			require.ErrorContains(t, failPull(t, newStore(t), name), "access denied")
			dockerConfig(t, "{")
			require.ErrorContains(t, failPull(t, newStore(t), name), "credential config")
			logIn(t, r.host, "right")
			mustPull(t, newStore(t), name)

			helper := writeFolder(t, map[string][]byte{
				"docker-credential-test": []byte("#!/bin/sh\necho '{\"Username\":\"user\",\"Secret\":\"right\"}'\n"),
			})
			require.NoError(t, os.Chmod(filepath.Join(helper, "docker-credential-test"), 0o755))
			t.Setenv("PATH", helper)
			dockerConfig(t, fmt.Sprintf(`{"credHelpers":{%q:"test"}}`, r.host))
			mustPull(t, newStore(t), name)
		})
	}
}

func TestARedirectIsFollowedWithoutTheCredentials(t *testing.T) {
	r, storage := newRegistry(t), newRegistry(t)
	name, layer := r.serveBig()
	storage.serveBig()
	storage.setIntercept(func(_ http.ResponseWriter, req *http.Request, _ string) bool {
		assert.Empty(t, req.Header.Get("Authorization"))
		return false
	})
	r.setIntercept(func(w http.ResponseWriter, req *http.Request, id string) bool {
		if id == layer && loggedIn(req) {
			http.Redirect(w, req, "http://"+storage.host+"/"+layer, http.StatusTemporaryRedirect)
			return true
		}
		return demandPassword(w, req, id)
	})
	logIn(t, r.host, "right")
	mustPull(t, newStore(t), name)
	require.Equal(t, 1, storage.count(layer))
}

func TestAnUntrustedCertificateIsRefused(t *testing.T) {
	r := newRegistry(t)
	r.serveBig()
	server := httptest.NewUnstartedServer(r)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	require.ErrorContains(t, failPull(t, newStore(t), server.Listener.Addr().String()+"/app:big"), "certificate")
}

// answerAll stands for the network, so that no packet is sent.
type answerAll struct{}

func (answerAll) RoundTrip(*http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
}

func TestPlainHTTPIsOnlyForLoopback(t *testing.T) {
	for _, c := range []struct {
		registry, url string
		want          error
	}{
		{"localhost:5000", "http://localhost:5000/v2/", nil},
		{"[::1]:5000", "http://[::1]:5000/v2/", nil},
		{"registry.example.com", "https://storage.example.com/blob", nil},
		{"registry.example.com", "http://registry.example.com/v2/", errPlainHTTP},
		{"registry.example.com", "http://127.0.0.1/", errPlainHTTP},
		{"localhost.example.com", "http://localhost.example.com/v2/", errPlainHTTP},
		{"127.0.0.1:5000", "http://storage.example.com/blob", errPlainHTTP},
		{"192.0.2.1", "http://192.0.2.1/v2/", errPlainHTTP},
	} {
		g := &guard{next: answerAll{}, loopback: isLoopback(c.registry), stall: time.Minute}
		resp, err := g.RoundTrip(must(http.NewRequestWithContext(t.Context(), http.MethodGet, c.url, nil)))
		require.ErrorIs(t, err, c.want, c.url)
		if err == nil {
			resp.Body.Close()
		}
	}
}

func TestABusyRegistryIsAskedAgain(t *testing.T) {
	for _, id := range []string{"v2", "big"} {
		r := newRegistry(t)
		name, _ := r.serveBig()
		r.setIntercept(func(w http.ResponseWriter, _ *http.Request, got string) bool {
			busy := got == id && r.count(id) <= 2
			if busy {
				w.WriteHeader([]int{http.StatusServiceUnavailable, http.StatusTooManyRequests}[r.count(id)-1])
			}
			return busy
		})
		mustPull(t, newStore(t), name)
	}
}

func TestARegistrysWordsAreMadeSafeToPrint(t *testing.T) {
	r := newRegistry(t)
	r.handle("1", func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "\x1b[2Jsorry\n"+strings.Repeat("x", 1<<15), http.StatusInternalServerError)
	})
	message := failPull(t, newStore(t), r.host+"/app:1").Error()
	require.Contains(t, message, "sorry")
	require.False(t, strings.ContainsAny(message, "\x1b\n"))
	require.Less(t, len(message), 4096)
	require.Equal(t, 1+maxRetries, r.count("1"))
}

func TestAnEndlessReplyIsCutOff(t *testing.T) {
	r := newRegistry(t)
	name, _ := r.serveBig()
	endless := func(w http.ResponseWriter, _ *http.Request) {
		for err := error(nil); err == nil; {
			_, err = w.Write(bigLayer)
		}
	}
	r.handle("big", endless)
	require.ErrorIs(t, failPull(t, newStore(t), name), ErrLimit)
	// The body of the first reply means nothing, so the pull goes on.
	r.handle("v2", endless)
	mustPull(t, newStore(t), name)
}

func TestABrokenDownloadResumes(t *testing.T) {
	for _, ranges := range []bool{true, false} {
		r, s := newRegistry(t), newStore(t)
		name, layer := r.serveBig()
		data := r.blobs[layer]
		// Each try gets a tenth further, so there are more breaks than maxRetries.
		r.handle(layer, func(w http.ResponseWriter, req *http.Request) {
			from, to := 0, min(r.count(layer)*(len(data)/10+1), len(data))
			if _, err := fmt.Sscanf(req.Header.Get("Range"), "bytes=%d-", &from); err == nil && ranges {
				w.WriteHeader(http.StatusPartialContent)
			} else {
				from = 0
			}
			_, _ = w.Write(data[from:to])
			if to < len(data) {
				_ = http.NewResponseController(w).Flush()
				panic(http.ErrAbortHandler)
			}
		})
		mustPull(t, s, name)
		require.Equal(t, 10, r.count(layer))
		require.Equal(t, noise(1<<20), contents(t, s, name)["big"])
	}
}

func TestASilentRegistryIsGivenUp(t *testing.T) {
	r, s := newRegistry(t), newStore(t)
	name, layer := r.serveBig()
	r.sendHalf(layer, nil)
	s.stallTimeout = 50 * time.Millisecond
	require.ErrorIs(t, failPull(t, s, name), errStalled)
}

func TestACancelledPullStoresNothing(t *testing.T) {
	r, s := newRegistry(t), newStore(t)
	name, layer := r.serveBig()
	r.sendHalf(layer, nil)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err := s.Pull(ctx, name, func(p Progress) {
		if p.Done > p.Total/4 {
			cancel()
		}
	})
	require.ErrorIs(t, err, context.Canceled)
	requireHolds(t, s, 0, 0)
}

func TestAKilledPullIsReclaimed(t *testing.T) {
	if dir, name, ok := strings.Cut(os.Getenv("PULL_INTO"), "\n"); ok {
		_, err := openStore(t, dir).Pull(t.Context(), name, func(p Progress) {
			if p.Done > p.Total/4 {
				fmt.Println("under way")
			}
		})
		t.Fatal("the pull ended:", err)
	}
	for _, reopen := range []bool{true, false} {
		r, s := newRegistry(t), newStore(t)
		name, layer := r.serveBig()
		r.sendHalf(layer, nil)
		child := exec.CommandContext(t.Context(), must(os.Executable()), "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), "PULL_INTO="+s.dir+"\n"+name, "TMPDIR="+t.TempDir())
		out := bufio.NewReader(must(child.StdoutPipe()))
		require.NoError(t, child.Start())
		require.Equal(t, "under way\n", must(out.ReadString('\n')))

		openStore(t, s.dir)
		require.Len(t, must(filepath.Glob(s.dir+"/tmp/*/disk")), 1, "a live pull's work is left alone")
		require.NoError(t, child.Process.Kill())
		require.Error(t, child.Wait())
		require.Empty(t, must(s.List()))
		if reopen {
			requireHolds(t, openStore(t, s.dir), 0, 0)
		}
		r.setIntercept(nil)
		mustPull(t, s, name)
		require.Equal(t, noise(1<<20), contents(t, s, name)["big"])
		requireHolds(t, s, 1, 1)
	}
}

func TestParallelPullsDownloadOnce(t *testing.T) {
	const pulls = 6
	r, s := newRegistry(t), newStore(t)
	name, layer := r.serveBig()
	release, waiting := make(chan struct{}), make(chan struct{}, pulls)
	r.sendHalf(layer, release)
	var group sync.WaitGroup
	for range pulls {
		own := openStore(t, s.dir)
		group.Go(func() {
			_, err := own.Pull(t.Context(), name, func(p Progress) {
				if p.Waiting {
					waiting <- struct{}{}
				}
			})
			assert.NoError(t, err)
		})
	}
	for range pulls - 1 {
		<-waiting
	}
	close(release)
	group.Wait()
	require.Equal(t, 1, r.count(layer))
	require.Equal(t, noise(1<<20), contents(t, s, name)["big"])
	requireHolds(t, s, 1, 1)
}

func TestAWaitingPullTakesOverFromACancelledOne(t *testing.T) {
	r, s := newRegistry(t), newStore(t)
	name, layer := r.serveBig()
	r.sendHalf(layer, nil)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	started, first := make(chan struct{}), make(chan error)
	start := sync.OnceFunc(func() { close(started) })
	go func() {
		_, err := s.Pull(ctx, name, func(Progress) { start() })
		first <- err
	}()
	<-started
	_, err := s.Pull(t.Context(), name, func(p Progress) {
		if p.Waiting {
			cancel()
			r.setIntercept(nil)
		}
	})
	require.NoError(t, err)
	require.ErrorIs(t, <-first, context.Canceled)
	requireHolds(t, s, 1, 1)
}
