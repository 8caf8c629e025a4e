//go:build host

package tests

import (
	"bufio"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead"
)

// modelContent is what a copy of a sandbox takes with it.
type modelContent struct {
	shell        snapShell
	memory, disk int
	online       bool
}

type modelBox struct {
	*bulkhead.Sandbox
	modelContent
	state  bulkhead.State
	origin string
}

type modelSnapshot struct {
	modelContent
	name, of string
}

// model takes random steps, and holds what each should have led to.
type model struct {
	t         *testing.T
	engine    *bulkhead.Engine
	random    *rand.Rand
	boxes     []*modelBox
	snapshots []modelSnapshot
	taken     map[string]int
}

const (
	modelBoxes, modelSnapshots = 4, 3
	// jailerThreads is how many goroutines package jailer may come to keep.
	jailerThreads = 8
)

func (m *model) policy(online bool) bulkhead.Policy {
	if online {
		return labPolicy(m.t, "allow "+labServer+":7")
	}
	return bulkhead.Policy{}
}

// allowed requires a call to succeed if the sandbox is in one of states, and otherwise to fail.
func (m *model) allowed(b *modelBox, err error, states ...bulkhead.State) bool {
	m.t.Helper()
	switch {
	case slices.Contains(states, b.state):
		require.NoError(m.t, err)
		return true
	case b.state == bulkhead.Ended:
		require.ErrorContains(m.t, err, "killed")
	default:
		require.ErrorIs(m.t, err, bulkhead.ErrState)
	}
	return false
}

func (m *model) write(b *modelBox) {
	b.memory, b.disk = m.random.Int(), m.random.Int()
	b.shell.ask(m.t, b.Sandbox, fmt.Sprintf("kept=%d; echo %d >/file", b.memory, b.disk))
}

func (m *model) check(b *modelBox) {
	require.Equal(m.t, b.state, b.State())
	if b.state != bulkhead.Running {
		m.allowed(b, b.Command(m.t.Context(), "true").Run())
		return
	}
	require.Equal(m.t, fmt.Sprintf("%d\n%d\n%s", b.memory, b.disk, b.ID()),
		b.shell.ask(m.t, b.Sandbox, "echo $kept; read x </file; echo $x; read x </proc/sys/kernel/hostname; echo $x"))
	conn, err := b.DialContext(m.t.Context(), "tcp", labServer+":7")
	require.Equal(m.t, b.online, err == nil, "%v", err)
	if err == nil {
		greeting, _ := bufio.NewReader(conn).ReadString('\n')
		require.Equal(m.t, "ready\n", greeting)
		require.NoError(m.t, conn.Close())
	}
}

func (m *model) add(box *bulkhead.Sandbox, content modelContent, origin string) {
	m.boxes = append(m.boxes, &modelBox{box, content, bulkhead.Running, origin})
	m.check(m.boxes[len(m.boxes)-1])
	if len(m.boxes) > modelBoxes {
		m.remove(m.boxes[m.random.IntN(len(m.boxes))])
	}
}

func (m *model) create() {
	b := &modelBox{modelContent: modelContent{online: m.random.IntN(2) == 0}}
	b.Sandbox = create(m.t, m.engine, bulkhead.Spec{Policy: new(m.policy(b.online))})
	b.shell = snapStartShell(m.t, b.Sandbox)
	m.write(b)
	m.add(b.Sandbox, b.modelContent, "")
}

func (m *model) remove(b *modelBox) {
	require.NoError(m.t, b.Remove())
	b.state, m.boxes = bulkhead.Closed, slices.DeleteFunc(m.boxes, func(other *modelBox) bool { return other == b })
}

func (m *model) keepSnapshots(count int) {
	for ; len(m.snapshots) > count; m.snapshots = m.snapshots[1:] {
		require.NoError(m.t, m.engine.RemoveSnapshot(m.snapshots[0].name))
	}
}

// steps lists what can be done to a sandbox. saved is nil if there is no snapshot.
func (m *model) steps(b *modelBox, saved *modelSnapshot) map[string]func() {
	const running, paused, suspended = bulkhead.Running, bulkhead.Paused, bulkhead.Suspended
	ctx := m.t.Context()
	move := func(err error, to bulkhead.State, from ...bulkhead.State) {
		if m.allowed(b, err, from...) {
			b.state = to
		}
	}
	steps := map[string]func(){
		"create":  m.create,
		"remove":  func() { m.remove(b) },
		"pause":   func() { move(b.Pause(ctx), paused, running, paused) },
		"suspend": func() { move(b.Suspend(ctx), suspended, running, paused, suspended) },
		"resume":  func() { move(b.Resume(ctx), running, running, paused, suspended) },
		"exec": func() {
			move(b.Resume(ctx), running, running, paused, suspended)
			if b.state == running {
				m.write(b)
			}
		},
		"fork": func() {
			if forks, err := b.Fork(ctx, 1+m.random.IntN(2)); m.allowed(b, err, running, paused) {
				for _, fork := range forks {
					m.add(fork, b.modelContent, b.origin)
				}
			}
		},
		"snapshot": func() {
			if s, err := b.Snapshot(ctx, bulkhead.SnapshotOptions{}); m.allowed(b, err, running, paused) {
				m.snapshots = append(m.snapshots, modelSnapshot{b.modelContent, s.Name, b.ID()})
				m.keepSnapshots(modelSnapshots)
			}
		},
		"policy": func() {
			if m.allowed(b, b.SetPolicy(ctx, m.policy(!b.online)), running, paused, suspended) {
				b.online = !b.online
			}
		},
	}
	if b.state == running || b.state == paused {
		steps["kill"] = func() {
			require.NoError(m.t, syscall.Kill(b.Info().PID, syscall.SIGKILL))
			require.ErrorContains(m.t, b.Wait(ctx), "killed")
			b.state = bulkhead.Ended
		}
	}
	if saved == nil {
		return steps
	}
	steps["restore"] = func() {
		m.add(create(m.t, m.engine, bulkhead.Spec{Snapshot: saved.name}), saved.modelContent, saved.name)
	}
	steps["rollback"] = func() {
		err := b.Rollback(ctx, saved.name)
		if saved.of != b.ID() && saved.name != b.origin {
			require.ErrorIs(m.t, err, bulkhead.ErrInvalid)
			return
		}
		require.NoError(m.t, err)
		b.state, b.memory, b.disk = running, saved.memory, saved.disk
	}
	return steps
}

