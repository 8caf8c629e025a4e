package bulkhead

import (
	"context"
	"errors"
	"slices"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/templates"
)

// Template is a name that creates start from. Name one in Spec.Snapshot.
type Template = api.Template

func (e *Engine) catalog() *templates.Catalog { return &templates.Catalog{Engine: e.inner()} }

// CreateTemplate runs a template's commands, and stores it once it is ready. Only then does it
// replace one of the same name and tag.
func (e *Engine) CreateTemplate(ctx context.Context, t Template) (Template, error) {
	if err := templates.Check(t); err != nil {
		return Template{}, err
	}
	image, err := e.Image(t.Image)
	if errors.Is(err, ErrImageNotFound) {
		image, err = e.PullImage(ctx, t.Image, nil)
	}
	if err != nil {
		return Template{}, err
	}
	return e.catalog().Create(ctx, "", t, image.Name)
}

// Templates lists each tag of each template, in order of name. If some cannot be read, it
// returns the others along with the error.
func (e *Engine) Templates() (all []Template, err error) {
	records, err := e.catalog().List(func(templates.Name) bool { return true })
	for _, r := range records {
		all = append(all, r.DescribeAll()...)
	}
	return all, err
}

// RemoveTemplate removes a template, or with NAME:TAG one tag. Sandboxes that were made from it go on.
func (e *Engine) RemoveTemplate(name string) error { return e.catalog().RemoveNamed("", name) }

// findTemplate returns nil unless spec names a template, and no snapshot.
func (e *Engine) findTemplate(spec *Spec) (*templates.Found, error) {
	if spec.Snapshot == "" || spec.Image+spec.RootFS != "" {
		return nil, nil
	}
	found, err := e.catalog().Find("", spec.Snapshot)
	if errors.Is(err, ErrNotFound) {
		return nil, nil
	}
	if _, absent := e.Snapshot(spec.Snapshot); absent == nil {
		return nil, nil
	}
	return found, err
}

func (e *Engine) create(ctx context.Context, spec Spec) (*engine.Sandbox, error) {
	found, err := e.findTemplate(&spec)
	switch {
	case err != nil:
		return nil, err
	case found != nil:
		return e.catalog().Start(ctx, found, spec, engine.Extras{})
	}
	return e.inner().Create(ctx, spec, engine.Extras{})
}

func (e *Engine) warm(ctx context.Context, spec Spec) error {
	found, err := e.findTemplate(&spec)
	switch {
	case err != nil:
		return err
	case found != nil:
		return e.catalog().Warm(ctx, found, spec)
	}
	return e.inner().Warm(ctx, spec)
}

func withoutTemplates(all []Snapshot, err error) ([]Snapshot, error) {
	return slices.DeleteFunc(all, templates.IsSnapshot), err
}
