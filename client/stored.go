package client

import (
	"context"
	"net/http"

	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// Snapshots lists the caller's snapshots, oldest first.
func (c *Client) Snapshots(ctx context.Context) ([]Snapshot, error) {
	return fetch[[]Snapshot](ctx, c, http.MethodGet, "/snapshots", nil)
}

// RemoveSnapshot removes a snapshot.
func (c *Client) RemoveSnapshot(ctx context.Context, name string) error {
	return c.do(ctx, http.MethodDelete, "/snapshots"+wire.Segment(name), nil)
}

// CreateVolume makes an empty volume.
func (c *Client) CreateVolume(ctx context.Context, v Volume) (Volume, error) {
	return fetch[Volume](ctx, c, http.MethodPost, "/volumes", v)
}

// Volumes lists the caller's volumes.
func (c *Client) Volumes(ctx context.Context) ([]Volume, error) {
	return fetch[[]Volume](ctx, c, http.MethodGet, "/volumes", nil)
}

// RemoveVolume removes a volume that no sandbox has.
func (c *Client) RemoveVolume(ctx context.Context, name string) error {
	return c.do(ctx, http.MethodDelete, "/volumes"+wire.Segment(name), nil)
}
