package helper

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
)

// front is a caller in another process, as far as the helper can tell.
type front struct {
	*calls.Conn
	server *server
}

func newFront(t testing.TB, config Config) front {
	ours, theirs, err := calls.Pair()
	require.NoError(t, err)
	s := newServer(config)
	served, err := calls.Open(theirs, s.table())
	require.NoError(t, err)
	conn, err := calls.Open(ours, nil)
	require.NoError(t, err)
	t.Cleanup(func() {
		require.NoError(t, errors.Join(conn.Close(), served.Close(), s.close()))
	})
	return front{conn, s}
}

// send makes any request at all.
func (f front) send(ctx context.Context, method, body string, files ...*os.File) (json.RawMessage, error) {
	reply, _, err := calls.Method[json.RawMessage, json.RawMessage](method).Exchange(ctx, f.Conn, json.RawMessage(body), 0, files...)
	return reply, err
}

// bystander is a process that is none of the helper's business.
func bystander(t testing.TB) int {
	cmd := exec.Command("sleep", "100000")
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	return cmd.Process.Pid
}

func TestOnlyItsOwnVMMsCanBeAdopted(t *testing.T) {
	pool, pid := t.TempDir(), bystander(t)
	require.NoError(t, os.MkdirAll(pool+"/other-1", 0o700))
	require.NoError(t, os.WriteFile(pool+"/other-1/cgroup.procs", fmt.Appendln(nil, pid), 0o600))
	f := newFront(t, Config{Durable: true, Owner: "own", Pools: []string{pool}})
	for _, o := range []orphan{{pid, ""}, {pid, "other-1"}, {pid, "own-1"}, {pid, "own-1/../other-1"}, {os.Getpid(), ""}, {1, ""}, {-1, ""}, {pid + 1<<32, ""}} {
		_, err := adoptVMM.Call(t.Context(), f.Conn, o)
		assert.Error(t, err, "%v", o)
	}
	assert.Empty(t, f.server.jails.All())
}

// FuzzRequests has a helper that can start no jail, since it has no programs. Links are left
// to the test on a real host, since they would change this one.
func FuzzRequests(f *testing.F) {
	f.Setenv("DOCKER_CONFIG", f.TempDir())
	f.Setenv("INVOCATION_ID", "")
	pid, dir := bystander(f), f.TempDir()
	require.NoError(f, os.Mkdir(dir+"/other-1", 0o700))
	helper := newFront(f, Config{AssetsDir: dir, StateDir: dir, Durable: true, NoCgroups: true, Owner: "own", Pools: []string{dir}})
	methods := slices.DeleteFunc(slices.Sorted(maps.Keys(helper.server.table())), func(name string) bool { return name == "link.create" || name == string(startGateway) })
	for i := range methods {
		for _, body := range hostileBodies(1) {
			f.Add(uint8(i), body)
		}
	}
	f.Fuzz(func(t *testing.T, method uint8, body string) {
		if !json.Valid([]byte(body)) {
			return
		}
		_, err := helper.send(t.Context(), methods[int(method)%len(methods)], strings.ReplaceAll(body, "4242", strconv.Itoa(pid)))
		require.NotErrorIs(t, err, calls.ErrGone)
		require.Empty(t, helper.server.jails.All())
		require.DirExists(t, dir+"/other-1")
	})
}

// hostileBodies are requests about a handle, which # stands for. 4242 stands for a bystander's PID.
func hostileBodies(handle calls.Handle) []string {
	bodies := []string{
		`null`, `true`, `#`, `-1`, `"../../etc/passwd"`, `"example.com/a\u0000"`, `[]`, `["../x",""]`, `{}`,
		`{"PID":4242}`, `{"PID":4242,"Group":"own-/../other-1"}`,
		`{"Handle":#,"FileSize":18446744073709551615,"Calm":true}`,
		`{"Handle":#,"Limits":{"CPU":-1e308,"Memory":-1,"MemoryHigh":-9,"Pids":-1,"DiskBytes":-1}}`,
		`{"CPU":1e308,"Memory":-5,"DiskOps":-1}`,
		`{"Link":#,"Label":{"::1":"x","":""},"Unlabel":["","fe80::1%x"]}`,
		`{"Link":#,"Reset":[{},{"guest_port":1,"remote":"[::1]:1"}]}`,
		`{"Link":#,"Layers":[{"Allow":true,"Ranges":[{}]},{"Ranges":[{"Prefix":"::/0","Protocol":200,"First":9,"Last":1}]}]}`,
	}
	for i := range bodies {
		bodies[i] = strings.ReplaceAll(bodies[i], "#", fmt.Sprint(handle))
	}
	return bodies
}
