//go:build host

package tests

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
)

// durableHost has one durable engine after another, in a cgroup of their own.
type durableHost struct {
	*plot
	config bulkhead.Config
	engine *bulkhead.Engine
}

func newDurableHost(t *testing.T, config bulkhead.Config) *durableHost {
	h := &durableHost{plot: newPlot(t), config: config}
	h.config.Durable, h.config.CgroupParent = true, h.cgroup
	h.reopen()
	// A test that fails must leave no sandbox running either.
	t.Cleanup(func() {
		require.NoError(t, h.engine.Close())
		engine := open(t, h.config)
		boxes, _ := engine.Sandboxes()
		for _, box := range boxes {
			if box.Info().Labels["test"] == t.Name() {
				assert.NoError(t, box.Remove())
			}
		}
		require.NoError(t, engine.Close())
		assert.Empty(t, h.processes())
	})
	return h
}

func (h *durableHost) reopen() {
	if h.engine != nil {
		require.NoError(h.t, h.engine.Close())
	}
	h.engine = open(h.t, h.config)
}

func (h *durableHost) labels() map[string]string { return map[string]string{"test": h.t.Name()} }

func (h *durableHost) box(t *testing.T, id string, state bulkhead.State) *bulkhead.Sandbox {
	t.Helper()
	box, err := h.engine.Sandbox(id)
	require.NoError(t, err)
	require.Equal(t, state, box.State())
	return box
}

// durableDir returns the folder that holds a running sandbox's record.
func durableDir(t *testing.T, id string) string {
	records, _ := filepath.Glob("/run/bulkhead/*/" + id + ".json")
	require.Len(t, records, 1)
	return filepath.Dir(records[0])
}

// durableKill is a call, and the change to a folder at which its process dies.
type durableKill struct {
	Call, Folder string
	Event        uint32

	Config   struct{ CgroupParent, Remote string }
	ID, Name string
}

const durableVariable = "BULKHEAD_TEST_KILL"

// die makes the call, and has the kernel send SIGKILL as the event happens.
func (k *durableKill) die(t *testing.T) {
	engine := open(t, bulkhead.Config{Durable: true, CgroupParent: k.Config.CgroupParent, Remote: k.Config.Remote})
	box, err := engine.Sandbox(k.ID)
	require.NoError(t, err)
	watch, err := unix.InotifyInit1(unix.IN_CLOEXEC)
	require.NoError(t, err)
	for _, call := range [][2]int{{unix.F_SETFL, unix.O_ASYNC}, {unix.F_SETSIG, int(unix.SIGKILL)}, {unix.F_SETOWN, os.Getpid()}} {
		_, err = unix.FcntlInt(uintptr(watch), call[0], call[1])
		require.NoError(t, err)
	}
	_, err = unix.InotifyAddWatch(watch, k.Folder, k.Event)
	require.NoError(t, err)
	switch ctx := t.Context(); k.Call {
	case "create":
		_, err = engine.Create(ctx, bulkhead.Spec{Memory: 128 * mib, Labels: box.Info().Labels})
	case "snapshot":
		_, err = box.Snapshot(ctx, bulkhead.SnapshotOptions{Name: k.Name})
	case "pause":
		err = box.Pause(ctx)
	case "suspend":
		err = box.Suspend(ctx)
	case "resume":
		err = box.Resume(ctx)
	case "rollback":
		err = box.Rollback(ctx, k.Name)
	}
	t.Fatalf("the event never came, and the call returned %v", err)
}

// durableChild reports whether this process is a child that kill started.
func durableChild(t *testing.T) bool {
	text := os.Getenv(durableVariable)
	if text != "" {
		var k durableKill
		require.NoError(t, json.Unmarshal([]byte(text), &k))
		k.die(t)
	}
	return text != ""
}

