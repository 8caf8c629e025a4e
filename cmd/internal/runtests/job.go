package main

import (
	"fmt"
	"regexp"
	"strings"
	"time"
)

type placeKind int

const (
	native   placeKind = iota // this machine, as the caller; the job may start one emulated host at a time
	onKVM                     // this machine's KVM, as root
	emulated                  // an emulated host
)

// place is where a job runs. Jobs with the same one can share a host, one after another.
type place struct {
	kind  placeKind
	flags string // for bulkhead-emulate
}

var usualHost = place{kind: emulated}

var cpuFlag = regexp.MustCompile(`--cpu[ =](\S+)`)

func (p place) intel() bool {
	cpu := cpuFlag.FindStringSubmatch(p.flags)
	return cpu != nil && cpu[1] != "amd"
}

func (p place) qemu() bool { return p.kind == emulated && !p.intel() }

// timerSlack halves the context switches on QEMU's host, each of which empties its TLB.
// Go's runtime sleeps for 20 µs at a time, which is less than a switch takes there.
func (p place) timerSlack() time.Duration {
	if p.qemu() {
		return 4 * time.Millisecond
	}
	return 0
}

// tries is how many hosts a job may lose. QEMU's nested virtualisation can stop a host
// dead, and nothing else has a fault that excuses a second try.
func (p place) tries() int {
	if p.qemu() {
		return 2
	}
	return 1
}

// silence is how long a live host may go without a beat. Bochs's clock, and the instruction
// clock, are far slower than ours.
func (p place) silence() time.Duration {
	if p.qemu() && !strings.Contains(p.flags, "icount") {
		return 3 * time.Minute
	}
	return 30 * time.Minute
}

// label follows a name in the report.
func (p place) label() string {
	switch {
	case p.kind == onKVM:
		return " [KVM]"
	case p.flags != "":
		return " [" + p.flags + "]"
	}
	return ""
}

// job is one run of a test binary, or of "go test".
type job struct {
	// name is for the report, and for the times that are kept.
	name  string
	place place
	request
	// tests must each pass. It is nil for "go test -json", which finds its own.
	tests []string
	// expected is how long the job is likely to take.
	expected time.Duration
}

// testJob runs some tests of a package's binary. subtests is empty, or starts with a slash.
func testJob(p *testPackage, where place, tests []string, subtests string, limit time.Duration) *job {
	name := p.dir
	if len(tests) == 1 {
		name += " " + tests[0]
	} else {
		name += fmt.Sprintf(" (%d tests)", len(tests))
	}
	pattern := "^(" + strings.Join(tests, "|") + ")$" + subtests
	return &job{
		name: name + subtests + where.label(), place: where, tests: tests,
		request: request{
			Dir: p.dir, TimerSlack: where.timerSlack(),
			Args: []string{p.binary, "-test.v", "-test.timeout=" + limit.String(), "-test.run=" + pattern},
		},
	}
}
