//go:build host

package tests

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/client"
)

// ledger is what a daemon has acknowledged, and has not been asked to remove since.
type ledger struct {
	mu               sync.Mutex
	boxes, snapshots map[string]bool
}

func (l *ledger) set(in map[string]bool, name string, kept bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(in, name)
	if kept {
		in[name] = true
	}
}

// crashSteps takes a sandbox through its life. It starts at any step, so that short
// lives of the daemon reach them all.
func crashSteps(ctx context.Context, c *client.Client, l *ledger, id string) []func() error {
	passing := func(box client.Sandbox, err error) error {
		if err != nil {
			return err
		}
		l.set(l.boxes, box.ID, true)
		if err := c.Run(ctx, box.ID, client.Command{Args: []string{"true"}}); err != nil {
			return err
		}
		l.set(l.boxes, box.ID, false)
		return c.Remove(ctx, box.ID)
	}
	return []func() error{
		func() error { return passing(c.Create(ctx, servedSpec())) },
		func() error {
			forks, err := c.Fork(ctx, id, 1)
			return passing(append(forks, client.Sandbox{})[0], err)
		},
		func() error {
			taken, err := c.Snapshot(ctx, id, "")
			l.set(l.snapshots, taken.Name, err == nil)
			return err
		},
		func() error { return errors.Join(c.Suspend(ctx, id), c.Resume(ctx, id)) },
		func() error { return errors.Join(c.Pause(ctx, id), c.Resume(ctx, id)) },
	}
}

func TestDaemonSurvivesKillsUnderLoad(t *testing.T) {
	p := newPlot(t)
	d, ctx := serve(t, "--cgroup-parent", p.cgroup), t.Context()
	c := d.operator
	rules := client.Policy{Allow: []client.Rule{{Host: "example.com"}}}
	keeper, err := c.Create(ctx, client.Spec{Timeout: time.Hour, IdempotencyKey: "keeper", Policy: &rules})
	require.NoError(t, err)
	pid, err := strconv.Atoi(d.cli("exec", "-d", keeper.ID, "sh", "-c", "echo started; exec sleep 100000"))
	require.NoError(t, err)
	small := servedSpec()
	workers := []string{servedCreate(t, c, small), servedCreate(t, c, small), servedCreate(t, c, small)}
	l := &ledger{boxes: map[string]bool{keeper.ID: true}, snapshots: map[string]bool{}}
	for _, id := range workers {
		l.boxes[id] = true
		require.NoError(t, c.WriteFile(ctx, id, "/mark", strings.NewReader(id), 0o644))
	}

	for round := range rounds(4, 20) {
		var load sync.WaitGroup
		finished := make(chan time.Duration, 1000)
		for i, id := range workers {
			load.Go(func() {
				steps := crashSteps(ctx, c, l, id)
				for n := round + 2*i; ; n++ {
					began := time.Now()
					err := steps[n%len(steps)]()
					finished <- time.Since(began)
					if err != nil {
						assert.NotErrorAs(t, err, new(*client.Error), "only the kill may fail a call")
						return
					}
				}
			})
		}
		// The kill lands at a random point, on the scale of this machine's steps.
		time.Sleep(rand.N(max(<-finished, <-finished)))
		d.stop(syscall.SIGKILL)
		load.Wait()
		d.start()

		boxes, err := c.Sandboxes(ctx)
		require.NoError(t, err)
		for id := range l.boxes {
			require.True(t, slices.ContainsFunc(boxes, func(b client.Sandbox) bool { return b.ID == id }), "round %d lost sandbox %s", round, id)
		}
		for _, box := range boxes {
			// A removal that was cut short may have ended the guest, and left its record.
			if l.boxes[box.ID] || box.State != bulkhead.Ended {
				require.NoError(t, c.Resume(ctx, box.ID))
				require.Equal(t, box.ID+"\n", servedRead(t, c, box.ID, "/proc/sys/kernel/hostname"))
			}
			if box.ID != keeper.ID && !slices.Contains(workers, box.ID) {
				l.set(l.boxes, box.ID, false)
				require.NoError(t, c.Remove(ctx, box.ID))
			}
		}
		// Until its template is warm, the daemon has a guest of its own.
		awaitHost(t, func() bool { return len(p.processes()) == len(l.boxes) })
	}

	again, err := c.Create(ctx, client.Spec{Timeout: time.Hour, IdempotencyKey: "keeper", Policy: &rules})
	require.NoError(t, err)
	require.Equal(t, keeper, again)
	kept, err := c.Policy(ctx, keeper.ID)
	require.NoError(t, err)
	require.Equal(t, rules, kept)
	var output bytes.Buffer
	process, err := c.Attach(ctx, keeper.ID, pid, &output, nil)
	require.NoError(t, err)
	require.NoError(t, process.Signal(ctx, "SIGTERM"))
	require.Equal(t, &client.ExitError{Code: 143, Signal: syscall.SIGTERM}, process.Wait())

	snapshots, err := c.Snapshots(ctx)
	require.NoError(t, err)
	for _, s := range snapshots {
		id := servedCreate(t, c, client.Spec{Snapshot: s.Name})
		require.Equal(t, s.Sandbox, servedRead(t, c, id, "/mark"))
		require.NoError(t, errors.Join(c.Remove(ctx, id), c.RemoveSnapshot(ctx, s.Name)))
		delete(l.snapshots, s.Name)
	}
	require.Empty(t, l.snapshots, "acknowledged snapshots were lost")
	t.Logf("restored %d snapshots", len(snapshots))

	// A deadline that passes while no daemon runs is kept by the next.
	d.removeAll()
	doomed, err := c.Create(ctx, client.Spec{Timeout: 2 * time.Second, Policy: &rules})
	require.NoError(t, err)
	d.stop(syscall.SIGKILL)
	time.Sleep(time.Until(doomed.Deadline))
	d.start()
	awaitHost(t, func() bool { return d.cli("ls", "-q") == "" })
	d.stop(syscall.SIGTERM)
	left := p.survey()
	require.Empty(t, left.Processes)
	require.Empty(t, left.Cgroups)
	for _, pattern := range []string{d.state + "/snapshots/*", d.state + "/suspended/*", d.state + "/scratch/*/*"} {
		files, err := filepath.Glob(pattern)
		require.NoError(t, err)
		require.Empty(t, files)
	}
}

