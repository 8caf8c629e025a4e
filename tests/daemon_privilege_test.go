//go:build host

package tests

import (
	"archive/tar"
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/client"
)

const operators = 4242

// programsNamed returns the folders in /proc of the processes that run one of Bulkhead's programs.
func programsNamed(t *testing.T, pattern string) (processes []string) {
	all, err := filepath.Glob("/proc/[0-9]*")
	require.NoError(t, err)
	for _, process := range all {
		program, _ := os.Readlink(process + "/exe")
		if matched, _ := filepath.Match(pattern, filepath.Base(program)); matched {
			processes = append(processes, process)
		}
	}
	return processes
}

// isRoot reports whether any thread has root among its user IDs, or any capability.
func isRoot(t *testing.T, process string) bool {
	threads, err := filepath.Glob(process + "/task/*/status")
	require.NoError(t, err)
	return slices.ContainsFunc(threads, func(path string) bool {
		status, _ := os.ReadFile(path) // it may just have ended
		return !bytes.Contains(status, []byte("Name:\tkvm-")) && regexp.MustCompile(`Uid:.*\b0\b|CapPrm:\s0*[^0\n]`).Match(status)
	})
}

// socketKinds names the protocols of a process's sockets, in whatever namespace they are.
func socketKinds(t *testing.T, process string) (kinds []string) {
	links, err := filepath.Glob(process + "/fd/*")
	require.NoError(t, err)
	for _, link := range links {
		name := make([]byte, 32)
		if n, err := unix.Getxattr(link, "system.sockprotoname", name); err == nil {
			kinds = append(kinds, string(name[:n-1]))
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(kinds)))
}

func pidOf(t *testing.T, process string) int {
	pid, err := strconv.Atoi(filepath.Base(process))
	require.NoError(t, err)
	return pid
}

