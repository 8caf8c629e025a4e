//go:build emulate

package packaging

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func shell(t *testing.T, dir, script string, args ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), "bash", append([]string{"-euo", "pipefail", "-c", script, "bash"}, args...)...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	// A user's shell has none of what make and the scripts export.
	cmd.Env = slices.DeleteFunc(os.Environ(), regexp.MustCompile(`^(BULKHEAD_|MAKE|CMD=|CGO_ENABLED=|GOFLAGS=)`).MatchString)
	out, err := cmd.Output()
	require.NoError(t, err, "%s\n%s\n%s", script, out, &stderr)
	return string(out)
}

// fromManual returns the first line of a page that starts with prefix, less its comment.
func fromManual(t *testing.T, page, prefix string) string {
	text, err := os.ReadFile(filepath.Join("../..", page))
	require.NoError(t, err)
	line := regexp.MustCompile(`(?m)^` + regexp.QuoteMeta(prefix) + `[^#\n]*`).Find(text)
	require.NotNil(t, line, "%s has no %q", page, prefix)
	return string(line)
}

// All is built from a clone, which is gone before anything built from it runs.
func TestEmulatedEveryWayToInstallRunsASandbox(t *testing.T) {
	top := t.TempDir()
	clone := filepath.Join(top, "bulkhead")
	shell(t, "../..", `
		mkdir "$1/origin"
		git ls-files -z --cached --others --exclude-standard | tar --null --ignore-failed-read -T - -cf - | tar -C "$1/origin" -xf -
		cd "$1/origin"
		git init -q && git add -A
		git -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false commit -qm copy
		git clone -q "file://$1/origin" "$1/bulkhead"
		rm -rf "$1/origin"`, top)
	assert.Regexp(t, `^Linux \w+ 6\.`, shell(t, clone, fromManual(t, "README.md", "make run")), "a clone and the README's command")

	shell(t, clone, `make dist && mv out/dist/* ..`)
	shell(t, top, `
		mkdir embedder && cd embedder
		cp ../bulkhead/examples/embed/main.go .
		go mod init example.com/embedder
		`+fromManual(t, "docs/install.md", "go mod edit")+`
		CGO_ENABLED=0 go build -mod=mod -trimpath`)
	shell(t, top, `rm -rf bulkhead && mkdir moved && tar -C moved --strip-components=1 -xf bulkhead-*.tar.gz`)

	// The emulated host throws its writes away. An empty database spares dpkg from
	// reading this machine's.
	got := shell(t, top, `exec moved/bin/bulkhead-emulate --timeout 15m -- bash -euc "$1"`, `
		export BULKHEAD_GUEST_TIMEOUT=5m
		moved/bin/bulkhead run --memory 128M -- echo from the tarball
		rm -r moved
		mkdir -p /run/dpkg/{info,updates}
		dpkg --admindir /run/dpkg -i bulkhead_*.deb >&2
		dpkg --admindir /run/dpkg --verify bulkhead
		/usr/bin/bulkhead run --memory 128M -- echo from the package
		embedder/embedder
		dpkg --admindir /run/dpkg --purge bulkhead >&2
		test ! -e /usr/lib/bulkhead
		test -d "$BULKHEAD_STATE/templates"`)
	assert.Equal(t, "from the tarball\nfrom the package\nLinux\n42\n", got)

	shell(t, top, `dpkg-deb -x bulkhead_*.deb unpacked`)
	for file, want := range map[string]string{
		"lib/systemd/system/bulkhead.service":                          `(?m)^ExecStart=/usr/bin/bulkhead serve`,
		"share/bash-completion/completions/bulkhead":                   `complete .*bulkhead`,
		"share/zsh/vendor-completions/_bulkhead":                       `^#compdef bulkhead`,
		"share/fish/vendor_completions.d/bulkhead.fish":                `complete -c bulkhead`,
		"share/doc/bulkhead/copyright":                                 `(?s)General Public License.*Linux version 6\..*Source: +linux.*SHA-256: +[0-9a-f]{64}.*BusyBox v1\..*Source: +the package busybox-static .*built from busybox 1:.*SHA-256: +[0-9a-f]{64}`,
		"share/doc/bulkhead/licenses/busybox/COPYING":                  `Version 2, June 1991`,
		"share/doc/bulkhead/licenses/linux/COPYING":                    `Version 2, June 1991`,
		"share/doc/bulkhead/licenses/github.com/u-root/u-root/LICENSE": `Redistribution`,
	} {
		text, err := os.ReadFile(filepath.Join(top, "unpacked/usr", file))
		require.NoError(t, err)
		assert.Regexp(t, want, string(text), file)
	}
}
