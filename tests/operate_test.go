//go:build host

package tests

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/client"
)

// screen is a shell under tmux.
type screen struct {
	t      *testing.T
	socket string
}

func newScreen(t *testing.T, d *served, dir string) *screen {
	s := &screen{t, filepath.Join(d.state, "tmux")}
	s.tmux("-f", "/dev/null", "new-session", "-d", "-x", "200", "-y", "60", "-c", dir, "-e", "BULKHEAD_STATE="+d.state, "env", "PS1=host$?> ", "bash", "--norc")
	t.Cleanup(func() { s.tmux("kill-server") })
	s.shows(`host0>`)
	return s
}

func (s *screen) tmux(args ...string) string {
	out, err := exec.Command("tmux", append([]string{"-S", s.socket}, args...)...).CombinedOutput()
	require.NoError(s.t, err, "%s", out)
	return string(out)
}

func (s *screen) shows(pattern string) (text string) {
	s.t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(200 * time.Millisecond) {
		if text = strings.TrimSpace(s.tmux("capture-pane", "-p", "-J")); regexp.MustCompile("(?s)" + pattern).MatchString(text) {
			return text
		}
		require.True(s.t, time.Now().Before(deadline), "no %s in:\n%s", pattern, text)
	}
}

func (s *screen) press(keys ...string) { s.tmux(append([]string{"send-keys"}, keys...)...) }

// start types a line on a clear screen.
func (s *screen) start(line string) {
	s.press("C-l")
	s.shows(`^host\d+>$`)
	s.press(line, "Enter")
}

// run checks a line's output, and that it succeeds.
func (s *screen) run(line, pattern string) {
	s.t.Helper()
	s.start(line)
	_, text, _ := strings.Cut(s.shows(`\nhost\d+>$`), "\n")
	require.Regexp(s.t, "(?s)"+pattern+`.*host0>$`, text, line)
}

func TestSandboxesAreOperatedFromATerminal(t *testing.T) {
	d, dir := serve(t), t.TempDir()
	for name, content := range map[string]string{".gitignore": "*.log\r\n", "kept": "", "noise.log": "", ".env": "\uFEFF# a note\r\nGREETING=\"from a file\"\r\n"} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
	}
	s := newScreen(t, d, dir)
	raw := filepath.Join(t.TempDir(), "raw")
	s.tmux("pipe-pane", "cat >"+raw)
	s.run("bulkhead create --name web --label team=a --env-file .env --copy .:/src --gitignore --exclude '.*'", "^[a-z2-7]{20}\n")
	awaitTrue(t, "the copy's progress", func() bool {
		drawn, _ := os.ReadFile(raw)
		return strings.Contains(string(drawn), "copying: 1 files")
	})
	id := d.cli("ls", "-q", "--label=team=a")
	assert.Empty(t, d.cli("ls", "-q", "--label=team=b"))
	s.run("bulkhead ls --label team", "NAME\n"+id+" +running.* web\n")
	s.run("bulkhead exec -i "+id[:4]+" -- sh -c 'ls -A /src; echo $GREETING'", "^kept\nfrom a file\n")

	pid := d.cli("exec", "-d", "web", "--", "sh", "-c", "echo early; until [ -e /go ]; do sleep 0.2; done; echo late >&2; sleep 1000")
	s.run("bulkhead ps web", "PID.*\n"+pid+" +running.*echo early")
	s.start("bulkhead logs -f web")
	s.shows("\nearly$")
	d.cli("exec", "web", "--", "touch", "/go")
	s.shows("\nlate$")
	s.press("C-c")
	s.shows("host130>$")
	s.run("bulkhead logs --json web "+pid, `"stream":"stdout","text":"early\\n".*"stream":"stderr"`)
	s.run("bulkhead kill web "+pid+"; until bulkhead ps web | grep 137; do :; done", `exited \(137\)`)

	d.cli("exec", "-dit", "-e", "PS1=guest> ", "web", "--", "sh")
	s.start("bulkhead attach web")
	s.shows("guest>")
	s.press("mark=kept; stty size", "Enter")
	s.shows("\n60 200\nguest>")
	s.press("C-p", "C-q")
	s.shows("host0>$")
	s.start("bulkhead attach web")
	s.press("echo $mark; exit 7", "Enter")
	s.shows("kept\n.*host7>$")
	s.start("bulkhead exec -it -e 'PS1=inner$?> ' web -- sh")
	s.shows("inner0>")
	s.press("tty; exit", "Enter")
	s.shows("/dev/pts/.*host0>$")

	s.run("bulkhead inspect web; bulkhead stats web", "Name: +web\nState: +running.*Labels: +team=a.*Guest's memory: .*DEVICE")
	d.cli("exec", "web", "--", "sh", "-c", "echo '<0>on the console' >/dev/kmsg")
	s.run("bulkhead console web | tail -n 3", "on the console")
	s.run("bulkhead __complete logs w", "(^|\n)web\n") // its ID may start with w too

	// One crashes, one has its timeout, and one is removed.
	crashed, expired := d.cli("fork", "web"), d.cli("create", "--timeout=1s")
	require.Error(t, d.command("exec", crashed, "--", "sh", "-c", "echo c >/proc/sysrq-trigger").Run())
	s.run("bulkhead events "+expired+"; bulkhead inspect "+expired, "removed timeout\n.*removed when its timeout passed")
	s.run("bulkhead df", "KIND +COUNT +SIZE +RECLAIMABLE\n")
	s.start("bulkhead prune")
	assert.NotContains(t, s.shows(crashed+`.*\[y/N\]$`), id)
	s.press("n", "Enter")
	s.shows("host0>$")
	assert.Equal(t, "ended", servedState(t, d.operator, crashed))
	s.run("bulkhead rm "+crashed+" web; bulkhead inspect "+crashed+"; ! bulkhead exec web true", "Failure: .*panic.*web was not found: it was removed at .* by the operator")
}

