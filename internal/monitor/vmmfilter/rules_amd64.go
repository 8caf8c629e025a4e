// Package vmmfilter holds the system calls that bulkhead-vmm may make once it
// has entered its jail. Any other kills it.
//
// The table fits a program built without cgo, whose main package has
//
//	//go:debug containermaxprocs=0
//	//go:debug updatemaxprocs=0
//	//go:debug decoratemappings=0
//
// Without those the runtime rereads its CPU affinity every second, and names its
// mappings with prctl. The program must also ignore SIGHUP, SIGINT, SIGTERM and
// SIGPIPE before it enters: the runtime dies of them by way of rt_sigaction,
// which would be reported as a filter kill.
package vmmfilter

import (
	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/jailer"
	"github.com/bulkhead-vm/bulkhead/virtio/net"
	"github.com/bulkhead-vm/bulkhead/vmm/kvm"
)

const (
	// From linux/futex.h.
	futexWaitPrivate = 128
	futexWakePrivate = 129

	// _IOWR('f', 16, struct pm_scan_arg), from linux/fs.h.
	pagemapScan = 0xc0606610

	// What the runtime's newosproc passes: a thread, in no new namespace.
	threadFlags = unix.CLONE_VM | unix.CLONE_FS | unix.CLONE_FILES | unix.CLONE_SIGHAND |
		unix.CLONE_SYSVSEM | unix.CLONE_THREAD | unix.CLONE_SETTLS

	// The VMM is the first process of its PID namespace.
	ownPID = 1
)

// Rules returns the allowlist, busiest calls first.
func Rules() []jailer.Rule {
	kvmRequests := kvm.Requests()
	requests := make([]uint64, 0, len(kvmRequests)+1)
	for _, r := range kvmRequests {
		requests = append(requests, uint64(r))
	}
	requests = append(requests, pagemapScan, net.SetOffloadRequest)

	return []jailer.Rule{
		allow("ioctl", unix.SYS_IOCTL, "KVM, finding the pages that a guest has changed, and the tap's offloads", is(1, requests...)),
		allow("futex", unix.SYS_FUTEX, "the runtime's locks; no requeueing or priority inheritance",
			is(1, futexWaitPrivate, futexWakePrivate)),

		// Descriptors that the engine passed in.
		allow("read", unix.SYS_READ, "event descriptors, sockets and the tap"),
		allow("write", unix.SYS_WRITE, "event descriptors, sockets, the tap and the console"),
		allow("readv", unix.SYS_READV, "packets and streams straight into guest memory"),
		allow("recvmsg", unix.SYS_RECVMSG, "requests and descriptors from the engine"),
		allow("sendmsg", unix.SYS_SENDMSG, "replies, and streams straight from guest memory"),
		allow("shutdown", unix.SYS_SHUTDOWN, "half-closed vsock streams"),
		allow("preadv", unix.SYS_PREADV, "disks and snapshots"),
		allow("pwritev", unix.SYS_PWRITEV, "disks and snapshots"),
		allow("fdatasync", unix.SYS_FDATASYNC, "a guest's flush"),
		allow("fallocate", unix.SYS_FALLOCATE, "a guest's discard; it can free space but not claim any",
			is(1, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE)),
		allow("accept4", unix.SYS_ACCEPT4, "the next engine, on a socket that the last one made"),
		allow("fcntl", unix.SYS_FCNTL, "os.NewFile and non-blocking mode; no locks, leases or signals",
			is(1, unix.F_GETFL, unix.F_SETFL)),
		allow("close", unix.SYS_CLOSE, "finished streams and files"),
		allow("eventfd2", unix.SYS_EVENTFD2, "queue notifications and interrupts"),
		allow("epoll_create1", unix.SYS_EPOLL_CREATE1, "the device loops"),
		allow("getrandom", unix.SYS_GETRANDOM, "the entropy device"),

		// Memory. With no mprotect either, no new code can ever run.
		allow("mmap", unix.SYS_MMAP, "guest memory, vCPU state and the heap; never executable",
			only(2, unix.PROT_READ|unix.PROT_WRITE),
			only(3, unix.MAP_SHARED|unix.MAP_PRIVATE|unix.MAP_FIXED|unix.MAP_ANONYMOUS|
				unix.MAP_NORESERVE|unix.MAP_POPULATE|unix.MAP_DROPPABLE)),
		allow("munmap", unix.SYS_MUNMAP, "guest memory and the heap"),
		allow("madvise", unix.SYS_MADVISE, "the scavenger, the balloon and prefaulting; no page merging",
			is(2, unix.MADV_DONTNEED, unix.MADV_FREE, unix.MADV_WILLNEED, unix.MADV_HUGEPAGE, unix.MADV_NOHUGEPAGE,
				unix.MADV_DONTDUMP, unix.MADV_POPULATE_READ, unix.MADV_POPULATE_WRITE)),

		// The Go runtime.
		allow("epoll_pwait", unix.SYS_EPOLL_PWAIT, "the poller and timers; jailer.Enter has created it"),
		allow("epoll_ctl", unix.SYS_EPOLL_CTL, "the poller"),
		allow("nanosleep", unix.SYS_NANOSLEEP, "the runtime's monitor thread"),
		allow("sched_yield", unix.SYS_SCHED_YIELD, "contended runtime locks"),
		allow("clock_gettime", unix.SYS_CLOCK_GETTIME, "hosts whose clock the vDSO cannot read",
			is(0, unix.CLOCK_MONOTONIC, unix.CLOCK_REALTIME)),
		allow("clone", unix.SYS_CLONE, "new threads, never processes", is(0, threadFlags)),
		allow("gettid", unix.SYS_GETTID, "new threads"),
		allow("sigaltstack", unix.SYS_SIGALTSTACK, "new threads"),
		allow("rt_sigprocmask", unix.SYS_RT_SIGPROCMASK, "new threads"),
		allow("getpid", unix.SYS_GETPID, "the argument of tgkill"),
		allow("tgkill", unix.SYS_TGKILL, "preempting a goroutine, and taking a vCPU out of the guest", is(0, ownPID)),
		allow("rt_sigreturn", unix.SYS_RT_SIGRETURN, "the end of a signal handler"),
		allow("restart_syscall", unix.SYS_RESTART_SYSCALL, "the kernel resumes a sleep with it after a stop or a freeze"),
		allow("exit_group", unix.SYS_EXIT_GROUP, "the end"),
	}
}

func allow(name string, number uintptr, reason string, args ...jailer.Arg) jailer.Rule {
	return jailer.Rule{Name: name, Number: number, Args: args, Reason: reason}
}

// is pins an argument to a list of values.
func is(index int, values ...uint64) jailer.Arg { return jailer.Arg{Index: index, Values: values} }

// only pins an argument to any combination of bits.
func only(index int, bits uint64) jailer.Arg {
	return jailer.Arg{Index: index, Mask: ^bits, Values: []uint64{0}}
}
