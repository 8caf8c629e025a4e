package daemon

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-vm/bulkhead/client"
)

const (
	simulatedLease = time.Minute
	// partVariable makes a process one of the simulation's. It holds the fleet's folder, and "router" or a pod's UID.
	partVariable = "BULKHEAD_SIMULATED_PART"
)

// part is a router or a worker in a process of its own, so that its CPU time can be told.
type part struct {
	b       *testing.B
	cmd     *exec.Cmd
	input   io.WriteCloser
	answers *bufio.Scanner
	url     string
}

func startPart(b *testing.B, dir, role string) *part {
	p := &part{b: b, cmd: exec.Command(os.Args[0], "-test.run=^$", "-test.bench=SimulatedFleet", "-test.benchtime=1x", "-test.timeout=0")}
	p.cmd.Env, p.cmd.Stderr = append(os.Environ(), partVariable+"="+dir+" "+role), os.Stderr
	output, err := p.cmd.StdoutPipe()
	require.NoError(b, err)
	p.input, err = p.cmd.StdinPipe()
	require.NoError(b, err)
	require.NoError(b, p.cmd.Start())
	b.Cleanup(p.stop)
	p.answers = bufio.NewScanner(output)
	p.url = p.ask("url")
	return p
}

func (p *part) ask(what string) string {
	fmt.Fprintln(p.input, what)
	for p.answers.Scan() {
		if _, answer, ok := strings.Cut(p.answers.Text(), "answer: "); ok {
			return answer
		}
		fmt.Println(p.answers.Text())
	}
	p.b.Fatal("a part has ended")
	return ""
}

func (p *part) number(what string) float64 {
	n, err := strconv.ParseFloat(p.ask(what), 64)
	require.NoError(p.b, err)
	return n
}

func (p *part) stop() {
	_ = p.input.Close()
	_ = p.cmd.Wait()
}

func playPart(b *testing.B, dir, role string) {
	f := joinFleet(b, dir, simulatedLease)
	// A benchmark's own output is held back until its end.
	f.change = func(c *Config) {
		c.Engine.Logger = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn})).With("worker", role)
	}
	var p *pod
	if role == "router" {
		f.addRouter()
	} else {
		p = f.addWorker(role)
		f.url = p.url
	}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		var answer any
		var usage syscall.Rusage
		require.NoError(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		switch lines.Text() {
		case "url":
			answer = f.url
		case "cpu":
			answer = float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1e6
		case "memory":
			answer = float64(usage.Maxrss) / 1024
		case "writes":
			answer = p.cluster.Writes.Load()
		case "running":
			answer = len(p.host.VMMs())
		case "evict":
			p.evict()
		}
		fmt.Println("answer:", answer)
	}
}

// inParallel returns how many calls it made a second.
func inParallel(b *testing.B, n int, call func(i int) error) float64 {
	var group errgroup.Group
	var next atomic.Int64
	began := time.Now()
	for range 16 {
		group.Go(func() (err error) {
			for i := int(next.Add(1)) - 1; i < n && err == nil; i = int(next.Add(1)) - 1 {
				err = call(i)
			}
			return err
		})
	}
	require.NoError(b, group.Wait())
	return float64(n) / time.Since(began).Seconds()
}

// BenchmarkSimulatedFleet has fake VMMs, a folder for a cluster and another for a bucket. $BULKHEAD_FLEET is "WORKERS SANDBOXES".
func BenchmarkSimulatedFleet(b *testing.B) {
	if dir, role, ok := strings.Cut(os.Getenv(partVariable), " "); ok {
		playPart(b, dir, role)
		return
	}
	var size, total int
	_, err := fmt.Sscan(cmp.Or(os.Getenv("BULKHEAD_FLEET"), "50 50000"), &size, &total)
	require.NoError(b, err)
	f, ctx := emptyFleet(b, simulatedLease), b.Context()
	dial := func(p *part) *client.Client {
		c, err := client.New(client.Config{Address: p.url, Key: f.key})
		require.NoError(b, err)
		return c
	}
	workers := make([]*part, size)
	for i := range workers {
		workers[i] = startPart(b, f.dir, fmt.Sprint("old", i))
	}
	sum := func(what string) (n float64) {
		for _, p := range workers {
			n += p.number(what)
		}
		return n
	}
	report := func(value float64, unit string) {
		fmt.Printf("simulated: %.4g %s\n", value, unit)
		b.ReportMetric(value, unit)
	}
	router := startPart(b, f.dir, "router")
	routed, direct, ids, bucket := dial(router), convert(workers, dial), make([]string, total), f.bucket()

	// The two kinds take turns, so that both meet the fleet equally full.
	const rounds = 10
	var seconds [2]float64
	var routerCPU float64
	for round, batch := 0, total/rounds; round < rounds; round++ {
		kind, before := (round+1)/2%2, router.number("cpu")
		seconds[kind] += float64(batch) / inParallel(b, batch, func(i int) error {
			box, err := []*client.Client{direct[i%size], routed}[kind].Create(ctx, client.Spec{})
			ids[round*batch+i] = box.ID
			return err
		})
		routerCPU += float64(kind) * (router.number("cpu") - before)
	}
	report(float64(total/2)/seconds[0], "direct-creates/s")
	report(float64(total/2)/seconds[1], "routed-creates/s")
	report(routerCPU/float64(total/2), "router-cpu-ms/create")
	require.Equal(b, bucket, f.bucket())
	report(sum("writes"), "cluster-writes-besides-leases")
	inParallel(b, total, func(i int) error { return routed.Run(ctx, ids[i], client.Command{Args: []string{"set", ids[i]}}) })
	before := router.number("cpu")
	time.Sleep(simulatedLease / 3)
	report((router.number("cpu")-before)/(simulatedLease/3).Seconds()/float64(size), "idle-router-cpu-ms/s/worker")

	// As the chart has it, a tenth go at a time, once their successors are ready. There are six of those for five, since a
	// moved sandbox and its fake VMM take 22 descriptors of one process, which may be allowed only 20,000.
	began := time.Now()
	for old := range slices.Chunk(slices.Clone(workers), max(size/10, 1)) {
		workers = workers[len(old):]
		for i := range len(old) + len(old)/5 {
			workers = append(workers, startPart(b, f.dir, fmt.Sprint("after ", old[0].url, " ", i)))
		}
		inParallel(b, len(old), func(i int) error {
			old[i].ask("evict")
			old[i].stop()
			return nil
		})
		running := convert(workers, func(p *part) float64 { return p.number("running") })
		fmt.Println("simulated:", sum("running"), "run after a wave, and on one worker", slices.Min(running), "to", slices.Max(running))
	}
	report(time.Since(began).Seconds(), "rollout-s")
	require.EqualValues(b, total, sum("running"))
	inParallel(b, total, func(i int) error {
		value, err := valueIn(ctx, routed, ids[i])
		if err == nil && value != ids[i] {
			err = fmt.Errorf("sandbox %s has %q", ids[i], value)
		}
		return err
	})
	began = time.Now()
	listed, err := routed.Sandboxes(ctx)
	require.NoError(b, err)
	require.Len(b, listed, total)
	report(time.Since(began).Seconds(), "list-s")
	report(router.number("memory"), "router-peak-MiB")
}
