package client

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// ImageProgress says how far a pull or a push has come.
type ImageProgress = api.ImageProgress

// PushOptions says where an image goes, and as whom.
type PushOptions = api.PushOptions

// PullImage has the daemon fetch an image. The pull goes on if ctx ends, and a second call joins it.
func (c *Client) PullImage(ctx context.Context, name string) (ImageInfo, error) {
	return fetch[ImageInfo](ctx, c, http.MethodPost, "/images", wire.Name{Name: name})
}

// ImportImage stores a tar stream under name. It holds an OCI layout, a docker save archive or
// a plain root, and may be compressed with gzip or zstd. A key may not.
func (c *Client) ImportImage(ctx context.Context, archive io.Reader, name string) (info ImageInfo, err error) {
	err = c.upload(ctx, "/images"+wire.Segment(name), "application/x-tar", &info, func(w io.Writer) error {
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
	return c.do(ctx, http.MethodDelete, "/images"+wire.Segment(name), nil)
}

// FollowPull is PullImage, and reports its progress on the caller's goroutine.
func (c *Client) FollowPull(ctx context.Context, name string, progress func(ImageProgress)) (ImageInfo, error) {
	last, err := c.transfer(ctx, "/images"+wire.Segment(name)+"/pull", struct{}{}, progress)
	if err != nil {
		return ImageInfo{}, err
	}
	return *cmp.Or(last.Image, &ImageInfo{}), nil
}

// TagImage gives an image another name. For a key, that is a name of its own.
func (c *Client) TagImage(ctx context.Context, name, newName string) (ImageInfo, error) {
	return fetch[ImageInfo](ctx, c, http.MethodPost, "/images"+wire.Segment(name)+"/tag", wire.Name{Name: newName})
}

// ExportImage writes an image to w as a tar file of an OCI layout. After an error, discard
// what w has got.
func (c *Client) ExportImage(ctx context.Context, name string, w io.Writer) error {
	response, err := c.send(ctx, http.MethodGet, "/images"+wire.Segment(name)+"/archive", nil, nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if _, err := io.Copy(w, response.Body); err != nil {
		return cmp.Or(context.Cause(ctx), fmt.Errorf("the export broke off: %w", err))
	}
	return nil
}

// PushImage has the daemon send an image to a registry, and returns the digest of its manifest
// there. The push ends with ctx.
func (c *Client) PushImage(ctx context.Context, name string, options PushOptions) (digest string, err error) {
	last, err := c.transfer(ctx, "/images"+wire.Segment(name)+"/push", options, options.Progress)
	return last.Digest, err
}

// transfer returns the last line of a pull or a push. progress may be nil.
func (c *Client) transfer(ctx context.Context, path string, in any, progress func(ImageProgress)) (wire.Transfer, error) {
	body, err := json.Marshal(in)
	if err != nil {
		return wire.Transfer{}, err
	}
	response, err := c.send(ctx, http.MethodPost, path, http.Header{"Content-Type": {"application/json"}}, bytes.NewReader(body))
	if err != nil {
		return wire.Transfer{}, err
	}
	defer response.Body.Close()
	for lines := json.NewDecoder(response.Body); ; {
		var line wire.Transfer
		switch err := lines.Decode(&line); {
		case err != nil:
			return line, cmp.Or(context.Cause(ctx), fmt.Errorf("the daemon's answer broke off: %w", err))
		case line.Error != nil:
			return line, &Error{Status: line.Error.Status, Failure: line.Error.Failure, Reason: line.Error.Reason}
		case line.Progress == nil:
			return line, nil
		case progress != nil:
			progress(*line.Progress)
		}
	}
}
