package client

import (
	"context"
	"net/http"

	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// StoreUsage is the space that the caller's things of one kind take.
type StoreUsage struct {
	Kind  string `json:"kind"`
	Count int    `json:"count"`
	Bytes int64  `json:"bytes"`
	// Reclaimable is the part that is [Waste].
	Reclaimable int64 `json:"reclaimable"`
}

// Waste is something stored that has no name of its owner's, and is not in use.
type Waste struct {
	Kind  string `json:"kind"`
	Name  string `json:"name,omitempty"`
	Bytes int64  `json:"bytes"`
	// Why says what makes it waste.
	Why string `json:"why"`
}

// StoreUsage has a row for each kind.
func (c *Client) StoreUsage(ctx context.Context) ([]StoreUsage, error) {
	return fetch[[]StoreUsage](ctx, c, http.MethodGet, "/store", nil)
}

// Waste lists what Prune could remove.
func (c *Client) Waste(ctx context.Context) ([]Waste, error) {
	return fetch[[]Waste](ctx, c, http.MethodGet, "/store/waste", nil)
}

// Prune removes those of items that still are waste, and returns them.
func (c *Client) Prune(ctx context.Context, items []Waste) ([]Waste, error) {
	request := wire.Prune{Items: []string{}}
	for _, item := range items {
		request.Items = append(request.Items, item.Kind+"/"+item.Name)
	}
	return fetch[[]Waste](ctx, c, http.MethodPost, "/store/waste", request)
}
