//go:build host

package tests

import (
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/testkit/manual"
)

// mockRoot stands for every image, as mock:1.
const mockRoot = "/var/lib/mock"

// mockOutside gives the lab an empty default state folder with a mock image in it, and has the manual's
// names lead to its server, which is a registry too.
func (l *lab) mockOutside() {
	t := l.t
	dir := t.TempDir()
	require.NoError(t, os.Chmod(dir, 0o755))
	require.NoError(t, unix.Mount(dir, "/var/lib", "", unix.MS_BIND, ""))
	hosts := "127.0.0.1 localhost\n" + labPublic + " example.com api.example.com mirror.example.com registry.example.com cache.example.com s3.example.com bulkhead.example.com\n"
	require.NoError(t, os.WriteFile("/var/lib/hosts", []byte(hosts), 0o644))
	require.NoError(t, unix.Mount("/var/lib/hosts", "/etc/hosts", "", unix.MS_BIND, ""))
	require.NoError(t, os.WriteFile("/var/lib/ca.pem", l.ca, 0o644))
	t.Setenv("SSL_CERT_FILE", "/var/lib/ca.pem")
	t.Setenv("BULKHEAD_STATE", "")
	t.Setenv("BULKHEAD_GUEST_TIMEOUT", patience.String())
	l.servePublic()
	l.Handle("/v2/", registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	runScript(t, ".", fmt.Sprintf("testdata/manual/image.sh %q %[2]s; bulkhead image import %[2]s mock:1", fixture("debian/bin/busybox"), mockRoot))
}

func runScript(t *testing.T, dir, script string, env ...string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "bash", "-ec", script)
	// A daemon's jails may outlast the script, so this is no pipe.
	out, err := os.Create(filepath.Join(t.TempDir(), "output"))
	require.NoError(t, err)
	defer out.Close()
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr = dir, append(os.Environ(), env...), out, out
	err = cmd.Run()
	text, _ := os.ReadFile(out.Name())
	require.NoError(t, err, "%s", text[max(0, len(text)-3000):])
}

// The chart's tests run those of fleet.md.
func TestTheManualsCommandsRun(t *testing.T) {
	inLab(t, func(l *lab) {
		repository, err := filepath.Abs("..")
		require.NoError(t, err)
		l.mockOutside()
		runScript(t, ".", "for name in team/app:1.2 with-docker; do bulkhead image push mock:1 registry.example.com/$name; done")
		for _, path := range manual.Pages(t, repository) {
			page, blocks := strings.TrimSuffix(filepath.Base(path), ".md"), manual.Blocks(t, path, "sh")
			if len(blocks) == 0 || page == "fleet" {
				continue
			}
			script := `. "$REPOSITORY/tests/testdata/manual/mocks.sh"; set -x` + "\n"
			for i, block := range blocks {
				// The mock of a daemon's start waits for it, as a person would.
				script += fmt.Sprintf("before %s %d\n%s", page, i, strings.ReplaceAll(block, " &\n", "\n"))
			}
			t.Run(page, func(t *testing.T) { runScript(t, t.TempDir(), script, "REPOSITORY="+repository, "MOCK_ROOT="+mockRoot) })
		}
	})
}
