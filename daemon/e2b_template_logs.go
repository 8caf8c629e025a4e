package daemon

import (
	"cmp"
	"encoding/json"
	"iter"
	"slices"
	"strconv"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/engine/templates"
)

// maxLogEntries is for each response.
const maxLogEntries = 100

var logLevels = []string{"debug", templates.Info, templates.Warn, templates.Error}

type e2bBuildStatus struct {
	Template string            `json:"templateID"`
	BuildID  string            `json:"buildID"`
	Status   templates.Status  `json:"status"`
	Entries  []templates.Entry `json:"logEntries"`
	Lines    []string          `json:"logs"`
	Reason   *e2bBuildFailure  `json:"reason,omitempty"`
}

type e2bBuildFailure struct {
	Message string `json:"message"`
	Step    string `json:"step,omitempty"`
}

type e2bBuildLog struct {
	Entries []templates.Entry `json:"logs"`
}

// logQuery is what a request asks of a build's log.
type logQuery struct {
	// from is a number of entries, or for the other route a time in milliseconds.
	from  int64
	limit int
	level int
}

func parseLogQuery(c *call, from string) (q logQuery, err error) {
	query := c.r.URL.Query()
	if q.from, err = strconv.ParseInt(cmp.Or(query.Get(from), "0"), 10, 64); err != nil || q.from < 0 {
		return q, invalid("%s is a number from 0", from)
	}
	if q.limit, err = strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(maxLogEntries))); err != nil || q.limit < 0 || q.limit > maxLogEntries {
		return q, invalid("the limit is from 0 to %d", maxLogEntries)
	}
	if q.level = slices.Index(logLevels, cmp.Or(query.Get("level"), logLevels[0])); q.level < 0 {
		return q, invalid("the level is debug, info, warn or error")
	}
	return q, nil
}

// take returns the first entries of the level that keep accepts.
func (q logQuery) take(lines iter.Seq2[int, json.RawMessage], keep func(*templates.Entry) bool) []templates.Entry {
	entries := []templates.Entry{}
	for _, line := range lines {
		if len(entries) == q.limit {
			break
		}
		var entry templates.Entry
		if json.Unmarshal(line, &entry) == nil && slices.Index(logLevels, entry.Level) >= q.level && keep(&entry) {
			entries = append(entries, entry)
		}
	}
	return entries
}

// readBuild reads the log last, so that a build which shows as finished has all of it.
func (s *Server) readBuild(c *call) (*templates.Build, []json.RawMessage, error) {
	r, err := s.ownTemplate(c)
	if err != nil {
		return nil, nil, err
	}
	b := r.Build(c.r.PathValue("buildID"))
	if b == nil {
		return nil, nil, missing("build", c.r.PathValue("buildID"))
	}
	if worker := s.catalog.Elsewhere(b); worker != "" {
		return nil, nil, misdirected{worker}
	}
	if catalog := s.engine.Catalog(); catalog != nil && b.Status == templates.Ready && time.Since(b.Finished) < 5*catalog.Settling {
		catalog.Settle(c.ctx) // so that a create which follows finds it on any worker
	}
	lines, err := s.catalog.Log(r.Name, b)
	return b, lines, err
}

func (s *Server) e2bBuildStatus(c *call, _ *none) (out e2bBuildStatus, err error) {
	q, err := parseLogQuery(c, "logsOffset")
	if err != nil {
		return out, err
	}
	b, lines, err := s.readBuild(c)
	if err != nil {
		return out, err
	}
	// The SDKs ask five times a second, for every level. What they have read is not decoded again.
	if q.level == 0 {
		lines, q.from = lines[min(q.from, int64(len(lines))):], 0
	}
	out = e2bBuildStatus{Template: c.r.PathValue("name"), BuildID: b.ID, Status: b.Status}
	out.Entries = q.take(slices.All(lines), func(*templates.Entry) bool {
		q.from--
		return q.from < 0
	})
	out.Lines = convert(out.Entries, func(e templates.Entry) string { return e.Message })
	if b.Status == templates.Failed {
		out.Reason = &e2bBuildFailure{b.Failure, b.FailedStep}
	}
	return out, nil
}

func (s *Server) e2bBuildLogs(c *call, _ *none) (out e2bBuildLog, err error) {
	q, err := parseLogQuery(c, "cursor")
	if err != nil {
		return out, err
	}
	_, lines, err := s.readBuild(c)
	switch c.r.URL.Query().Get("direction") {
	case "", "forward":
		out.Entries = q.take(slices.All(lines), func(e *templates.Entry) bool { return e.Time.UnixMilli() >= q.from })
	case "backward":
		out.Entries = q.take(slices.Backward(lines), func(e *templates.Entry) bool { return q.from == 0 || e.Time.UnixMilli() <= q.from })
	default:
		err = invalid("the direction is forward or backward")
	}
	return out, err
}
