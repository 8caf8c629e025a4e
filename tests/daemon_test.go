//go:build host

package tests

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
)

func TestDaemonCommands(t *testing.T) {
	d := serve(t)
	id := d.cli("create", "-e", "A=b", "-w", "/work", "--label", "team=red", "--allow", "example.com")
	list := func() (boxes []client.Sandbox) {
		require.NoError(t, json.Unmarshal([]byte(d.cli("ls", "--json")), &boxes))
		return boxes
	}

	t.Run("exec has the command's streams and status", func(t *testing.T) {
		cmd := d.command("exec", id, "-e", "C=d", "--", "sh", "-c", "cat; echo $A $C $PWD >&2; exit 7")
		cmd.Stdin = strings.NewReader("\x00\xff in")
		require.Equal(t, result{"\x00\xff in", "b d /work\n", 7}, finish(t, cmd))
		for status, args := range map[int][]string{
			124: {"--timeout=1s", id, "sleep", "1000"}, 125: {"absent", "true"}, 126: {id, "/etc/passwd"}, 127: {id, "/bin/bash"},
		} {
			require.Equal(t, status, finish(t, d.command(append([]string{"exec"}, args...)...)).status, args)
		}
	})
	t.Run("exec passes on a signal", func(t *testing.T) {
		cmd := d.command("exec", id, "cat")
		stdin, err := cmd.StdinPipe()
		require.NoError(t, err)
		stdout, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		_, err = io.WriteString(stdin, "x")
		require.NoError(t, err)
		_, err = stdout.Read(make([]byte, 1))
		require.NoError(t, err)
		require.NoError(t, cmd.Process.Signal(syscall.SIGTERM))
		require.EqualError(t, cmd.Wait(), "exit status 143")
	})
	t.Run("a copy fails as it does in the library", func(t *testing.T) {
		c, ctx, out := d.operator, t.Context(), t.TempDir()
		require.ErrorIs(t, c.CopyOut(ctx, id, "absent", out, client.CopyLimits{}), fs.ErrNotExist)
		require.ErrorIs(t, c.CopyOut(ctx, id, "/etc", out, client.CopyLimits{Entries: 1}), api.ErrLimit)
		require.ErrorIs(t, c.CopyOut(ctx, id, "/etc/passwd", os.DevNull, client.CopyLimits{}), api.ErrInvalid)
		require.ErrorIs(t, c.CopyOut(ctx, "absent", "/etc", out, client.CopyLimits{}), api.ErrNotFound)
		require.ErrorIs(t, c.CopyIn(ctx, id, out+"/absent", "/x"), fs.ErrNotExist)
		require.ErrorIs(t, c.CopyIn(ctx, id, asset("vmlinux"), "/etc/passwd/x/y"), syscall.ENOTDIR)
		require.ErrorIs(t, c.WriteFile(ctx, id, "cut", iotest.ErrReader(io.ErrNoProgress), 0o644), io.ErrNoProgress)
		_, err := c.Open(ctx, id, "cut")
		require.ErrorIs(t, err, fs.ErrNotExist)
		_, err = c.Open(ctx, id, "/etc")
		require.ErrorIs(t, err, syscall.EISDIR)
	})
	t.Run("cp keeps modes, times and links", func(t *testing.T) {
		in, out := t.TempDir(), filepath.Join(t.TempDir(), "new")
		require.NoError(t, os.MkdirAll(in+"/a b/empty", 0o755))
		require.NoError(t, os.WriteFile(in+"/a b/tool", []byte("content"), 0o750))
		require.NoError(t, os.Symlink("a b/tool", in+"/link"))
		require.NoError(t, os.Link(in+"/a b/tool", in+"/hard"))
		modified := time.Unix(1_000_000_000, 5)
		require.NoError(t, os.Chtimes(in+"/hard", modified, modified))
		d.cli("cp", in, id+":tree")
		d.cli("cp", id+":/work/tree", out)
		require.Equal(t, "content", hostFile(t, out+"/link"))
		require.DirExists(t, out+"/a b/empty")
		info, err := os.Stat(out + "/a b/tool")
		require.NoError(t, err)
		require.EqualValues(t, 0o750, info.Mode())
		require.True(t, modified.Equal(info.ModTime()))
		require.EqualValues(t, 2, info.Sys().(*syscall.Stat_t).Nlink)
		require.Contains(t, finish(t, d.command("cp", "--size=6", id+":tree/link", out+"/small")).stderr, "limit")
		require.NoFileExists(t, out+"/small")
	})
	t.Run("policy", func(t *testing.T) {
		require.Equal(t, "allow example.com", d.cli("policy", id))
		d.cli("policy", id, "--allow", "*.example.com", "--deny", "a.example.com")
		require.Equal(t, "allow *.example.com\ndeny a.example.com", d.cli("policy", id))
	})
	t.Run("pause, suspend and resume", func(t *testing.T) {
		for _, step := range [][2]string{{"pause", "paused"}, {"suspend", "suspended"}} {
			d.cli(step[0], id)
			require.EqualValues(t, step[1], list()[0].State)
			require.Contains(t, finish(t, d.command("exec", id, "true")).stderr, step[1])
		}
		resumed := servedEvent(t, d.operator, id, "resumed")
		d.cli("resume", id)
		require.Equal(t, id, resumed().Sandbox)
	})
	t.Run("snapshots, forks and rollback", func(t *testing.T) {
		d.cli("snapshot", "create", id, "good")
		d.cli("exec", id, "rm", "-r", "tree")
		d.cli("snapshot", "rollback", id, "good")
		for _, other := range []string{id, d.cli("fork", id), d.cli("create", "--from", "good")} {
			require.Equal(t, "content", servedRead(t, d.operator, other, "tree/link"))
		}
		require.Contains(t, d.cli("snapshot", "ls"), "good")
		d.cli("snapshot", "rm", "good")
		require.Equal(t, "[]", d.cli("snapshot", "ls", "--json"))
	})
	t.Run("ls, completion and rm", func(t *testing.T) {
		boxes := list()
		require.Len(t, boxes, 3)
		require.Equal(t, map[string]string{"team": "red"}, boxes[1].Labels)
		require.Equal(t, id+"\n:4", d.cli("__complete", "rm", id[:10]))
		d.cli("rm", boxes[0].ID, boxes[1].ID, boxes[2].ID)
		require.Empty(t, list())
	})
}

