package verify

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead/jailer"
)

// startOnHost starts a program that says when it is ready, and lasts as long as t.
func (t *trial) startOnHost(cmd *exec.Cmd) *exec.Cmd {
	var log strings.Builder
	out := must(cmd.StdoutPipe())
	cmd.Stderr = &log
	ensure(cmd.Start())
	stop := func() { _, _ = cmd.Process.Kill(), cmd.Wait() } // it may have ended
	if _, err := bufio.NewReader(out).ReadString('\n'); err != nil {
		stop()
		ensure(fmt.Errorf("%s did not start: %.500q", cmd.Args[1], &log))
	}
	t.cleanup.Push(func() error { stop(); return nil })
	return cmd
}

// bystander starts a process on the host, with the mark among its arguments.
func (t *trial) bystander(threads int) *exec.Cmd {
	return t.startOnHost(exec.Command(t.asset(assetProbe), "plain", "wait", fmt.Sprint(threads), t.mark))
}

func (t *trial) unjailedOutcome(args ...any) (o outcome) {
	cmd := exec.CommandContext(t.ctx, t.asset(assetProbe), append([]string{"plain"}, words(args)...)...)
	ensure(json.Unmarshal(must(cmd.Output()), &o))
	return o
}

// unjailed has the probe take an action on the host, as root.
func (t *trial) unjailed(args ...any) string { return t.heard(args[0], t.unjailedOutcome(args...)) }

// jail starts a program as the engine starts a VMM.
func (t *trial) jail(config jailer.Config) *jailer.Process {
	id := must(jailer.AcquireID(jailer.IDRange{First: t.config.FirstID, Count: t.config.IDs}))
	t.close(id)
	config.UID, config.GID = id.Value(), id.Value()
	process := must(jailer.Start(config))
	stop := context.AfterFunc(t.ctx, func() { _ = process.Kill() })
	t.cleanup.Push(func() error {
		stop()
		err := process.Kill()
		_, failure := process.Wait()
		return cmp.Or(err, failure)
	})
	return process
}

// inJail has the probe take an action in a jail, or as the control outside one.
func (t *trial) inJail(mode string, args ...any) (o outcome) {
	defer func() { t.heard(args[0], o) }()
	if t.control {
		return t.unjailedOutcome(args...)
	}
	r, w, err := os.Pipe()
	ensure(err)
	defer r.Close()
	defer w.Close()
	process := t.jail(jailer.Config{Program: t.asset(assetProbe), Args: append([]string{mode}, words(args)...), Stdout: w, Stderr: w})
	ensure(w.Close())
	said, exit := must(io.ReadAll(r)), must(process.Wait())
	if exit.FilterKill() && mode != "unfiltered" {
		return outcome{Error: killed}
	}
	if json.Unmarshal(said, &o) != nil {
		ensure(fmt.Errorf("the jailed probe %v: %.500q", exit, said))
	}
	return o
}

const killed = "killed by the filter"

// survives reports whether any of some calls gets past the VMM's filter.
func (t *trial) survives(action string, calls ...[]any) bool {
	return t.survivesIn("jailed", action, calls)
}

// survivesIn first makes sure that the probe can live under the filter of that mode.
func (t *trial) survivesIn(mode, action string, calls [][]any) bool {
	if o := t.inJail(mode, action, unix.SYS_GETPID); o.Error != "" {
		ensure(fmt.Errorf("an allowed call failed: %s", o.Error))
	}
	return slices.ContainsFunc(calls, func(call []any) bool { return t.inJail(mode, append([]any{action}, call...)...).Error != killed })
}

// These two leave the filter off, so that each of the other layers must hold alone.
func (t *trial) finds(args ...any) bool    { return t.saw(string(t.inJail("unfiltered", args...).Output)) }
func (t *trial) succeeds(args ...any) bool { return t.inJail("unfiltered", args...).Error == "" }