func (m *model) step() {
	if len(m.boxes) == 0 {
		m.create()
	}
	b := m.boxes[m.random.IntN(len(m.boxes))]
	var saved *modelSnapshot
	if len(m.snapshots) > 0 {
		saved = new(m.snapshots[m.random.IntN(len(m.snapshots))])
	}
	steps := m.steps(b, saved)
	name := slices.Sorted(maps.Keys(steps))[m.random.IntN(len(steps))]
	defer func(was bulkhead.State) {
		if m.t.Failed() {
			m.t.Logf("the step was %s, of a sandbox that was %s", name, was)
		}
	}(b.state)
	steps[name]()
	m.taken[name]++
	if b.state != bulkhead.Closed {
		m.check(b)
	}
}

// warmUp has the engine make all that it makes on first use, which chance might leave
// until after the baseline.
func (m *model) warmUp(t *testing.T) {
	m.t = t
	m.create()
	for _, name := range []string{"policy", "snapshot", "suspend", "resume", "fork"} {
		m.steps(m.boxes[0], nil)[name]()
		m.check(m.boxes[0])
	}
}

// live takes some steps, and then removes all that they made.
func (m *model) live(t *testing.T) {
	m.t = t
	for range rounds(sized(3, 8), 100) {
		m.step()
	}
	for len(m.boxes) > 0 {
		m.remove(m.boxes[0])
	}
	m.keepSnapshots(0)
}

// holdings is what an engine with no sandboxes keeps of the host's.
type holdings struct{ Processes, Cgroups, Files, Descriptors, Goroutines int }

// memoryInUse returns this process's live heap, and the memory that the host cannot reclaim.
func memoryInUse(t *testing.T) (heap, host int64) {
	runtime.GC()
	runtime.GC() // the first only ages the pools
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	require.NoError(t, os.WriteFile("/proc/sys/vm/drop_caches", []byte("2"), 0))
	for _, match := range regexp.MustCompile(`(?m)^(?:AnonPages|Shmem|SUnreclaim|PageTables|SecPageTables|VmallocUsed|Percpu): +(\d+)`).FindAllStringSubmatch(hostFile(t, "/proc/meminfo"), -1) {
		kib, _ := strconv.ParseInt(match[1], 10, 64)
		host += kib << 10
	}
	return int64(stats.HeapAlloc), host
}

func TestRandomLivesMatchTheModel(t *testing.T) {
	inLab(t, func(l *lab) {
		labServe(l.listen("7"), labEcho)
		p := newPlot(t)
		config := p.config()
		config.Spares = 2
		engine, seed := open(t, config), rand.Uint64()
		t.Log("seed", seed)
		models := []*model{{}, {}}
		for i, m := range models {
			*m = model{engine: engine, random: rand.New(rand.NewPCG(seed, uint64(i))), taken: map[string]int{}}
		}
		count := func() holdings {
			s := p.survey()
			return holdings{len(s.Processes), len(s.Cgroups), len(s.Files), len(descriptorsOf(t, "/proc/self")), runtime.NumGoroutine()}
		}

		models[0].warmUp(t)
		var first holdings
		var firstHeap, firstHost int64
		for round, began := 0, time.Now(); round < 2 || time.Since(began) < time.Duration(rounds(0, 30))*time.Minute; round++ {
			var both sync.WaitGroup
			for i, m := range models {
				both.Go(func() { t.Run(fmt.Sprint(round, "/", i), m.live) })
			}
			both.Wait()
			require.False(t, t.Failed())
			require.NoError(t, engine.Warm(t.Context(), bulkhead.Spec{Memory: 128 * mib, Policy: &bulkhead.Policy{}}))
			heap, host := memoryInUse(t)
			if round == 0 {
				first, firstHeap, firstHost = count(), heap, host
			}
			t.Logf("after %v: %+v, a heap of %d KiB, and %d MiB of the host's", time.Since(began).Round(time.Second), count(), heap>>10, host>>20)
			snapAwait(t, fmt.Sprintf("no more than %+v", first), func() bool {
				now := count()
				return now.Processes <= first.Processes && now.Cgroups <= first.Cgroups && now.Files <= first.Files &&
					now.Descriptors <= first.Descriptors && now.Goroutines <= first.Goroutines+jailerThreads
			})
			require.Less(t, heap, firstHeap+2*mib)
			if os.Getenv("BULKHEAD_EMULATED") != "" { // elsewhere, other programs count too
				require.Less(t, host, firstHost+64*mib)
			}
		}
		for _, m := range models {
			t.Log("steps:", m.taken)
		}
	})
}
