package bulkhead

import "context"

// Snapshot describes one stored snapshot.
func (e *Engine) Snapshot(name string) (Snapshot, error) { return e.inner().Snapshot(name) }

// Snapshots lists the stored snapshots, oldest first. If some cannot be read, it
// returns the others along with the error.
func (e *Engine) Snapshots() ([]Snapshot, error) { return e.inner().Snapshots() }

// RemoveSnapshot removes a snapshot, and frees the layers that nothing else uses.
// Sandboxes that were made from it go on.
func (e *Engine) RemoveSnapshot(name string) error { return e.inner().RemoveSnapshot(name) }

// CreateVolume makes an empty volume, which any user in a guest can write to.
func (e *Engine) CreateVolume(v Volume) (Volume, error) { return e.inner().CreateVolume(v) }

// Volumes lists the volumes by name. If some cannot be read, it returns the
// others along with the error.
func (e *Engine) Volumes() ([]Volume, error) { return e.inner().Volumes() }

// RemoveVolume removes a volume and all that it holds. It returns [ErrInUse] if a
// sandbox has it, running or suspended.
func (e *Engine) RemoveVolume(name string) error { return e.inner().RemoveVolume(name) }

// PullImage fetches an image from its registry, with the credentials in Docker's
// config. It always asks what the name stands for now, and downloads layers only
// if the store lacks their disk. progress may be nil.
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

// RemoveImage removes a name, and with a disk's last name the disk. It returns
// [ErrImageInUse] rather than remove a disk that a sandbox runs, in any process.
func (e *Engine) RemoveImage(name string) error { return e.inner().RemoveImage(name) }
