package bulkhead

import (
	"context"
	"errors"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/engine"
	"github.com/bulkhead-vm/bulkhead/internal/engine/build"
	"github.com/bulkhead-vm/bulkhead/internal/engine/dockerfile"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
)

// Build describes an image to make from a Dockerfile.
type Build = api.Build

// BuildProgress is one report of a build.
type BuildProgress = api.BuildProgress

// BuildError says which line of a Dockerfile was refused, or failed.
type BuildError = api.BuildError

// Build makes an image from a Dockerfile, and describes it by its first name. Each step that
// is not cached runs in a sandbox. A build that fails changes no name.
func (e *Engine) Build(ctx context.Context, b Build) (ImageInfo, error) {
	return dockerfile.Build(ctx, e.inner(), b)
}

// PruneBuilds removes the cached steps and cache mounts, but for those that a build is using
// and those of a daemon's keys. It returns the bytes that they took.
func (e *Engine) PruneBuilds(ctx context.Context) (freed int64, err error) {
	return build.Prune(ctx, e.inner(), "")
}

// Commit stores the sandbox's files as an image, without those of its volumes. The sandbox goes on.
func (s *Sandbox) Commit(ctx context.Context, name string) (_ ImageInfo, err error) {
	if name, err = image.NewName(name); err != nil {
		return ImageInfo{}, err
	}
	builder, err := build.New(s.inner().Engine(), build.Options{})
	if err != nil {
		return ImageInfo{}, err
	}
	defer func() { err = errors.Join(err, builder.Close()) }()
	state, err := builder.Commit(ctx, s.inner())
	if err != nil {
		return ImageInfo{}, err
	}
	info, err := builder.Name(ctx, state, name)
	return engine.DescribeImage(info), err
}
