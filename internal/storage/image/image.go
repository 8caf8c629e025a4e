// Package image keeps OCI images as read-only EROFS disks. The first layer is a whole disk and
// each other a delta over the one before, so images store the layers that they share once.
//
// An image comes from a registry, an archive or a folder, and is converted once,
// as a stream. Registries and archives are not trusted: every blob is checked
// against its digest, every quantity has a limit, and no path in an image is ever
// used on the host. The store's own folder is trusted. A store in a root process has
// [Store.Converter] do all of that reading, as a user of its own.
//
// Several processes may use one store at once. docs/image-store.md gives its format. A
// work folder's lock comes before the store's, and that before a disk's.
package image

import (
	"errors"
	"os"
	"time"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
	"github.com/bulkhead-vm/bulkhead/internal/sys/layer"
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

// MaxLayers is the most layers that a stored image has. Those of a deeper one are joined in its last.
const MaxLayers = 1 + layer.MaxDeltas

// Info describes a stored image.
type Info struct {
	// Name is the normal form of the image's name, such as "python:3.13".
	Name string `json:"name"`
	// Digest is that of the index or manifest that the name stood for. A docker
	// save archive has neither and gives its config's; a plain root gives that
	// of its tar stream. An image that was made here has one of its DiskID, config and history.
	Digest string `json:"digest"`
	// DiskID is the ID of the last layer. Images with the same DiskID have the same disk,
	// byte for byte, in any store.
	DiskID string `json:"disk"`
	// Size is the space that all its layers take on the host, in bytes. See [TotalSize].
	Size   int64     `json:"size"`
	Added  time.Time `json:"added"`
	Author string    `json:"author,omitempty"`
	Config Config    `json:"config"`
	// Layers come oldest first. There is at least one, and History has a step for each.
	Layers  []Layer   `json:"layers"`
	History []History `json:"history"`

	flat bool // it is stored in format 1
}

// Layer is one file of an image's disk.
type Layer struct {
	// ID is 64 hex digits, and stands for this layer and all those under it.
	ID string `json:"id"`
	// Size is the space that it takes on the host, in bytes.
	Size int64 `json:"size"`
}

// TotalSize returns the space that images take together.
func TotalSize(images []Info) (total int64) {
	counted := map[string]bool{}
	for _, info := range images {
		for _, l := range info.Layers {
			if !counted[l.ID] {
				counted[l.ID] = true
				total += l.Size
			}
		}
	}
	return total
}

// Image is a stored image whose files stay in the store until it is closed.
type Image struct {
	Info
	// Disk is the first layer, and Deltas are the others, to be read as a [layer.Stack]. They
	// belong to the Image. They never change, so they may be hard-linked.
	Disk   *os.File
	Deltas []*os.File
}

func (i *Image) files() []*os.File { return append([]*os.File{i.Disk}, i.Deltas...) }

// Close releases the image. It may be called twice.
func (i *Image) Close() error {
	files := i.files()
	top := len(files) - 1
	calls.CloseAll(files[:top])
	if err := unlock(files[top]); !errors.Is(err, os.ErrClosed) {
		return err
	}
	return nil
}

// Progress says how far a pull or an import has come.
type Progress = api.ImageProgress