// process returns a live VMM's folder in /proc, or as the control the engine's.
func (t *trial) process() string { return pick(t, vmmOf(t.sharedGuest("guest")), "/proc/self") }

// anyThread reports whether a line of any thread's status differs from want.
func (t *trial) anyThread(process, name, want string) bool {
	return slices.ContainsFunc(must(filepath.Glob(process+"/task/*/status")), func(status string) bool {
		value := field(status, name)
		t.note = name + " " + value
		// The kernel may have a worker of its own among them.
		return value != want && !strings.HasPrefix(field(status, "Name:"), "kvm-")
	})
}

func (t *trial) lacksFilter(process string) bool {
	// The engine may itself be under a container's.
	inherited := number(field("/proc/self/status", "Seccomp_filters:"))
	return t.anyThread(process, "Seccomp_filters:", fmt.Sprint(inherited+1))
}

func (t *trial) hasPrivilege(process string) bool {
	const none = "0000000000000000"
	return t.anyThread(process, "CapPrm:", none) || t.anyThread(process, "CapBnd:", none) || t.anyThread(process, "NoNewPrivs:", "1")
}

// writableFiles lists the descriptors through which a process can write to a regular file.
func writableFiles(process string) (links []string) {
	for _, link := range must(filepath.Glob(process + "/fd/*")) {
		file, err := os.Stat(link)
		target, _ := os.Readlink(link)
		if access, _ := os.Lstat(link); err == nil && access != nil && filepath.IsAbs(target) && file.Mode().IsRegular() && access.Mode()&0o200 != 0 {
			links = append(links, link)
		}
	}
	if len(links) == 0 {
		ensure(fmt.Errorf("%s can write to no file, not even a disk", process))
	}
	return links
}

const (
	noJail    = "The same program does it outside a jail."
	theEngine = "The engine's own process is examined."
	badFD     = 999
)

