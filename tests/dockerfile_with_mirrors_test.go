//go:build host

package tests

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/api"
)

const mirrorsDockerfile = `FROM %s
RUN rm -f /etc/apt/sources.list.d/* && echo 'deb [trusted=yes] https://apt.example.com/ /' >/etc/apt/sources.list && \
    apt-get update && apt-get install -y demo
ADD --checksum=sha256:%x https://files.example.com/tool /opt/
RUN echo $TOKEN >/opt/token && \
    pip install --no-compile --disable-pip-version-check --target /opt/site -i https://user:$TOKEN@pypi.example.com/simple demo
`

func TestADockerfileInstallsPackagesFromMirrors(t *testing.T) {
	inLab(t, func(l *lab) {
		const token, tool = "a-token-that-no-step-has", "from a URL\n"
		l.serveApt()
		l.serveWheel("demo", map[string]string{"demo.py": "from a wheel\n"})
		l.serveFile("files.example.com/tool", "text/plain", []byte(tool))
		l.Handle("files.example.com/absent", http.NotFoundHandler())

		// Other tests share the fixture's store, so this one builds in a copy.
		_, base := imagePulled(t, "debian")
		config := l.config()
		config.StateDir = t.TempDir()
		out, err := exec.CommandContext(t.Context(), "cp", "-rH", fixture("images"), config.StateDir).CombinedOutput()
		require.NoError(t, err, "%s", out)
		engine := open(t, config)

		policy := labPolicy(t, "allow apt.example.com internal\nallow pypi.example.com internal\nallow files.example.com internal",
			bulkhead.Secret{Name: "TOKEN", Value: token, Hosts: []string{"pypi.example.com"}})
		var warnings []string
		b := bulkhead.Build{
			Names: []string{"installed"}, Dockerfile: fmt.Appendf(nil, mirrorsDockerfile, base, sha256.Sum256([]byte(tool))), Policy: &policy,
			Progress: func(p bulkhead.BuildProgress) {
				t.Logf("%s %s%s %v", p.Kind, p.Text, p.Output, p.Took)
				if p.Kind == api.BuildWarning {
					warnings = append(warnings, p.Text)
				}
			},
		}
		_, err = engine.Build(t.Context(), b)
		require.NoError(t, err)
		_, password, _ := l.lastRequest().BasicAuth()
		assert.Equal(t, token, password)
		box := create(t, engine, bulkhead.Spec{Image: "installed", Cold: true})
		assert.Equal(t, "from apt\nfrom a URL\nfrom a wheel", sh(t, box, "cat /opt/demo /opt/tool /opt/site/demo.py"))
		assert.NotContains(t, sh(t, box, "cat /opt/token; env"), token)

		for _, line := range []string{
			"ADD https://other.example.com/tool /", "ADD https://files.example.com/absent /", "RUN --network=none busybox wget -q http://files.example.com/tool",
		} {
			b.Dockerfile = []byte("FROM installed\n" + line)
			_, err = engine.Build(t.Context(), b)
			assert.ErrorAs(t, err, new(*bulkhead.ExitError), line)
		}
		assert.Contains(t, strings.Join(warnings, "\n"), "denied: other.example.com")
		_, hosts := l.seen()
		assert.NotContains(t, hosts, "other.example.com")
	})
}