// ingressServer answers with the head of the request, or after an upgrade echoes.
const ingressServer = `#!/busybox sh
head= upgrade=
while read -r line && [ ${#line} -gt 1 ]; do
	head="$head$line"
	case $line in Upgrade:*) upgrade=1; esac
done
if [ $upgrade ]; then
	printf 'HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n'
	exec cat
fi
printf 'HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s' ${#head} "$head"
`

func TestDaemonIngressAndIdleness(t *testing.T) {
	d := serve(t, "--domain=example.com")
	key := d.cli("key", "create", "web")
	c := d.as(key)
	box, err := c.Create(t.Context(), client.Spec{Policy: &client.Policy{}, AutoResume: true})
	require.NoError(t, err)
	require.NoError(t, c.WriteFile(t.Context(), box.ID, "/server", strings.NewReader(ingressServer), 0o755))
	d.cli("cp", fixture("debian/bin/busybox"), box.ID+":/busybox")
	servedOutput(t, c, box.ID, "/busybox", "sh", "-c", "/busybox nc -ll -p 80 -e /server >/dev/null 2>&1 & until grep -q ':0050 ' /proc/net/tcp /proc/net/tcp6; do sleep 0.1; done")
	host := "80-" + box.ID + ".example.com"
	get := func(header ...string) (int, string) {
		return d.request(http.MethodGet, "/a%2Fb//c?q=1;2", "", append([]string{"Host", host}, header...)...)
	}

	t.Run("a port needs a token, which the guest never sees", func(t *testing.T) {
		status, _ := get("E2B-Traffic-Access-Token", "wrong")
		require.Equal(t, http.StatusForbidden, status)
		status, head := get("E2B-Traffic-Access-Token", box.PortToken, "X-API-Key", key)
		require.Equal(t, http.StatusOK, status, head)
		require.Contains(t, head, "GET /a%2Fb//c?q=1;2 HTTP/1.1\rHost: "+host)
		require.NotContains(t, head, box.PortToken)
		require.NotContains(t, head, key)
		status, reply := d.request(http.MethodGet, "/", "", "E2B-Sandbox-Id", box.ID, "E2B-Sandbox-Port", "81", "X-API-Key", key)
		require.Equal(t, http.StatusBadGateway, status)
		require.Contains(t, reply, "port is not open")
	})
	upgrade := func(t *testing.T, address string) {
		conn, err := net.Dial("tcp", address)
		require.NoError(t, err)
		defer conn.Close()
		_, err = fmt.Fprintf(conn, "GET / HTTP/1.1\r\nHost: %s\r\nX-API-Key: %s\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n", host, key)
		require.NoError(t, err)
		stream := bufio.NewReader(conn)
		response, err := http.ReadResponse(stream, nil)
		require.NoError(t, err)
		defer response.Body.Close()
		require.Equal(t, http.StatusSwitchingProtocols, response.StatusCode)
		_, err = io.WriteString(conn, "frame")
		require.NoError(t, err)
		require.NoError(t, conn.(*net.TCPConn).CloseWrite())
		echo, err := io.ReadAll(stream)
		require.NoError(t, err)
		require.Equal(t, "frame", string(echo))
	}
	t.Run("a WebSocket wakes a suspended sandbox", func(t *testing.T) {
		require.NoError(t, c.Suspend(t.Context(), box.ID))
		upgrade(t, strings.TrimPrefix(d.url, "http://"))
	})
	t.Run("forward", func(t *testing.T) {
		cmd := d.command("forward", box.ID, "0:80")
		stdout, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		var address string
		_, err = fmt.Fscanln(stdout, &address)
		require.NoError(t, err)
		upgrade(t, address)
		require.NoError(t, cmd.Process.Signal(syscall.SIGINT))
		require.EqualError(t, cmd.Wait(), "exit status 130")
	})
	t.Run("only a sandbox with no command running and no work is idle", func(t *testing.T) {
		busy := servedCreate(t, c, servedSpec())
		d.cli("exec", "-d", busy, "sleep", "10000")
		working := servedCreate(t, c, client.Spec{Policy: &client.Policy{}, Limits: client.Limits{CPU: 0.3}})
		servedOutput(t, c, working, "sh", "-c", "sh -c 'while :; do :; done' >/dev/null 2>&1 &")
		d.stop(syscall.SIGTERM)
		d.args = append(d.args, "--idle=2s")
		d.start()
		c := d.as(key)
		awaitHost(t, func() bool { return servedState(t, c, box.ID) == "suspended" })
		// The busy one has been as long unused, and gets a whole round more.
		suspended := servedEvent(t, c, "", "suspended")
		status, head := get("X-API-Key", key)
		require.Equal(t, http.StatusOK, status, head)
		event := suspended()
		require.Equal(t, [2]string{box.ID, "idle"}, [2]string{event.Sandbox, event.Detail})
		require.Equal(t, "running", servedState(t, c, busy))
		require.Equal(t, "running", servedState(t, c, working))
		require.Equal(t, "woken", servedOutput(t, c, box.ID, "echo", "woken"))
	})
}

func TestDaemonsShareARemoteStore(t *testing.T) {
	remote, key := "--remote="+t.TempDir(), "--remote-key="+t.TempDir()+"/key"
	first, second := serve(t, remote, key), serveAlone(t, remote, key)
	one, two := first.as(first.cli("key", "create", "team")), second.as(second.cli("key", "create", "team"))
	id := servedCreate(t, one, servedSpec())
	require.NoError(t, one.WriteFile(t.Context(), id, "/mark", strings.NewReader("travelled"), 0o644))
	require.NoError(t, one.Suspend(t.Context(), id))

	servedRefusal(t, http.StatusNotFound, second.as(second.cli("key", "create", "other")).Resume(t.Context(), id))
	require.NoError(t, two.Resume(t.Context(), id))
	require.Equal(t, "travelled", servedRead(t, two, id, "/mark"))
	servedRefusal(t, http.StatusNotFound, one.Resume(t.Context(), id))
	require.Empty(t, first.cli("ls", "-q"))
}