// kill has an engine in another process die in k, and then adopts what is left.
func (h *durableHost) kill(t *testing.T, k durableKill) {
	t.Helper()
	require.NoError(t, h.engine.Close())
	k.Config.CgroupParent, k.Config.Remote = h.cgroup, h.config.Remote
	text, err := json.Marshal(k)
	require.NoError(t, err)
	child := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run", "^"+h.t.Name()+"$")
	child.Env = append(os.Environ(), durableVariable+"="+string(text))
	out, err := child.CombinedOutput()
	require.EqualError(t, err, "signal: killed", "%s", out)
	// Until then, no other engine may take a stored copy whose VMM lives on.
	if _, err := os.Stat(filepath.Join(sharedState(), "suspended", k.ID)); err == nil && h.config.Remote == "" {
		box, err := open(t, bulkhead.Config{}).Sandbox(k.ID)
		require.NoError(t, err)
		require.ErrorIs(t, box.Resume(t.Context()), bulkhead.ErrInUse)
		require.ErrorIs(t, box.Remove(), bulkhead.ErrInUse)
	}
	h.reopen()
}

func TestDurableEngineIsKilledAtEachStep(t *testing.T) {
	if durableChild(t) {
		return
	}
	h := newDurableHost(t, bulkhead.Config{})
	box := create(t, h.engine, bulkhead.Spec{Labels: h.labels()})
	id, live, name := box.ID(), durableDir(t, box.ID()), "durable-"+rand.Text()
	shell := snapStartShell(t, box)
	shell.ask(t, box, "step=start; echo $step >/step")
	state := func(folder string) string { return filepath.Join(sharedState(), folder) }
	const running, paused, suspended = bulkhead.Running, bulkhead.Paused, bulkhead.Suspended

	last, snapshotted := "start", ""
	for i, step := range []struct {
		call, when, folder string
		event              uint32
		state              bulkhead.State
		done               bool
	}{
		{"create", "the door is made", live, unix.IN_CREATE, running, false},
		{"create", "the VMM is detached", live, unix.IN_CLOSE_WRITE, running, false},
		{"create", "it is recorded", live, unix.IN_MOVED_TO, running, true},
		{"snapshot", "the VMM writes", state("scratch"), unix.IN_MODIFY, running, false},
		{"snapshot", "its folder is begun", state("scratch"), unix.IN_CREATE, running, false},
		{"snapshot", "it is stored", state("snapshots"), unix.IN_MOVED_TO, running, true},
		{"pause", "the VMM has stopped", live, unix.IN_CREATE, running, false},
		{"pause", "it is recorded", live, unix.IN_MOVED_TO, paused, true},
		{"resume", "it is recorded", live, unix.IN_MOVED_TO, running, true},
		{"suspend", "its folder is begun", state("scratch"), unix.IN_CREATE, running, false},
		{"suspend", "it is stored", state("suspended"), unix.IN_MOVED_TO, suspended, true},
		{"resume", "it is restored", live, unix.IN_MOVED_TO, suspended, false},
		{"resume", "its copy is gone", state("suspended"), unix.IN_MOVED_FROM, running, true},
		{"rollback", "both run", live, unix.IN_CLOSE_WRITE, running, false},
		{"rollback", "it is recorded", live, unix.IN_MOVED_TO, running, true},
	} {
		require.True(t, t.Run(step.call+" when "+step.when, func(t *testing.T) {
			h.kill(t, durableKill{Call: step.call, Folder: step.folder, Event: step.event, ID: id, Name: name})
			box := h.box(t, id, step.state)
			assert.Equal(t, h.labels(), box.Info().Labels)
			boxes, err := h.engine.Sandboxes()
			require.NoError(t, err)
			boxes = slices.DeleteFunc(boxes, func(b *bulkhead.Sandbox) bool { return b == box || b.Info().Labels["test"] != h.t.Name() })
			switch _, err := h.engine.Snapshot(name); {
			case step.call == "create" && step.done:
				require.Len(t, boxes, 1)
				assert.Equal(t, boxes[0].ID(), output(t, boxes[0], "cat", "/proc/sys/kernel/hostname"))
				require.NoError(t, boxes[0].Remove())
				boxes = nil
			case step.call == "snapshot":
				require.Equal(t, step.done, err == nil, "%v", err)
				snapshotted = last
			case step.call == "rollback" && step.done:
				last = snapshotted
			}
			require.Empty(t, boxes)

			if step.state == suspended {
				assert.Empty(t, h.processes())
				assert.Empty(t, snapList(t, live))
				return
			}
			assert.Equal(t, []int{box.Info().PID}, h.processes())
			assert.Len(t, snapList(t, live), 2, "a record and a door")
			if step.state == running {
				next := fmt.Sprint("step", i)
				require.Equal(t, last+" "+last, shell.ask(t, box, "read -r disk </step; echo $step $disk; step="+next+"; echo $step >/step"))
				last = next
			}
		}))
	}
	require.NoError(t, h.box(t, id, running).Remove())
	require.NoError(t, h.engine.RemoveSnapshot(name))
	require.NoError(t, h.engine.Close())
	assert.NoDirExists(t, live)
	assert.Empty(t, h.survey().Cgroups)
	leftovers, _ := filepath.Glob(state("scratch/durable-*"))
	assert.Empty(t, leftovers)
}

