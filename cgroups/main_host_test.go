//go:build host

package cgroups

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// patience bounds waits that the kernel offers no event for.
const patience = 2 * time.Minute

// TestMain also plays the tests' other processes, as "play ROLE ARG...".
func TestMain(m *testing.M) {
	if len(os.Args) > 2 && os.Args[1] == "play" {
		if err := roles[os.Args[2]](os.Args[3:]); err != nil {
			fmt.Println(err)
			os.Exit(1)
		}
		os.Exit(0)
	}
	os.Exit(m.Run())
}

var roles = map[string]func(args []string) error{
	"echo":    func([]string) error { return echo() },
	"spin":    spin,
	"hog":     hog,
	"fill":    fill,
	"direct":  direct,
	"engine":  engine,
	"mounted": mounted,
	"service": service,
	"systemd": systemd,
}

func echo() error {
	_, err := io.Copy(os.Stdout, os.Stdin)
	return err
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func number(s string) int { return must(strconv.Atoi(s)) }

func role(args ...any) *exec.Cmd {
	cmd := exec.Command(must(os.Executable()), "play")
	for _, a := range args {
		cmd.Args = append(cmd.Args, fmt.Sprint(a))
	}
	return cmd
}

// inside makes cmd start in the cgroup open at dir.
func inside(dir *os.File, cmd *exec.Cmd) *exec.Cmd {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = new(syscall.SysProcAttr)
	}
	cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(dir.Fd())
	return cmd
}

type process struct {
	*exec.Cmd
	t   *testing.T
	in  io.WriteCloser
	out *bufio.Reader
}

func start(t *testing.T, dir *os.File, cmd *exec.Cmd) process {
	t.Helper()
	p := process{inside(dir, cmd), t, must(cmd.StdinPipe()), bufio.NewReader(must(cmd.StdoutPipe()))}
	cmd.Stderr = cmd.Stdout
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	return p
}

func (p process) line() string {
	p.t.Helper()
	line, err := p.out.ReadString('\n')
	require.NoError(p.t, err, line)
	return strings.TrimSuffix(line, "\n")
}

func (p process) answers() {
	p.t.Helper()
	must(io.WriteString(p.in, "ping\n"))
	require.Equal(p.t, "ping", p.line())
}

func (p process) cgroup() string {
	return strings.TrimPrefix(read(p.t, fmt.Sprintf("/proc/%d/cgroup", p.Process.Pid)), "0::")
}

func read(t *testing.T, name string) string {
	t.Helper()
	b, err := os.ReadFile(name)
	require.NoError(t, err)
	return strings.TrimSpace(string(b))
}

func write(t *testing.T, name, value string) {
	t.Helper()
	require.NoError(t, writeAt(unix.AT_FDCWD, name, value))
}

func openDir(t *testing.T, dir string) *os.File {
	require.NoError(t, os.MkdirAll(dir, 0o755))
	f := must(os.Open(dir))
	t.Cleanup(func() { _ = f.Close() })
	return f
}

// subtree makes a cgroup that has every controller, and removes it with all below.
func subtree(t *testing.T) *os.File {
	write(t, mountpoint+"/cgroup.subtree_control", "+cpu +memory +pids +io")
	dir := must(os.MkdirTemp(mountpoint, "test"))
	require.NoError(t, os.Chmod(dir, 0o755))
	top := must(openGroup(dir))
	t.Cleanup(func() {
		err := top.killAndWait()
		var all []string
		err = errors.Join(err, top.Close(), filepath.WalkDir(dir, func(name string, d fs.DirEntry, err error) error {
			if err == nil && d.IsDir() {
				all = append(all, name)
			}
			return err
		}))
		for _, name := range slices.Backward(all) {
			err = errors.Join(err, os.Remove(name))
		}
		require.NoError(t, err)
	})
	return top.File()
}

// spelt is a cgroup's name as Open takes it.
func spelt(dir *os.File) string { return strings.TrimPrefix(dir.Name(), mountpoint) }

func newParent(t *testing.T) *Parent {
	p, err := Open(spelt(subtree(t)))
	require.NoError(t, err)
	return p
}

func create(t *testing.T, p *Parent, name string, limits Limits) *Group {
	t.Helper()
	g, err := p.Create(name, limits)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, g.Remove()) })
	return g
}
