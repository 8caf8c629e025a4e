// Package bench measures Bulkhead with the jail on, and other VMMs on the same guest.
// It runs unchanged on hardware and in the emulated host, and says which it was.
// docs/benchmarks.md gives each method.
package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"time"

	"github.com/bulkhead-vm/bulkhead"
)

const (
	mib        = 1 << 20
	maxSamples = 10_000
	maxRetries = 1000
	maxCrowd   = 10_000
	maxHeap    = 64 << 10
)

// Options says what to measure.
type Options struct {
	// Config is the engine's. The benchmarks work in a folder of their own under
	// its StateDir, and set Spares themselves. Its Timeout bounds each step.
	Config bulkhead.Config
	// Only selects groups by name. Nil selects all.
	Only *regexp.Regexp
	// Samples is how many to take of each figure, up to 10,000. The default is 10.
	Samples int
	// Crowd is how many sandboxes the group "density" keeps alive, from 10 to
	// 10,000. The default is 200.
	Crowd int
	// Heap is how many MiB the guest of the group "stall" writes to, up to 65,536. The default is 128.
	Heap int
	// Retries is how often a group that fails may start again, up to 1,000. It keeps
	// the samples that it has, and the report notes each failure.
	Retries int

	// Firecracker is the path of that program, and FirecrackerJailer that of its
	// jailer. Each is measured if it is named. QEMU is, if it is in PATH.
	Firecracker, FirecrackerJailer string
	// Python is a root disk, or else an image, that has python3. Without one the group
	// "python" is left out.
	Python string
	// Node is the same for node, and the group "node".
	Node string
	// Program is the bulkhead command and its flags. Without it the group "process" is left out.
	Program []string
	// Interpreter names a template of the code interpreter, in Config.StateDir itself. Without
	// one the group "interpreter" is left out.
	Interpreter string

	// Clock names the clock of an emulated host. Leave it empty on hardware.
	Clock string
	// Progress, if set, gets a line for each group.
	Progress io.Writer
}

type group struct {
	name string
	run  func(*session) error
}

var groups = []group{
	{"boot", measureBoot},
	{"create", measureCreate},
	{"templates", measureTemplates},
	{"disk", measureDisk},
	{"process", measureProcess},
	{"command", measureCommand},
	{"python", measurePython},
	{"node", measureNode},
	{"interpreter", measureInterpreter},
	{"fork", measureFork},
	{"stall", measureStall},
	{"snapshot", measureSnapshot},
	{"rate", measureRate},
	{"memory", measureMemory},
	{"density", measureDensity},
	{"throughput", measureThroughput},
	{"network", measureNetwork},
	{"gateway", measureGateway},
	{"cpu", measureCPU},
}

// Groups lists the names that Options.Only can select.
func Groups() (names []string) {
	for _, g := range groups {
		names = append(names, g.name)
	}
	return names
}

func (o *Options) settle() error {
	o.Samples, o.Crowd, o.Progress = cmp.Or(o.Samples, 10), cmp.Or(o.Crowd, 200), cmp.Or(o.Progress, io.Discard)
	o.Heap = cmp.Or(o.Heap, 128)
	o.Config.Timeout = cmp.Or(o.Config.Timeout, time.Minute)
	if o.Config.AssetsDir == "" {
		o.Config.AssetsDir = bulkhead.DefaultAssetsDir()
	}
	switch {
	case o.Samples < 1 || o.Samples > maxSamples:
		return fmt.Errorf("%d samples: take 1 to %d", o.Samples, maxSamples)
	case o.Crowd < fewCopies || o.Crowd > maxCrowd:
		return fmt.Errorf("a crowd of %d: use %d to %d", o.Crowd, fewCopies, maxCrowd)
	case o.Heap < 1 || o.Heap > maxHeap:
		return fmt.Errorf("a heap of %d MiB: use 1 to %d", o.Heap, maxHeap)
	case o.Retries < 0 || o.Retries > maxRetries:
		return fmt.Errorf("%d retries: allow 0 to %d", o.Retries, maxRetries)
	case o.Only != nil && !slices.ContainsFunc(Groups(), o.Only.MatchString):
		return fmt.Errorf("%q matches none of the groups %v", o.Only, Groups())
	case o.FirecrackerJailer != "" && o.Firecracker == "":
		return errors.New("a jailer needs its Firecracker to be named too")
	}
	return nil
}

// Run takes the measurements. If a group fails, it returns those that it has
// along with the error.
func Run(ctx context.Context, o Options) (_ *Report, err error) {
	if err := o.settle(); err != nil {
		return nil, err
	}
	run := &run{options: &o}
	notes, err := run.findPeers(ctx)
	if err != nil {
		return nil, err
	}
	parent := cmp.Or(o.Config.StateDir, bulkhead.DefaultStateDir)
	run.templatesDir = parent
	if err := os.MkdirAll(parent, 0o700); err != nil {
		return nil, err
	}
	if o.Config.StateDir, err = os.MkdirTemp(parent, "bench-"); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(o.Config.StateDir)) }()

	run.report = &Report{Version: reportVersion, Date: time.Now().UTC(), Machine: describeMachine(&o), Peers: run.versions, Notes: notes}
	if run.counters, err = openCounters(); err != nil {
		run.report.note("VM exits and faults were not counted: " + err.Error())
	}
	defer run.counters.close()
	for _, g := range groups {
		if o.Only != nil && !o.Only.MatchString(g.name) {
			continue
		}
		if err := run.measure(ctx, g); err != nil {
			run.report.note(fmt.Sprintf("The group %s failed, and the run ended there: %.300v", g.name, err))
			return run.report, fmt.Errorf("measure %s: %w", g.name, err)
		}
	}
	return run.report, nil
}

// run is what all groups share.
type run struct {
	options  *Options
	report   *Report
	counters *counters
	// templatesDir is the state folder that the benchmarks' own is in.
	templatesDir string
	peers
}

func (r *run) measure(ctx context.Context, g group) error {
	for retries := 0; ; retries++ {
		fmt.Fprintln(r.options.Progress, "Measuring:", g.name)
		s := r.newSession(ctx)
		err := s.end(g.run(s))
		if err == nil || retries == r.options.Retries || ctx.Err() != nil {
			return err
		}
		note := fmt.Sprintf("The group %s started again after this: %.200v", g.name, err)
		fmt.Fprintln(r.options.Progress, note)
		r.report.Notes = append(r.report.Notes, note)
	}
}
