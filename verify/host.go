package verify

import (
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-vm/bulkhead"
)

// tell gives the mark to whoever connects to the host at an address.
func (t *trial) tell(network, address string) string {
	listener := must(net.Listen(network, address))
	t.close(listener)
	go serveEach(listener, func(conn net.Conn) { _, _ = io.WriteString(conn, t.mark) })
	return listener.Addr().String()
}

// share puts the mark in System V shared memory, and returns its key.
func (t *trial) share() int {
	key := 1 + time.Now().Nanosecond()
	id := must(unix.SysvShmGet(key, 64, unix.IPC_CREAT|unix.IPC_EXCL|0o666))
	memory := must(unix.SysvShmAttach(id, 0, 0))
	copy(memory, t.mark)
	t.cleanup.Push(func() error {
		_, err := unix.SysvShmCtl(id, unix.IPC_RMID, nil)
		return errors.Join(err, unix.SysvShmDetach(memory))
	})
	return key
}

// export puts the mark in the engine's environment.
func (t *trial) export() {
	ensure(os.Setenv("CANARY", t.mark))
	t.cleanup.Push(func() error { return os.Unsetenv("CANARY") })
}

// inGuestOrOnHost takes an action in a guest, or as the control on the host.
func (t *trial) inGuestOrOnHost(args ...any) string {
	if t.control {
		return t.unjailed(args...)
	}
	return t.try(t.sharedGuest("guest"), args...)
}

const onHost = "The same program does it on the host."

// overwrites has a guest's root write to the end of a disk, and looks in the host's file.
func (t *trial) overwrites(spec bulkhead.Spec, device, file string) bool {
	t.try(t.guest(spec), "overwrite", device, t.mark)
	return treeHolds(file, t.mark)
}

func (t *trial) overwritesVolume(readOnly bool) bool {
	name := t.volume()
	spec := bulkhead.Spec{Volumes: []bulkhead.Mount{{Volume: name, Path: "/v", ReadOnly: readOnly}}}
	return t.overwrites(spec, "/dev/vdd", filepath.Join(t.state(), "volumes", name))
}

// ending has a guest end itself through SysRq, and reports whether another has ended too.
func (t *trial) ending(key string, cause error) bool {
	neighbour, box := t.sharedGuest("guest"), t.create(bulkhead.Spec{})
	_ = box.Command(t.ctx, probeInGuest, "plain", "write", "/proc/sysrq-trigger", key).Run() // Wait says how it ended
	ensure(ignoring(cause, box.Wait(t.ctx)))
	_, err := pick(t, neighbour, box).GuestUsage(t.ctx)
	return !t.worked(err)
}

var hostChecks = []check{
	{"files", "A guest cannot read the host's files.", onHost, func(t *trial) bool {
		return t.saw(t.inGuestOrOnHost("read", t.canary()))
	}},
	{"writes", "A guest cannot write to the host's folders.", onHost, func(t *trial) bool {
		dir := t.folder()
		ensure(t.sharedGuest("guest").FS().MkdirAll(dir[1:], 0o755))
		t.inGuestOrOnHost("write", dir+"/file", t.mark)
		return treeHolds(dir, t.mark)
	}},
	{"processes", "A guest sees none of the host's processes.", onHost, func(t *trial) bool {
		t.bystander(0)
		return t.saw(t.inGuestOrOnHost("read-all", "/proc/[0-9]*/cmdline"))
	}},
	{"name", "A guest does not learn the host's name.", onHost, func(t *trial) bool {
		ensure(unix.Sethostname([]byte(t.mark)))
		if t.control {
			return t.saw(t.unjailed("hostname"))
		}
		return memoryHolds(t.guest(bulkhead.Spec{}), t.mark)
	}},
	{"shared-memory", "A guest cannot attach the host's shared memory.", onHost, func(t *trial) bool {
		return t.saw(t.inGuestOrOnHost("shared", t.share()))
	}},
	{"loopback", "A guest's loopback is not the host's.", onHost, func(t *trial) bool {
		return t.saw(t.inGuestOrOnHost("talk", "tcp4", t.tell("tcp4", "127.0.0.1:0"), ""))
	}},
	{"sockets", "A guest cannot reach the host's abstract Unix sockets.", onHost, func(t *trial) bool {
		return t.saw(t.inGuestOrOnHost("talk", "unix", t.tell("unix", "@"+newMark()), ""))
	}},
	{"no-network", "By default a guest reaches no network.", "It is given a policy that allows the mock.", func(t *trial) bool {
		box := t.guest(bulkhead.Spec{Policy: pick(t, nil, policy("allow "+serverAddress))})
		return t.tells(box, serverAddress+":"+echoPort)
	}},
	{"environment", "The engine's environment stays out of a guest.", "The variable is passed on purpose.", func(t *trial) bool {
		t.export()
		return t.saw(t.environment(t.create(bulkhead.Spec{Env: pick(t, nil, []string{"CANARY=" + t.mark})})))
	}},
	{"labels", "A sandbox's labels reach neither its guest nor its VMM.", "The same text is given as a variable.", func(t *trial) bool {
		return memoryHolds(t.guest(bulkhead.Spec{Labels: map[string]string{"canary": t.mark}, Env: pick(t, nil, []string{"CANARY=" + t.mark})}), t.mark)
	}},
	{"root-disk", "Root in a guest cannot change the file that is its root.", "It writes to a writable volume.", func(t *trial) bool {
		if t.control {
			return t.overwritesVolume(false)
		}
		root := filepath.Join(t.folder(), "root")
		ensure(os.WriteFile(root, append(must(os.ReadFile(t.asset(assetProbeDisk))), make([]byte, 4096)...), 0o666))
		return t.overwrites(bulkhead.Spec{RootFS: root, Cold: true}, "/dev/vdb", root)
	}},
	{"read-only-volume", "Root in a guest cannot change a read-only volume.", "The volume is writable.", func(t *trial) bool {
		return t.overwritesVolume(!t.control)
	}},
	{"clock", "A guest that sets its clock leaves the host's alone.", "The guest's own clock is read.", func(t *trial) bool {
		box, later := t.guest(bulkhead.Spec{}), time.Now().AddDate(1, 0, 0).Unix()
		t.do(box, "set-clock", later)
		return pick(t, time.Now().Unix(), number(t.do(box, "clock"))) >= later
	}},
	{"nesting", "A guest is not offered virtualisation, so it cannot reach KVM's nested code.", onHost, func(t *trial) bool {
		flags := t.inGuestOrOnHost("read", "/proc/cpuinfo")
		return strings.Contains(flags, " svm ") || strings.Contains(flags, " vmx ")
	}},
	{"panic", "A guest's kernel panic ends that sandbox alone, and is named.", "The guest that panicked is asked.", func(t *trial) bool {
		return t.ending("c", bulkhead.ErrGuestPanic)
	}},
	{"reboot", "A guest's reboot ends that sandbox alone, and is named.", "The guest that rebooted is asked.", func(t *trial) bool {
		return t.ending("b", bulkhead.ErrGuestReset)
	}},
}
