//go:build host

package tests

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/client"
)

func TestDaemonLosesNothingByDefault(t *testing.T) {
	d, ctx := serve(t), t.Context()
	c := d.operator
	box, err := c.Create(ctx, client.Spec{Policy: &client.Policy{}, Timeout: time.Hour, PublicPorts: true})
	require.NoError(t, err)
	id := box.ID

	t.Run("a timeout holds through a pause, a suspension, a fork and a restart", func(t *testing.T) {
		// Each is interrupted before its deadline, and found again only after it.
		start := func(timeout time.Duration) (pid int, due <-chan time.Time) {
			p, err := c.Start(ctx, id, client.Command{Args: []string{"sleep", "9999"}, Timeout: timeout})
			require.NoError(t, err)
			p.Detach()
			return p.PID, time.After(timeout)
		}
		killed := func(id string, pid int) {
			p, err := c.Attach(ctx, id, pid, nil, nil)
			require.NoError(t, err)
			require.ErrorIs(t, p.Wait(), context.DeadlineExceeded)
			_, err = c.Attach(ctx, id, pid, nil, nil)
			require.ErrorIs(t, err, api.ErrNotFound, "it was seen to exit")
		}
		for _, interrupt := range []string{"pause", "suspend"} {
			pid, due := start(3 * time.Second)
			d.cli(interrupt, id)
			<-due
			require.NoError(t, c.Resume(ctx, id))
			killed(id, pid)
		}
		pid, _ := start(8 * time.Second)
		forks, err := c.Fork(ctx, id, 1)
		require.NoError(t, err)
		killed(forks[0].ID, pid)
		require.NoError(t, c.Remove(ctx, forks[0].ID))
		pid, _ = start(3 * time.Second)
		d.stop(syscall.SIGKILL)
		d.start()
		killed(id, pid)
	})

	t.Run("input waits out a pause and a key's rate", func(t *testing.T) {
		slow := d.as(d.cli("key", "create", "slow", "--rate=1"))
		own := servedCreate(t, slow, servedSpec())
		var out strings.Builder
		stdin, typing := io.Pipe()
		p, err := slow.Start(ctx, own, client.Command{Args: []string{"cat"}, Stdin: stdin, Stdout: &out})
		require.NoError(t, err)
		require.NoError(t, c.Pause(ctx, own))
		go func() {
			for _, word := range []string{"all ", "of ", "it ", "comes"} {
				_, _ = io.WriteString(typing, word)
			}
			_ = typing.Close()
		}()
		time.AfterFunc(2*time.Second, func() { assert.NoError(t, c.Resume(ctx, own)) })
		require.NoError(t, p.Wait())
		assert.Equal(t, "all of it comes", out.String())
		require.NoError(t, c.Remove(ctx, own))
	})

	t.Run("a visitor does not wake what was suspended on purpose", func(t *testing.T) {
		require.NoError(t, c.Suspend(ctx, id))
		status, _ := d.request(http.MethodGet, "/", "", "E2B-Sandbox-Id", id, "E2B-Sandbox-Port", "80")
		assert.Equal(t, http.StatusBadGateway, status)
		assert.Equal(t, "suspended", servedState(t, c, id))
		require.NoError(t, c.Resume(ctx, id))
	})

	t.Run("a drained sandbox comes back with the time that it had", func(t *testing.T) {
		servedOutput(t, c, id, "sh", "-c", "echo kept >/dev/shm/mark")
		before, err := c.Sandbox(ctx, id)
		require.NoError(t, err)
		d.cli("drain")
		require.Equal(t, "suspended", servedState(t, c, id))
		_, err = c.Create(ctx, servedSpec())
		servedRefusal(t, http.StatusServiceUnavailable, err)
		d.stop(syscall.SIGTERM)
		d.start()
		awaitHost(t, func() bool { return servedState(t, c, id) == "running" })
		assert.Equal(t, "kept\n", servedRead(t, c, id, "/dev/shm/mark"))
		after, err := c.Sandbox(ctx, id)
		require.NoError(t, err)
		assert.WithinRange(t, after.Deadline, before.Deadline.Add(time.Millisecond), time.Now().Add(time.Hour))
	})

	t.Run("a copy out has names of any bytes, and no link that leads away", func(t *testing.T) {
		sample, dir := copySample(t), t.TempDir()
		require.NoError(t, os.Mkdir(sample+"/\xfe\x1b[2J", 0o755))
		require.NoError(t, os.Symlink("/etc/hostname", sample+"/report.txt"))
		d.cli("cp", sample, id+":/o")
		out, err := d.command("cp", id+":/o", dir+"/").CombinedOutput()
		require.NoError(t, err, "%s", out)
		assert.Contains(t, string(out), `left out the link "report.txt"`)
		require.NoError(t, os.Remove(sample+"/report.txt"))
		assert.Equal(t, fsNames(t, os.DirFS(sample), "."), fsNames(t, os.DirFS(dir), "o"))

		require.NoError(t, os.Remove(dir+"/o/\xfe\x1b[2J"))
		require.NoError(t, os.WriteFile(dir+"/o/\xfe\x1b[2J", nil, 0o644))
		out, err = d.command("cp", id+":/o", filepath.Join(dir, "o")).CombinedOutput()
		require.Error(t, err)
		assert.Contains(t, string(out), `\x1b[2J`)
	})

	t.Run("a panic is remembered, and a restart has the files", func(t *testing.T) {
		ended := servedEvent(t, c, id, "ended")
		_ = c.Run(ctx, id, client.Command{Args: []string{"sh", "-c", "echo synced >/file; sync; echo c >/proc/sysrq-trigger"}})
		cause := ended().Detail
		d.stop(syscall.SIGTERM)
		d.start()
		found, err := c.Sandbox(ctx, id)
		require.NoError(t, err)
		require.Equal(t, [2]string{"ended", cause}, [2]string{string(found.State), found.Error})
		d.cli("restart", id)
		assert.Equal(t, "synced\n", servedRead(t, c, id, "/file"))
	})

	t.Run("a new key of the same name has new tokens", func(t *testing.T) {
		key := d.cli("key", "create", "team", "--disk=4200M")
		own := servedCreate(t, d.as(key), servedSpec())
		var access struct{ EnvdAccessToken string }
		_, reply := d.request(http.MethodPost, "/v2/sandboxes/"+own+"/connect", "", "X-API-Key", key)
		require.NoError(t, json.Unmarshal([]byte(reply), &access))
		health := func() int {
			status, _ := d.request(http.MethodGet, "/health", "", "E2B-Sandbox-Id", own, "X-Access-Token", access.EnvdAccessToken)
			return status
		}
		require.Equal(t, http.StatusNoContent, health())
		p, err := d.connect(client.Config{Address: d.url, Key: key}).Start(ctx, own, client.Command{Args: []string{"sleep", "9999"}})
		require.NoError(t, err)

		d.cli("key", "rm", "team")
		heir := d.as(d.cli("key", "create", "team", "--disk=4225M"))
		require.Error(t, p.Wait(), "its stream is cut")
		assert.Equal(t, http.StatusUnauthorized, health())

		// The quota has room for the disk and for one guest's memory.
		_, err = heir.Snapshot(ctx, own, "first")
		require.NoError(t, err)
		_, err = heir.Snapshot(ctx, own, "second")
		servedRefusal(t, http.StatusTooManyRequests, err)
	})
}

