package engine

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/sys/assets"
)

func (e *Engine) openImages(o *Options) (err error) {
	if e.images, err = image.Open(e.store.Path("images"), e.store.User()); err != nil {
		return err
	}
	l := e.config.ImageLimits
	e.images.Limits = image.Limits{Size: l.Size, Ratio: l.Ratio, Entries: l.Entries, Metadata: l.Metadata}
	if err := e.images.Registries.SetMirrors(e.config.RegistryMirrors, e.log); err != nil {
		return err
	}
	// Only a process that stays root, on the real host, has privilege to keep from an image.
	if os.Geteuid() == 0 && o.Front == nil && o.Jails == nil {
		e.images.Converter = &image.Converter{Program: e.asset(assets.Converter), IDs: e.jailIDs()}
	}
	return nil
}

// ImageStore returns the store itself, which unlike the engine's calls takes internal names.
// Call [Engine.CheckDisk] before adding to it.
func (e *Engine) ImageStore() *image.Store { return e.images }

// CheckDisk returns [api.ErrFull] if the state folder is down to its reserve.
func (e *Engine) CheckDisk() error { return e.checkDisk() }

// ImportStream is ImportImage of a tar stream.
func (e *Engine) ImportStream(ctx context.Context, stream io.Reader, name string) (api.ImageInfo, error) {
	return e.addImage(name, func() (image.Info, error) { return e.images.ImportStream(ctx, stream, name) })
}

// PullImage fetches an image from its registry, with the credentials in Docker's config.
func (e *Engine) PullImage(ctx context.Context, name string, progress func(api.ImageProgress)) (api.ImageInfo, error) {
	return e.addImage(name, func() (image.Info, error) { return e.images.Pull(ctx, name, progress) })
}

// PullPublicImage is PullImage with no credentials. So it proves that anyone may have the
// image, even if the store has it already.
func (e *Engine) PullPublicImage(ctx context.Context, name string, progress func(api.ImageProgress)) (api.ImageInfo, error) {
	return e.addImage(name, func() (image.Info, error) { return e.images.PullPublic(ctx, name, progress) })
}

func (e *Engine) addImage(name string, add func() (image.Info, error)) (api.ImageInfo, error) {
	if err := image.CheckOrdinary(name); err != nil {
		return api.ImageInfo{}, err
	}
	if err := e.checkDisk(); err != nil {
		return api.ImageInfo{}, err
	}
	info, err := add()
	return DescribeImage(info), err
}

// Image describes a stored image, with no use of the network.
func (e *Engine) Image(name string) (api.ImageInfo, error) {
	if err := image.CheckVisible(name); err != nil {
		return api.ImageInfo{}, err
	}
	img, err := e.images.Acquire(name)
	if err != nil {
		return api.ImageInfo{}, err
	}
	return DescribeImage(img.Info), img.Close()
}

// ImportImage stores the image at path under name.
func (e *Engine) ImportImage(ctx context.Context, path, name string, progress func(api.ImageProgress)) (api.ImageInfo, error) {
	return e.addImage(name, func() (image.Info, error) { return e.images.Import(ctx, path, name, progress) })
}

// Images lists the stored images in order of name. If some cannot be read, it
// returns the others along with the error.
func (e *Engine) Images() ([]api.ImageInfo, error) {
	stored, err := e.images.ListVisible()
	owned, unread := e.images.ListPrefix(image.AllOwnedPrefix)
	stored, err = append(stored, owned...), errors.Join(err, unread)
	slices.SortFunc(stored, func(a, b image.Info) int { return strings.Compare(a.Name, b.Name) })
	infos := make([]api.ImageInfo, len(stored))
	for i, info := range stored {
		infos[i] = DescribeImage(info)
	}
	return infos, err
}

// RemoveImage removes a name, and the layers that no other image has.
func (e *Engine) RemoveImage(name string) error {
	if err := image.CheckVisible(name); err != nil {
		return err
	}
	return e.images.Remove(name)
}

// AcquireImage opens an image, and pulls it only if the store lacks it. It takes internal
// names, and never pulls those. The image cannot be removed until it is closed.
func (e *Engine) AcquireImage(ctx context.Context, name string, progress func(api.ImageProgress)) (*image.Image, error) {
	img, err := e.images.Acquire(name)
	if !errors.Is(err, image.ErrNotFound) || image.CheckOrdinary(name) != nil {
		return img, err
	}
	if _, err := e.PullImage(ctx, name, progress); err != nil {
		return nil, err
	}
	return e.images.Acquire(name)
}

// DescribeImage returns what users are told of a stored image.
func DescribeImage(info image.Info) api.ImageInfo {
	c := info.Config
	return api.ImageInfo{
		Name: info.Name, Digest: info.Digest, Size: info.Size, Added: info.Added,
		Env: c.Env, User: c.User, WorkDir: c.WorkingDir, Entrypoint: c.Entrypoint, Cmd: c.Cmd,
	}
}
