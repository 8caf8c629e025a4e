package envd

import (
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

const (
	// MaxLogEntries is how many of a sandbox's entries are kept.
	MaxLogEntries = 1000
	maxLogValue   = 256
)

// Levels are those of a [LogEntry], the least grave first.
var Levels = []string{"debug", levelInfo, levelWarn, "error"}

const levelInfo, levelWarn = "info", "warn"

// LogEntry is something that happened to a sandbox.
type LogEntry struct {
	Time    time.Time         `json:"timestamp"`
	Level   string            `json:"level"`
	Message string            `json:"message"`
	Fields  map[string]string `json:"fields"`
}

// Log keeps a sandbox's latest entries, in memory. The zero value is empty.
type Log struct {
	mu      sync.Mutex
	entries []LogEntry
}

// Add logs what has happened, or with a failure what has not. fields may be nil.
func (l *Log) Add(logger, message string, fields map[string]string, failure error) {
	entry := LogEntry{Level: levelInfo, Message: message, Fields: map[string]string{"logger": logger}}
	maps.Copy(entry.Fields, fields)
	if failure != nil {
		entry.Level, entry.Fields["error"] = levelWarn, failure.Error()
	}
	for name, value := range entry.Fields {
		// The CLI prints these, and some are a guest's.
		entry.Fields[name] = protocol.Printable(strings.ToValidUTF8(value[:min(len(value), maxLogValue)], ""))
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	entry.Time = time.Now().UTC()
	l.entries = append(l.entries[max(len(l.entries)+1-MaxLogEntries, 0):], entry)
}

// Entries returns them oldest first. Their fields must not be changed.
func (l *Log) Entries() []LogEntry {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.entries)
}
