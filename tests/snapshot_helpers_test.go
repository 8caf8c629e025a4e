//go:build host

package tests

import (
	"bufio"
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

// snapShell is the ID of a shell that stays in a guest, and so in its copies. Its
// variables stand for what a process has in memory.
type snapShell uint64

func snapStartShell(t *testing.T, box *bulkhead.Sandbox) snapShell {
	t.Helper()
	cmd := box.Command(t.Context(), "sh", "-c", `while read -r line; do eval "$line"; done`)
	cmd.KeepStdin = true
	process, err := cmd.Background()
	require.NoError(t, err)
	return snapShell(process.ID)
}

// ask has the shell in box run one line, and returns what that prints.
func (s snapShell) ask(t *testing.T, box *bulkhead.Sandbox, line string) string {
	t.Helper()
	process, mark := box.Process(uint64(s)), rand.Text()
	cmd := process.Attach(t.Context())
	pipe, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	defer func() { cmd.Detach(); _ = cmd.Wait() }()
	require.NoError(t, process.Input(t.Context(), fmt.Appendf(nil, "echo %s; { %s; } 2>&1; echo %[1]s\n", mark, line)))
	var lines []string
	marks := 0
	for scanner := bufio.NewScanner(pipe); marks < 2 && scanner.Scan(); {
		if scanner.Text() == mark {
			marks++
		} else if marks == 1 {
			lines = append(lines, scanner.Text())
		}
	}
	require.Equal(t, 2, marks, "the shell ended after %q; the sandbox's error is %v", lines, box.Err())
	return strings.Join(lines, "\n")
}

func snapFork(t *testing.T, box *bulkhead.Sandbox, n int, options ...bulkhead.ForkOptions) []*bulkhead.Sandbox {
	t.Helper()
	forks, err := box.Fork(t.Context(), n, options...)
	require.NoError(t, err)
	require.Len(t, forks, n)
	t.Cleanup(func() {
		for _, fork := range forks {
			require.NoError(t, fork.Close())
		}
	})
	return forks
}

// snapTake stores a snapshot for the length of the test, and returns its name.
func snapTake(t *testing.T, engine *bulkhead.Engine, box *bulkhead.Sandbox) string {
	t.Helper()
	info, err := box.Snapshot(t.Context(), bulkhead.SnapshotOptions{})
	require.NoError(t, err)
	t.Cleanup(func() { _ = engine.RemoveSnapshot(info.Name) })
	return info.Name
}

func snapWrite(t *testing.T, box *bulkhead.Sandbox, name, content string) {
	t.Helper()
	require.NoError(t, box.FS().WriteFile(name, strings.NewReader(content), 0o644))
}

func snapRead(t *testing.T, box *bulkhead.Sandbox, name string) string {
	t.Helper()
	data, err := box.FS().ReadFile(name)
	require.NoError(t, err)
	return strings.TrimSuffix(string(data), "\n")
}

// snapFromDisk is a line for the shell that makes the next reads reach the disk.
const snapFromDisk = "sync; echo 1 >/proc/sys/vm/drop_caches"

// snapAwait polls, for what gives no event.
func snapAwait(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(50 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "still waiting for %s", what)
	}
}

// snapHostMemory reads a size from a file under the /proc folder of box's VMM.
func snapHostMemory(t *testing.T, box *bulkhead.Sandbox, file, field string) int64 {
	t.Helper()
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", box.Info().PID, file))
	require.NoError(t, err)
	match := regexp.MustCompile(`(?m)^` + field + `:\s+(\d+) kB`).FindSubmatch(text)
	require.NotNil(t, match)
	kib, err := strconv.ParseInt(string(match[1]), 10, 64)
	require.NoError(t, err)
	return kib << 10
}

func snapList(t *testing.T, dir ...string) []string {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(append(dir, "*")...))
	require.NoError(t, err)
	return paths
}

// snapOwnState makes dir a state folder that has the default template already.
func snapOwnState(t *testing.T, dir string) string {
	t.Helper()
	shared := open(t, bulkhead.Config{})
	box := create(t, shared, bulkhead.Spec{})
	require.NoError(t, box.Close())
	// The one that was used last is the one that was just restored.
	var newest os.FileInfo
	for _, path := range snapList(t, sharedState(), "templates") {
		if info, err := os.Stat(path); err == nil && (newest == nil || info.ModTime().After(newest.ModTime())) {
			newest = info
		}
	}
	require.NoError(t, shared.Close())
	from, to := filepath.Join(sharedState(), "templates", newest.Name()), filepath.Join(dir, "templates", newest.Name())
	require.NoError(t, os.MkdirAll(to, 0o700))
	for _, path := range snapList(t, from) {
		if os.Link(path, filepath.Join(to, filepath.Base(path))) != nil {
			snapCopy(t, path, to)
		}
	}
	return dir
}

// snapCopy keeps holes, which take up most of a layer.
func snapCopy(t *testing.T, from, to string) {
	t.Helper()
	out, err := exec.Command("cp", "-R", "--sparse=auto", from, to).CombinedOutput()
	require.NoError(t, err, "%s", out)
}
