package engine

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/storage/login"
)

// maxCredential is over the longest tokens that clouds give out as passwords.
const maxCredential = 64 << 10

// OpenImage opens a stored image by a user's name for it, and never pulls.
func (e *Engine) OpenImage(name string) (*image.Image, error) {
	if err := image.CheckVisible(name); err != nil {
		return nil, err
	}
	return e.images.Acquire(name)
}

// TagImage gives a stored image another name.
func (e *Engine) TagImage(ctx context.Context, name, newName string) (api.ImageInfo, error) {
	newName, err := image.NewName(newName)
	if err != nil {
		return api.ImageInfo{}, err
	}
	img, err := e.OpenImage(name)
	if err != nil {
		return api.ImageInfo{}, err
	}
	defer img.Close()
	return e.addImage(newName, func() (image.Info, error) { return e.images.Tag(ctx, img, newName, img.Config) })
}

// ExportImage writes a stored image as an OCI archive.
func (e *Engine) ExportImage(ctx context.Context, name string, w io.Writer) error {
	img, err := e.OpenImage(name)
	if err != nil {
		return err
	}
	defer img.Close()
	return e.images.Export(ctx, img, w)
}

// PushImage sends a stored image to a registry, and returns its digest there.
func (e *Engine) PushImage(ctx context.Context, name string, o api.PushOptions) (digest string, err error) {
	credentials, err := PushLogin(o)
	if err != nil {
		return "", err
	}
	img, err := e.OpenImage(name)
	if err != nil {
		return "", err
	}
	defer img.Close()
	return e.images.Push(ctx, img, cmp.Or(o.Destination, name), credentials, o.Progress)
}

// PushLogin returns the credentials that o brings, or nil.
func PushLogin(o api.PushOptions) (*login.Credentials, error) {
	switch {
	case o.Username == "" && o.Password == "":
		return nil, nil
	case o.Username == "" || o.Password == "" || strings.Contains(o.Username, ":"):
		return nil, fmt.Errorf("%w credentials: give both a user name, which has no colon, and a password", api.ErrInvalid)
	case len(o.Username)+len(o.Password) > maxCredential:
		return nil, fmt.Errorf("%w credentials: they are over %d bytes", api.ErrInvalid, maxCredential)
	}
	return &login.Credentials{Username: o.Username, Password: o.Password}, nil
}
