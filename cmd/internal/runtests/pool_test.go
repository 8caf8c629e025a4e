package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-vm/bulkhead/emulate"
)

// TestMain also plays hosts: a sound one, and those that fail once they have a request.
func TestMain(m *testing.M) {
	if len(os.Args) != 3 || os.Args[1] != "play" {
		os.Exit(m.Run())
	}
	role := os.Args[2]
	switch role {
	case "sound":
		_ = work(os.Stdin, os.Stdout, beatEvery)
		syscall.Exit(0) // os.Exit would wait a second for the race detector
	case "stillborn":
		os.Exit(emulate.StatusFailed)
	}
	fmt.Println("{}")
	_ = json.NewDecoder(os.Stdin).Decode(new(request))
	switch role {
	case "dies":
		os.Exit(emulate.StatusFailed)
	case "stalls":
		_, _ = io.Copy(io.Discard, os.Stdin)
	}
	os.Exit(2)
}

// rig is a pool whose hosts play some roles in turn, and are sound after those.
type rig struct {
	*pool
	printed strings.Builder

	mu    sync.Mutex
	hosts []*host
}

func newRig(slots int, roles ...string) *rig {
	r := &rig{}
	r.pool = &pool{slots: slots, report: &report{out: &r.printed}, start: func(ctx context.Context, where place) (*host, error) {
		r.mu.Lock()
		defer r.mu.Unlock()
		role, silence := "sound", time.Minute
		if len(r.hosts) < len(roles) {
			role = roles[len(r.hosts)]
		}
		if role == "stalls" {
			silence = time.Millisecond
		}
		h, err := startHost(ctx, where, silence, []string{"/proc/self/exe", "play", role})
		r.hosts = append(r.hosts, h)
		return h, err
	}}
	return r
}

func (r *rig) finish(ctx context.Context, jobs ...*job) (times, error) {
	r.run(ctx, jobs)
	return r.report.finish(time.Second)
}

// scripted is a job that passes if its script does.
func scripted(name string, where place, script string) *job {
	script += " && echo '--- PASS: Test (0.00s)'"
	return &job{name: name, place: where, tests: []string{"Test"}, request: request{Args: []string{"sh", "-c", script}}}
}

func TestOnlyALostHostEarnsOneMoreTry(t *testing.T) {
	intel := place{emulated, "--cpu intel"}
	for name, c := range map[string]struct {
		where  place
		roles  []string
		script string
		hosts  int
		passes bool
	}{
		"a host dies":            {usualHost, []string{"dies"}, "true", 2, true},
		"a host stops its clock": {usualHost, []string{"stalls"}, "true", 2, true},
		"a host does not boot":   {usualHost, []string{"stillborn"}, "true", 2, true},
		"two hosts die":          {usualHost, []string{"dies", "stalls"}, "true", 2, false},
		"Intel's host dies":      {intel, []string{"dies"}, "true", 1, false},
		"the worker crashes":     {usualHost, []string{"crashes"}, "true", 1, false},
		"the test fails":         {usualHost, nil, "exit 125", 1, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(1, c.roles...)
			_, err := r.finish(t.Context(), scripted("job", c.where, c.script))
			assert.Equal(t, c.passes, err == nil, r.printed.String())
			assert.Len(t, r.hosts, c.hosts)
		})
	}
}

func TestAHostThatCannotStartFailsItsJobsAtOnce(t *testing.T) {
	r := newRig(1, "stillborn", "stillborn")
	_, err := r.finish(t.Context(), scripted("a", usualHost, "true"), scripted("b", usualHost, "true"))
	assert.EqualError(t, err, "2 failed")
	assert.Len(t, r.hosts, 2)
}

func TestAFailureShowsItsOutputAndStopsNoOtherJob(t *testing.T) {
	r := newRig(1)
	passed, err := r.finish(t.Context(), scripted("bad", usualHost, "echo loud >&2; false"), scripted("good", usualHost, "echo quiet"))
	assert.EqualError(t, err, "1 failed")
	assert.Regexp(t, `(?s)loud\nFAIL +[\d.]+s  bad: exit status 1\nok +[\d.]+s  good\n.*1 of 2 jobs passed`, r.printed.String())
	assert.NotContains(t, r.printed.String(), "quiet")
	assert.Contains(t, passed, "good")
	assert.NotContains(t, passed, "bad")
	assert.Len(t, r.hosts, 1)
}

func TestSlotsRunAtOnceAndKVMWaitsForNativeJobs(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, syscall.Mkfifo("meeting", 0o600))
	r := newRig(2)
	_, err := r.finish(t.Context(),
		scripted("KVM", place{kind: onKVM}, "test -e met"),
		scripted("native", place{kind: native}, "cat meeting && : >met"),
		scripted("emulated", usualHost, ": >meeting"))
	assert.NoError(t, err, r.printed.String())
}

func TestASlotEndsItsHostBeforeItStartsAnother(t *testing.T) {
	r := newRig(1)
	start := r.start
	r.start = func(ctx context.Context, where place) (*host, error) {
		for _, earlier := range r.hosts {
			assert.NotNil(t, earlier.cmd.ProcessState)
		}
		return start(ctx, where)
	}
	_, err := r.finish(t.Context(), scripted("a", usualHost, "true"), scripted("b", place{emulated, "--linux 6.1"}, "true"))
	require.NoError(t, err)
	require.Len(t, r.hosts, 2)
	assert.NotNil(t, r.hosts[1].cmd.ProcessState)
}

func TestAnInterruptionEndsRootsTestAndStartsNoOther(t *testing.T) {
	fifo := filepath.Join(t.TempDir(), "alive")
	require.NoError(t, syscall.Mkfifo(fifo, 0o600))
	ctx, cancel := context.WithCancel(t.Context())
	var watcher sync.WaitGroup
	watcher.Go(func() {
		alive, err := os.Open(fifo)
		cancel()
		if assert.NoError(t, err) {
			defer alive.Close()
			_, _ = io.Copy(io.Discard, alive) // until the test has ended
		}
	})
	r := newRig(1)
	_, err := r.finish(ctx, scripted("endless", place{kind: onKVM}, "sleep 9999 >"+fifo), scripted("later", place{kind: onKVM}, "true"))
	watcher.Wait()
	assert.EqualError(t, err, "1 failed")
	assert.NotContains(t, r.printed.String(), "later")
}

func TestACommandGetsItsTimerSlack(t *testing.T) {
	var out strings.Builder
	r := request{Args: []string{"cat", "/proc/self/timerslack_ns"}, TimerSlack: 3 * time.Millisecond}
	require.Zero(t, r.execute(t.Context(), &out))
	assert.Equal(t, "3000000\n", out.String())
}

func TestAWorkerKeepsBeating(t *testing.T) {
	in, endInput := io.Pipe()
	beats, out := io.Pipe()
	ended := make(chan error)
	go func() { ended <- work(in, out, time.Millisecond) }()
	for decoder, n := json.NewDecoder(beats), 0; n < 3; n++ {
		var m message
		require.NoError(t, decoder.Decode(&m))
		assert.Zero(t, m)
	}
	endInput.Close()
	beats.Close()
	assert.NoError(t, <-ended)
}
