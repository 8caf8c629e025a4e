package templates

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

const (
	// maxOutput bounds what a build's commands add to its log.
	maxOutput = 8 << 20
	maxLine   = 8 << 10
)

// The levels of an [Entry].
const (
	Info  = "info"
	Warn  = "warn"
	Error = "error"
)

// Entry is a line of a build's log.
type Entry struct {
	Time    time.Time `json:"timestamp"`
	Level   string    `json:"level"`
	Step    string    `json:"step,omitempty"`
	Message string    `json:"message"`
}

func (c *Catalog) logPath(name Name, id string) string { return c.path(name, id+".log") }

func (c *Catalog) removeLog(name Name, id string) error {
	err := c.store().RemoveFile(c.logPath(name, id))
	if err != nil || c.Fleet == nil {
		return err
	}
	return c.putLog(id, nil)
}

// Log returns a build's log so far.
func (c *Catalog) Log(name Name, b *Build) (entries []json.RawMessage, err error) {
	defer c.store().User().Act()()
	data, err := os.ReadFile(c.logPath(name, b.ID))
	if errors.Is(err, fs.ErrNotExist) {
		if c.Fleet == nil {
			return nil, nil
		}
		data, err = c.sharedLog(b.ID)
	}
	for line := range bytes.Lines(data) {
		if bytes.HasSuffix(line, []byte("\n")) { // or it is being written
			entries = append(entries, line)
		}
	}
	return entries, err
}

// buildLog turns what commands print into entries. A full disk costs it entries, and no more.
type buildLog struct {
	mu      sync.Mutex
	file    *os.File
	step    string
	partial []byte
	output  int
}

// Say adds an entry, and makes step that of the output which follows.
func (l *buildLog) Say(level, step, message string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.endLineLocked()
	l.step = step
	l.addLocked(level, message)
}

// Write takes a guest's output.
func (l *buildLog) Write(data []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, b := range data {
		if b == '\n' || b == '\r' || len(l.partial) == maxLine {
			l.endLineLocked()
		}
		if b != '\n' && b != '\r' {
			l.partial = append(l.partial, b)
		}
	}
	return len(data), nil
}

func (l *buildLog) endLineLocked() {
	line := string(l.partial)
	l.partial = l.partial[:0]
	if line == "" || l.output > maxOutput {
		return
	}
	l.output += l.addLocked(Info, line)
	if l.output > maxOutput {
		l.addLocked(Warn, "The log is full, so the rest of the commands' output is left out")
	}
}

func (l *buildLog) addLocked(level, message string) (size int) {
	message = protocol.Printable(strings.ReplaceAll(message[:min(len(message), maxLine)], "\t", "    "))
	line, _ := json.Marshal(Entry{time.Now().UTC(), level, l.step, message}) // none of its types can fail
	_, _ = l.file.Write(append(line, '\n'))
	return len(line)
}