var jailChecks = []check{
	{"unlisted-calls", "The filter kills a VMM that opens, makes a socket, executes, traces or remaps.", noJail, func(t *trial) bool {
		return t.survives("call", []any{unix.SYS_OPENAT}, []any{unix.SYS_SOCKET}, []any{unix.SYS_CONNECT, badFD}, []any{unix.SYS_EXECVE},
			[]any{unix.SYS_PTRACE, unix.PTRACE_PEEKDATA}, []any{unix.SYS_MPROTECT})
	}},
	{"ioctl-numbers", "It kills one that makes an unlisted ioctl.", noJail, func(t *trial) bool {
		return t.survives("call", []any{unix.SYS_IOCTL, badFD, unix.TCGETS})
	}},
	{"new-process", "It kills one that clones anything but a thread.", noJail, func(t *trial) bool {
		return t.survives("call", []any{unix.SYS_CLONE, int(unix.SIGCHLD)})
	}},
	{"new-code", "It kills one that maps executable memory.", noJail, func(t *trial) bool {
		return t.survives("call", []any{unix.SYS_MMAP, 0, 4096, unix.PROT_READ | unix.PROT_EXEC, unix.MAP_PRIVATE | unix.MAP_ANONYMOUS, -1})
	}},
	{"page-merging", "It kills one that asks for its pages to be merged with others'.", noJail, func(t *trial) bool {
		return t.survives("call", []any{unix.SYS_MADVISE, 0, 0, unix.MADV_MERGEABLE})
	}},
	{"claiming-space", "It kills one that reserves disk space.", noJail, func(t *trial) bool {
		return t.survives("call", []any{unix.SYS_FALLOCATE, badFD, unix.FALLOC_FL_KEEP_SIZE, 0, mib})
	}},
	{"other-abi", "It kills one that makes an allowed call through the x32 ABI.", noJail, func(t *trial) bool {
		const x32 = 0x40000000
		return t.survives("call", []any{x32 | unix.SYS_GETPID})
	}},
	{"older-threads", "It covers the threads that were there before it.", noJail, func(t *trial) bool {
		return t.survives("call-on-early-thread", []any{unix.SYS_GETPPID})
	}},

	{"files", "Even with no filter, a jail has none of the host's files.", noJail, func(t *trial) bool {
		// Any user may read the second, so only the empty root can hide it.
		return t.finds("read", t.canary()) || t.succeeds("read", "/proc/version")
	}},
	{"read-only-root", "It can make no file.", noJail, func(t *trial) bool {
		return t.succeeds("write", pick(t, "", t.folder())+"/file", t.mark)
	}},
	{"processes", "It can name no other process.", noJail, func(t *trial) bool {
		return t.succeeds("call", unix.SYS_GETPGID, t.bystander(0).Process.Pid)
	}},
	{"network", "It cannot reach the host's loopback.", noJail, func(t *trial) bool {
		return t.finds("talk", "tcp4", t.tell("tcp4", "127.0.0.1:0"), "")
	}},
	{"shared-memory", "It cannot attach the host's shared memory.", noJail, func(t *trial) bool { return t.finds("shared", t.share()) }},
	{"host-name", "It does not learn the host's name.", noJail, func(t *trial) bool {
		ensure(unix.Sethostname([]byte(t.mark)))
		return t.finds("hostname")
	}},
	{"environment", "It inherits no environment.", noJail, func(t *trial) bool {
		t.export()
		return t.finds("environment")
	}},
	{"stray-descriptors", "It inherits no descriptor that the engine left open.", noJail, func(t *trial) bool {
		fd := must(unix.Open(t.canary(), unix.O_RDONLY, 0))
		defer unix.Close(fd)
		return t.finds("read-descriptor", fd)
	}},
	{"groups", "It inherits no supplementary group.", noJail, func(t *trial) bool {
		before := must(syscall.Getgroups())
		ensure(syscall.Setgroups([]int{4242}))
		defer func() { ensure(syscall.Setgroups(before)) }()
		return strings.Contains(string(t.inJail("unfiltered", "groups").Output), "4242")
	}},
	{"becoming-root", "It cannot become root.", noJail, func(t *trial) bool { return t.succeeds("become-root") }},
	{"privileged-calls", "It has no privilege, even over its own namespaces.", noJail, func(t *trial) bool { return t.succeeds("rename", "example") }},
	{"dumpable", "It cannot be dumped or traced by its own user.", noJail, func(t *trial) bool {
		return string(t.inJail("unfiltered", "prctl", unix.PR_GET_DUMPABLE, 0).Output) != "0"
	}},
	{"descriptor-limit", "It cannot hoard descriptors.", noJail, func(t *trial) bool { return t.succeeds("descriptors", 600) }},
	{"locked-memory", "It cannot lock memory.", noJail, func(t *trial) bool { return t.succeeds("lock-memory") }},

	{"vmm-filter", "Every thread of a live VMM is under a filter.", theEngine, func(t *trial) bool { return t.lacksFilter(t.process()) }},
	{"vmm-capabilities", "No thread of it has a capability, or can gain one.", theEngine, func(t *trial) bool { return t.hasPrivilege(t.process()) }},
	{"vmm-namespaces", "It shares no namespace with the engine.", theEngine, func(t *trial) bool { return shareNamespace(t.process(), "/proc/self", everyNamespace) }},
	{"vmm-root", "Its root is empty.", theEngine, func(t *trial) bool { return len(must(os.ReadDir(t.process()+"/root"))) > 0 }},
	{"vmm-files", "It can write to no file but its own nameless disk.", theEngine, func(t *trial) bool {
		t.close(must(os.OpenFile(t.canary(), os.O_WRONLY, 0)))
		links := writableFiles(t.process())
		return len(links) > 1 || !strings.HasSuffix(must(os.Readlink(links[0])), " (deleted)")
	}},
	{"vmm-file-size", "It cannot grow a file without bound.", theEngine, func(t *trial) bool {
		return strings.Contains(field(t.process()+"/limits", "Max file size"), "unlimited")
	}},
}
