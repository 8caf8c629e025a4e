package main

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"time"
)

// times has the seconds that each job took when it last passed.
type times map[string]float64

// loadTimes treats a missing or damaged file as empty, since times only set the order.
func loadTimes(path string) times {
	var kept times
	text, err := os.ReadFile(path)
	if err != nil || json.Unmarshal(text, &kept) != nil || kept == nil {
		return times{}
	}
	return kept
}

// save adds to what the file holds, which may have changed since this run began.
func (t times) save(path string) error {
	kept := loadTimes(path)
	for name, seconds := range t {
		kept[name] = seconds
	}
	text, err := json.MarshalIndent(kept, "", "\t")
	if err != nil {
		return err
	}
	draft := fmt.Sprintf("%s.%d", path, os.Getpid())
	if err := os.WriteFile(draft, text, 0o644); err != nil {
		return err
	}
	return os.Rename(draft, path)
}

// manyGuests matches the families of tests that start many guests or processes.
var manyGuests = regexp.MustCompile(` Test(Verify|E2B|Daemon|Remote|Restart|Network|Random|Kills|Bench)`)

// expect returns a job's last time, or else a guess that is good enough to order by.
func (t times) expect(j *job) time.Duration {
	if seconds, ok := t[j.name]; ok {
		return time.Duration(seconds * float64(time.Second))
	}
	switch {
	case j.place.kind == native || j.place.intel():
		return time.Minute
	case manyGuests.MatchString(j.name):
		return 30 * time.Second
	}
	return 10*time.Second + time.Duration(len(j.tests))*time.Second
}
