package daemon

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
)

const (
	defaultPage = 100
	maxPage     = 1000
)

// position is a place in a listing. It stays valid while things come and go.
type position struct {
	created int64
	name    string
}

func (p position) compare(other position) int {
	return cmp.Or(cmp.Compare(p.created, other.created), strings.Compare(p.name, other.name))
}

// page returns the part of items that the query asks for, and names the next in a header.
func page[T any](c *call, items []T, at func(T) position) ([]T, error) {
	query := c.r.URL.Query()
	limit, err := strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(defaultPage)))
	if err != nil || limit < 1 || limit > maxPage {
		return nil, invalid("the limit is from 1 to %d", maxPage)
	}
	direction, ok := map[string]int{"": -1, "desc": -1, "asc": 1}[query.Get("order")]
	if !ok {
		return nil, invalid("the order is asc or desc")
	}
	if token := query.Get("nextToken"); token != "" {
		digits, name, _ := strings.Cut(token, "_")
		created, err := strconv.ParseInt(digits, 10, 64)
		if err != nil || name == "" {
			return nil, invalid("nextToken is not one that a listing gave")
		}
		items = slices.DeleteFunc(items, func(item T) bool { return direction*at(item).compare(position{created, name}) <= 0 })
	}
	slices.SortFunc(items, func(a, b T) int { return direction * at(a).compare(at(b)) })
	if len(items) > limit {
		items = items[:limit]
		last := at(items[limit-1])
		c.w.Header().Set("X-Next-Token", strconv.FormatInt(last.created, 10)+"_"+last.name)
	}
	return items, nil
}
