//go:build emulate

package emulate

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// Each start of a host takes seconds, so a test checks several things in one.

var program string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "emulate")
	if err == nil {
		program = filepath.Join(dir, "bulkhead-emulate")
		build := exec.Command("go", "build", "-buildvcs=false", "-o", program, "../cmd/bulkhead-emulate")
		build.Env, build.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
		err = build.Run()
	}
	if err == nil {
		// The notice of a first download would land in some test's standard error.
		var cache string
		if cache, err = cacheDir(); err == nil {
			_, err = cachedKernel(context.Background(), cache, "", os.Stderr)
		}
	}
	status := 1
	if err == nil {
		status = m.Run()
	} else {
		fmt.Fprintln(os.Stderr, err)
	}
	os.RemoveAll(dir)
	os.Exit(status)
}

type host struct {
	*exec.Cmd
	t              *testing.T
	stdout, stderr bytes.Buffer
}

func newHost(t *testing.T, args ...string) *host {
	ctx, cancel := context.WithTimeout(t.Context(), bootPatience)
	t.Cleanup(cancel)
	h := &host{Cmd: exec.CommandContext(ctx, program, args...), t: t}
	h.Stdout, h.Stderr = &h.stdout, &h.stderr
	return h
}

// watch starts the host, and returns its output as it comes.
func (h *host) watch() io.ReadCloser {
	h.Stdout = nil
	out, err := h.StdoutPipe()
	require.NoError(h.t, err)
	require.NoError(h.t, h.Start())
	return out
}

// finish runs the host to its end, and checks the status.
func (h *host) finish(status int) {
	h.t.Helper()
	if h.Process == nil {
		require.NoError(h.t, h.Start())
	}
	_ = h.Wait()
	require.Equal(h.t, status, h.ProcessState.ExitCode(), "%.2000s", h.stderr.String())
}

// expect reads up to the end of text.
func expect(t *testing.T, r io.Reader, text string) {
	t.Helper()
	var seen []byte
	for b := make([]byte, 1); !bytes.HasSuffix(seen, []byte(text)); seen = append(seen, b[0]) {
		_, err := io.ReadFull(r, b)
		require.NoError(t, err, "waiting for %q after %q", text, seen)
	}
}

func TestEmulatedStreamsAreExactAndSeparate(t *testing.T) {
	data := randomBytes(8 << 20)
	h := newHost(t, "--", "sh", "-c", "printf out; printf error >&2; tee /dev/stderr; sleep 9999 & exit 42")
	h.Stdin = bytes.NewReader(data)
	h.finish(42)
	assert.True(t, bytes.Equal(append([]byte("out"), data...), h.stdout.Bytes()))
	assert.True(t, bytes.Equal(append([]byte("error"), data...), h.stderr.Bytes()))
}

func TestEmulatedHostHasWhatSandboxesNeed(t *testing.T) {
	h := newHost(t, "--", "sh", "-ec", `
		test -c /dev/kvm; test -c /dev/net/tun; modprobe nf_tables; unshare --user --net true
		losetup --find >/dev/null
		for name in cpu memory pids; do grep -qw $name /sys/fs/cgroup/cgroup.controllers; done
		ls /sys/class/net; id -u; pwd -P
		printf '%s|' "$@" "$WORD" "$BULKHEAD_EMULATED" "${BULKHEAD_CLOCK-none}"`,
		"sh", "", "a 'b'\n$c\xff")
	h.Env = append(os.Environ(), "WORD=x=\"y\"", "PATH=/usr/sbin:/usr/bin:/sbin:/bin")
	var err error
	h.Dir, err = filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	h.finish(0)
	assert.Equal(t, "lo\n0\n"+h.Dir+"\n|a 'b'\n$c\xff|x=\"y\"|1|none|", h.stdout.String())
	assert.Empty(t, h.stderr.String())
}

func TestEmulatedWritesLastOnlyInSharesAndOnTheStateDisk(t *testing.T) {
	dir := t.TempDir()
	share, disk := filepath.Join(dir, "a b,readonly=on"), filepath.Join(dir, "disk,1")
	require.NoError(t, os.Mkdir(share, 0o755))
	h := newHost(t, "--share", share, "--state-disk", disk, "--", "sh", "-ec",
		`echo shared >"$1/file"; echo lost >"$1/../file"; echo kept >/scratch/file; kill -9 $$`, "sh", share)
	h.finish(128 + 9)
	shared, err := os.ReadFile(filepath.Join(share, "file"))
	require.NoError(t, err)
	assert.Equal(t, "shared\n", string(shared))
	assert.NoFileExists(t, filepath.Join(dir, "file"))

	h = newHost(t, "--state-disk", disk, "--", "cat", "/scratch/file")
	h.finish(0)
	assert.Equal(t, "kept\n", h.stdout.String())
}

func TestEmulatedSignalsAndAClosedPipeReachTheCommand(t *testing.T) {
	h := newHost(t, "--", "sh", "-c", `
		for name in INT HUP QUIT; do trap "echo got $name" $name; done
		trap 'exec yes' TERM
		echo ready; while :; do :; done`)
	out := h.watch()
	expect(t, out, "ready\n")
	for _, sig := range []syscall.Signal{unix.SIGINT, unix.SIGHUP, unix.SIGQUIT} {
		require.NoError(t, h.Process.Signal(sig))
		expect(t, out, "got "+unix.SignalName(sig)[3:]+"\n")
	}
	require.NoError(t, h.Process.Signal(unix.SIGTERM))
	expect(t, out, "y\ny\n")
	out.Close()
	h.finish(128 + int(unix.SIGPIPE))
}

