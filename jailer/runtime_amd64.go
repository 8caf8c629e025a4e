package jailer

import "golang.org/x/sys/unix"

const (
	// From linux/futex.h.
	futexWaitPrivate = 128
	futexWakePrivate = 129

	// What the runtime's newosproc passes: a thread, in no new namespace.
	threadFlags = unix.CLONE_VM | unix.CLONE_FS | unix.CLONE_FILES | unix.CLONE_SIGHAND |
		unix.CLONE_SYSVSEM | unix.CLONE_THREAD | unix.CLONE_SETTLS

	// A jailed program is the first process of its PID namespace.
	ownPID = 1
)

// RuntimeRules allows what Go's runtime calls, apart from mmap, munmap and madvise, whose
// arguments depend on the program. The first is the busiest.
//
// They fit a program built without cgo, whose main package has
//
//	//go:debug containermaxprocs=0
//	//go:debug updatemaxprocs=0
//	//go:debug decoratemappings=0
//
// Without those the runtime rereads its CPU affinity every second, and names its
// mappings with prctl. The program must also ignore SIGHUP, SIGINT, SIGTERM and
// SIGPIPE before it enters: the runtime dies of them by way of rt_sigaction,
// which would be reported as a filter kill.
func RuntimeRules() []Rule {
	return []Rule{
		Allow("futex", unix.SYS_FUTEX, "the runtime's locks; no requeueing or priority inheritance",
			Is(1, futexWaitPrivate, futexWakePrivate)),
		Allow("epoll_pwait", unix.SYS_EPOLL_PWAIT, "the poller and timers; jailer.Enter has created it"),
		Allow("epoll_ctl", unix.SYS_EPOLL_CTL, "the poller"),
		Allow("nanosleep", unix.SYS_NANOSLEEP, "the runtime's monitor thread"),
		Allow("sched_yield", unix.SYS_SCHED_YIELD, "contended runtime locks"),
		Allow("clock_gettime", unix.SYS_CLOCK_GETTIME, "hosts whose clock the vDSO cannot read",
			Is(0, unix.CLOCK_MONOTONIC, unix.CLOCK_REALTIME)),
		Allow("clone", unix.SYS_CLONE, "new threads, never processes", Is(0, threadFlags)),
		Allow("gettid", unix.SYS_GETTID, "new threads"),
		Allow("sigaltstack", unix.SYS_SIGALTSTACK, "new threads"),
		Allow("rt_sigprocmask", unix.SYS_RT_SIGPROCMASK, "new threads"),
		Allow("getpid", unix.SYS_GETPID, "the argument of tgkill"),
		Allow("tgkill", unix.SYS_TGKILL, "preempting a goroutine, and taking a vCPU out of the guest", Is(0, ownPID)),
		Allow("rt_sigreturn", unix.SYS_RT_SIGRETURN, "the end of a signal handler"),
		Allow("restart_syscall", unix.SYS_RESTART_SYSCALL, "the kernel resumes a sleep with it after a stop or a freeze"),
		Allow("exit_group", unix.SYS_EXIT_GROUP, "the end"),
	}
}
