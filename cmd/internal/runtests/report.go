package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"
)

const slowestShown = 15

// result is how a job ended.
type result struct {
	job  *job
	took time.Duration
	log  string
	err  error
}

// report prints results as they come, and sums them up.
type report struct {
	verbose bool

	mu      sync.Mutex
	out     io.Writer
	results []result
}

func (r *report) say(format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	fmt.Fprintf(r.out, format+"\n", args...)
}

func row(verdict string, took time.Duration, name string) string {
	return fmt.Sprintf("%-4s %6.1fs  %s", verdict, took.Seconds(), name)
}

func (r *report) line(verdict string, took time.Duration, name string) {
	r.say("%s", row(verdict, took, name))
}

// part is indented, since its time is within its job's.
func (r *report) part(name string, passed bool, took time.Duration) {
	verdict := "FAIL"
	if passed {
		verdict = "ok"
	}
	r.line(verdict, took, "  "+name)
}

func (res result) row() string {
	if res.err != nil {
		return row("FAIL", res.took, res.job.name+": "+res.err.Error())
	}
	return row("ok", res.took, res.job.name)
}

func (r *report) add(res result) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.results = append(r.results, res)
	if res.log != "" && (res.err != nil || r.verbose) {
		fmt.Fprintln(r.out, strings.TrimSuffix(res.log, "\n"))
	}
	fmt.Fprintln(r.out, res.row())
}

// finish prints the slowest jobs, the failures and the total, once every job has ended.
// It returns the times of the jobs that passed, and an error if any did not.
func (r *report) finish(wall time.Duration) (times, error) {
	slices.SortStableFunc(r.results, func(a, b result) int { return cmp.Compare(b.took, a.took) })
	if len(r.results) > slowestShown {
		r.say("\nThe slowest:")
		for _, res := range r.results[:slowestShown] {
			r.line("", res.took, res.job.name)
		}
	}
	r.say("")

	passed, failed := times{}, 0
	var sum time.Duration
	for _, res := range r.results {
		sum += res.took
		if res.err != nil {
			failed++
			r.say("%s", res.row())
		} else {
			passed[res.job.name] = res.took.Round(time.Millisecond).Seconds()
		}
	}
	r.say("%d of %d jobs passed in %v; their own times add up to %v",
		len(r.results)-failed, len(r.results), wall.Round(time.Second), sum.Round(time.Second))
	if failed > 0 {
		return passed, fmt.Errorf("%d failed", failed)
	}
	return passed, nil
}