func TestEmulatedTerminal(t *testing.T) {
	master, slave, err := openPty()
	require.NoError(t, err)
	defer master.Close()
	defer slave.Close()
	require.NoError(t, master.SetDeadline(time.Now().Add(bootPatience)))
	resize := (&process{terminal: master}).resize
	resize(window{Rows: 31, Cols: 97})
	before, err := unix.IoctlGetTermios(int(slave.Fd()), unix.TCGETS)
	require.NoError(t, err)

	h := newHost(t, "--", "sh", "-c", `stty size; test -t 2 || exit; read line; echo "[$line]"
		trap 'stty size' WINCH; echo ready; while :; do :; done`)
	h.Stdin, h.Stdout, h.Stderr = slave, slave, slave
	h.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	require.NoError(t, h.Start())
	expect(t, master, "31 97")
	_, err = master.WriteString("typed\r")
	require.NoError(t, err)
	expect(t, master, "[typed]\r\nready\r\n")
	resize(window{Rows: 40, Cols: 120})
	expect(t, master, "40 120\r\n")
	_, err = master.WriteString("\x03")
	require.NoError(t, err)
	h.finish(128 + int(unix.SIGINT))
	after, err := unix.IoctlGetTermios(int(slave.Fd()), unix.TCGETS)
	require.NoError(t, err)
	assert.Equal(t, before, after)
}

func TestEmulatedTimeout(t *testing.T) {
	// The first ends a host that is starting, and the second as a rule a command.
	for _, limit := range []string{"100ms", "10s"} {
		h := newHost(t, "--timeout", limit, "--", "sh", "-c", "trap '' TERM; sleep 9999")
		h.finish(StatusTimeout)
		assert.Equal(t, "bulkhead-emulate: timed out after "+limit+"\n", h.stderr.String())
	}
}

func TestEmulatedCommandThatCannotStart(t *testing.T) {
	for name, status := range map[string]int{"no-such-command": StatusNotFound, "/etc/passwd": StatusCannotRun} {
		h := newHost(t, "--", name)
		h.finish(status)
		assert.Contains(t, h.stderr.String(), name)
		assert.Empty(t, h.stdout.String())
	}
}

// The loop keeps the CPU busy, since an idle one follows real time.
func TestEmulatedInstructionClockStandsStillWithTheCPU(t *testing.T) {
	h := newHost(t, "--icount", "--", "sh", "-c", `read a rest </proc/uptime
		{ [ -e /dev/shm/go ] || echo "$BULKHEAD_CLOCK"; while [ ! -e /dev/shm/go ]; do :; done; } &
		read line; : >/dev/shm/go
		read b rest </proc/uptime; echo $((${b%.*} - ${a%.*}))`)
	in, err := h.StdinPipe()
	require.NoError(t, err)
	out := h.watch()
	expect(t, out, "instruction\n")
	// The time that passes here is the input: an ordinary clock would count it.
	const stopped = 5
	qemu := h.qemu()
	require.NoError(t, unix.PidfdSendSignal(qemu, unix.SIGSTOP, nil, 0))
	time.Sleep(stopped * time.Second)
	in.Close()
	require.NoError(t, unix.PidfdSendSignal(qemu, unix.SIGCONT, nil, 0))
	var counted int
	_, err = fmt.Fscan(out, &counted)
	require.NoError(t, err)
	assert.Less(t, counted, stopped)
	h.finish(0)
}

// qemu returns a pidfd for the host's only child.
func (h *host) qemu() int {
	var children []int
	statuses, _ := filepath.Glob("/proc/[0-9]*/status")
	for _, path := range statuses {
		if status, _ := os.ReadFile(path); strings.Contains(string(status), fmt.Sprintf("\nPPid:\t%d\n", h.Process.Pid)) {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			children = append(children, pid)
		}
	}
	require.Len(h.t, children, 1)
	fd, err := unix.PidfdOpen(children[0], 0)
	require.NoError(h.t, err)
	h.t.Cleanup(func() {
		_ = unix.PidfdSendSignal(fd, unix.SIGKILL, nil, 0)
		unix.Close(fd)
	})
	return fd
}

func TestEmulatedHostLeavesNothingWhenKilled(t *testing.T) {
	shared, err := cacheDir()
	require.NoError(t, err)
	home := t.TempDir()
	cache := filepath.Join(home, "bulkhead", "emulate")
	require.NoError(t, os.MkdirAll(cache, 0o755))
	require.NoError(t, os.Symlink(filepath.Join(shared, kernelLayout+"-default"), filepath.Join(cache, kernelLayout+"-default")))

	h := newHost(t, "--", "sh", "-c", "echo ready; sleep 9999")
	h.Dir, h.Env = home, append(os.Environ(), "XDG_CACHE_HOME="+home, "TMPDIR="+home, "HOME="+home)
	expect(t, h.watch(), "ready\n")
	ended := []unix.PollFd{{Fd: int32(h.qemu()), Events: unix.POLLIN}}
	require.NoError(t, h.Process.Kill())
	h.finish(-1)
	for err = unix.EINTR; err == unix.EINTR; { //nolint:errorlint // a bare errno
		_, err = unix.Poll(ended, int(time.Minute.Milliseconds()))
	}
	assert.NotZero(t, ended[0].Revents, "QEMU is still running")
	for _, dir := range []string{home, cache} {
		entries, err := os.ReadDir(dir)
		require.NoError(t, err)
		assert.Len(t, entries, 1)
	}
}

func TestEmulatedHostThatDiesShowsItsConsole(t *testing.T) {
	h := newHost(t, "--", "sh", "-c", "echo c >/proc/sysrq-trigger")
	h.finish(StatusFailed)
	assert.Regexp(t, "(?s)the emulated host died.*Kernel panic", h.stderr.String())
}
