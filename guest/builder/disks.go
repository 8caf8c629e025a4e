package builder

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/builder/files"
)

// workFolder is in memory, and outside the root. Nothing in it is cleared up, since the guest ends.
const workFolder = "/dev/.bulkhead/builder"

func mount(source, target, kind string, flags uintptr, options string) error {
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return fmt.Errorf("mount on %s: %w", target, err)
	}
	return nil
}

// mountImage returns where the image is, with nothing of the agent's in it.
func mountImage() (string, error) {
	folder, err := os.MkdirTemp(workFolder, "lower")
	if err != nil {
		return "", err
	}
	for _, kind := range [][2]string{{"erofs", ""}, {"squashfs", ""}, {"ext4", "noload"}} {
		if err = mount("/dev/vdb", folder, kind[0], unix.MS_RDONLY, kind[1]); err == nil {
			break
		}
	}
	return folder, err
}

// mountDisk returns where the top of the writable disk is.
func mountDisk() (string, error) {
	const folder = workFolder + "/disk"
	if err := os.Mkdir(folder, 0o700); errors.Is(err, os.ErrExist) {
		return folder, nil
	} else if err != nil {
		return "", err
	}
	return folder, mount("/dev/vdc", folder, "ext4", unix.MS_NOATIME, "")
}

// newFolderOnDisk returns an empty folder beside the overlay's, and so in no layer.
func newFolderOnDisk() (string, error) {
	disk, err := mountDisk()
	if err != nil {
		return "", err
	}
	folder, err := os.MkdirTemp(disk, "tree")
	if err != nil {
		return "", err
	}
	return folder, os.Chmod(folder, 0o755)
}

// overlayDiff compares an overlay, whose upper and work folders are in top, with its image.
func overlayDiff(image, merged, top string) files.Diff {
	return files.Diff{Old: image, New: merged, Upper: top + "/upper", Indexed: !isEmpty(top + "/work/index")}
}

// isEmpty reports true for a folder that is missing too.
func isEmpty(folder string) bool {
	f, err := os.Open(folder)
	if err != nil {
		return errors.Is(err, os.ErrNotExist)
	}
	defer f.Close()
	_, err = f.Readdirnames(1)
	return errors.Is(err, io.EOF)
}

// changeImage writes the layer of what change does. That gets an overlay of its own, where even
// /dev and /etc/hosts are the image's.
func changeImage(out io.Writer, change func(root string) error) error {
	image, err := mountImage()
	if err != nil {
		return err
	}
	top, err := newFolderOnDisk()
	if err != nil {
		return err
	}
	const root = workFolder + "/tree"
	for _, folder := range []string{root, top + "/upper", top + "/work"} {
		if err := os.Mkdir(folder, 0o755); err != nil {
			return err
		}
	}
	options := fmt.Sprintf("lowerdir=%s,upperdir=%s/upper,workdir=%[2]s/work,index=on,xino=on", image, top)
	if err := mount("overlay", root, "overlay", 0, options); err != nil {
		return err
	}
	if err := change(root); err != nil {
		return err
	}
	return overlayDiff(image, root, top).Write(out)
}
