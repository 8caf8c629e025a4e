package templates

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/bulkhead-vm/bulkhead/api"
)

func recipeOf(t *api.Template) Recipe {
	return Recipe{
		Image: t.Image, CPUs: t.CPUs, CPUModel: t.CPUModel, Memory: t.Memory, Disk: t.Disk,
		Start: shell(t.Start), Ready: shell(t.Ready), Policy: *cmp.Or(t.Policy, &api.Policy{}), Public: t.Public,
	}
}

// Check refuses what Create would, before an image is pulled or built for it.
func Check(t api.Template) error {
	if _, _, err := Parse("", t.Name); err != nil {
		return err
	}
	if t.Image == "" {
		return fmt.Errorf("%w template: name its image", api.ErrInvalid)
	}
	return new(recipeOf(&t)).Check()
}

// Create makes a template of a stored image, or gives one a new build.
func (c *Catalog) Create(ctx context.Context, owner string, t api.Template, storedImage string) (api.Template, error) {
	name, tag, err := Parse(owner, t.Name)
	if err != nil {
		return api.Template{}, err
	}
	if t.Public && name.Owner != "" {
		return api.Template{}, fmt.Errorf("%w template: only the operator's own can be public", api.ErrInvalid)
	}
	tag = cmp.Or(tag, DefaultTag)
	b, err := c.Request(name, []string{tag}, recipeOf(&t))
	if err != nil {
		return api.Template{}, err
	}
	job, err := c.Begin(name, b.ID)
	if err != nil {
		return api.Template{}, err
	}
	if err = job.keep(ctx, storedImage); err == nil {
		err = job.Prepare(ctx)
	}
	if err != nil {
		return api.Template{}, errors.Join(fmt.Errorf("template %q: %w", name.Name, err), job.abandon())
	}
	r, err := job.Finish()
	if err != nil {
		return api.Template{}, err
	}
	return r.Describe(cmp.Or(r.Build(b.ID), b), tag), nil
}

// keep gives the job an image, whatever becomes of that name.
func (j *Job) keep(ctx context.Context, storedImage string) error {
	images := j.catalog.Engine.ImageStore()
	img, err := images.Acquire(storedImage)
	if err != nil {
		return err
	}
	defer img.Close()
	_, err = images.Tag(ctx, img, j.Image(), img.Config)
	return err
}

func shell(script string) []string {
	if script == "" {
		return nil
	}
	return []string{"/bin/sh", "-c", script}
}
