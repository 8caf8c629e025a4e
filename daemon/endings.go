package daemon

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/daemon/fleet"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
)

const (
	endingsDir = "endings"
	// endingHours is how many whole hours are kept, besides this one.
	endingHours = 24
	// fanOut is how many characters of an ID name its file, so that a lookup reads a thousandth of a day.
	fanOut = 2
)

// endings remembers for a day why each sandbox was removed. There is a folder for each hour, of files
// of JSON lines. Nothing is synced, since a lost line only makes a message vaguer.
type endings struct{ dir string }

// ending is stored.
type ending struct {
	api.Ending
	Owner string `json:"owner,omitempty"`
	Name  string `json:"name,omitempty"`
}

func endingOf(e *engine.Ending) *ending {
	r := decodeRecord(e.Tenant)
	return &ending{e.Ending, r.Owner, r.Name}
}

func hourOf(t time.Time) int64 { return t.Unix() / int64(time.Hour/time.Second) }

func (all endings) folder(hour int64) string {
	return filepath.Join(all.dir, strconv.FormatInt(hour, 10))
}

func fileOfName(name string) string { return fmt.Sprintf("name-%.1x", sha256.Sum256([]byte(name))) }

func (all endings) add(e *ending) error {
	line, _ := json.Marshal(e) // none of its types can fail
	folder := all.folder(hourOf(e.Time))
	files := []string{e.Sandbox[:fanOut]}
	if e.Name != "" {
		files = append(files, fileOfName(e.Name))
	}
	err := os.MkdirAll(folder, 0o700)
	for _, name := range files {
		f, failure := os.OpenFile(filepath.Join(folder, name), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
		if failure == nil {
			// The first newline ends a line that a crash has cut short.
			_, failure = f.Write(fmt.Appendf(nil, "\n%s\n", line))
			failure = errors.Join(failure, f.Close())
		}
		err = errors.Join(err, failure)
	}
	return err
}

// latest returns the last of who's endings in a file that has text in it, and that matches.
func (all endings) latest(who caller, file, text string, matches func(*ending) bool) (found *ending) {
	now := hourOf(time.Now())
	for hour := now; hour >= now-endingHours && found == nil; hour-- {
		lines, _ := os.ReadFile(filepath.Join(all.folder(hour), file)) // most hours have none
		for line := range bytes.Lines(lines) {
			if e := (&ending{}); bytes.Contains(line, []byte(text)) && json.Unmarshal(line, e) == nil && who.owns(e.Owner) && matches(e) {
				found = e
			}
		}
	}
	return found
}

func (all endings) named(who caller, name string) *ending {
	return all.latest(who, fileOfName(name), name, func(e *ending) bool { return e.Name == name })
}

// find takes a name, an ID, or the start of one.
func (all endings) find(who caller, text string) *ending {
	if found := all.named(who, text); found != nil || len(text) < fanOut || !fleet.IsID(strings.Repeat(text[:fanOut], 10)) {
		return found
	}
	return all.latest(who, text[:fanOut], text, func(e *ending) bool { return strings.HasPrefix(e.Sandbox, text) })
}

func (all endings) prune() {
	folders, _ := os.ReadDir(all.dir) // there may be none yet
	for _, folder := range folders {
		if hour, _ := strconv.ParseInt(folder.Name(), 10, 64); hour < hourOf(time.Now())-endingHours {
			_ = os.RemoveAll(filepath.Join(all.dir, folder.Name())) // the next time will do
		}
	}
}

// notFound says why a sandbox is gone, if it was the caller's and that is remembered.
func (s *Server) notFound(who caller, text string) error {
	if e := s.endings.find(who, text); e != nil {
		return e.refusal()
	}
	return missing("sandbox", text)
}

func (e *ending) refusal() error {
	how := e.Why()
	if e.Failure != "" {
		how += fmt.Sprintf(", after it had ended at %s: %s", cmp.Or(e.Failed, e.Time).Format(time.RFC3339), e.Failure)
	}
	failure := refuse(http.StatusNotFound, "sandbox %s was not found: it was removed at %s %s", cmp.Or(e.Name, e.Sandbox), e.Time.Format(time.RFC3339), how)
	failure.Ending = &e.Ending
	return failure
}

// title is for [api.Ending.By].
func (c caller) title() string {
	if c.operator {
		return "the operator"
	}
	return fmt.Sprintf("the key %q", c.Name)
}