func TestDaemonLeavesOnlyItsHelperAsRoot(t *testing.T) {
	inLab(t, func(l *lab) {
		d := serve(t, "--spares=1", "--socket-group", fmt.Sprint(operators), "--allow", "*.example.com:* internal")
		c := d.as(d.cli("key", "create", "team"))
		rules := labPolicy(t, "allow good.example.com:80,81 internal")
		id := servedCreate(t, c, client.Spec{Policy: &rules})
		fetch := client.Command{Args: []string{"wget", "-O", "/dev/null", "http://good.example.com/"}}
		require.NoError(t, c.Run(t.Context(), id, fetch))
		front := fmt.Sprint("/proc/", d.process.Process.Pid)
		child := func(program string) string {
			helper := programsNamed(t, "bulkhead-helper")
			helper = slices.DeleteFunc(helper, func(p string) bool { return !isChild(p, front) })
			require.Len(t, helper, 1)
			if program == "bulkhead-helper" {
				return helper[0]
			}
			return strings.Join(slices.DeleteFunc(programsNamed(t, program), func(p string) bool { return !isChild(p, helper[0]) }), " ")
		}
		helper := child("bulkhead-helper")

		t.Run("no root process holds a TCP or UDP socket", func(t *testing.T) {
			assert.Regexp(t, "TCP", socketKinds(t, front))
			assert.Subset(t, socketKinds(t, child("bulkhead-gateway")), []string{"TCP", "UDP"})
			for _, process := range append(strings.Fields(child("bulkhead-*")), front) {
				assert.False(t, isRoot(t, process), process)
			}
			require.True(t, isRoot(t, helper))
			assert.Subset(t, []string{"NETLINK", "UNIX", "UNIX-STREAM"}, socketKinds(t, helper))
		})
		t.Run("a server that babbles does not end the gateway", func(t *testing.T) {
			before, hungUp := child("bulkhead-gateway"), make(chan struct{})
			labServe(l.listen("81"), func(conn net.Conn) {
				defer close(hungUp)
				_, _ = http.ReadRequest(bufio.NewReader(conn))
				_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n."+strings.Repeat("\x00", 3000))
				_, _ = io.Copy(io.Discard, conn)
			})
			servedOutput(t, c, id, "wget", "-O", "/dev/null", "http://good.example.com:81/")
			<-hungUp
			require.NoError(t, c.Run(t.Context(), id, fetch))
			assert.Equal(t, before, child("bulkhead-gateway"))
		})
		t.Run("a gateway that dies is started again", func(t *testing.T) {
			dead := child("bulkhead-gateway")
			require.NoError(t, syscall.Kill(pidOf(t, dead), syscall.SIGKILL))
			assert.Contains(t, (<-d.complaints).Msg, "the gateway has ended")
			awaitHost(t, func() bool { return c.Run(t.Context(), id, fetch) == nil })
			assert.NotEqual(t, dead, child("bulkhead-gateway"))
		})
		t.Run("only the named group can use the socket", func(t *testing.T) {
			as := func(groups ...uint32) result {
				cmd := d.command("exec", id, "echo", "in")
				// The program may lie in a folder that is closed to that user.
				program, err := os.Open(cmd.Path)
				require.NoError(t, err)
				defer program.Close()
				cmd.Path, cmd.ExtraFiles = "/proc/self/fd/3", []*os.File{program}
				cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 1000, Gid: 1000, Groups: groups}}
				return finish(t, cmd)
			}
			assert.Equal(t, result{stdout: "in\n"}, as(operators))
			assert.Contains(t, as().stderr, "permission denied")
			entries, err := os.ReadDir(d.state)
			require.NoError(t, err)
			for _, entry := range entries {
				info, err := entry.Info()
				require.NoError(t, err)
				assert.True(t, info.Mode()&0o007 == 0 || entry.Name() == "user", "anyone can reach %s", entry.Name())
			}
		})
		t.Run("image and volume go to the daemon that is named", func(t *testing.T) {
			elsewhere := t.TempDir()
			remote := func(args ...string) string {
				return d.cli(append(args, "--state", elsewhere, "--daemon", d.state+"/bulkhead.sock")...)
			}
			root := t.TempDir()
			require.NoError(t, os.WriteFile(root+"/file", nil, 0o644))
			digest := remote("image", "import", root, "sent:1")
			remote("volume", "create", "--size=16M", "sent")
			assert.Contains(t, d.cli("image", "ls", "--json"), digest)
			assert.Contains(t, remote("volume", "ls"), "sent")
			// Root's own commands leave nothing in the folder that the daemon cannot use.
			d.cli("image", "import", root, "local:1")
			d.cli("volume", "create", "--size=16M", "local")
			remote("image", "rm", "sent:1", "local:1")
			remote("volume", "rm", "sent", "local")
			left, err := os.ReadDir(elsewhere)
			require.NoError(t, err)
			assert.Empty(t, left)
		})
		t.Run("without its helper the daemon ends, and its sandboxes go on", func(t *testing.T) {
			require.NoError(t, syscall.Kill(pidOf(t, helper), syscall.SIGKILL))
			require.EqualError(t, d.process.Wait(), "exit status 125")
			d.start()
			require.NoError(t, d.operator.Run(t.Context(), id, fetch))
		})
	})
}

func isChild(process, parent string) bool {
	status, _ := os.ReadFile(process + "/status") // it may just have ended
	return bytes.Contains(status, []byte("PPid:\t"+filepath.Base(parent)+"\n"))
}

func TestRootConvertsAnImageAsAnotherUser(t *testing.T) {
	cmd := command(t, "image", "import", "--state", t.TempDir(), "-", "piped:1")
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	cmd.Stderr = os.Stderr
	require.NoError(t, cmd.Start())
	archive := tar.NewWriter(stdin)
	require.NoError(t, archive.WriteHeader(&tar.Header{Name: "file", Mode: 0o644}))
	awaitHost(t, func() bool {
		converters := programsNamed(t, "bulkhead-image")
		return len(converters) == 1 && !isRoot(t, converters[0])
	})
	require.NoError(t, errors.Join(archive.Close(), stdin.Close()))
	require.NoError(t, cmd.Wait())
}
