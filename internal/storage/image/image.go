// Package image keeps OCI images as read-only EROFS disks.
//
// An image comes from a registry, an archive or a folder, and is converted once,
// as a stream. Registries and archives are not trusted: every blob is checked
// against its digest, every quantity has a limit, and no path in an image is ever
// used on the host. The store's own folder is trusted. A store in a root process has
// [Store.Converter] do all of that reading, as a user of its own.
//
// Several processes may use one store at once. docs/images.md gives its format.
package image

import (
	"errors"
	"os"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
)

// Errors that callers can test for with [errors.Is].
var (
	ErrNotFound  = api.ErrImageNotFound
	ErrInUse     = api.ErrImageInUse
	ErrName      = api.ErrImageName
	ErrPlatform  = api.ErrImagePlatform
	ErrDigest    = api.ErrImageDigest
	ErrTruncated = api.ErrImageTruncated
	ErrLimit     = api.ErrImageLimit
	ErrVersion   = errors.New("unknown store format")
)

// Config is what an image says about running it. The JSON names are OCI's.
type Config struct {
	Env        []string `json:"Env,omitempty"`
	User       string   `json:"User,omitempty"`
	WorkingDir string   `json:"WorkingDir,omitempty"`
	Entrypoint []string `json:"Entrypoint,omitempty"`
	Cmd        []string `json:"Cmd,omitempty"`
}

// Info describes a stored image.
type Info struct {
	// Name is the normal form of the image's name, such as "python:3.13".
	Name string `json:"name"`
	// Digest is that of the index or manifest that the name stood for. A docker
	// save archive has neither and gives its config's; a plain root gives that
	// of its tar stream.
	Digest string `json:"digest"`
	// DiskID is 64 hex digits. Images with the same DiskID have the same disk,
	// byte for byte, in any store.
	DiskID string `json:"disk"`
	// Size is the space that the disk takes on the host, in bytes.
	Size   int64     `json:"size"`
	Added  time.Time `json:"added"`
	Config Config    `json:"config"`
}

// Image is a stored image that cannot be removed until it is closed.
type Image struct {
	Info
	// Disk is open for reading. It belongs to the Image.
	Disk *os.File
	// Path names the disk. The file never changes, so it may be hard-linked.
	Path string
}

// Close releases the image. It may be called twice.
func (i *Image) Close() error {
	if err := unlock(i.Disk); !errors.Is(err, os.ErrClosed) {
		return err
	}
	return nil
}

// Progress says how far a pull or an import has come.
type Progress = api.ImageProgress
