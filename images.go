package bulkhead

import (
	"context"
	"io"

	"github.com/bulkhead-vm/bulkhead/api"
)

// PushOptions says where an image goes, and as whom.
type PushOptions = api.PushOptions

// PullImage fetches an image from a mirror or its registry, with the credentials in
// Docker's config. It always asks what the name stands for now, and downloads only
// the layers that the store lacks. progress may be nil.
func (e *Engine) PullImage(ctx context.Context, name string, progress func(ImageProgress)) (ImageInfo, error) {
	return e.inner().PullImage(ctx, name, progress)
}

// ImportImage stores the image at path under name. path is an OCI layout, a docker
// save archive or a plain root file system, as a folder or a tar file, which may
// be compressed with gzip or zstd. If it holds several images, name picks one.
// progress may be nil.
func (e *Engine) ImportImage(ctx context.Context, path, name string, progress func(ImageProgress)) (ImageInfo, error) {
	return e.inner().ImportImage(ctx, path, name, progress)
}

// Image describes a stored image, with no use of the network.
func (e *Engine) Image(name string) (ImageInfo, error) { return e.inner().Image(name) }

// Images lists the stored images in order of name. If some cannot be read, it
// returns the others along with the error.
func (e *Engine) Images() ([]ImageInfo, error) { return e.inner().Images() }

// RemoveImage removes a name, and the layers that no other image has. It returns
// [ErrImageInUse] rather than remove a disk that a sandbox runs, in any process.
func (e *Engine) RemoveImage(name string) error { return e.inner().RemoveImage(name) }

// TagImage gives a stored image another name, in place of any image that has it.
func (e *Engine) TagImage(ctx context.Context, name, newName string) (ImageInfo, error) {
	return e.inner().TagImage(ctx, name, newName)
}

// ExportImage writes a stored image to w as a tar file of an OCI layout, which
// [Engine.ImportImage] reads. After an error, discard what w has got.
func (e *Engine) ExportImage(ctx context.Context, name string, w io.Writer) error {
	return e.inner().ExportImage(ctx, name, w)
}

// PushImage sends a stored image to a registry, and returns the digest of its manifest
// there. That differs from the digest that the image was pulled by.
func (e *Engine) PushImage(ctx context.Context, name string, options PushOptions) (digest string, err error) {
	return e.inner().PushImage(ctx, name, options)
}
