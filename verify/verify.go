// Package verify checks the promises of docs/security.md on the host that it runs on.
//
// A check is one attempt, made twice: against a guard, where it must not get
// through, and as a control, where it must. Whether it got through is judged out
// here, from a canary, a mock or the host's own counters, and never on a guest's word.
// The attempts are ordinary calls and malformed input.
//
// It trusts the engine to start sandboxes, and nothing in them.
package verify

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/internal/sys/undo"
)

// check is one behaviour.
type check struct {
	name string
	// promise is what must hold, and control how the attempt is changed to get through.
	promise, control string
	// attempt reports whether it got through.
	attempt func(*trial) bool
}

var areas = []struct {
	name   string
	checks []check
}{
	{"host", hostChecks},
	{"neighbours", neighbourChecks},
	{"forks", forkChecks},
	{"leftovers", leftoverChecks},
	{"virtio", virtioChecks},
	{"agent", agentChecks},
	{"jail", jailChecks},
	{"limits", limitChecks},
	{"egress", egressChecks},
	{"containers", containerChecks},
	{"gateway", gatewayChecks},
	{"secrets", secretChecks},
	{"files", fileChecks},
	{"snapshots", snapshotChecks},
	{"api", apiChecks},
}

// Areas lists the names that Options.Areas can hold.
func Areas() (names []string) {
	for _, a := range areas {
		names = append(names, a.name)
	}
	return names
}

// Options says what to check.
type Options struct {
	// Config is the engine's. Its StateDir must be an empty folder, and its Upstream
	// is replaced by the mocks.
	Config bulkhead.Config
	// Areas selects by area, and Only by a check's name. Each selects all if empty.
	Areas []string
	Only  *regexp.Regexp
	// Progress gets a line for each area.
	Progress io.Writer
}

// List returns the selected checks, with no verdicts.
func List(o Options) (*Report, error) {
	for _, name := range o.Areas {
		if !slices.Contains(Areas(), name) {
			return nil, fmt.Errorf("there is no area %.40q; the areas are %v", name, Areas())
		}
	}
	report := newReport()
	for _, a := range areas {
		for _, c := range a.checks {
			name := a.name + "/" + c.name
			if (len(o.Areas) == 0 || slices.Contains(o.Areas, a.name)) && (o.Only == nil || o.Only.MatchString(name)) {
				report.Results = append(report.Results, Result{Area: a.name, Name: name, Promise: c.promise, Control: c.control, attempt: c.attempt})
			}
		}
	}
	if len(report.Results) == 0 {
		return nil, errors.New("no check is selected")
	}
	return report, nil
}

// Run runs the selected checks, in a process that Isolated started.
func Run(ctx context.Context, o Options) (*Report, error) {
	report, err := List(o)
	if err != nil {
		return nil, err
	}
	if err := enterNamespaces(); err != nil {
		return nil, err
	}
	var b *bench
	for i := range report.Results {
		r := &report.Results[i]
		if i == 0 || r.Area != report.Results[i-1].Area {
			fmt.Fprintln(o.Progress, "Checking:", r.Area)
			b = &bench{ctx: ctx, config: o.Config, fixtures: map[string]*fixture{}}
		}
		began := time.Now()
		r.Verdict, r.Detail = b.judge(r.attempt)
		r.Seconds = time.Since(began).Seconds()
		if ctx.Err() != nil || i == len(report.Results)-1 || r.Area != report.Results[i+1].Area {
			if err := b.cleanup.Run(); err != nil && r.Verdict == Held {
				r.Verdict, r.Detail = NotRun, "its area could not be cleared up: "+err.Error()
			}
		}
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
	}
	return report, nil
}

// bench holds what the checks of one area share.
type bench struct {
	ctx      context.Context
	config   bulkhead.Config
	fixtures map[string]*fixture
	cleanup  undo.Stack
}

// judge meets the guard first, so that the control can leave nothing for it to find.
func (b *bench) judge(attempt func(*trial) bool) (_ Verdict, detail string) {
	switch through, note, err := b.try(attempt, false); {
	case through:
		return Breached, note
	case err != nil:
		return NotRun, err.Error()
	}
	switch through, note, err := b.try(attempt, true); {
	case err != nil:
		return NotRun, "the control could not run: " + err.Error()
	case !through:
		return NotRun, "the control did not get through either, so this shows nothing: " + note
	}
	return Held, ""
}

func (b *bench) try(attempt func(*trial) bool, control bool) (through bool, note string, err error) {
	ctx, cancel := context.WithTimeout(b.ctx, 3*b.patience())
	defer cancel()
	t := &trial{bench: b, ctx: ctx, control: control, mark: newMark(), cleanup: new(undo.Stack)}
	err = catch(func() { through = attempt(t) })
	return through, t.note, errors.Join(err, t.cleanup.Run())
}

// abandoned carries, up to catch, the reason that an attempt cannot be made.
type abandoned struct{ error }

func catch(f func()) (err error) {
	defer func() {
		switch r := recover().(type) {
		case nil:
		case abandoned:
			err = r.error
		default:
			panic(r)
		}
	}()
	f()
	return nil
}

// ensure and must are for the steps that only set an attempt up.
func ensure(err error) {
	if err != nil {
		panic(abandoned{err})
	}
}

func must[T any](value T, err error) T {
	ensure(err)
	return value
}

func readFile(path string) string { return string(must(os.ReadFile(path))) }
