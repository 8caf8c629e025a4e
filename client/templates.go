package client

import (
	"context"
	"net/http"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/wire"
)

// Template is a name that creates start from. Name one in Spec.Snapshot.
type Template = api.Template

// CreateTemplate runs a template's commands, and stores it once it is ready.
func (c *Client) CreateTemplate(ctx context.Context, t Template) (Template, error) {
	request, err := wire.NewTemplate(t)
	if err != nil {
		return Template{}, err
	}
	return fetch[Template](ctx, c, http.MethodPost, "/templates", request)
}

// Templates lists each tag of the caller's templates, and of the operator's public ones.
func (c *Client) Templates(ctx context.Context) ([]Template, error) {
	return fetch[[]Template](ctx, c, http.MethodGet, "/templates", nil)
}

// RemoveTemplate removes a template, or with NAME:TAG one tag.
func (c *Client) RemoveTemplate(ctx context.Context, name string) error {
	return c.do(ctx, http.MethodDelete, "/templates"+wire.Segment(name), nil)
}
