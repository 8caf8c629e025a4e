//go:build host

// The test binary is its own probe, so it has the settings that the VMM's table asks for.
//
//go:debug containermaxprocs=0
//go:debug updatemaxprocs=0
//go:debug decoratemappings=0
package jailer_test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/monitor/vmmfilter"
	"github.com/bulkhead-vm/bulkhead/jailer"
)

// What the tests' process has, and a jail must not inherit.
const (
	markVariable = "JAILER_TEST_MARK"
	extraGroup   = 4242
	keyName      = "jailer-test"
)

var (
	// self is a copy of the test binary that everyone can execute and only root can read.
	self string
	soak = os.Getenv("BULKHEAD_SOAK") != ""
)

// TestMain also plays the tests' other processes:
//
//	jailed ACTION ARG...   enters the jail as the VMM does, then acts
//	plain ACTION ARG...    just acts
func TestMain(m *testing.M) {
	jailer.RunHelper()
	if len(os.Args) > 2 && (os.Args[1] == "jailed" || os.Args[1] == "plain") {
		if err := play(os.Args[1] == "jailed", os.Args[2], os.Args[3:]); err != nil {
			fmt.Println(err)
			os.Exit(1)
		}
		os.Exit(0)
	}
	if os.Getenv(markVariable) == "" {
		must(0, restartWithMuchToInherit())
	}
	dir := must(os.MkdirTemp("/dev/shm", "jailer"))
	self = dir + "/probe"
	must(0, errors.Join(os.Chmod(dir, 0o755), os.WriteFile(self, must(os.ReadFile("/proc/self/exe")), 0o711)))
	code := m.Run()
	must(0, os.RemoveAll(dir))
	os.Exit(code)
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// restartWithMuchToInherit goes through exec so that every thread has it all.
func restartWithMuchToInherit() error {
	runtime.LockOSThread()
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	must(0, unix.Capget(&header, &sets[0]))
	sets[0].Inheritable = 1 << unix.CAP_SYS_ADMIN
	must(0, unix.Capset(&header, &sets[0]))
	must(0, unix.Prctl(unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_RAISE, unix.CAP_SYS_ADMIN, 0, 0))
	must(0, unix.Setgroups([]int{extraGroup}))
	must(unix.KeyctlInt(unix.KEYCTL_JOIN_SESSION_KEYRING, 0, 0, 0, 0))
	must(unix.AddKey("user", keyName, []byte("example"), unix.KEY_SPEC_SESSION_KEYRING))
	return unix.Exec("/proc/self/exe", os.Args, append(os.Environ(), markVariable+"=1"))
}

// earlyThread runs functions on a thread that is older than the filter.
var earlyThread = make(chan func())

func play(jailed bool, action string, args []string) error {
	if jailed {
		// The emulated host has one processor, and the runtime does less with one.
		runtime.GOMAXPROCS(4)
		go func() {
			runtime.LockOSThread()
			for f := range earlyThread {
				f()
			}
		}()
		earlyThread <- func() {}
		signal.Ignore(unix.SIGHUP, unix.SIGINT, unix.SIGTERM, unix.SIGPIPE)
		if err := jailer.Enter(vmmfilter.Rules()); err != nil {
			return err
		}
	}
	return actions[action](args)
}

// probe configures a jail, with a user of its own, that performs an action.
func probe(t *testing.T, args ...string) jailer.Config {
	id, err := jailer.AcquireID(jailer.IDRange{})
	require.NoError(t, err)
	t.Cleanup(func() { _ = id.Close() })
	return jailer.Config{Program: self, Args: append([]string{"jailed"}, args...), UID: id.Value(), GID: id.Value()}
}

func pipe(t *testing.T) (r, w *os.File) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = r.Close(), w.Close() })
	return r, w
}

// peer is the test's end of another process's standard streams.
type peer struct {
	t   *testing.T
	in  io.WriteCloser
	out *bufio.Reader
}

func (p peer) line() string {
	p.t.Helper()
	line, err := p.out.ReadString('\n')
	require.NoError(p.t, err, line)
	return strings.TrimSuffix(line, "\n")
}

// answers checks that a process in the action "echo" is alive.
func (p peer) answers() {
	p.t.Helper()
	_, err := io.WriteString(p.in, "ping\n")
	require.NoError(p.t, err)
	require.Equal(p.t, "ping", p.line())
}

type jail struct {
	*jailer.Process
	peer
}

func start(t *testing.T, c jailer.Config) jail { return startWith(t, c, jailer.Start) }

func startWith(t *testing.T, c jailer.Config, start func(jailer.Config) (*jailer.Process, error)) jail {
	t.Helper()
	stdin, in := pipe(t)
	out, stdout := pipe(t)
	c.Stdin, c.Stdout, c.Stderr = stdin, stdout, stdout
	p, err := start(c)
	require.NoError(t, errors.Join(err, stdin.Close(), stdout.Close()))
	t.Cleanup(func() {
		require.NoError(t, p.Kill())
		_, err := p.Wait()
		require.NoError(t, err)
	})
	return jail{p, peer{t, in, bufio.NewReader(out)}}
}

// finish ends the jail's input, and returns its exit and the rest of its output.
func (j jail) finish() (jailer.Exit, string) {
	j.t.Helper()
	require.NoError(j.t, j.in.Close())
	out, err := io.ReadAll(j.out)
	require.NoError(j.t, err)
	exit, err := j.Wait()
	require.NoError(j.t, err)
	return exit, string(out)
}

func (j jail) succeeds() string {
	j.t.Helper()
	exit, out := j.finish()
	require.Zero(j.t, exit, "%v: %s", exit, out)
	return out
}

// startPlain performs an action in no jail.
func startPlain(t *testing.T, as *syscall.Credential, args ...string) (*exec.Cmd, peer) {
	out, stdout := pipe(t)
	stdin, in := pipe(t)
	cmd := exec.Command(self, append([]string{"plain"}, args...)...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, stdout, stdout
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: as}
	require.NoError(t, errors.Join(cmd.Start(), stdin.Close(), stdout.Close()))
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	return cmd, peer{t, in, bufio.NewReader(out)}
}

func open(t *testing.T, name string) *os.File {
	f, err := os.Open(name)
	require.NoError(t, err)
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func read(t *testing.T, format string, args ...any) string {
	b, err := os.ReadFile(fmt.Sprintf(format, args...))
	require.NoError(t, err)
	return string(b)
}

// publicDir is a temporary folder in which any user can write.
func publicDir(t *testing.T) string {
	dir, err := os.MkdirTemp("/dev/shm", "jailer")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(dir)) })
	require.NoError(t, os.Chmod(dir, 0o777))
	return dir
}

func newCgroup(t *testing.T) *os.File {
	dir, err := os.MkdirTemp("/sys/fs/cgroup", "jailer-test")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.Remove(dir)) })
	return open(t, dir)
}
