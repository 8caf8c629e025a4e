package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
)

// transcript reads a job's output as it comes, and judges the job.
type transcript struct {
	job *job
	// part hears of each test of a job that has several, and each package of "go test".
	part func(name string, passed bool, took time.Duration)

	partial         []byte // a line that has not ended
	kept            strings.Builder
	passed, skipped []string
	// running has the output of "go test" by package and test, until that passes.
	running map[[2]string]string
}

func newTranscript(j *job, part func(string, bool, time.Duration)) *transcript {
	return &transcript{job: j, part: part, running: map[[2]string]string{}}
}

func (t *transcript) Write(p []byte) (int, error) {
	t.partial = append(t.partial, p...)
	for {
		end := bytes.IndexByte(t.partial, '\n') + 1
		if end == 0 {
			return len(p), nil
		}
		if t.job.tests == nil {
			t.readEvent(t.partial[:end])
		} else {
			t.readLine(string(t.partial[:end]))
		}
		t.partial = t.partial[end:]
	}
}

// ending is not anchored, since it follows whatever a test printed last, with or without a newline.
var ending = regexp.MustCompile(`--- (PASS|FAIL|SKIP): (\S+) \(([\d.]+s)\)`)

// readLine takes a line from a test binary that has -test.v.
func (t *transcript) readLine(line string) {
	t.kept.WriteString(line)
	match := ending.FindStringSubmatch(line)
	if match == nil {
		return
	}
	verdict, test := match[1], match[2]
	switch verdict {
	case "PASS":
		t.passed = append(t.passed, test)
	case "SKIP":
		t.skipped = append(t.skipped, test)
	}
	if len(t.job.tests) > 1 && slices.Contains(t.job.tests, test) {
		took, _ := time.ParseDuration(match[3])
		t.part(t.job.Dir+" "+test+t.job.place.label(), verdict == "PASS", took)
	}
}

// readEvent takes a line from "go test -json", and keeps the output of what did not pass.
func (t *transcript) readEvent(line []byte) {
	var e struct {
		Action, Package, Test, Output string
		Elapsed                       float64
	}
	if json.Unmarshal(line, &e) != nil {
		t.kept.Write(line)
		return
	}
	key := [2]string{e.Package, e.Test}
	switch e.Action {
	case "build-output":
		t.kept.WriteString(e.Output)
	case "output":
		t.running[key] += e.Output
	case "pass", "fail", "skip":
		// A package "skips" when it has no tests.
		skipped := e.Action == "skip" && e.Test != ""
		if skipped {
			t.skipped = append(t.skipped, e.Package+" "+e.Test)
		}
		if skipped || e.Action == "fail" {
			t.kept.WriteString(t.running[key])
		}
		delete(t.running, key)
		if e.Test == "" && e.Action != "skip" {
			t.part(e.Package, e.Action == "pass", time.Duration(e.Elapsed*float64(time.Second)))
		}
	}
}

// log includes the output of tests that never ended, as after a timeout.
func (t *transcript) log() string {
	log := t.kept.String()
	for _, output := range t.running {
		log += output
	}
	return log + string(t.partial)
}

// verdict fails a job that skipped a test or never ran it, though it exits with 0.
func (t *transcript) verdict(status int) error {
	if status != 0 {
		return fmt.Errorf("exit status %d", status)
	}
	if len(t.skipped) > 0 {
		return fmt.Errorf("no test may skip, and these did: %s", strings.Join(t.skipped, ", "))
	}
	for _, test := range t.job.tests {
		if !slices.Contains(t.passed, test) {
			return fmt.Errorf("%s did not run", test)
		}
	}
	return nil
}
