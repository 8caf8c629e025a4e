package guest

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

func ioctl[T any](fd int, request uintptr, arg *T) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(unsafe.Pointer(arg))); errno != 0 {
		return errno
	}
	return nil
}

// reseed mixes seed into the pool, and has every generator in the kernel and the
// vDSO take a new key from it at once.
func reseed(random int, seed []byte) error {
	info := struct { // struct rand_pool_info, from linux/random.h
		bits, size int32
		data       [64]byte
	}{}
	info.size = int32(copy(info.data[:], seed))
	info.bits = 8 * info.size
	if err := ioctl(random, unix.RNDADDENTROPY, &info); err != nil {
		return err
	}
	return unix.IoctlSetInt(random, unix.RNDRESEEDCRNG, 0)
}

func addDefaultRoute(fd int, gateway [4]byte) error {
	anywhere := unix.RawSockaddrInet4{Family: unix.AF_INET}
	return ioctl(fd, unix.SIOCADDRT, &struct { // struct rtentry, from linux/route.h
		_                          uint64
		destination, gateway, mask unix.RawSockaddrInet4
		flags                      uint16
		_                          [62]byte
	}{destination: anywhere, gateway: unix.RawSockaddrInet4{Family: unix.AF_INET, Addr: gateway}, mask: anywhere, flags: unix.RTF_UP | unix.RTF_GATEWAY})
}