// BenchmarkDaemonOverhead gives the medians of a create and a first command, in this
// process and through the daemon's API, client included.
func BenchmarkDaemonOverhead(b *testing.B) {
	d, ctx := serve(b, "--spares=2"), b.Context()
	c := d.connect(client.Config{Address: d.url, Key: d.cli("key", "create", "bench")})
	engine, err := bulkhead.Open(bulkhead.Config{StateDir: b.TempDir(), AssetsDir: asset(""), Timeout: patience})
	require.NoError(b, err)
	defer engine.Close()
	ways := map[string]func() (remove func() error){
		"engine": func() func() error {
			box, err := engine.Create(ctx, bulkhead.Spec{Memory: 128 * mib})
			require.NoError(b, err)
			require.NoError(b, box.Command(ctx, "true").Run())
			return box.Close
		},
		"daemon": func() func() error {
			box, err := c.Create(ctx, client.Spec{})
			require.NoError(b, err)
			require.NoError(b, c.Run(ctx, box.ID, client.Command{Args: []string{"true"}}))
			return func() error { return c.Remove(ctx, box.ID) }
		},
	}
	times := map[string][]time.Duration{}
	for b.Loop() {
		for name, way := range ways {
			began := time.Now()
			remove := way()
			times[name] = append(times[name], time.Since(began))
			require.NoError(b, remove())
			time.Sleep(300 * time.Millisecond) // for the spares to be made again
		}
	}
	for name, all := range times {
		slices.Sort(all)
		b.ReportMetric(all[len(all)/2].Seconds()*1000, fmt.Sprintf("%s-ms", name))
	}
}
