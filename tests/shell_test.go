//go:build host

package tests

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

func readOneLiners(t *testing.T) (runner string, lines []string) {
	script, err := os.ReadFile("testdata/shell/run.sh")
	require.NoError(t, err)
	table, err := os.ReadFile("testdata/shell/one-liners.txt")
	require.NoError(t, err)
	return string(script), slices.DeleteFunc(strings.Split(string(table), "\n"), func(line string) bool {
		return line == "" || line[0] == '#'
	})
}

// runWithGNU runs bash in the Debian root. That is on the host, where programs start
// much sooner than in a guest of an emulated one.
func runWithGNU(t *testing.T, args ...string) string {
	const enter = `cd "$0"; mount -t tmpfs none tmp; mount --rbind /dev dev; mount -t proc none proc; exec chroot . bash "$@"`
	cmd := exec.CommandContext(t.Context(), "unshare", append([]string{"--mount", "sh", "-ec", enter, fixture("debian")}, args...)...)
	cmd.Env = []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin"}
	got := finish(t, cmd)
	require.Zero(t, got.status, got.stderr)
	return got.stdout
}

func TestDefaultRootRunsOneLinersAsGNUDoes(t *testing.T) {
	runner, lines := readOneLiners(t)
	require.GreaterOrEqual(t, len(lines), 60)
	args := append([]string{"-c", runner, "sh"}, lines...)

	want := strings.Split(runWithGNU(t, args...), "\x00")
	require.Len(t, want, 2*len(lines)+1)
	box := create(t, open(t, bulkhead.Config{}), bulkhead.Spec{})
	got := strings.Split(output(t, box, "sh", args...), "\x00")
	require.Len(t, got, len(want))

	for i, line := range lines {
		text, status := want[2*i], want[2*i+1]
		assert.True(t, text != "" && status == "0", "under GNU, %s\ngives %q and status %s", line, text, status)
		assert.Equal(t, []string{text, status}, got[2*i:2*i+2], line)
	}
}

func TestDefaultRootHasTheFirstReleasesCommands(t *testing.T) {
	const names = `[ base64 basename cat chmod chown chroot cmp comm cp cut date dd df dirname dmesg du echo env false find
		free grep gzip head hexdump hostname id ip kill ln ls md5sum mkdir mkfifo mknod mktemp mount mv netcat nohup nproc
		pidof printenv printf ps pwd readlink realpath rm rmdir seq sh sha256sum shasum sleep sort strings stty sync tail tar
		tee test timeout touch tr true truncate tty umount uname uniq unshare uptime wc wget which whoami xargs yes`
	box := create(t, open(t, bulkhead.Config{}), bulkhead.Spec{})
	const missing = `for name; do test -x "/bin/$name" || echo "$name"; done`
	assert.Empty(t, output(t, box, "sh", append([]string{"-c", missing, "sh"}, strings.Fields(names)...)...))
}

func TestDefaultRootVerifiesCertificates(t *testing.T) {
	inLab(t, func(l *lab) {
		box := l.create(open(t, l.config()), bulkhead.Spec{}, labPolicy(t, "allow api.example.com internal"))
		const url = "https://api.example.com/"

		// Each of these would choose BusyBox's own wget, if it had one.
		const distrust = "export SSL_CERT_FILE=/dev/null SSL_CERT_DIR=/none; "
		for _, way := range []string{"wget -qO- ", "env wget ", "echo -q | xargs wget "} {
			assert.Contains(t, labFailure(t, box, distrust+way+url), "unknown authority", way)
		}
		for _, applet := range []string{"wget", "wge/", "ssl_client"} {
			assert.Contains(t, labFailure(t, box, "busybox "+applet+" "+url), "applet not found")
		}
		assert.Contains(t, labFailure(t, box, "wget --no-check-certificate "+url), "usage: wget")
		_, hosts := l.seen()
		require.Empty(t, hosts)

		const page = "hello from api.example.com"
		assert.Equal(t, "before\n"+page, sh(t, box, "echo before >log; wget -qO- "+url+" >>log; cat log"))
		assert.Equal(t, page, sh(t, box, "wget "+url+" --quiet; cat index.html"))
	})
}
