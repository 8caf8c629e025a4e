//go:build host

package tests

import (
	"net/http"
	"net/http/cgi"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
)

// serveGit serves a repository to those who know password, with the Debian root's git.
func (l *lab) serveGit(password string) {
	root := fixture("debian")
	require.NoError(l.t, unix.Mount("/dev", root+"/dev", "", unix.MS_BIND|unix.MS_REC, ""))
	require.NoError(l.t, unix.Mount("tmpfs", root+"/mnt", "tmpfs", 0, ""))
	fill := exec.Command("chroot", root, "/bin/sh", "-c", "git init -q --bare --template= -b main /mnt/repo.git && git -C /mnt/repo.git fast-import --quiet")
	fill.Stdin = strings.NewReader("commit refs/heads/main\ncommitter test <test@example.com> 0 +0000\ndata 0\nM 644 inline README\ndata 7\ncloned\n")
	out, err := fill.CombinedOutput()
	require.NoError(l.t, err, "%s", out)
	git := &cgi.Handler{
		Path: fill.Path, Args: []string{root, "/usr/lib/git-core/git-http-backend"},
		Env: []string{"PATH=/usr/bin", "GIT_PROJECT_ROOT=/mnt", "GIT_HTTP_EXPORT_ALL=1"},
	}
	l.HandleFunc("git.example.com/", func(w http.ResponseWriter, r *http.Request) {
		if _, given, _ := r.BasicAuth(); given != password {
			w.Header().Set("WWW-Authenticate", `Basic realm="git"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		git.ServeHTTP(w, r)
	})
}

// Go's client is in TestNetworkCommandLine, since the default root's wget is one.
func TestNetworkClientsWorkWithNoSetUp(t *testing.T) {
	inLab(t, func(l *lab) {
		token := bulkhead.Secret{Name: "TOKEN", Value: "the git password", Hosts: []string{"git.example.com"}}
		l.serveGit(token.Value)
		l.serveWheel("demo", map[string]string{"demo.py": "installed\n"})
		spec := debian()
		spec.Dir, spec.Env = "/work", []string{"TOKEN=an image's default"}
		box := l.create(open(t, l.config()), spec, labPolicy(t, `
			allow *.example.com methods=GET internal
			allow git.example.com/repo.git/git-upload-pack methods=POST internal`, token))

		const hello = "hello from www.example.com"
		for _, c := range []struct{ name, script, want string }{
			{"curl", `curl -sS -w '%{http_version}' https://www.example.com`, hello + "\n2"},
			{"git", `git clone -q --template= "https://x:$TOKEN@git.example.com/repo.git" && cat repo/README`, "cloned"},
			{"pip", `pip install -q --disable-pip-version-check --no-compile -t . -i https://pypi.example.com/simple demo && cat demo.py`, "installed"},
			// Python 3.13 turns the strict flag on by default.
			{"python", `python3 -c 'import ssl, http.client
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
c = http.client.HTTPSConnection("www.example.com", context=context)
c.request("GET", "/")
print(c.getresponse().read().decode(), end="")'`, hello},
			{"node", `node -e 'require("https").get("https://www.example.com", r => r.pipe(process.stdout))'`, hello},
		} {
			t.Run(c.name, func(t *testing.T) { assert.Equal(t, c.want, sh(t, box, c.script)) })
		}
		assert.Empty(t, box.Denials())
	})
}
