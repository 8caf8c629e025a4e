package guest

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

func volumeDevice(index int) string { return fmt.Sprintf("/dev/vd%c", 'd'+index) }

// volumes are those that are mounted, at boot or at the first thaw.
type volumes struct {
	mu      sync.Mutex
	mounted []protocol.Volume
}

func (all *volumes) mount(volumes []protocol.Volume) error {
	all.mu.Lock()
	defer all.mu.Unlock()
	for i, v := range volumes {
		if err := os.MkdirAll(string(v.Path), 0o755); err != nil {
			return err
		}
		flags, options := uintptr(0), "discard"
		if v.ReadOnly {
			flags, options = unix.MS_RDONLY, ""
		}
		err := mount(volumeDevice(i), string(v.Path), "ext4", flags, options)
		if v.ReadOnly && errors.Is(err, unix.EROFS) {
			return fmt.Errorf("the volume for %s was left unclean; attach it for writing once, which repairs it", v.Path)
		}
		if err != nil {
			return err
		}
		all.mounted = append(all.mounted, v)
	}
	return nil
}

// freeze writes everything out and marks each volume clean. Unlike an
// unmount, it works whatever else still holds the file system.
func (all *volumes) freeze() (err error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	const fiFreeze = 0xc0045877 // from linux/fs.h
	unix.Sync()
	for i, v := range all.mounted {
		var device, mounted unix.Stat_t
		if v.ReadOnly || unix.Stat(volumeDevice(i), &device) != nil || unix.Stat(string(v.Path), &mounted) != nil || mounted.Dev != device.Rdev {
			continue
		}
		f, failure := os.Open(string(v.Path))
		if failure == nil {
			failure = errors.Join(unix.IoctlSetInt(int(f.Fd()), fiFreeze, 0), f.Close())
		}
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("write out the volume at %s: %w", v.Path, failure))
		}
	}
	return err
}
