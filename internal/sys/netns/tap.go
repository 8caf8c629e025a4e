package netns

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// vnetHeaderSize is that of struct virtio_net_hdr_v1, in linux/virtio_net.h.
const vnetHeaderSize = 12

// OpenTap opens, and if need be makes, a tap in the calling thread's namespace.
func OpenTap(name string) (*os.File, error) {
	// Not os.OpenFile: that would add the tap to this process's poller, which
	// would then wake for every frame meant for the VMM.
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open /dev/net/tun (try modprobe tun): %w", err)
	}
	request, err := unix.NewIfreq(name)
	if err == nil {
		request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
		err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
	}
	if err == nil {
		err = unix.IoctlSetPointerInt(fd, unix.TUNSETVNETHDRSZ, vnetHeaderSize)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("make the tap: %w", err)
	}
	return os.NewFile(uintptr(fd), name), nil
}
