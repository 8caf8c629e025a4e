package bulkhead

import (
	"context"
	"errors"
	"time"

	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
)

// Errors about images, for use with [errors.Is]. A pull or an import that fails
// stores nothing.
var (
	// ErrImageNotFound means that the store, or the registry, has no such image.
	ErrImageNotFound = image.ErrNotFound
	// ErrImageInUse means that a sandbox runs the image.
	ErrImageInUse = image.ErrInUse
	// ErrImageName means that a name is not of the form [HOST/]NAME[:TAG][@DIGEST].
	ErrImageName = image.ErrName
	// ErrImagePlatform means that the image is for another system or architecture.
	ErrImagePlatform = image.ErrPlatform
	// ErrImageDigest means that a part of the image does not match its digest.
	ErrImageDigest = image.ErrDigest
	// ErrImageTruncated means that a layer or an archive ends early.
	ErrImageTruncated = image.ErrTruncated
	// ErrImageLimit means that the image passes [ImageLimits] or a fixed limit.
	ErrImageLimit = image.ErrLimit
)

// ImageInfo describes a stored image.
type ImageInfo struct {
	// Name is in its normal form, such as "python:3.13".
	Name string `json:"name"`
	// Digest is that of the index or manifest that the name stood for. A docker
	// save archive gives its config's, and a plain root that of its tar stream.
	Digest string `json:"digest"`
	// Size is the space that the image's disk takes on the host, in bytes.
	// Images with the same layers share one disk.
	Size  int64     `json:"size"`
	Added time.Time `json:"added"`

	// These are the image's ENV, USER, WORKDIR, ENTRYPOINT and CMD.
	Env        []string `json:"env,omitempty"`
	User       string   `json:"user,omitempty"`
	WorkDir    string   `json:"workdir,omitempty"`
	Entrypoint []string `json:"entrypoint,omitempty"`
	Cmd        []string `json:"cmd,omitempty"`
}

// ImageProgress says how far a pull or an import has come. It is reported often,
// on the caller's goroutine.
type ImageProgress struct {
	// Waiting is set while another pull converts the same layers.
	Waiting bool
	// Layer counts from 1 to Layers. Both are 0 while an import reads its file
	// or plain folder.
	Layer, Layers int
	// Done and Total count the bytes read, over all layers. Total is 0 if unknown.
	Done, Total int64
}

// ImageLimits bounds what one image may cost to pull or import. Each limit counts
// over all layers, with the files that later layers replace. A field that is not
// positive takes its default.
type ImageLimits struct {
	// Size bounds the bytes read, and the bytes unpacked. Default 128 GiB.
	Size int64
	// Ratio bounds the bytes unpacked for each byte read, beyond the first GiB.
	// Default 100.
	Ratio int64
	// Entries bounds files, folders, links and whiteouts. Default 2,000,000.
	Entries int64
	// Metadata bounds the bytes of names, link targets and extended attributes,
	// which are held in memory. Default 256 MiB.
	Metadata int64
}

func (l ImageLimits) internal() image.Limits {
	return image.Limits{Size: l.Size, Ratio: l.Ratio, Entries: l.Entries, Metadata: l.Metadata}
}

// PullImage fetches an image from its registry, with the credentials in Docker's
// config. It always asks what the name stands for now, and downloads layers only
// if the store lacks their disk. progress may be nil.
func (e *Engine) PullImage(ctx context.Context, name string, progress func(ImageProgress)) (ImageInfo, error) {
	return e.addImage(func() (image.Info, error) { return e.images.Pull(ctx, name, relayProgress(progress)) })
}

// PullPublicImage is PullImage with no credentials. So it proves that anyone may have the
// image, even if the store has it already.
func (e *Engine) PullPublicImage(ctx context.Context, name string, progress func(ImageProgress)) (ImageInfo, error) {
	return e.addImage(func() (image.Info, error) { return e.images.PullPublic(ctx, name, relayProgress(progress)) })
}

func (e *Engine) addImage(add func() (image.Info, error)) (ImageInfo, error) {
	if err := e.checkDisk(); err != nil {
		return ImageInfo{}, err
	}
	info, err := add()
	return newImageInfo(info), err
}

// Image describes a stored image, with no use of the network.
func (e *Engine) Image(name string) (ImageInfo, error) {
	img, err := e.images.Acquire(name)
	if err != nil {
		return ImageInfo{}, err
	}
	return newImageInfo(img.Info), img.Close()
}

// ImportImage stores the image at path under name. path is an OCI layout, a docker
// save archive or a plain root file system, as a folder or a tar file, which may
// be compressed with gzip or zstd. If it holds several images, name picks one.
// progress may be nil.
func (e *Engine) ImportImage(ctx context.Context, path, name string, progress func(ImageProgress)) (ImageInfo, error) {
	return e.addImage(func() (image.Info, error) { return e.images.Import(ctx, path, name, relayProgress(progress)) })
}

// Images lists the stored images in order of name. If some cannot be read, it
// returns the others along with the error.
func (e *Engine) Images() ([]ImageInfo, error) {
	stored, err := e.images.List()
	infos := make([]ImageInfo, len(stored))
	for i, info := range stored {
		infos[i] = newImageInfo(info)
	}
	return infos, err
}

// RemoveImage removes a name, and with a disk's last name the disk. It returns
// [ErrImageInUse] rather than remove a disk that a sandbox runs, in any process.
func (e *Engine) RemoveImage(name string) error { return e.images.Remove(name) }

// acquireImage opens an image, and pulls it only if the store lacks it. The image
// cannot be removed until it is closed.
func (e *Engine) acquireImage(ctx context.Context, name string, progress func(ImageProgress)) (*image.Image, error) {
	img, err := e.images.Acquire(name)
	if !errors.Is(err, image.ErrNotFound) {
		return img, err
	}
	if _, err := e.images.Pull(ctx, name, relayProgress(progress)); err != nil {
		return nil, err
	}
	return e.images.Acquire(name)
}

func relayProgress(report func(ImageProgress)) func(image.Progress) {
	if report == nil {
		return nil
	}
	return func(p image.Progress) { report(ImageProgress(p)) }
}

func newImageInfo(info image.Info) ImageInfo {
	c := info.Config
	return ImageInfo{
		Name: info.Name, Digest: info.Digest, Size: info.Size, Added: info.Added,
		Env: c.Env, User: c.User, WorkDir: c.WorkingDir, Entrypoint: c.Entrypoint, Cmd: c.Cmd,
	}
}
