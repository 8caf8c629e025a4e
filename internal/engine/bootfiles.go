package engine

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/storage/image"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/internal/sys/assets"
)

// bootFiles is what a guest is booted from, or the boot cache restored over.
type bootFiles struct {
	kernel, agent, root *store.File
	// rootVersion is the same only for roots with the same content.
	rootVersion string
	rootName    string
	defaults    settings
	// blanks, if set, stand in for the volumes of a guest that is booted for the boot cache.
	blanks []blank
}

func (e *Engine) openBootFiles(ctx context.Context, spec *api.Spec, mayPull bool) (_ *bootFiles, err error) {
	b := &bootFiles{rootName: cmp.Or(spec.Image, spec.RootFS, e.asset(assets.Root))}
	defer func() {
		if err != nil {
			b.release()
		}
	}()
	if err := e.openAssets(b); err != nil {
		return nil, err
	}
	if spec.Image == "" {
		if b.root, err = store.OpenForeign(e.wayTo(b.rootName)); err == nil {
			b.rootVersion = b.root.Foreign
			return b, nil
		}
		if info, _ := os.Stat(b.rootName); info != nil && info.IsDir() {
			return nil, fmt.Errorf("%w root %q: it is a folder; make it an image with \"bulkhead image import\"", api.ErrInvalid, b.rootName)
		}
		if errors.Is(err, fs.ErrPermission) {
			return nil, fmt.Errorf("%w root %q: user %d cannot read it; let that user, or import it as an image", api.ErrInvalid, b.rootName, os.Geteuid())
		}
		return nil, fmt.Errorf("the root disk: %w", err)
	}

	var img *image.Image
	if mayPull {
		img, err = e.AcquireImage(ctx, spec.Image, spec.Progress)
	} else {
		img, err = e.images.Acquire(spec.Image)
	}
	if err != nil {
		return nil, err
	}
	c := img.Config
	b.rootVersion, b.defaults = img.DiskID, settings{
		Image: img.Name, User: protocol.Text(c.User), Dir: protocol.Text(c.WorkingDir), Env: protocol.Convert[protocol.Text](c.Env),
		Entrypoint: protocol.Convert[protocol.Text](c.Entrypoint), Cmd: protocol.Convert[protocol.Text](c.Cmd),
	}
	// The open files are what keep the image from being removed.
	b.root, err = store.NewRoot(img.Disk, img.Deltas)
	return b, err
}

func (e *Engine) openAssets(b *bootFiles) (err error) {
	if b.kernel, err = store.OpenForeign(e.wayTo(e.asset(assets.Kernel))); err != nil {
		return fmt.Errorf("%w: %w; run \"bulkhead setup\" to build one", api.ErrKernel, err)
	}
	b.agent, err = store.OpenForeign(e.wayTo(e.asset(assets.Agent)))
	return err
}

func (b *bootFiles) release() {
	b.kernel.Release()
	b.agent.Release()
	b.root.Release()
}

// rootType reads the root's magic number, and checks that none of it is missing.
// That is all that the engine ever reads of a guest's file system. A root's deltas are for its VMM to check.
func (b *bootFiles) rootType() (kind string, err error) {
	var head [2048]byte
	if _, err := b.root.ReadAt(head[:min(int64(len(head)), b.root.Size)], 0); err != nil {
		return "", &fs.PathError{Op: "read", Path: b.rootName, Err: errors.Unwrap(err)}
	}
	le, super := binary.LittleEndian, head[1024:]
	var size uint64
	switch {
	case le.Uint32(super) == 0xe0f5e1e2:
		kind, size = "erofs", uint64(le.Uint32(super[36:]))<<min(super[12], 16)
	case le.Uint16(super[56:]) == 0xef53:
		kind, size = "ext4", uint64(le.Uint32(super[4:]))<<(10+min(le.Uint32(super[24:]), 6))
	case string(head[:4]) == "hsqs":
		kind, size = "squashfs", le.Uint64(head[40:])
	default:
		return "", fmt.Errorf("the root %q is %w, or is not an EROFS, ext4 or SquashFS disk without partitions", b.rootName, api.ErrCorrupt)
	}
	if size > uint64(b.root.Size&^511) || b.root.Size < int64(len(head)) {
		return "", fmt.Errorf("the root %q is %w: it has %d bytes, and its %s file system has %d", b.rootName, api.ErrCorrupt, b.root.Size, kind, size)
	}
	return kind, nil
}

func (b *bootFiles) unbooted(shape store.Shape) *store.Snapshot {
	return &store.Snapshot{Manifest: store.Manifest{Shape: shape}, AgentDisk: b.agent, RootDisk: b.root}
}
