package client

import (
	"context"
	"io"
	"net/http"

	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// Snapshots lists the caller's snapshots, oldest first.
func (c *Client) Snapshots(ctx context.Context) ([]Snapshot, error) {
	return fetch[[]Snapshot](ctx, c, http.MethodGet, "/snapshots", nil)
}

// RemoveSnapshot removes a snapshot.
func (c *Client) RemoveSnapshot(ctx context.Context, name string) error {
	return c.do(ctx, http.MethodDelete, "/snapshots"+segment(name), nil)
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
	return c.do(ctx, http.MethodDelete, "/volumes"+segment(name), nil)
}

// PullImage has the daemon fetch an image.
func (c *Client) PullImage(ctx context.Context, name string) (ImageInfo, error) {
	return fetch[ImageInfo](ctx, c, http.MethodPost, "/images", wire.Name{Name: name})
}

// ImportImage stores a tar stream under name. It holds an OCI layout, a docker save archive or
// a plain root, and may be compressed with gzip or zstd. A key may not.
func (c *Client) ImportImage(ctx context.Context, archive io.Reader, name string) (info ImageInfo, err error) {
	err = c.upload(ctx, "/images"+segment(name), "application/x-tar", &info, func(w io.Writer) error {
		_, err := io.Copy(w, archive)
		return err
	})
	return info, err
}

// Images lists the stored images that the caller may use.
func (c *Client) Images(ctx context.Context) ([]ImageInfo, error) {
	return fetch[[]ImageInfo](ctx, c, http.MethodGet, "/images", nil)
}

// RemoveImage removes an image. A key may remove only its own.
func (c *Client) RemoveImage(ctx context.Context, name string) error {
	return c.do(ctx, http.MethodDelete, "/images"+segment(name), nil)
}
