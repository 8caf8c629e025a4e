package daemon

import (
	"cmp"
	"encoding/json"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/daemon/internal/envd"
)

type e2bLogs struct {
	Entries []envd.LogEntry `json:"logs"`
}

type e2bLogLine struct {
	Time time.Time `json:"timestamp"`
	// Line is a JSON object.
	Line string `json:"line"`
}

type e2bLogLines struct {
	Lines   []e2bLogLine    `json:"logs"`
	Entries []envd.LogEntry `json:"logEntries"`
}

// selectLog returns the entries that a query asks for. from names its option for the first one's time.
func selectLog(entries []envd.LogEntry, query url.Values, from string) ([]envd.LogEntry, error) {
	limit, badLimit := strconv.ParseUint(cmp.Or(query.Get("limit"), strconv.Itoa(envd.MaxLogEntries)), 10, 31)
	start, badStart := strconv.ParseUint(cmp.Or(query.Get(from), "0"), 10, 63)
	least := slices.Index(envd.Levels, cmp.Or(query.Get("level"), envd.Levels[0]))
	direction := cmp.Or(query.Get("direction"), "forward")
	switch {
	case badLimit != nil || badStart != nil:
		return nil, invalid("limit is a count, and %s is in Unix milliseconds", from)
	case least < 0:
		return nil, invalid("the level is one of %s", strings.Join(envd.Levels, ", "))
	case direction != "forward" && direction != "backward":
		return nil, invalid("the direction is forward or backward")
	}
	if direction == "backward" {
		slices.Reverse(entries)
	}
	selected := []envd.LogEntry{}
	for _, entry := range entries {
		order := cmp.Compare(entry.Time.UnixMilli(), int64(start))
		passed := direction == "forward" && order < 0 || direction == "backward" && order > 0 && query.Has(from)
		if !passed && slices.Index(envd.Levels, entry.Level) >= least && strings.Contains(entry.Message, query.Get("search")) {
			selected = append(selected, entry)
		}
	}
	return selected[:min(len(selected), int(limit))], nil
}

func (s *Server) e2bLogs(c *call, _ *none) (e2bLogs, error) {
	entries, err := selectLog(c.box.guest.Log.Entries(), c.r.URL.Query(), "cursor")
	return e2bLogs{entries}, err
}

func (s *Server) e2bLogLines(c *call, _ *none) (e2bLogLines, error) {
	entries, err := selectLog(c.box.guest.Log.Entries(), c.r.URL.Query(), "start")
	return e2bLogLines{convert(entries, func(entry envd.LogEntry) e2bLogLine {
		fields := maps.Clone(entry.Fields)
		fields["level"], fields["message"] = entry.Level, entry.Message
		line, _ := json.Marshal(fields) // strings cannot fail
		return e2bLogLine{entry.Time, string(line)}
	}), entries}, err
}
