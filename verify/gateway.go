package verify

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/internal/sys/assets"
)

// gateway returns the folder in /proc of the live gateway, once a guest is online.
func (t *trial) gateway() (process string) {
	t.online("online", allowGood)
	program := must(os.Stat(t.asset(assets.Gateway)))
	t.await(func() bool {
		for _, process = range must(filepath.Glob("/proc/[0-9]*")) {
			if running, err := os.Stat(process + "/exe"); err == nil && os.SameFile(running, program) {
				return true
			}
		}
		return false
	})
	return process
}

// gatewayOrEngine returns the engine's folder as the control.
func (t *trial) gatewayOrEngine() string { return pick(t, t.gateway(), "/proc/self") }

func (t *trial) passesGatewayFilter(calls ...[]any) bool {
	return t.survivesIn("gateway", "call", calls)
}

func descriptorsOf(process string) (targets []string) {
	for _, link := range must(filepath.Glob(process + "/fd/*")) {
		if target, err := os.Readlink(link); err == nil {
			targets = append(targets, target)
		}
	}
	return targets
}

func socketsOf(process string) []string {
	return slices.DeleteFunc(descriptorsOf(process), func(target string) bool { return !strings.HasPrefix(target, "socket:") })
}

var gatewayChecks = []check{
	{"user", "The gateway runs as a user of its own.", theEngine, func(t *trial) bool {
		process := t.gatewayOrEngine()
		return sameUser(process, "/proc/self") || sameUser(process, vmmOf(t.online("online", allowGood)))
	}},
	{"filter", "Every thread of it is under a filter.", theEngine, func(t *trial) bool { return t.lacksFilter(t.gatewayOrEngine()) }},
	{"capabilities", "No thread of it has a capability, or can gain one.", theEngine, func(t *trial) bool { return t.hasPrivilege(t.gatewayOrEngine()) }},
	{"namespaces", "It shares no namespace with the engine but the network's.", theEngine, func(t *trial) bool {
		return shareNamespace(t.gatewayOrEngine(), "/proc/self", strings.Replace(everyNamespace, "net", "", 1))
	}},
	{"root", "Its root is empty.", theEngine, func(t *trial) bool { return len(must(os.ReadDir(t.gatewayOrEngine()+"/root"))) > 0 }},
	{"descriptors", "It holds no file, folder or device but /dev/null.", theEngine, func(t *trial) bool {
		held := descriptorsOf(t.gatewayOrEngine())
		t.note = fmt.Sprint(held)
		return slices.ContainsFunc(held, func(target string) bool { return filepath.IsAbs(target) && target != os.DevNull })
	}},
	{"guest-sockets", "The engine keeps none of the sockets that guests reach.", "The gateway is examined.", func(t *trial) bool {
		gateway := t.gateway()
		held := socketsOf(pick(t, "/proc/self", gateway))
		return slices.ContainsFunc(socketsOf(gateway), func(socket string) bool { return slices.Contains(held, socket) })
	}},

	{"new-programs", "Its filter kills a gateway that executes, forks, traces or maps code.", noJail, func(t *trial) bool {
		return t.passesGatewayFilter([]any{unix.SYS_EXECVE}, []any{unix.SYS_CLONE, int(unix.SIGCHLD)}, []any{unix.SYS_PTRACE, unix.PTRACE_PEEKDATA},
			[]any{unix.SYS_MPROTECT}, []any{unix.SYS_MMAP, 0, 4096, unix.PROT_READ | unix.PROT_EXEC, unix.MAP_PRIVATE | unix.MAP_ANONYMOUS, -1})
	}},
	{"other-sockets", "It kills one that listens, or makes a Unix, raw, packet or vsock socket.", noJail, func(t *trial) bool {
		const flags = unix.SOCK_CLOEXEC | unix.SOCK_NONBLOCK
		return t.passesGatewayFilter([]any{unix.SYS_LISTEN, badFD}, []any{unix.SYS_SOCKET, unix.AF_UNIX, unix.SOCK_STREAM | flags},
			[]any{unix.SYS_SOCKET, unix.AF_INET, unix.SOCK_RAW | flags, unix.IPPROTO_TCP}, []any{unix.SYS_SOCKET, unix.AF_PACKET, unix.SOCK_DGRAM | flags},
			[]any{unix.SYS_SOCKET, unix.AF_VSOCK, unix.SOCK_STREAM | flags}, []any{unix.SYS_SOCKET, unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_NETFILTER})
	}},
	{"writing-files", "It kills one that opens a file for writing, or makes an ioctl.", noJail, func(t *trial) bool {
		return t.passesGatewayFilter([]any{unix.SYS_OPENAT, unix.AT_FDCWD, 0, unix.O_WRONLY}, []any{unix.SYS_IOCTL, badFD, unix.TCGETS})
	}},

	{"restart", "One that has been killed is replaced by one with the same policy.", "The policy allows the name.", func(t *trial) bool {
		dead, box := t.gateway(), t.online("online", allowGood)
		ensure(unix.Kill(int(number(filepath.Base(dead))), unix.SIGKILL))
		t.await(func() bool { return !exists(dead) && t.try(box, "lookup", good, guestResolver) != "" })
		t.send(box, "tcp4", pick(t, other, good)+":80", "GET /"+t.mark)
		return t.reached()
	}},
}
