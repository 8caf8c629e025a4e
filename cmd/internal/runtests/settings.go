package main

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

var kinds = []string{"unit", "emulate", "host", "lives", "hosts"}

// settings are the arguments, and the variables that the Makefile documents.
type settings struct {
	kinds []string
	full  bool // BULKHEAD_FULL, or the argument "full"
	soak  bool // BULKHEAD_SOAK

	// These narrow the kind "host", and choose where it runs.
	packages []string       // PKG
	tests    *regexp.Regexp // RUN, up to its first slash
	subtests string         // the rest of RUN, with that slash
	emulate  string         // EMULATE

	memory  string // MEMORY
	slots   int    // HOSTS
	verbose bool   // V
}

func readSettings(args []string, getenv func(string) string, cpus int, memory uint64) (*settings, error) {
	s := &settings{
		kinds:    args,
		full:     getenv("BULKHEAD_FULL") != "",
		soak:     getenv("BULKHEAD_SOAK") != "",
		packages: strings.Fields(cmp.Or(strings.TrimSpace(getenv("PKG")), "./...")),
		emulate:  strings.Join(strings.Fields(getenv("EMULATE")), " "),
		memory:   cmp.Or(getenv("MEMORY"), "8G"),
		// A host commits only the memory that it touches, and few tests touch much.
		slots:   max(1, min(cpus, 4, int(memory>>32))),
		verbose: getenv("V") != "",
	}
	if len(args) > 0 && args[0] == "full" {
		s.full, s.kinds = true, args[1:]
	}
	if len(s.kinds) == 0 {
		return nil, fmt.Errorf("name the kinds of test to run, from %v", kinds)
	}
	for _, kind := range s.kinds {
		if !slices.Contains(kinds, kind) {
			return nil, fmt.Errorf("there are no tests of the kind %q; the kinds are %v", kind, kinds)
		}
	}

	var err error
	if hosts := getenv("HOSTS"); hosts != "" {
		s.slots, err = strconv.Atoi(hosts)
		if err != nil || s.slots < 1 || s.slots > 99 {
			return nil, errors.New("HOSTS must be a number from 1 to 99")
		}
	}
	tests, subtests, found := strings.Cut(getenv("RUN"), "/")
	if found {
		s.subtests = "/" + subtests
	}
	if s.tests, err = regexp.Compile(tests); err != nil {
		return nil, fmt.Errorf("RUN: %w", err)
	}
	return s, nil
}

// selects reports whether the kind "host" has a test.
func (s *settings) selects(test string) bool {
	if s.tests.String() != "" {
		return s.tests.MatchString(test)
	}
	return s.affords(test)
}

// affords reports whether this run has time for a test.
func (s *settings) affords(test string) bool {
	return s.full || s.soak || !slices.Contains(fullOnly, test)
}

// limit is how long a job on a host may take, by that host's clock.
func (s *settings) limit() time.Duration {
	if s.soak {
		return 6 * time.Hour
	}
	return 20 * time.Minute
}