func TestPruneTakesOnlyWhatIsUnusedAndUnnamed(t *testing.T) {
	d := serveAlone(t, "--template=base=,memory=64M")
	running, suspended := d.cli("create"), d.cli("create")
	unnamed, named := d.cli("create"), d.cli("create", "--name=named")
	d.cli("snapshot", "create", running, "saved")
	d.cli("suspend", suspended)
	for _, id := range []string{unnamed, named} {
		require.Error(t, d.command("exec", id, "--", "sh", "-c", "echo c >/proc/sysrq-trigger").Run())
		awaitTrue(t, "it ends", func() bool { return servedState(t, d.operator, id) == "ended" })
	}
	require.Contains(t, finish(t, d.command("prune")).stderr, "add --force")
	assert.Contains(t, d.cli("prune", "--force"), unnamed)
	assert.ElementsMatch(t, []string{running, suspended, named}, strings.Fields(d.cli("ls", "-q")))
	d.cli("resume", suspended)
	for _, id := range []string{running, suspended, d.cli("create", "--from=saved"), d.cli("create")} {
		d.cli("exec", id, "true")
	}
}

func BenchmarkCopyInSmallFiles(b *testing.B) {
	d := serve(b, "--template=base=,memory=512M")
	for _, n := range []int{2_000, 20_000} {
		dir := b.TempDir()
		for i := range n {
			folder := filepath.Join(dir, fmt.Sprint(i/100))
			require.NoError(b, os.MkdirAll(folder, 0o755))
			require.NoError(b, os.WriteFile(filepath.Join(folder, fmt.Sprint(i)), []byte("a few bytes"), 0o644))
		}
		require.NoError(b, os.WriteFile(dir+"/.gitignore", []byte("*.log\nbuild/\n"), 0o644))
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			for b.Loop() {
				b.StopTimer()
				box, err := d.operator.Create(b.Context(), client.Spec{})
				require.NoError(b, err)
				b.StartTimer()
				require.NoError(b, d.operator.CopyInWith(b.Context(), box.ID, dir, "/src", client.CopyOptions{Gitignore: true}))
			}
		})
	}
}