func TestDurableSandboxesOutliveTheirEngine(t *testing.T) {
	inLab(t, func(l *lab) {
		ctx, h := t.Context(), newDurableHost(t, l.config())
		volume := "durable-" + rand.Text()
		_, err := h.engine.CreateVolume(bulkhead.Volume{Name: volume, Size: 32 * mib})
		require.NoError(t, err)
		token := bulkhead.Secret{Name: "TOKEN", Value: rand.Text(), Hosts: []string{"api.example.com"}}
		spec := debian()
		spec.Labels, spec.Volumes = h.labels(), []bulkhead.Mount{{Volume: volume, Path: "/data"}}
		box := l.create(h.engine, spec, labPolicy(t, "allow old.example.com internal"))
		id, pid, shell := box.ID(), box.Info().PID, snapStartShell(t, box)
		require.NoError(t, box.SetPolicy(ctx, labPolicy(t, "allow api.example.com internal", token)))
		shell.ask(t, box, "kept=memory; echo volume >/data/file")
		// The shell began before the secret was given.
		shell.ask(t, box, "TOKEN="+sh(t, box, "echo $TOKEN"))

		require.NoError(t, h.engine.Close())
		require.NoError(t, box.Close(), "a handle that was left has no say any more")
		require.ErrorIs(t, open(t, bulkhead.Config{}).RemoveVolume(volume), bulkhead.ErrInUse, "the VMM alone holds its volume")
		// Another folder's engine makes cgroups in the same parent, and must reclaim only its own.
		elsewhere := bulkhead.Config{StateDir: t.TempDir(), CgroupParent: h.cgroup, Durable: true}
		other := open(t, elsewhere)
		require.NoError(t, other.Warm(ctx, bulkhead.Spec{Cold: true}))
		require.NoError(t, other.Close())
		require.NoError(t, open(t, elsewhere).Close())

		h.reopen()
		_, err = bulkhead.Open(bulkhead.Config{StateDir: sharedState(), Durable: true})
		require.ErrorIs(t, err, bulkhead.ErrInUse)
		box = h.box(t, id, bulkhead.Running)
		require.Equal(t, pid, box.Info().PID)
		assert.Equal(t, h.labels(), box.Info().Labels)
		require.Equal(t, "memory\nvolume", shell.ask(t, box, "echo $kept; cat /data/file"))
		require.Equal(t, "hello from api.example.com", shell.ask(t, box, `curl -sS -H "Authorization: $TOKEN" https://api.example.com/`))
		require.Equal(t, token.Value, l.lastRequest().Header.Get("Authorization"))
		labFailure(t, box, labGet+"http://old.example.com/")

		require.NoError(t, box.Pause(ctx))
		h.reopen()
		box = h.box(t, id, bulkhead.Paused)
		require.NoError(t, box.Resume(ctx))
		require.Equal(t, "memory", shell.ask(t, box, "echo $kept"))

		// One that dies meanwhile has ended, and only its disk is left.
		live := durableDir(t, id)
		pid = box.Info().PID
		require.NoError(t, h.engine.Close())
		require.Equal(t, []int{pid}, h.processes())
		require.NoError(t, unix.Kill(pid, unix.SIGKILL))
		awaitHost(t, func() bool { return len(h.processes()) == 0 })
		h.reopen()
		box = h.box(t, id, bulkhead.Ended)
		require.ErrorContains(t, box.Err(), "while no engine had it")
		require.NoError(t, box.Remove())
		assert.Empty(t, snapList(t, live))
		assert.Empty(t, h.survey().Cgroups)
		require.NoError(t, h.engine.RemoveVolume(volume))
	})
}
