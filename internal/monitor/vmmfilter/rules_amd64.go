// Package vmmfilter holds the system calls that bulkhead-vmm may make once it
// has entered its jail. Any other kills it.
package vmmfilter

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/jailer"
	"github.com/bulkhead-vm/bulkhead/virtio/net"
	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

// pagemapScan is _IOWR('f', 16, struct pm_scan_arg), from linux/fs.h.
const pagemapScan = 0xc0606610

// Rules returns the allowlist, busiest calls first.
func Rules() []jailer.Rule {
	kvmRequests := kvm.Requests()
	requests := make([]uint64, 0, len(kvmRequests)+1)
	for _, r := range kvmRequests {
		requests = append(requests, uint64(r))
	}
	requests = append(requests, pagemapScan, net.SetOffloadRequest)

	ioctl := jailer.Allow("ioctl", unix.SYS_IOCTL, "KVM, finding the pages that a guest has changed, and the tap's offloads", jailer.Is(1, requests...))

	return slices.Concat([]jailer.Rule{ioctl}, jailer.RuntimeRules(), []jailer.Rule{
		// Descriptors that the engine passed in.
		jailer.Allow("read", unix.SYS_READ, "event descriptors, sockets and the tap"),
		jailer.Allow("write", unix.SYS_WRITE, "event descriptors, sockets, the tap and the console"),
		jailer.Allow("readv", unix.SYS_READV, "packets and streams straight into guest memory"),
		jailer.Allow("recvmsg", unix.SYS_RECVMSG, "requests and descriptors from the engine"),
		jailer.Allow("sendmsg", unix.SYS_SENDMSG, "replies, and streams straight from guest memory"),
		jailer.Allow("shutdown", unix.SYS_SHUTDOWN, "half-closed vsock streams"),
		jailer.Allow("preadv", unix.SYS_PREADV, "disks and snapshots"),
		jailer.Allow("pwritev", unix.SYS_PWRITEV, "disks and snapshots"),
		jailer.Allow("fdatasync", unix.SYS_FDATASYNC, "a guest's flush"),
		jailer.Allow("fallocate", unix.SYS_FALLOCATE, "a guest's discard; it can free space but not claim any",
			jailer.Is(1, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE)),
		jailer.Allow("accept4", unix.SYS_ACCEPT4, "the next engine, on a socket that the last one made"),
		jailer.Allow("fcntl", unix.SYS_FCNTL, "os.NewFile and non-blocking mode; no locks, leases or signals",
			jailer.Is(1, unix.F_GETFL, unix.F_SETFL)),
		jailer.Allow("close", unix.SYS_CLOSE, "finished streams and files"),
		jailer.Allow("eventfd2", unix.SYS_EVENTFD2, "queue notifications and interrupts"),
		jailer.Allow("epoll_create1", unix.SYS_EPOLL_CREATE1, "the device loops"),
		jailer.Allow("getrandom", unix.SYS_GETRANDOM, "the entropy device"),
		jailer.Allow("clock_gettime", unix.SYS_CLOCK_GETTIME, "whether a worker's lease has lapsed", jailer.Is(0, unix.CLOCK_BOOTTIME)),

		// Memory. With no mprotect either, no new code can ever run.
		jailer.Allow("mmap", unix.SYS_MMAP, "guest memory, vCPU state and the heap; never executable",
			jailer.Only(2, unix.PROT_READ|unix.PROT_WRITE),
			jailer.Only(3, unix.MAP_SHARED|unix.MAP_PRIVATE|unix.MAP_FIXED|unix.MAP_ANONYMOUS|
				unix.MAP_NORESERVE|unix.MAP_POPULATE|unix.MAP_DROPPABLE)),
		jailer.Allow("munmap", unix.SYS_MUNMAP, "guest memory and the heap"),
		jailer.Allow("madvise", unix.SYS_MADVISE, "the scavenger, the balloon and prefaulting; no page merging",
			jailer.Is(2, unix.MADV_DONTNEED, unix.MADV_FREE, unix.MADV_WILLNEED, unix.MADV_HUGEPAGE, unix.MADV_NOHUGEPAGE,
				unix.MADV_DONTDUMP, unix.MADV_POPULATE_READ, unix.MADV_POPULATE_WRITE)),
	})
}
