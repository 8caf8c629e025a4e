package router

import (
	"cmp"
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead/client"
	"github.com/bulkhead-vm/bulkhead/daemon/internal/rpc"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

const (
	headerNext  = "X-Next-Token"
	defaultPage = 100
)

// row is a sandbox in a listing of either dialect. Its text is passed on as it came.
type row struct {
	text    json.RawMessage
	id      string
	created time.Time
	// stored is set for one that may have been resumed since its worker last looked.
	stored bool
}

func (r *row) UnmarshalJSON(text []byte) error {
	var fields struct {
		ID, SandboxID, State string
		Created, StartedAt   time.Time
		Remote               bool
	}
	err := json.Unmarshal(text, &fields)
	*r = row{slices.Clone(text), fields.ID + fields.SandboxID, cmp.Or(fields.Created, fields.StartedAt), fields.Remote || fields.State == "paused"}
	return err
}

func (r row) MarshalJSON() ([]byte, error) { return r.text, nil }

// merge returns each sandbox once, oldest first.
func merge(parts [][]row) []row {
	byID := map[string]row{}
	for _, r := range slices.Concat(parts...) {
		if other, seen := byID[r.id]; !seen || other.stored {
			byID[r.id] = r
		}
	}
	rows := slices.AppendSeq([]row{}, maps.Values(byID))
	slices.SortFunc(rows, func(a, b row) int { return cmp.Or(a.created.Compare(b.created), strings.Compare(a.id, b.id)) })
	return rows
}

func (rt *Router) listSandboxes(c *call) error {
	parts, _, err := gather[[]row](rt, c, true)
	if err == nil {
		c.writeJSON(http.StatusOK, merge(parts))
	}
	return err
}

// listPage takes the first of all the workers' pages. A token is a place in the order, so it holds for each.
func (rt *Router) listPage(c *call) error {
	parts, headers, err := gather[[]row](rt, c, true)
	if err != nil {
		return err
	}
	rows, query := merge(parts), c.r.URL.Query()
	if query.Get("order") != "asc" {
		slices.Reverse(rows)
	}
	limit, _ := strconv.Atoi(query.Get("limit")) // the workers have checked it
	limit = cmp.Or(limit, defaultPage)
	if len(rows) > limit || slices.ContainsFunc(headers, func(h http.Header) bool { return h.Get(headerNext) != "" }) {
		rows = rows[:min(len(rows), limit)]
		last := rows[len(rows)-1]
		c.w.Header().Set(headerNext, strconv.FormatInt(last.created.UnixNano(), 10)+"_"+last.id)
	}
	c.writeJSON(http.StatusOK, rows)
	return nil
}

func (rt *Router) pruneBuilds(c *call) error {
	parts, _, err := gather[wire.Pruned](rt, c, false)
	if err != nil {
		return err
	}
	var total wire.Pruned
	for _, part := range parts {
		total.Bytes += part.Bytes
	}
	c.writeJSON(http.StatusOK, total)
	return nil
}

func (rt *Router) storeUsage(c *call) error {
	parts, _, err := gather[[]client.StoreUsage](rt, c, true)
	if err != nil {
		return err
	}
	totals := []client.StoreUsage{}
	for _, part := range slices.Concat(parts...) {
		i := slices.IndexFunc(totals, func(total client.StoreUsage) bool { return total.Kind == part.Kind })
		if i < 0 {
			totals = append(totals, part)
			continue
		}
		totals[i].Count += part.Count
		totals[i].Bytes += part.Bytes
		totals[i].Reclaimable += part.Reclaimable
	}
	c.writeJSON(http.StatusOK, totals)
	return nil
}

// storeWaste lists or removes. Each item is one worker's to report.
func (rt *Router) storeWaste(c *call) error {
	if err := c.needKey(); err != nil {
		return err
	}
	if err := c.buffer(rpc.MaxMessage); err != nil {
		return err
	}
	parts, _, err := gather[[]client.Waste](rt, c, true)
	if err == nil {
		c.writeJSON(http.StatusOK, append([]client.Waste{}, slices.Concat(parts...)...))
	}
	return err
}