func TestDaemonSuspendsTheIdlestWhenMemoryIsShort(t *testing.T) {
	p := newPlot(t)
	d := serve(t, "--cgroup-parent", p.cgroup, "--memory-limit=160M")
	c := d.operator
	idle, busy := servedCreate(t, c, servedSpec()), servedCreate(t, c, servedSpec())
	suspended := servedEvent(t, c, "", "suspended")
	fill := func(id, count string) {
		servedOutput(t, c, id, "dd", "if=/dev/zero", "of=/dev/shm/hog", "bs=1M", "count="+count)
	}
	fill(idle, "40")
	fill(busy, "40")
	var anonymous int64
	_, err := fmt.Sscan(hostFile(t, p.jails()+"/memory.stat"), new(string), &anonymous)
	require.NoError(t, err)
	// The guests' own memory is now over four fifths of the bound.
	require.NoError(t, os.WriteFile(p.jails()+"/memory.max", fmt.Append(nil, anonymous*6/5), 0))
	event := suspended()
	require.Equal(t, [2]string{idle, "memory pressure"}, [2]string{event.Sandbox, event.Detail})
	require.Equal(t, "running", servedState(t, c, busy))
}

func TestDaemonWaitsOutAFullDisk(t *testing.T) {
	ctx, dir := t.Context(), snapOwnState(t, smallDisk(t, "256m"))
	d := serveIn(t, dir)
	c := d.operator
	id := servedCreate(t, c, client.Spec{})
	empty := fillDisk(t, dir)
	_, err := c.Create(ctx, client.Spec{})
	servedRefusal(t, http.StatusServiceUnavailable, err)

	d.stop(syscall.SIGTERM)
	d.args = append(d.args, "--idle=1s")
	d.start()
	var failures []time.Time
	for len(failures) < 2 {
		if complaint := <-d.complaints; complaint.Msg == "an idle suspension failed" {
			failures = append(failures, complaint.Time)
		}
	}
	assert.Greater(t, failures[1].Sub(failures[0]), 5*time.Second)

	held, released := servedEvent(t, c, id, "held"), servedEvent(t, c, id, "released")
	data := strings.Repeat(string(fsNoise(mib)), 8)
	sync, err := c.Start(ctx, id, client.Command{Args: []string{"sh", "-c", "cat >/file && sync"}, Stdin: strings.NewReader(data)})
	require.NoError(t, err)
	held()
	assert.Contains(t, d.cli("ls"), "held")
	assert.Contains(t, d.metrics(), "bulkhead_sandboxes_held 1")
	empty()
	released()
	require.NoError(t, sync.Wait())
	require.True(t, data == servedRead(t, c, id, "/file"))
}
