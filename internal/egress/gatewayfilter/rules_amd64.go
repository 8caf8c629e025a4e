// Package gatewayfilter holds the seccomp table of bulkhead-gateway.
package gatewayfilter

import (
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/jailer"
)

// atWorkingFolder is AT_FDCWD as a register holds it.
const atWorkingFolder = 1<<64 + unix.AT_FDCWD

// Rules returns the system calls that the gateway may make in its jail.
func Rules() []jailer.Rule {
	const flags = unix.SOCK_CLOEXEC | unix.SOCK_NONBLOCK
	allow, is, only := jailer.Allow, jailer.Is, jailer.Only
	return append(jailer.RuntimeRules(),
		// There are no Unix sockets: abstract ones belong to the network namespace, which is the host's.
		allow("socket", unix.SYS_SOCKET, "TCP and UDP to servers",
			is(0, unix.AF_INET, unix.AF_INET6), is(1, unix.SOCK_STREAM|flags, unix.SOCK_DGRAM|flags), is(2, 0, unix.IPPROTO_TCP)),
		allow("socket", unix.SYS_SOCKET, "asking whether an address is the host's own",
			is(0, unix.AF_NETLINK), is(2, unix.NETLINK_ROUTE)),
		allow("connect", unix.SYS_CONNECT, "servers"),
		allow("bind", unix.SYS_BIND, "netlink, and package net's probe for IPv6; there is no listen"),
		allow("accept4", unix.SYS_ACCEPT4, "guests' connections, on sockets that the engine passed in"),
		allow("getsockname", unix.SYS_GETSOCKNAME, "the address that a guest dialled"),
		allow("getpeername", unix.SYS_GETPEERNAME, "package net, for each connection"),
		allow("getsockopt", unix.SYS_GETSOCKOPT, "a socket's type and protocol, and the result of a connect",
			is(1, unix.SOL_SOCKET), is(2, unix.SO_TYPE, unix.SO_PROTOCOL, unix.SO_ERROR)),
		allow("setsockopt", unix.SYS_SETSOCKOPT, "resets, keep-alives, and package net's defaults",
			is(1, unix.SOL_SOCKET), is(2, unix.SO_LINGER, unix.SO_KEEPALIVE, unix.SO_BROADCAST)),
		allow("setsockopt", unix.SYS_SETSOCKOPT, "the same",
			is(1, unix.IPPROTO_TCP), is(2, unix.TCP_NODELAY, unix.TCP_KEEPIDLE, unix.TCP_KEEPINTVL, unix.TCP_KEEPCNT)),
		allow("setsockopt", unix.SYS_SETSOCKOPT, "the same", is(1, unix.IPPROTO_IPV6), is(2, unix.IPV6_V6ONLY)),
		allow("shutdown", unix.SYS_SHUTDOWN, "half-closed connections"),
		allow("read", unix.SYS_READ, "sockets"),
		allow("write", unix.SYS_WRITE, "sockets, and its last words"),
		allow("recvfrom", unix.SYS_RECVFROM, "datagrams and netlink"),
		allow("sendto", unix.SYS_SENDTO, "netlink"),
		allow("recvmsg", unix.SYS_RECVMSG, "datagrams, and calls from the engine"),
		allow("sendmsg", unix.SYS_SENDMSG, "datagrams, and calls to the engine"),
		allow("fcntl", unix.SYS_FCNTL, "taking over a socket", is(1, unix.F_GETFL, unix.F_SETFL, unix.F_DUPFD_CLOEXEC)),
		allow("close", unix.SYS_CLOSE, "finished sockets"),
		allow("getrandom", unix.SYS_GETRANDOM, "TLS"),

		// Packages net and time look for their files, and the root is empty.
		allow("openat", unix.SYS_OPENAT, "files that are not there", is(0, atWorkingFolder), only(2, unix.O_RDONLY|unix.O_CLOEXEC)),
		allow("newfstatat", unix.SYS_NEWFSTATAT, "the same", is(0, atWorkingFolder)),
		allow("uname", unix.SYS_UNAME, "package net's default search domain; the name is the jail's"),

		allow("mmap", unix.SYS_MMAP, "the heap; never executable",
			only(2, unix.PROT_READ|unix.PROT_WRITE), only(3, unix.MAP_PRIVATE|unix.MAP_FIXED|unix.MAP_ANONYMOUS|unix.MAP_DROPPABLE)),
		allow("munmap", unix.SYS_MUNMAP, "the heap"),
		allow("madvise", unix.SYS_MADVISE, "the scavenger",
			is(2, unix.MADV_DONTNEED, unix.MADV_FREE, unix.MADV_HUGEPAGE, unix.MADV_NOHUGEPAGE, unix.MADV_COLLAPSE)),
	)
}
