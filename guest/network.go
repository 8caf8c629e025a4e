package guest

import (
	"encoding/binary"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
)

func setUpNetwork(n *protocol.Network) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("set up the network: %w", err)
	}
	defer unix.Close(fd)
	if err := bringUp(fd, "lo"); err != nil || n == nil {
		return err
	}
	// The gateway speaks only IPv4. Without this the guest would keep asking for routers.
	if err := writeFile("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1"); err != nil {
		return err
	}
	mask := binary.BigEndian.AppendUint32(nil, ^uint32(0)<<(32-n.PrefixBits))
	err = errors.Join(setAddress(fd, unix.SIOCSIFADDR, n.Address[:]), setAddress(fd, unix.SIOCSIFNETMASK, mask),
		bringUp(fd, "eth0"), addDefaultRoute(fd, n.Gateway))
	if err != nil {
		return fmt.Errorf("set up eth0: %w", err)
	}
	return nil
}

func bringUp(fd int, name string) error {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP | unix.IFF_MULTICAST)
	if err := unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request); err != nil {
		return fmt.Errorf("bring %s up: %w", name, err)
	}
	return nil
}

func setAddress(fd int, which uint, address []byte) error {
	request, err := unix.NewIfreq("eth0")
	if err != nil {
		return err
	}
	return errors.Join(request.SetInet4Addr(address), unix.IoctlIfreq(fd, which, request))
}
