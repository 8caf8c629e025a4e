//go:build host

package tests

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

// software has container engines, systemd, browsers and debuggers.
func software() bulkhead.Spec {
	return bulkhead.Spec{RootFS: fixture("software.img"), Memory: 1536 * mib}
}

// containerLab returns a guest that may reach www.example.com, and a registry with the image "app".
func containerLab(l *lab) *bulkhead.Sandbox {
	t := l.t
	images := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	l.Handle("registry.example.com/", images)
	local := httptest.NewServer(images)
	defer local.Close()
	pushImage(t, local.Listener.Addr().String(), "app")

	box := l.create(open(t, l.config()), software(), labPolicy(t, "allow www.example.com internal\nallow registry.example.com internal"))
	// Debian's wget reads no variable, so it shows what the container's own bundle holds.
	sh(t, box, `set -e; mkdir -p /project/files; cd /project
		cp --parents -L /usr/bin/wget $(ldd /usr/bin/wget | grep -o '/[^ ]*') files
		cat >Dockerfile <<-END
			FROM registry.example.com/app:test
			USER root
			ENTRYPOINT []
			COPY files /
			RUN /usr/bin/wget -qO /srv/app/index.html https://www.example.com
		END`)
	return box
}

// requireContained checks a container of the image "built" that engine runs.
func requireContained(t *testing.T, l *lab, box *bulkhead.Sandbox, engine string) {
	require.Equal(t, "hello from www.example.com\nhello from www.example.com\nfound\nno name\nno address", sh(t, box, engine+` run --rm built sh -c '
		cat index.html; /usr/bin/wget -qO- https://www.example.com; test -s $SSL_CERT_FILE && echo found
		busybox wget -qO- http://other.example.com || echo no name
		busybox wget -qO- http://`+labServer+` || echo no address'`))
	_, hosts := l.seen()
	assert.Equal(t, []string{"registry.example.com", "www.example.com"}, hosts)

	// The step that used the certificate left none in its layer.
	assert.Equal(t, "srv/app/index.html", sh(t, box, `set -e; `+engine+` image inspect -f '{{.GraphDriver.Data.UpperDir}}' built >/tmp/top
		cd $(cat /tmp/top); find * -type f -size +0`))
}

func TestDockerAndComposeWorkWithTheirDefaults(t *testing.T) {
	inLab(t, func(l *lab) {
		box := containerLab(l)
		defer func() {
			if t.Failed() {
				t.Log(sh(t, box, "grep -v level=info /tmp/dockerd.log | tail -n 40"))
			}
		}()
		// dockerd gives containerd 15 seconds, in which an emulated host may not even read it.
		sh(t, box, `containerd --version >/dev/null; cat /usr/bin/containerd >/dev/null
			dockerd >/tmp/dockerd.log 2>&1 &
			until grep -q 'API listen' /tmp/dockerd.log; do kill -0 $! || exit; sleep 2; done`)
		require.Equal(t, "overlay2 [WARNING: No swap limit support]", output(t, box, "docker", "info", "-f", "{{.Driver}} {{.Warnings}}"))
		sh(t, box, "docker build -t built /project")
		requireContained(t, l, box, "docker")

		sh(t, box, `set -e; cd /project; cat >compose.yaml <<-'END'
			services:
			  back:
			    image: built
			    command: [sh, -c, 'busybox httpd; i=0; while :; do echo $$((i += 1)) >next; busybox mv next count; busybox sleep 1; done']
			  front:
			    image: built
			    ports: ["8080:80"]
			    depends_on: [back]
			    command: [busybox, nc, -ll, -p, "80", -e, busybox, nc, back, "80"]
		END
			docker compose up -d`)
		count := func(box *bulkhead.Sandbox) (n int) {
			client := http.Client{Transport: &http.Transport{DialContext: box.DialContext, DisableKeepAlives: true}}
			if response, err := client.Get("http://127.0.0.1:8080/count"); err == nil {
				defer response.Body.Close()
				_, _ = fmt.Fscan(response.Body, &n)
			}
			return n
		}
		awaitHost(t, func() bool { return count(box) > 0 })

		// Only what is below the top cgroup is frozen.
		assert.Regexp(t, `^0::/docker/\w+$`, sh(t, box, `cat /proc/$(pgrep -of 'busybox httpd; ')/cgroup`))
		fork := snapFork(t, box, 1)[0]
		require.NoError(t, box.Pause(t.Context()))
		first := 0
		awaitHost(t, func() bool { first = count(fork); return first > 0 })
		awaitHost(t, func() bool { return count(fork) > first })
		assert.Equal(t, "hello from www.example.com", sh(t, fork, `docker exec project-back-1 sh -c 'test -s $SSL_CERT_FILE && /usr/bin/wget -qO- https://www.example.com'`))
		require.NoError(t, box.Resume(t.Context()))
	})
}

func TestPodmanWorksWithItsDefaults(t *testing.T) {
	inLab(t, func(l *lab) {
		box := containerLab(l)
		sh(t, box, "podman build -t built /project")
		requireContained(t, l, box, "podman")
		sh(t, box, "podman run -d -p 8080:80 built busybox httpd -f")
		awaitScript(t, box, "busybox wget -qO- http://127.0.0.1:8080 | grep hello")
	})
}
