//go:build host

package gateway

import (
	"net/http"
	"net/http/cgi"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// enter runs its third argument in the Debian root, with $2 as /mnt.
const enter = `set -e
mount --rbind /dev "$1/dev"
mount -t proc proc "$1/proc"
mount -t tmpfs tmpfs "$1/tmp"
mount --bind "$2" "$1/mnt"
mount --bind "$2/resolv.conf" "$1/etc/resolv.conf"
exec chroot "$1" sh -ec "cd /tmp; $3"`

const makeContent = `
git init -q -b main source
echo 'cloned' >source/README
git -C source add README
git -C source -c user.name=test -c user.email=test@example.com commit -qm first
git clone -q --bare source /mnt/repo.git
mkdir -p /mnt/simple/demo demo-1.dist-info
echo 'print("installed")' >demo.py
printf 'Metadata-Version: 2.1\nName: demo\nVersion: 1\n' >demo-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >demo-1.dist-info/WHEEL
touch demo-1.dist-info/RECORD
python3 -m zipfile -c /mnt/simple/demo/demo-1-py3-none-any.whl demo.py demo-1.dist-info`

func TestHostRealClientsWorkWithNoSetUp(t *testing.T) {
	root := filepath.Join(os.Getenv("BULKHEAD_FIXTURES"), "debian")
	require.DirExists(t, root, "make host-test builds it, and sets BULKHEAD_FIXTURES")
	l, dir := newLab(t), t.TempDir()
	require.NoError(t, os.WriteFile(dir+"/ca.pem", l.Guest().CA, 0o644))
	require.NoError(t, os.WriteFile(dir+"/resolv.conf", []byte("nameserver "+l.Guest().Router.String()+"\n"), 0o644))
	rules := compile(t, "allow *.example.com methods=GET internal\nallow git.example.com/repo.git/git-upload-pack methods=POST internal",
		Secret{Name: "TOKEN", Value: value, Hosts: []string{"git.example.com"}})
	g := l.guest(Options{Rules: rules})
	env := append([]string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "HOME=/tmp"}, append(TrustEnv("/mnt/ca.pem"), rules.Env()...)...)
	run := func(t *testing.T, script string) string {
		cmd := exec.CommandContext(t.Context(), "unshare", "--mount", "sh", "-c", enter, "sh", root, dir, script)
		cmd.Env = env
		out, err := g.Run(cmd)
		require.NoError(t, err, "%s\n%s", out, g.denials())
		return out
	}
	run(t, makeContent)

	unshare, err := exec.LookPath("unshare")
	require.NoError(t, err)
	git := &cgi.Handler{
		Path: unshare, Args: []string{"--mount", "sh", "-c", enter, "sh", root, dir, "git http-backend"},
		Env: []string{env[0], "GIT_PROJECT_ROOT=/mnt", "GIT_HTTP_EXPORT_ALL=1"},
	}
	mux := http.NewServeMux()
	mux.HandleFunc("www.example.com/", greet)
	mux.Handle("pypi.example.com/", http.FileServer(http.Dir(dir)))
	mux.HandleFunc("git.example.com/", func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != value {
			w.Header().Set("WWW-Authenticate", `Basic realm="git"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		git.ServeHTTP(w, r)
	})
	l.serve(mux)

	const hello = "hello from www.example.com"
	for _, c := range []struct{ name, script, want string }{
		{"curl", `curl -sS -w ' %{http_version}' https://www.example.com`, hello + " 2"},
		{"curl denied", `curl -sS -d x https://www.example.com`, "add --allow 'www.example.com methods=POST internal'"},
		{"git", `git clone -q https://x:$TOKEN@git.example.com/repo.git; cat repo/README`, "cloned"},
		{"pip", `pip install -q --disable-pip-version-check --no-compile -t . -i https://pypi.example.com/simple demo; python3 demo.py`, "installed"},
		// Python 3.13 turns the strict flag on by default.
		{"python", `python3 -c 'import ssl, urllib.request as r
c = ssl.create_default_context()
c.verify_flags |= ssl.VERIFY_X509_STRICT
print(r.urlopen("https://www.example.com", context=c).read())'`, hello},
		{"node", `node -e 'require("https").get("https://www.example.com", r => r.pipe(process.stdout))'`, hello},
	} {
		t.Run(c.name, func(t *testing.T) { assert.Contains(t, run(t, c.script), c.want) })
	}
}
