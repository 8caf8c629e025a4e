package netfilter

import (
	"bytes"
	"errors"
	"fmt"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// ErrForeign means that a descriptor is not the tap of a namespace that [New] made.
var ErrForeign = errors.New("not a sandbox's tap")

// MISC_MAJOR and TUN_MINOR, from linux/major.h and linux/miscdevice.h.
const tunMajor, tunMinor = 10, 200

// Adopt takes over the namespace that tap is in, after its owner has died or
// closed it while another process held the tap. The guest keeps its link and the
// labels stay, but its connections are gone and everything is refused until
// [Namespace.Apply]. The caller keeps tap.
//
// tap may come from a process that is not trusted. Nothing is changed unless its
// namespace is one that [New] made, is not the caller's, and has no live owner.
func Adopt(tap *os.File) (*Namespace, error) {
	namespace, err := namespaceOf(tap)
	if err != nil {
		return nil, fmt.Errorf("netfilter: %w: %w", ErrForeign, err)
	}
	defer namespace.Close()
	enter := func() error {
		if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("enter the tap's network namespace: %w", err)
		}
		return nil
	}
	return build(enter, true, func(*Namespace) (int, error) { return findLink() })
}

// namespaceOf opens the tap's network namespace, unless it is the caller's.
func namespaceOf(tap *os.File) (*os.File, error) {
	// Not tap.Fd, which may change the mode of a file that a VMM is using.
	raw, err := tap.SyscallConn()
	if err != nil {
		return nil, err
	}
	var fd int
	closed := raw.Control(func(tap uintptr) {
		// Another driver could give the request's number another meaning.
		var stat unix.Stat_t
		if unix.Fstat(int(tap), &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFCHR || stat.Rdev != unix.Mkdev(tunMajor, tunMinor) {
			err = errors.New("it is some other kind of file")
		} else if fd, err = unix.IoctlRetInt(int(tap), unix.TUNGETDEVNETNS); err != nil {
			err = fmt.Errorf("find its network namespace: %w", err)
		}
	})
	if err = errors.Join(closed, err); err != nil {
		return nil, err
	}
	namespace := os.NewFile(uintptr(fd), "network namespace")
	found, err := namespace.Stat()
	for _, path := range []string{"/proc/self/ns/net", "/proc/thread-self/ns/net"} {
		own, failure := os.Stat(path)
		if err = errors.Join(err, failure); err == nil && os.SameFile(found, own) {
			err = errors.New("it is in this process's own network namespace")
		}
	}
	if err != nil {
		_ = namespace.Close()
		return nil, err
	}
	return namespace, nil
}

// findLink returns the index of the tap in the calling thread's namespace.
func findLink() (int, error) {
	h, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return 0, err
	}
	defer h.Close()
	link, err := h.LinkByName(tapName)
	if err != nil || !bytes.Equal(link.Attrs().HardwareAddr, mac(GatewayMAC)) {
		return 0, fmt.Errorf("%w: its namespace has no link to a guest", ErrForeign)
	}
	return link.Attrs().Index, nil
}
